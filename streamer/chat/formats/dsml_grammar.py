"""The Lark grammar of a tool-call block in DSML. `dsml_parser` shows such a block.

The lexer is greedy and stops only at a special token. So a value's terminal includes the "<" or
"</" that stands before the next DSML token.
"""

from __future__ import annotations

from collections.abc import Sequence

from dsv41_stream.grammar.any_order import Member
from dsv41_stream.grammar.context import CompileContext
from dsv41_stream.grammar.json_schema.cases import AllOf, ObjectShape
from dsv41_stream.grammar.json_schema.compiler import SchemaCompiler
from dsv41_stream.grammar.lark import Lark, either, literal

from .base import TEXT_AFTER_BLOCK, Tool
from .dsml_tags import Tags

_TERMINALS = {
    "OPEN": r"/\n{0,2}</",
    "CLOSE": r"/\n{0,2}<\//",
    "KEY": r'/[^"\x00-\x1f]{0,128}/',
    "ANY_TEXT": "/(?s:.*)/",
    "SOME_TEXT": "/(?s:.+)/",
}


def dsml_rules(
    dsml: int, tags: Tags, tools: Sequence[Tool], context: CompileContext, lazy: bool
) -> str:
    """See `Format.calls_rules`. `dsml` is the id of the DSML token."""
    return _Builder(f"<[{dsml}]>", tags, context).build(tools, lazy)


class _Builder:
    def __init__(self, dsml: str, tags: Tags, context: CompileContext) -> None:
        self._dsml = dsml
        self._tags = tags
        self._context = context
        self._lark = Lark()
        for name, body in _TERMINALS.items():
            self._lark.define(name, body)

    def build(self, tools: Sequence[Tool], lazy: bool) -> str:
        lark, dsml = self._lark, self._dsml
        block = literal(f"{self._tags.block}>")
        end_block = f"{block} {TEXT_AFTER_BLOCK if lazy else ''}"
        between = f"OPEN {dsml} invoke | CLOSE {dsml} {end_block}"
        after_call = f'"{self._tags.invoke}>" between'
        anything = SchemaCompiler(lark, self._context, {}, "")
        [any_object] = anything.cases.object_shapes([])
        free_call = f"{self._parameters(anything, any_object)} {after_call}"
        if lazy:  # the model may leave out the block's own tags, or a call's closer
            lark.define("calls", f"OPEN {dsml} ({block} ({between}) | invoke)")
            lark.define("between", rf"{between} | /\n{{1,2}}/?")
            parameter = self._parameter(anything, "KEY", [])
            assert parameter
            unclosed = f"invoke | {parameter.last} {end_block}"
            free_call += f" | OPEN {dsml} ({parameter.more})* ({unclosed})"
            free_call += f" | CLOSE {dsml} {end_block}"
        else:
            lark.define("calls", f"OPEN {dsml} {block} OPEN {dsml} invoke")
            lark.define("between", between)

        calls = []
        for tool in tools:
            name = self._context.count(literal(f'{tool.name}">'))
            if tool.schema is None:
                calls.append(f"{name} {lark.rule(free_call)}")
                continue
            compiler = SchemaCompiler(lark, self._context, tool.schema, tool.where)
            choices = [self._parameters(compiler, shape) for shape in tool.shapes(compiler)]
            if not any(choices):
                raise tool.unusable()
            calls.append(f"{name} {either([c for c in choices if c])} {after_call}")
        lark.define("invoke", rf'"{self._tags.invoke} name=\"" {either(calls)}')
        return lark.text()

    def _parameters(self, compiler: SchemaCompiler, shape: ObjectShape) -> str | None:
        """Lark from the end of a call's opening tag to the DSML token of its closing tag."""
        listed = {
            key: self._parameter(compiler, literal(key), schemas)
            for key, schemas in shape.properties.items()
        }
        extras = [
            self._parameter(compiler, compiler.raw_extra_key(shape, extra, "KEY"), extra.schemas)
            for extra in shape.extras
        ]
        members = compiler.members(shape, listed, extras)
        choices = [f"OPEN {self._dsml} {members}"] if members else []
        choices += [f"CLOSE {self._dsml}"] if shape.may_be_empty else []
        return either(choices) if choices else None

    def _parameter(self, compiler: SchemaCompiler, key: str, schemas: AllOf) -> Member | None:
        """Lark from a parameter's first DSML token to the next tag's. None if nothing is valid."""
        value = compiler.value(schemas)
        if not value:
            return None
        strings = compiler.scalars.raw_strings(schemas)
        head = self._lark.terminal(rf'"{self._tags.parameter} name=\"" {key} "\" string=\""')
        more = self._value(strings, value, "OPEN", "<")
        last = self._value(strings, value, "CLOSE", "</")
        return Member(head, more, last)

    def _value(self, strings: list[str], value: str, next_tag: str, bracket: str) -> str:
        """`next_tag` is the terminal that starts the next tag, and `bracket` is how it ends."""
        lark = self._lark
        closer = f'{self._dsml} "{self._tags.parameter}>" {next_tag}'
        on_next_line = literal(f"\n{bracket}")  # where the model leaves the closer out
        choices = [rf'"false\">" {value} ("</" {closer} | {on_next_line})']
        as_text = []
        for body in strings:
            text = lark.terminal(body) if body else "ANY_TEXT"
            unclosed = on_next_line if body else literal(bracket)
            as_text.append(lark.terminal(f'{text} "</"') + f" {closer}")
            as_text.append(lark.terminal(f"{text} {unclosed}"))
        if "" in strings:
            # Never matches, since SOME_TEXT takes the "x". But it tells llguidance at once
            # that all text is allowed, which makes the mask after a "<" 30 times faster.
            as_text.append('SOME_TEXT "x"')
        if as_text:
            choices.append(rf'"true\">" {either(as_text)}')
        return lark.rule(f"{either(choices)} {self._dsml}")
