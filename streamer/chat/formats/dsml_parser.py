"""V4.1's output as reasoning, text and calls. Only the marker tokens are markup.

    reasoning</think>text

    <｜DSML｜ calls>
    <｜DSML｜ invoke name="tides">
    <｜DSML｜ parameter name="harbour" string="true">Brest</｜DSML｜ parameter>
    <｜DSML｜ parameter name="days" string="false">[1, 2]</｜DSML｜ parameter>
    </｜DSML｜ invoke>
    </｜DSML｜ calls>

`</think>` and `｜DSML｜` are one token each. All the rest is ordinary tokens.
"""

from __future__ import annotations

import json
import re

from dsv41_stream.chat.parser import Parser, Stage, unfinished_start
from dsv41_stream.tokenizer import Tokenizer

DSML = "｜DSML｜"
END_OF_REASONING = "</think>"

_BEFORE_MARKER = re.compile(r"\n{0,2}(</?)?\Z")
_TAG = re.compile(  # what follows a marker
    r" (?P<bare>calls|invoke|parameter)>"
    r'| invoke name="(?P<tool>.*?)">'
    r'| parameter name="(?P<key>.*?)" string="(?P<string>true|false)">',
    re.DOTALL,
)
_CLOSERS = (" calls>", " invoke>", " parameter>")
# A value ends at "</" and the marker. If the model leaves that marker out, the next one ends it.
_VALUE_ENDS = ("</parameter>\n</",)


class DsmlParser(Parser):
    def __init__(self, tokenizer: Tokenizer, stage: Stage, has_tools: bool) -> None:
        super().__init__(tokenizer)
        self.stage = stage
        self._end_of_reasoning = tokenizer.marker(END_OF_REASONING)
        self._markers = {self._end_of_reasoning}
        if has_tools:
            self._markers.add(tokenizer.marker(DSML))
        self._held = ""  # text that belongs to the markup if a marker follows
        self._wrote_text = False
        self._tag: str | None = None  # since the last marker, until the tag is whole
        self._tags = 0  # in this block
        self._parameters = 0  # in this call
        self._in_value = False
        self._value_is_string = False

    def _on_marker(self, token: int) -> None:
        if self.stage is Stage.CALLS:
            self._tag = ""
        elif token == self._end_of_reasoning:
            self._release()
            self.stage = Stage.TEXT
        elif self._opens_block():
            self.stage = Stage.CALLS
            self.block_opening = [token]
            self._held = ""
            self._tag = ""
            self._tags = 0
        elif self._held.endswith("</"):  # a closer with nothing to close
            self._give(self._held.removesuffix("</"))
            self._held = ""
            self._tag = ""
        else:
            self._on_text(DSML)

    def _opens_block(self) -> bool:
        """The system prompt shows real markers, so reasoning may quote one in mid-line."""
        starts_line = self._held.startswith("\n") or not self._wrote_text
        return self._held.endswith("<") and (starts_line or self.stage is Stage.TEXT)

    def _on_text(self, text: str) -> None:
        if self._tag is not None and self.stage is Stage.CALLS:
            text = self._read_tag(self._tag + text)
        elif self._tag is not None:
            text = self._skip_stray_closer(self._tag + text)
        if not text:
            return
        text = self._held + text
        if self.stage is not Stage.CALLS:
            markup = _BEFORE_MARKER.search(text)
            assert markup  # it matches the empty end
            self._held = markup[0]
            self._give(text[: markup.start()])
            self._wrote_text |= markup.start() > 0
        elif self._in_value:
            cut = unfinished_start(text, _VALUE_ENDS)
            self._held = text[cut:]
            self._add_value(text[:cut])

    def _release(self) -> None:
        if self.stage is not Stage.CALLS:
            self._give(self._held)
        self._held = ""
        self._tag = None

    def _skip_stray_closer(self, text: str) -> str:
        """Returns the text that is no part of one."""
        self._tag = None
        for closer in _CLOSERS:
            if text.startswith(closer):
                return text.removeprefix(closer)
            if closer.startswith(text):
                self._tag = text
                return ""
        return f"</{DSML}{text}"

    def _read_tag(self, text: str) -> str:
        """Returns what follows the tag, once that is whole."""
        tag = _TAG.match(text)
        if not tag:
            self._tag = text
            return ""
        self._tag = None
        self._tags += 1
        self._close_value(properly=tag["bare"] == "parameter")
        if tag["key"] is not None:
            self._open_value(tag["key"], tag["string"] == "true")
        elif tag["bare"] != "parameter":
            self._close_call()
        if tag["tool"] is not None:
            self._begin_call(tag["tool"])
            self._parameters = 0
        elif tag["bare"] == "calls" and self._tags > 1:
            self.stage = Stage.TEXT
        return text[tag.end() :]

    def _open_value(self, key: str, is_string: bool) -> None:
        before = ", " if self._parameters else "{"
        quote = '"' if is_string else ""
        self._add_arguments(f"{before}{json.dumps(key, ensure_ascii=False)}: {quote}")
        self._parameters += 1
        self._in_value = True
        self._value_is_string = is_string

    def _add_value(self, text: str) -> None:
        if self._value_is_string:
            text = json.dumps(text, ensure_ascii=False)[1:-1]  # escaped, without the quotes
        self._add_arguments(text)

    def _close_value(self, properly: bool) -> None:
        if self._in_value and properly:
            self._add_value(self._held.removesuffix("</"))
        if self._in_value and self._value_is_string:
            self._add_arguments('"')
        self._in_value = False
        self._held = ""

    def _close_call(self) -> None:
        self._add_arguments("}" if self._parameters else "{}")
        self._end_call()
