"""The demo model's calls: `<|tool_call|>[{"name": "tides", "arguments": {...}}]`.

The model often leaves the marker out, or writes `<tool_call>` in its place. That counts only where
it starts the answer or follows a call, and so is not a quotation.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any

from dsv41_stream.chat.parser import Parser, Stage
from dsv41_stream.sampling.schemas import Schema, Schemas, json_rule
from dsv41_stream.tokenizer import Tokenizer

from .base import TEXT_AFTER_BLOCK, Tool

CALLS = "<|tool_call|>"

_BLANKS = r"[ \n]{0,40}"
_LEAD = rf"{_BLANKS}(?:<tool_call>{_BLANKS})?"
_CLOSER = re.compile(r"\s*</tool_call>")
_UNMARKED = re.compile(
    rf"{_LEAD}(?:\[{_BLANKS})?\{{{_BLANKS}"
    rf'(?:"name": ?"(?P<name>[^"]*)",?|"arguments":(?: ?\{{)?){_BLANKS}"?'
)
# How an unmarked call may start, without its blanks.
_STARTS = [
    tag + bracket + key
    for tag in ("", "<tool_call>")
    for bracket in ("", "[")
    for key in ('{"name":"', '{"arguments":')
]


def calls_rules(marker: int, tools: Sequence[Tool], schemas: Schemas, lazy: bool) -> str:
    names_and_arguments: list[tuple[Schema, Schema]] = []
    if free := [schemas.count(tool.name) for tool in tools if tool.schema is None]:
        names_and_arguments.append(({"enum": free}, {}))
    for tool in tools:
        if tool.schema is not None:
            arguments = schemas.prepare(tool.schema, f"the tool {tool.name}")
            names_and_arguments.append(({"const": schemas.count(tool.name)}, arguments))

    def calls_with(*keys: str) -> list[str]:
        return [_call_rule(name, arguments, keys) for name, arguments in names_and_arguments]

    # After the marker the name comes first, so that the arguments can stream.
    lines = _alternatives("call", calls_with("name", "arguments"))
    lines.append(r"call_list: /[ \n]{0,40}\[[ \n]{0,40}/ call (COMMA call)* /[ \n]{0,40}\]/")
    lines.append(r"COMMA: /[ \n]{0,40},[ \n]{0,40}/")
    if not lazy:
        return "\n".join([f"calls: <[{marker}]> call_list", *lines])
    lines += _alternatives("any_call", ["call", *calls_with("arguments", "name")])
    lines.append(rf"unmarked: LEAD? any_call | LIST any_call (COMMA any_call)* /{_BLANKS}\]/")
    lines.append(rf"LEAD: /{_LEAD}/ & /(?s:.+)/")
    lines.append(rf"LIST: /{_LEAD}\[{_BLANKS}/")
    marked = rf"<[{marker}]> (call_list | /{_BLANKS}\[\]/ | /[ \n]{{1,40}}/? call)"
    return "\n".join([f"calls: ({marked} | unmarked) {TEXT_AFTER_BLOCK}", *lines])


def _alternatives(name: str, bodies: Sequence[str]) -> list[str]:
    lines = [f"{name}{i}: {body}" for i, body in enumerate(bodies)]
    return [*lines, f"{name}: {' | '.join(f'{name}{i}' for i in range(len(bodies)))}"]


def _call_rule(name: Schema, arguments: Schema, keys: Sequence[str]) -> str:
    arguments = arguments | {"type": "object"}
    definitions = arguments.pop("$defs", {})
    values: dict[str, Any] = {"name": name, "arguments": arguments}
    call = {
        "type": "object",
        "properties": {key: values[key] for key in keys},
        "required": list(keys),
        "additionalProperties": False,
        "$defs": definitions,
    }
    return json_rule(call)


class GraniteParser(Parser):
    def __init__(self, tokenizer: Tokenizer, names: Sequence[str], unmarked: bool) -> None:
        super().__init__(tokenizer)
        self._tokenizer = tokenizer
        self._markers = {tokenizer.marker(CALLS)}
        self._names = names
        self._unmarked = unmarked
        self._held: str | None = "" if unmarked else None  # text, while it may start a call
        self._after_call = False
        self._depth = 0  # of brackets, where a call's own braces are 1
        self._in_list = False
        self._in_string = False
        self._escaped = False
        self._outline = ""  # the call's JSON, with 0 in place of its arguments
        self._unsent: list[str] = []  # of its arguments

    def _on_marker(self, token: int) -> None:
        self._release()
        self.stage = Stage.CALLS
        self.block_opening = [token]

    def _on_text(self, text: str) -> None:
        if self.stage is Stage.CALLS:
            text = self._read_calls(text)
        if self._held is None:
            self._give(text)
        elif text:
            self._look_for_call(self._held + text)

    def _release(self) -> None:
        if self._held and not (self._after_call and self._held.isspace()):
            self._give(self._held)
        self._held = None

    def _look_for_call(self, text: str) -> None:
        if self._after_call and (closer := _CLOSER.match(text)):
            text = text[closer.end() :]
        self._held = text
        opening = _UNMARKED.fullmatch(text)
        if opening and opening["name"] in (None, *self._names):
            self._held = None
            self.stage = Stage.CALLS
            self.block_opening = self._tokenizer.encode(text, markers=False)
            self._read_calls(text)
        elif not self._may_start_call("".join(text.split())):
            self._release()

    def _may_start_call(self, dense: str) -> bool:
        if self._after_call and "</tool_call>".startswith(dense):
            return True
        for start in _STARTS:
            name = dense.removeprefix(start)
            is_name = name != dense and any(known.startswith(name) for known in self._names)
            if start.startswith(dense) or is_name:
                return True
        return False

    def _read_calls(self, text: str) -> str:
        """Returns what follows the block, once that has ended."""
        for index, character in enumerate(text):
            if self._depth or character == "{":
                self._read_call(character)
                ended = not self._depth and not self._in_list
            else:
                self._in_list |= character == "["
                ended = character == "]"
            if ended:
                self.stage = Stage.TEXT
                self._in_list = False
                self._after_call = True
                self._held = "" if self._unmarked else None
                return text[index + 1 :]
        self._send_arguments()
        return ""

    def _read_call(self, character: str) -> None:
        before = self._depth
        if self._in_string:
            self._in_string = self._escaped or character != '"'
            self._escaped = not self._escaped and character == "\\"
        else:
            self._in_string = character == '"'
            self._depth += (character in "{[") - (character in "}]")
        if max(before, self._depth) > 1:
            self._unsent.append(character)
        else:
            self._outline += character
        if (before, self._depth) == (1, 2):  # the arguments start
            self._outline += "0"
            self._begin_if_named(self._outline + "}")
        elif not self._depth:
            self._begin_if_named(self._outline)
            self._send_arguments()
            self._end_call()
            self._outline = ""

    def _begin_if_named(self, outline: str) -> None:
        name = json.loads(outline).get("name")
        if name is not None and not self._call:
            self._begin_call(name)

    def _send_arguments(self) -> None:
        if self._call:
            self._add_arguments("".join(self._unsent))
            self._unsent.clear()
