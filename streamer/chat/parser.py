"""What the parsers of generated text share. Each gives one result however the text is split."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence

from .events import Piece, Text, ToolCall


class Parser:
    """Takes everything for the answer's text. Subclasses find reasoning and tool calls."""

    withheld = False  # a call was cut short or malformed, and so was not given out

    def push(self, text: str) -> Iterator[Piece]:
        yield Text(text)

    def finish(self) -> Iterator[Piece]:
        yield from ()

    def call(self, name: object, arguments: str) -> Iterator[ToolCall]:
        try:
            parsed = json.loads(arguments)
            json.dumps(parsed, allow_nan=False, ensure_ascii=False).encode()
        except (ValueError, RecursionError):
            parsed = None
        if name and isinstance(name, str) and isinstance(parsed, dict):
            yield ToolCall(name, arguments)
        else:
            self.withheld = True


class Scanner:
    """Passes text on up to the first of some strings, holding back what may be the start of one."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = strings
        self.found: str | None = None
        self.held = ""  # once a string is found: all that follows it

    def push(self, text: str) -> str:
        text = self.held + text
        if self.found:
            self.held = text
            return ""
        # The string that ends first wins, as it would if the text came a character at a time.
        hits = [(at + len(s), at, s) for s in self._strings if (at := text.find(s)) >= 0]
        if hits:
            end, start, self.found = min(hits)
            self.held = text[end:]
            return text[:start]
        longest = max(map(len, self._strings), default=0)
        starts = range(max(len(text) - longest, 0), len(text))
        cut = next((at for at in starts if self._may_begin(text[at:])), len(text))
        self.held = text[cut:]
        return text[:cut]

    def _may_begin(self, text: str) -> bool:
        return any(string.startswith(text) for string in self._strings)

    def flush(self) -> str:
        text, self.held = self.held, ""
        return "" if self.found else text
