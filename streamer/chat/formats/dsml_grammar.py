"""The grammar of a calls block in DSML. `dsml_parser` shows such a block.

The lexer is greedy and stops only at a marker, so a value's terminal takes the "<" or "</" that
stands before the next marker.
"""

from __future__ import annotations

from collections.abc import Sequence

from dsv41_stream.grammar.context import Schemas
from dsv41_stream.grammar.json_schema.compiler import JsonGrammar, ObjectShape, Parts
from dsv41_stream.grammar.lark import Item, Lark, either, literal

from .base import TEXT_AFTER_BLOCK, Tool

_TERMINALS = {
    "OPEN": r"/\n{0,2}</",
    "CLOSE": r"/\n{0,2}<\//",
    "KEY": r'/[^"\x00-\x1f]{0,128}/',
    "ANY_TEXT": "/(?s:.*)/",
    "SOME_TEXT": "/(?s:.+)/",
}


def dsml_rules(marker: int, tools: Sequence[Tool], schemas: Schemas, lazy: bool) -> str:
    return _Builder(f"<[{marker}]>", schemas).build(tools, lazy)


class _Builder:
    def __init__(self, marker: str, schemas: Schemas) -> None:
        self._marker = marker
        self._schemas = schemas
        self._lark = Lark()
        for name, body in _TERMINALS.items():
            self._lark.define(name, body)

    def build(self, tools: Sequence[Tool], lazy: bool) -> str:
        lark, marker = self._lark, self._marker
        end_block = f'" calls>" {TEXT_AFTER_BLOCK if lazy else ""}'
        between = f"OPEN {marker} invoke | CLOSE {marker} {end_block}"
        after_call = '" invoke>" between'
        anything = JsonGrammar(lark, self._schemas, {}, "")
        [any_object] = anything.object_shapes([])
        free_call = f"{self._parameters(anything, any_object)} {after_call}"
        if lazy:  # the model may leave out the block's own tags, or a call's closer
            lark.define("calls", f'OPEN {marker} (" calls>" ({between}) | invoke)')
            lark.define("between", rf"{between} | /\n{{1,2}}/?")
            parameter = self._parameter(anything, "KEY", [])
            assert parameter
            unclosed = f"invoke | {parameter.last} {end_block}"
            free_call += f" | OPEN {marker} ({parameter.more})* ({unclosed})"
            free_call += f" | CLOSE {marker} {end_block}"
        else:
            lark.define("calls", f'OPEN {marker} " calls>" OPEN {marker} invoke')
            lark.define("between", between)

        calls = []
        for tool in tools:
            name = self._schemas.count(literal(f'{tool.name}">'))
            if tool.schema is None:
                calls.append(f"{name} {lark.rule(free_call)}")
                continue
            grammar = JsonGrammar(lark, self._schemas, tool.schema, tool.where)
            choices = [self._parameters(grammar, shape) for shape in tool.shapes(grammar)]
            if not any(choices):
                raise tool.unusable()
            calls.append(f"{name} {either([c for c in choices if c])} {after_call}")
        lark.define("invoke", rf'" invoke name=\"" {either(calls)}')
        return lark.text()

    def _parameters(self, grammar: JsonGrammar, shape: ObjectShape) -> str | None:
        """Lark from the end of a call's opening tag to the marker of its closing one."""
        listed = {
            key: self._parameter(grammar, literal(key), parts)
            for key, parts in shape.properties.items()
        }
        others = [
            self._parameter(grammar, grammar.other_key(shape, kind, "KEY"), kind.parts)
            for kind in shape.others
        ]
        members = grammar.members(shape, listed, [other for other in others if other])
        choices = [f"OPEN {self._marker} {members}"] if members else []
        choices += [f"CLOSE {self._marker}"] if shape.may_be_empty else []
        return either(choices) if choices else None

    def _parameter(self, grammar: JsonGrammar, key: str, parts: Parts) -> Item | None:
        """From after its first marker to the next tag's marker. None if no value is valid."""
        value = grammar.value(parts)
        if not value:
            return None
        strings = grammar.raw_strings(parts)
        head = self._lark.terminal(rf'" parameter name=\"" {key} "\" string=\""')
        more = self._value(strings, value, "OPEN", "<")
        last = self._value(strings, value, "CLOSE", "</")
        return Item(head, more, last)

    def _value(self, strings: list[str], value: str, next_tag: str, bracket: str) -> str:
        """`next_tag` is the terminal that starts the next tag, and `bracket` is how it ends."""
        lark = self._lark
        closer = f'{self._marker} " parameter>" {next_tag}'
        on_next_line = literal(f"\n{bracket}")  # where the model leaves the closer out
        choices = [rf'"false\">" {value} ("</" {closer} | {on_next_line})']
        as_text = []
        for body in strings:
            text = lark.terminal(body) if body else "ANY_TEXT"
            unclosed = on_next_line if body else literal(bracket)
            as_text.append(lark.terminal(f'{text} "</"') + f" {closer}")
            as_text.append(lark.terminal(f"{text} {unclosed}"))
        if "" in strings:
            # Never matches, since SOME_TEXT takes the "x". But it shows llguidance at a glance
            # that all text is allowed, which makes the mask after a "<" 30 times faster.
            as_text.append('SOME_TEXT "x"')
        if as_text:
            choices.append(rf'"true\">" {either(as_text)}')
        return lark.rule(f"{either(choices)} {self._marker}")
