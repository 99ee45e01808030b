"""Tokenizing a text while it is read, so that reading stops as soon as it is too long."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from dsv41_stream import Engine, InputError
from dsv41_stream.common.text_files import CHUNK_BYTES, at_most

CHARACTERS_PER_TOKEN = 16  # prose and code have about 4
MIN_CHARACTER_LIMIT = 1 << 18  # however short the context is

_TO_LAST_WORD_END = re.compile(r".*[^\W_](?=[ \n])", re.DOTALL)  # no token spans this


def tokenized(engine: Engine, chunks: Iterable[str]) -> Iterator[tuple[str, list[int]]]:
    """Yield (text, token ids) in chunks. The ids are those of tokenizing the whole text."""
    pending = ""
    for chunk in chunks:
        for start in range(0, len(chunk), CHUNK_BYTES):
            pending += chunk[start : start + CHUNK_BYTES]
            if words := _TO_LAST_WORD_END.match(pending):
                cut = words.end()
            elif len(pending) > 4 * CHUNK_BYTES:
                cut = len(pending)
            else:
                continue
            yield pending[:cut], engine.encode(pending[:cut])
            pending = pending[cut:]
    yield pending, engine.encode(pending)


def read_prompt(engine: Engine, chunks: Iterable[str], name: object = "The prompt") -> str:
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
