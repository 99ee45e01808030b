"""Shows text as it is generated: unchanged in a pipe, and broken between words on a terminal."""

from __future__ import annotations

import os
import re
import sys
from typing import TextIO

from dsv41_stream import Event, Reasoning, Text

DIM = "\x1b[2m"
RESET = "\x1b[0m"
FENCE = "```"
TAB_STOP = 8

_CONTROL = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f]"
)  # escape sequences could control the terminal


class Display:
    """Prints an answer to `output`, and its reasoning to `errors` to keep it out of pipes."""

    def __init__(self, output: TextIO, errors: TextIO) -> None:
        self._answer = Writer(output)
        self._reasoning = Writer(errors, DIM)
        self._errors = errors
        self._is_reasoning = False

    def show(self, event: Event) -> None:
        if isinstance(event, Reasoning):
            self._is_reasoning = True
            self._reasoning.write(event.text)
        elif isinstance(event, Text):
            self._end_reasoning()
            self._answer.write(event.text)

    def close(self) -> None:
        self._end_reasoning()
        self._answer.close()

    def _end_reasoning(self) -> None:
        if self._is_reasoning:
            self._is_reasoning = False
            self._reasoning.close()
            print(file=self._errors, flush=True)


def say(text: str) -> None:
    """Print a notice on stderr, wrapped to the terminal."""
    writer = Writer(sys.stderr)
    writer.write(text + "\n")


class Writer:
    """Writes streamed text. On a terminal it wraps words and drops control characters."""

    def __init__(self, stream: TextIO, style: str = "") -> None:
        self._stream = stream
        self._style = style
        self._wrapper = WordWrapper() if stream.isatty() else None

    def write(self, text: str) -> None:
        if self._wrapper:
            columns = os.get_terminal_size(self._stream.fileno()).columns or 80
            text = self._wrapper.push(_CONTROL.sub("", text), columns)
            if self._style:
                text = self._style + text + RESET
        print(text, end="", file=self._stream, flush=True)

    def close(self) -> None:
        """On a terminal, show the last word and end its line."""
        if self._wrapper and self._wrapper.in_line:
            self.write("\n")


class WordWrapper:
    """Wraps streamed text between words. Fenced code is not wrapped, so that it can be copied."""

    def __init__(self) -> None:
        from wcwidth import wcwidth

        self._width_of = wcwidth
        self._column = 0  # of the cursor
        self._gap = ""  # white space between the cursor and the word
        self._word = ""
        self._word_width = 0
        self._line_start = ""  # its first three characters after the indent
        self._in_code = False

    @property
    def in_line(self) -> bool:
        return bool(self._column or self._word)

    def push(self, text: str, columns: int) -> str:
        """Add text, and return the part that can be shown now. An unfinished word is held back."""
        return "".join(self._push_character(character, columns) for character in text)

    def _push_character(self, character: str, columns: int) -> str:
        if character == "\n":
            shown = self._release(columns) + "\n"
            if self._line_start == FENCE:
                self._in_code = not self._in_code
            self._column = 0
            self._gap = ""
            self._line_start = ""
            return shown
        if len(self._line_start) < len(FENCE):
            self._line_start = (self._line_start + character).lstrip()
        if self._in_code:
            self._column += 1
            return character
        if character in " \t":
            shown = self._release(columns)
            self._gap += character
            return shown
        width = max(self._width_of(character), 0)
        self._word += character
        self._word_width += width
        if width == 2 or self._word_width >= columns:  # Chinese and Japanese have no spaces
            return self._release(columns)
        return ""

    def _release(self, columns: int) -> str:
        """Return the held word, after a line break if it does not fit."""
        if not self._word:
            return ""
        start = len((" " * self._column + self._gap).expandtabs(TAB_STOP))
        lead = self._gap
        if self._column and start + self._word_width > columns:
            start = 0
            lead = "\n"
        shown = lead + self._word
        self._column = start + self._word_width
        self._gap = ""
        self._word = ""
        self._word_width = 0
        return shown
