"""Grammar and parser of Granite's calls: `<|tool_call|>[{"name": ..., "arguments": ...}]`.

That special token opens a call where JSON follows it, outside code and quote marks. The model
often leaves it out, or writes `<tool_call>` in plain text. Such an "unmarked" call counts only at
the start of the answer or right after another call, where it cannot be a quotation.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Sequence

from dsv41_stream.chat.parser import Parser, Stage
from dsv41_stream.chat.quoting import Quoting
from dsv41_stream.grammar.context import CompileContext
from dsv41_stream.grammar.json_schema.compiler import Punctuation, SchemaCompiler
from dsv41_stream.grammar.json_schema.scalars import json_spellings
from dsv41_stream.grammar.lark import Lark, either
from dsv41_stream.tokenizer import Tokenizer

from .base import TEXT_AFTER_BLOCK, Tool

CALLS = "<|tool_call|>"

_WHITESPACE = r"[ \n]{0,40}"
_LEAD = rf"{_WHITESPACE}(?:<tool_call>{_WHITESPACE})?"
_CLOSER = re.compile(r"\s*</tool_call>")
_UNMARKED = re.compile(
    rf"{_LEAD}(?:\[{_WHITESPACE})?\{{{_WHITESPACE}"
    rf'(?:"name": ?"(?P<name>[^"]*)",?|"arguments":(?: ?\{{)?){_WHITESPACE}"?'
)
_AFTER_TOKEN = re.compile(
    rf'{_WHITESPACE}(?:\[\]|\[{_WHITESPACE}|(?:\[{_WHITESPACE})?\{{{_WHITESPACE}"?)'
)
# How an unmarked call may start, without whitespace.
_STARTS = [
    tag + bracket + key
    for tag in ("", "<tool_call>")
    for bracket in ("", "[")
    for key in ('{"name":"', '{"arguments":')
]


def calls_rules(
    calls_token: int, tools: Sequence[Tool], context: CompileContext, lazy: bool
) -> str:
    """See `Format.calls_rules`. `calls_token` is the id of `CALLS`."""
    lark = Lark()
    punctuation = Punctuation(lark)
    names_by_arguments: dict[str, list[str]] = {}
    any_object = SchemaCompiler(lark, context, {}, "").value([{"type": "object"}])
    for tool in tools:
        arguments = any_object
        if tool.schema is not None:
            compiler = SchemaCompiler(lark, context, tool.schema, tool.where)
            objects = [rule for rule in map(compiler.object, tool.shapes(compiler)) if rule]
            arguments = lark.rule(either(objects)) if objects else None
        if not arguments:
            raise tool.unusable()
        names = names_by_arguments.setdefault(arguments, [])
        names.append(json_spellings(context.count(tool.name)))

    name_first, name_last = [], []
    for arguments, names in names_by_arguments.items():
        name_part = rf'"\"name\"" {punctuation.colon} {lark.terminal(either(names))}'
        arguments_part = rf'"\"arguments\"" {punctuation.colon} {arguments}'
        name_first.append(f"{name_part} {punctuation.comma} {arguments_part}")
        name_last.append(f"{arguments_part} {punctuation.comma} {name_part}")

    # After the special token the name comes first, so that the arguments can stream.
    lark.define(
        "call", f"{punctuation.open_object} {either(name_first)} {punctuation.close_object}"
    )
    lark.define("COMMA", f"/{_WHITESPACE},{_WHITESPACE}/")
    lark.define("OPEN", rf"/{_WHITESPACE}\[{_WHITESPACE}/")
    lark.define("CLOSE", rf"/{_WHITESPACE}\]/")
    lark.define("call_list", "OPEN call (COMMA call)* CLOSE")
    if not lazy:
        lark.define("calls", f"<[{calls_token}]> call_list")
        return lark.text()
    lark.define(
        "any_call",
        f"call | {punctuation.open_object} {either(name_last)} {punctuation.close_object}",
    )
    lark.define("unmarked", "LEAD? any_call | LIST any_call (COMMA any_call)* CLOSE")
    lark.define("LEAD", f"/{_LEAD}/ & /(?s:.+)/")
    lark.define("LIST", rf"/{_LEAD}\[{_WHITESPACE}/")
    marked = rf"<[{calls_token}]> (call_list | /{_WHITESPACE}\[\]/ | /[ \n]{{1,40}}/? call)"
    lark.define("calls", f"({marked} | unmarked) {TEXT_AFTER_BLOCK}")
    return lark.text()


class GraniteParser(Parser):
    """With no `names`, calls are switched off: if the model writes one anyway, it is dropped."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        names: Sequence[str],
        unwrap: Collection[str],
        enforced: bool,
        prefix: str,
    ) -> None:
        """`enforced`: a grammar constrains the whole answer. `prefix`: the text it continues."""
        super().__init__(tokenizer, unwrap)
        self._tokenizer = tokenizer
        self._calls_token = tokenizer.special_token(CALLS)
        self._special_tokens = {self._calls_token}
        self._names = names
        self._enforced = enforced
        self._unmarked = not (enforced or prefix)
        self._quoting = Quoting()
        self._quoting.add(prefix)
        self._held: str | None = "" if self._unmarked else None  # text that may start a call
        self._after_token: str | None = None  # whitespace since `CALLS`, until more follows
        self._after_call = False
        self._depth = 0  # of brackets, where a call's own braces are 1
        self._in_list = False
        self._in_string = False
        self._escaped = False
        self._outline = ""  # the call's JSON, with 0 in place of its arguments
        self._unsent: list[str] = []  # of its arguments

    @property
    def call_pending(self) -> bool:
        return self._after_token is not None and self._quoting.last != " "

    def _emit(self, text: str) -> None:
        self._quoting.add(text)
        super()._emit(text)

    def _on_special_token(self, token: int) -> None:
        if self.stage is Stage.CALLS:  # of a call that is being dropped
            return
        self._flush_held()
        if self._enforced:
            self._open_block([token], "")
        elif self._quoting.active:
            self._emit(CALLS)
        else:
            self._after_token = ""

    def _on_text(self, text: str) -> None:
        if self._after_token is not None:
            self._look_past_token(self._after_token + text)
            return
        if self.stage is Stage.CALLS:
            text = self._read_calls(text)
        if self._held is None:
            self._emit(text)
        elif text:
            self._look_for_call(self._held + text)

    def _flush_held(self) -> None:
        if self._after_token is not None and not self.call_pending:
            self._emit(CALLS + self._after_token)
        if self._held and not (self._after_call and self._held.isspace()):
            self._emit(self._held)
        self._held = None
        self._after_token = None

    def _open_block(self, tokens: list[int], text: str) -> None:
        self._held = None
        self.stage = Stage.CALLS
        self.block_opening = tokens + self._tokenizer.encode(text, special=False)
        self._read_calls(text)

    def _look_past_token(self, text: str) -> None:
        self._after_token = None
        if re.fullmatch(_WHITESPACE, text):
            self._after_token = text
        elif _AFTER_TOKEN.fullmatch(text) or (not self._names and text.lstrip()[:1] in "[{"):
            self._open_block([self._calls_token], text)
        else:
            self._emit(CALLS + text)

    def _look_for_call(self, text: str) -> None:
        if self._after_call and (closer := _CLOSER.match(text)):
            text = text[closer.end() :]
        self._held = text
        compact = "".join(text.split())
        if self._names:
            opening = _UNMARKED.fullmatch(text)
            opens = bool(opening and opening["name"] in (None, *self._names))
        else:  # JSON with no tag may be what was asked for
            opens = compact.startswith(("<tool_call>{", "<tool_call>["))
        if opens:
            self._open_block([], text)
        elif not self._may_start_call(compact):
            self._flush_held()

    def _may_start_call(self, compact: str) -> bool:
        if self._after_call and "</tool_call>".startswith(compact):
            return True
        for start in _STARTS:
            name = compact.removeprefix(start)
            is_name = name != compact and any(known.startswith(name) for known in self._names)
            if start.startswith(compact) or is_name:
                return True
        return False

    def _read_calls(self, text: str) -> str:
        """Parse more of the block. Once it has ended, return the text that follows it."""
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
        name = json.loads(outline).get("name") if self._names else None
        if name is not None and not self._call:
            self._begin_call(name)

    def _send_arguments(self) -> None:
        if self._call:
            self._add_arguments("".join(self._unsent))
        if self._call or not self._names:
            self._unsent.clear()
