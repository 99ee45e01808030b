"""Tokenizes a conversation, and finds the prefixes that a later prompt is likely to share."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import deepseek_recipe as recipe
import numpy as np
from numpy.typing import NDArray

from dsv41_stream.errors import InputError
from dsv41_stream.tokenizer import Tokenizer
from dsv41_stream.vision.images import Image

from .formats.base import Format
from .messages import Request, with_messages
from .messages.images import ImageToken

Ids = NDArray[np.int32]

_OPENING_TOKENS = 4  # every prompt starts with special tokens, not worth a checkpoint


class PromptTooLong(InputError):
    """The prompt leaves no room in the context for an answer."""


@dataclass(frozen=True, eq=False)
class Prompt:
    """Token ids, with what prefix caching needs to know about them."""

    tokens: Ids
    checkpoints: tuple[int, ...] = ()  # the prefix lengths whose state is worth keeping
    images: tuple[Image, ...] = ()  # in order. Their positions are the negative ids
    salt: bytes = b""  # a digest of `cache_salt`, or empty. State is reused within one salt only

    @property
    def reusable_length(self) -> int:
        """The prefix length that a follow-up shares: dropping reasoning changes the last token."""
        return max(len(self.tokens) - 1, 1)


def salt_of(cache_salt: str | None) -> bytes:
    """The `Prompt.salt` for a caller's `cache_salt`, which may be a secret of any length."""
    if not cache_salt:
        return b""
    return hashlib.sha256(cache_salt.encode(errors="surrogatepass")).digest()


def shared_length(a: Ids, b: Ids) -> int:
    """The length of the common prefix."""
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    return int(differs.argmax()) if differs.any() else length


def join_within_context(chunks: Iterable[list[int]], context_length: int) -> Ids:
    """Concatenate chunks of ids. Raises PromptTooLong as soon as they fill the context."""
    arrays = []
    count = 0
    for chunk in chunks:
        count += len(chunk)
        if count >= context_length:
            raise PromptTooLong(
                f"The prompt is too long: it fills the context length of {context_length:,} "
                "tokens. Shorten it, or raise the context length."
            )
        arrays.append(np.array(chunk, np.int32))
    if not count:
        raise InputError("The prompt is empty. Give some text.")
    return np.concatenate(arrays)


def encode_parts(
    parts: list[str], images: Sequence[Image], tokenizer: Tokenizer
) -> Iterator[list[int]]:
    """The ids of a rendered prompt, in chunks."""
    for i, part in enumerate(parts):
        if isinstance(part, ImageToken):
            yield images[part.number].ids.tolist()
        else:
            yield from tokenizer.encode_chunks(part, special=i % 2 == 1)


def encode_conversation(
    request: Request, form: Format, tokenizer: Tokenizer, context_length: int
) -> Prompt:
    """Render and tokenize. The first and last message of a user or tool get checkpoints."""
    conversation = request.conversation
    parts = form.render(conversation)
    tokens = join_within_context(encode_parts(parts, request.images, tokenizer), context_length)
    images = tuple(request.images[part.number] for part in parts if isinstance(part, ImageToken))
    messages = conversation.messages

    def start_of(index: int) -> int:
        """Where the prompt would begin to differ if that message said something else."""
        message = messages[index]
        blank: recipe.Message = recipe.UserMessage("")
        if message.role == "tool":
            blank = recipe.ToolMessage("", message.tool_call_id)
        other = form.render(with_messages(conversation, [*messages[:index], blank]))
        ids = (token for chunk in encode_parts(other, request.images, tokenizer) for token in chunk)
        return shared_length(tokens, np.fromiter(ids, np.int32))

    turns = [i for i, message in enumerate(messages) if message.role in ("user", "tool")]
    starts = {start_of(index) for index in {*turns[:1], *turns[-1:]}}
    checkpoints = tuple(sorted(at for at in starts if _OPENING_TOKENS < at < len(tokens)))
    return Prompt(tokens, checkpoints, images)
