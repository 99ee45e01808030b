"""Tokenizes a text while it is read, to stop reading as soon as it is too long."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from dsv41_stream import Engine, InputError
from dsv41_stream.common.text_files import PIECE_BYTES, at_most

CHARACTERS_PER_TOKEN = 16  # prose and code have about 4
ALWAYS_READ = 1 << 18  # characters, however short the context is

_TO_LAST_WORD_END = re.compile(r".*[^\W_](?=[ \n])", re.DOTALL)  # no token spans such a place


def tokenized(engine: Engine, pieces: Iterable[str]) -> Iterator[tuple[str, list[int]]]:
    """The text again in short stretches, each with the ids that it has in the whole."""
    held = ""
    for piece in pieces:
        for start in range(0, len(piece), PIECE_BYTES):
            held += piece[start : start + PIECE_BYTES]
            if words := _TO_LAST_WORD_END.match(held):
                cut = words.end()
            elif len(held) > 4 * PIECE_BYTES:
                cut = len(held)
            else:
                continue
            yield held[:cut], engine.encode(held[:cut])
            held = held[cut:]
    yield held, engine.encode(held)


def read_prompt(engine: Engine, pieces: Iterable[str], name: object = "The prompt") -> str:
    """The whole text, unless it alone would fill the context."""
    context_length = engine.plan.context_length
    most = max(CHARACTERS_PER_TOKEN * context_length, ALWAYS_READ)
    stretches = []
    tokens = 0
    for text, ids in tokenized(engine, at_most(pieces, most, name)):
        stretches.append(text)
        tokens += len(ids)
        if tokens >= context_length:
            raise InputError(
                f"{name} is too long: it fills the context length of {context_length:,} tokens. "
                "Shorten it, or raise --context-length."
            )
    return "".join(stretches)
