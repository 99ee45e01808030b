"""Draft tokens copied from the context itself: n-gram drafting, or prompt lookup."""

from __future__ import annotations

from array import array

from dsv41_stream.runtime.graph.wave import SPARE_ROWS

from .controller import DraftToken

SEARCHED_TOKENS = 1 << 17
# By how many tokens have matched: a first estimate of the chance that the next one does too.
CHANCES = {2: 0.2, 4: 0.4, 8: 0.75, 16: 0.95}


class Copier:
    """Searches one request's tokens, which only grow.

    It keeps them as a string with one character for each, since `str.rfind` is a fast search that
    holds the GIL.
    """

    def __init__(self) -> None:
        self._text = ""
        self._length = 0  # of the tokens when they were last seen

    def guess(self, tokens: array[int]) -> list[DraftToken]:
        """What followed the longest match of the last tokens. Of equal ones, the latest."""
        new = tokens[max(self._length, len(tokens) - SEARCHED_TOKENS) :]
        # An id that is no character, such as an image's, becomes U+FFFD and matches too often.
        self._text = (self._text + new.tobytes().decode("utf-32-le", "replace"))[-SEARCHED_TOKENS:]
        self._length = len(tokens)

        matched = 0
        end = len(self._text) - 1
        for length in CHANCES:  # a longer match cannot end later, so the text is searched once
            at = self._text.rfind(self._text[-length:], 0, end)
            if at < 0:
                break
            matched, end = length, at + length
        if not matched:
            return []

        draft = []
        first = len(tokens) - len(self._text) + end
        for offset, token in enumerate(tokens[first : first + SPARE_ROWS - 1]):
            if token < 0:  # an image position
                break
            level = max(length for length in CHANCES if length <= matched + offset)
            draft.append(DraftToken(token, CHANCES[level]))
        return draft
