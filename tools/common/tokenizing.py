"""Tokenizing a text while it is read, so that reading stops as soon as it is too long."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from dsv41_stream import InputError
from dsv41_stream.common.text_files import CHUNK_BYTES, at_most

CHARACTERS_PER_TOKEN = 16  # prose and code have about 4
MIN_CHARACTER_LIMIT = 1 << 18  # however short the context is

_TO_LAST_WORD_END = re.compile(r".*[^\W_](?=[ \n])", re.DOTALL)  # no token spans this
_HELD_TOKENS = 1024  # at the end of a text with no such place. What follows may change them
_CUTS_TRIED = 16


class Tokenizing(Protocol):
    """An `Engine`, or a client of a server."""

    @property
    def plan(self) -> Any: ...

    def encode(self, text: str) -> list[int]: ...

    def decode(self, tokens: list[int]) -> str: ...


def tokenized(engine: Tokenizing, chunks: Iterable[str]) -> Iterator[tuple[str, list[int]]]:
    """Yield (text, token ids) in chunks. The ids are those of tokenizing the whole text."""
    pending = ""
    for chunk in chunks:
        for start in range(0, len(chunk), CHUNK_BYTES):
            pending += chunk[start : start + CHUNK_BYTES]
            if words := _TO_LAST_WORD_END.match(pending):
                cut, ids = words.end(), engine.encode(words[0])
            elif len(pending) > 4 * CHUNK_BYTES:
                cut, ids = _cut_inside_word(engine, pending)
            else:
                continue
            yield pending[:cut], ids
            pending = pending[cut:]
    yield pending, engine.encode(pending)


def _cut_inside_word(engine: Tokenizing, text: str) -> tuple[int, list[int]]:
    """A place to cut `text`, and the ids before it. The rest has the same ids when it is alone."""
    ids = engine.encode(text)
    first_held = len(ids) - min(_HELD_TOKENS, len(ids) // 2)
    for count in range(first_held, max(first_held - _CUTS_TRIED, 0), -1):
        rest = engine.decode(ids[count:])
        if text.endswith(rest) and engine.encode(rest) == ids[count:]:
            return len(text) - len(rest), ids[:count]
    return len(text), ids


def read_prompt(engine: Tokenizing, chunks: Iterable[str], name: object = "The prompt") -> str:
    """Return the whole text. Raises InputError, about `name`, if it would fill the context."""
    context_length = engine.plan.context_length
    most = max(CHARACTERS_PER_TOKEN * context_length, MIN_CHARACTER_LIMIT)
    texts = []
    tokens = 0
    for text, ids in tokenized(engine, at_most(chunks, most, name)):
        texts.append(text)
        tokens += len(ids)
        if tokens >= context_length:
            raise InputError(
                f"{name} is too long: it fills the context length of {context_length:,} tokens. "
                "Shorten it, or raise --context-length."
            )
    return "".join(texts)
