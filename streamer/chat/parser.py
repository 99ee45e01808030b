"""The base class of the parsers that turn generated tokens into text, reasoning and tool calls.

A parser need not validate a tool-call block: `Constraint` masks the tokens that would break it.
"""

from __future__ import annotations

import enum
import io
import json
import re
from collections.abc import Collection, Sequence

from dsv41_stream.common.json_data import well_formed
from dsv41_stream.tokenizer import Tokenizer

from .events import Piece, Reasoning, Text, ToolCall, ToolCallDelta, new_call_id

WRAPPER = "arguments"  # models sometimes put all their parameters inside one of this name
_WRAPPED = f'{{"{WRAPPER}"'
_LONGEST_START = 256  # characters of arguments, after which their first key is known
_WHITESPACE = re.compile(r"\s+")


class Stage(enum.Enum):
    REASONING = enum.auto()
    TEXT = enum.auto()
    CALLS = enum.auto()  # inside a tool-call block


class Parser:
    """Treats every token as text. Subclasses find reasoning and tool calls."""

    def __init__(self, tokenizer: Tokenizer, unwrap: Collection[str] = ()) -> None:
        """`unwrap` names the tools that have no parameter called `WRAPPER`."""
        self.stage = Stage.TEXT
        self.block_opening: list[int] = []  # the tokens that opened the current tool-call block
        self._special_tokens: set[int] = set()  # the tokens that go to `_on_special_token`
        self._decoder = tokenizer.stream()
        self._pieces: list[Piece] = []
        self._call: ToolCallDelta | None = None  # the first delta of the call being written
        self._arguments = io.StringIO()
        self._unwrap = unwrap
        self._may_be_wrapped = False  # while this is true, the arguments are held back

    @property
    def call_pending(self) -> bool:
        """Whether the text ends in what looks like the start of a call."""
        return False

    @property
    def drafted_call(self) -> list[int] | None:
        """If the reasoning so far ends in a complete tool-call block, the tokens of that block."""
        return None

    def push(self, token: int) -> list[Piece]:
        """Parse one token, and return the events that it completes."""
        self._pieces = []
        if token in self._special_tokens:
            self._on_text(self._decoder.flush())
            self._on_special_token(token)
        else:
            self._on_text(self._decoder.push(token))
        return self._pieces

    def end(self) -> list[Piece]:
        """Handle the end-of-sequence token, which turns a `drafted_call` into a real call."""
        return []

    def finish(self) -> list[Piece]:
        """Return the text that was held back. A call that was cut short is dropped."""
        self._pieces = []
        self._on_text(self._decoder.flush())
        self._flush_held()
        return self._pieces

    def _on_text(self, text: str) -> None:
        self._emit(text)

    def _on_special_token(self, token: int) -> None:
        raise NotImplementedError

    def _flush_held(self) -> None:
        """Emit the text that was held back because markup might have followed."""

    def _emit(self, text: str) -> None:
        if text:
            self._pieces.append(Reasoning(text) if self.stage is Stage.REASONING else Text(text))

    def _begin_call(self, name: str) -> None:
        self._call = ToolCallDelta(new_call_id(), name, "")
        self._arguments = io.StringIO()
        self._may_be_wrapped = name in self._unwrap
        self._pieces.append(self._call)

    def _add_arguments(self, text: str) -> None:
        if not (self._call and text):
            return
        known_wrapped = self._may_be_wrapped and self._arguments.tell() > _LONGEST_START
        self._arguments.write(text)
        if self._may_be_wrapped and not known_wrapped:
            text = self._arguments.getvalue()
            self._may_be_wrapped = _WRAPPED.startswith(_WHITESPACE.sub("", text)[: len(_WRAPPED)])
        if not self._may_be_wrapped:
            self._pieces.append(ToolCallDelta(self._call.id, self._call.name, text))

    def _end_call(self) -> None:
        if self._call:
            arguments = self._arguments.getvalue()
            if self._may_be_wrapped:
                arguments = _unwrapped(arguments)
                self._pieces.append(ToolCallDelta(self._call.id, self._call.name, arguments))
            self._pieces.append(ToolCall(self._call.name, arguments, self._call.id))
        self._call = None


def _unwrapped(arguments: str) -> str:
    """The object inside `{"arguments": ...}`, where it may also be a string of JSON."""
    try:
        outer = json.loads(arguments)
        inner = outer.get(WRAPPER) if len(outer) == 1 else None
        inner = json.loads(inner) if isinstance(inner, str) else inner
        if isinstance(inner, dict):
            return well_formed(json.dumps(inner, ensure_ascii=False, allow_nan=False))
    except (ValueError, RecursionError):
        pass
    return arguments


def unfinished_start(text: str, strings: Sequence[str]) -> int:
    """The index of the longest suffix of `text` that is a prefix of one of `strings`."""
    longest = max(map(len, strings), default=0)
    for start in range(max(len(text) - longest, 0), len(text)):
        if any(string.startswith(text[start:]) for string in strings):
            return start
    return len(text)


class StopScanner:
    """Streams text up to the first stop string, holding back what may be the start of one."""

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
        cut = unfinished_start(text, self._strings)
        self.held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        text = self.held
        self.held = ""
        return "" if self.found else text
