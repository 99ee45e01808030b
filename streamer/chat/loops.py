"""Detects that a model is repeating one passage for ever, from its tokens alone."""

from __future__ import annotations

MIN_TOKENS = 512  # a loop is at least this long,
MIN_REPEATS = 4  # and has its passage at least this many times in a row
MAX_PASSAGE = 4096  # tokens
CHECK_EVERY = 32  # tokens

_PROBE = MIN_TOKENS * (MIN_REPEATS - 1) // MIN_REPEATS  # the suffix that is searched for


class LoopDetector:
    def __init__(self) -> None:
        self._history = ""  # a character for each token, since `str` has a fast search
        self._recent: list[str] = []

    def push(self, token: int) -> bool:
        """Add a token. Returns whether the tokens so far end in a loop."""
        self._recent.append(chr(token))
        if len(self._recent) < CHECK_EVERY:
            return False
        history = (self._history + "".join(self._recent))[-MIN_REPEATS * MAX_PASSAGE :]
        self._history = history
        self._recent.clear()
        if len(history) < MIN_TOKENS:
            return False
        backwards = history[-_PROBE - MAX_PASSAGE :][::-1]
        period = backwards.find(backwards[:_PROBE], 1)
        length = max(MIN_TOKENS, MIN_REPEATS * period)
        if period < 0 or length > len(history):
            return False
        return history[-length:-period] == history[period - length :]
