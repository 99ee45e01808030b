"""Tracks whether the model is quoting: a tag in code or after a quote mark is not a tool call."""

from __future__ import annotations

import copy
import re

_QUOTES = "\"'“‘«「"
_PIECE = re.compile(r"`|~|\n|[^`~\n]+")


class Quoting:
    """Follows Markdown's code spans and fences through streamed text."""

    def __init__(self) -> None:
        self.last = "\n"  # the last character
        self._opener = ""  # the backticks or tildes that opened the current code
        self._is_fence = False
        self._run = ""  # the backticks or tildes at the end of the text so far
        self._run_starts_line = False
        self._line_is_blank = True

    @property
    def active(self) -> bool:
        """Whether a tag that starts here is quoted."""
        return self._after_run(ends_line=False)[0] != "" or self.last in _QUOTES

    def active_after(self, text: str) -> bool:
        """`active`, as it would be with `text` added."""
        ahead = copy.copy(self)
        ahead.add(text)
        return ahead.active

    def add(self, text: str) -> None:
        for piece in _PIECE.findall(text):
            if self._run and piece != self._run[0]:
                self._opener, self._is_fence = self._after_run(ends_line=piece == "\n")
                self._run = ""
            if piece in "`~":
                self._run_starts_line = self._run_starts_line if self._run else self._line_is_blank
                self._run = (self._run + piece)[:64]
            if piece == "\n" and self._line_is_blank and not self._is_fence:
                self._opener = ""  # a span that was never closed ends with its paragraph
            self._line_is_blank = piece == "\n" or (self._line_is_blank and piece.isspace())
            self.last = piece[-1]

    def _after_run(self, ends_line: bool) -> tuple[str, bool]:
        """(`_opener`, `_is_fence`) once the current run has ended."""
        run = self._run
        if self._is_fence:
            closes = run.startswith(self._opener) and (self._run_starts_line or ends_line)
            return ("", False) if closes else (self._opener, True)
        if len(run) >= 3 and self._run_starts_line:
            return run, True
        if self._opener:
            return ("" if run == self._opener else self._opener), False
        return (run if run.startswith("`") else ""), False
