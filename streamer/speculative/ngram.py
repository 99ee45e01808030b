"""Draft tokens copied from the context itself: n-gram drafting, or prompt lookup."""

from __future__ import annotations

from array import array

from dsv41_stream.runtime.graph.wave import SPARE_ROWS

from .controller import DraftToken

SEARCHED_TOKENS = 1 << 17
MATCH_LENGTHS = (8, 4, 2)


def copied(tokens: array[int]) -> list[DraftToken]:
    """What followed the last few tokens the previous time that they appeared."""
    recent = tokens[-SEARCHED_TOKENS:]
    for length in MATCH_LENGTHS:
        if (at := _previous(recent, length)) is not None:
            draft = []
            for offset, token in enumerate(recent[at + length : at + length + SPARE_ROWS - 1]):
                if token < 0:  # an image position
                    break
                matched = min(length + offset, MATCH_LENGTHS[0] + 1)
                draft.append(DraftToken(token, chance=matched / (matched + 2)))
            return draft
    return []


def _previous(tokens: array[int], length: int) -> int | None:
    """Where the last `length` tokens last began before. `bytes.rfind` does the searching."""
    size = tokens.itemsize
    text = tokens.tobytes()
    ending = text[-length * size :]
    end = len(text) - size
    while (at := text.rfind(ending, 0, end)) >= 0:
        if at % size == 0:  # else it lies between two tokens
            return at // size
        end = at + len(ending) - 1
    return None
