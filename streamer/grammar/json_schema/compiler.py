"""Compiles a normalized schema to Lark rules that allow all of its valid values.

llguidance's own `%json` fixes the order of an object's properties, lets a number run on for ever,
and refuses some recursive schemas. So it is used only for single strings and for `multipleOf`.

Where a grammar cannot express a keyword, the rules allow more, never less. `validation` then
checks the finished value.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from dsv41_stream.grammar.any_order import MAX_EARLY, MAX_TRACKED, Member, any_order, can_count
from dsv41_stream.grammar.context import CompileContext
from dsv41_stream.grammar.errors import BadGrammar
from dsv41_stream.grammar.lark import Lark, either, literal, repeat

from .cases import AllOf, Case, Cases, ExtraProperties, ObjectShape, allowed_types, schema_of_value
from .normalize import Schema
from .scalars import Scalars, json_spellings

_MAX_RECURSION = 32  # deeper values are compiled later, from a queue
_WHITESPACE = r"[ \n\r\t]{0,64}"  # bounded, or a model can write it for ever
_UNESCAPED_KEY = r'/[^"\\\x00-\x1f]*/'
_NEEDS_ESCAPE = r'["\\\x00-\x1f]'
# No \u escape of printable ASCII, which would be a second spelling of a listed key.
_KEY = (
    r'/"([^"\\\x00-\x1f]|\\["\\bfnrt]'
    r"|\\u(00[0189a-fA-F][0-9a-fA-F]|007[fF]|0[1-9a-fA-F][0-9a-fA-F]{2}|[1-9a-fA-F][0-9a-fA-F]{3})"
    r')*"/'
)


class Punctuation:
    """JSON's terminals, each with the whitespace that may stand beside it."""

    def __init__(self, lark: Lark) -> None:
        self.comma = lark.terminal(f"/{_WHITESPACE},{_WHITESPACE}/")
        self.colon = lark.terminal(f"/{_WHITESPACE}:{_WHITESPACE}/")
        self.open_object = lark.terminal(rf"/\{{{_WHITESPACE}/")
        self.close_object = lark.terminal(rf"/{_WHITESPACE}\}}/")
        self.open_array = lark.terminal(rf"/\[{_WHITESPACE}/")
        self.close_array = lark.terminal(rf"/{_WHITESPACE}\]/")


class SchemaCompiler:
    """Adds the rules for the schema `root` to `lark`. `where` names that schema in notices.

    A method that returns None has found that no value is valid.
    """

    def __init__(
        self, lark: Lark, context: CompileContext, root: Schema, where: str, in_prompt: bool = True
    ) -> None:
        self.root = root
        self.cases = Cases(root, context, where)
        self.scalars = Scalars(lark, self.cases)
        self._lark = lark
        # A model that does not see the schema would invent keys and never find the required ones.
        self._max_early = MAX_EARLY if in_prompt else 0
        self._json = Punctuation(lark)
        self._rules: dict[frozenset[int], str | None] = {}  # by the ids of the subschemas
        self._keep_alive: list[AllOf] = []  # so that those ids are not reused
        self._referenced: set[str | None] = set()  # rules that a recursive $ref may have used
        self._queue: list[tuple[str, AllOf]] = []
        self._depth = 0

    def value(self, schemas: AllOf) -> str | None:
        """The rule for the JSON values that match all of `schemas`."""
        schemas = [schema for schema in schemas if schema is not True and schema != {}]
        key = frozenset(map(id, schemas))
        if key in self._rules:
            self._referenced.add(self._rules[key])
            return self._rules[key]
        self._keep_alive.append(schemas)
        name = self._rules[key] = self._lark.new_name()
        if self._depth >= _MAX_RECURSION:
            self._queue.append((name, schemas))
            return name
        body = self._body(schemas)
        if name in self._referenced:
            self._lark.define(name, body or _matches_nothing(name))
            self._rules[key] = name if body else None
        else:
            self._rules[key] = body and self._lark.rule(body)
        while self._queue and not self._depth:
            name, schemas = self._queue.pop()
            self._lark.define(name, self._body(schemas) or _matches_nothing(name))
        return self._rules[key]

    def object(self, shape: ObjectShape) -> str | None:
        """Lark for the JSON objects of this shape."""
        json = self._json

        def member(key: str, schemas: AllOf) -> Member | None:
            if not (value := self.value(schemas)):
                return None
            more = self._lark.rule(f"{json.colon} {value} {json.comma}")
            last = self._lark.rule(f"{json.colon} {value} {json.close_object}")
            return Member(key, more, last)

        listed = {
            key: member(self._lark.terminal(json_spellings(key)), schemas)
            for key, schemas in shape.properties.items()
        }
        extras = [member(self._extra_key(shape, extra), extra.schemas) for extra in shape.extras]
        members = self.members(shape, listed, extras)
        choices = [members] if members else []
        choices += [json.close_object] if shape.may_be_empty else []
        return f"{json.open_object} {either(choices)}" if choices else None

    def members(
        self, shape: ObjectShape, listed: dict[str, Member | None], extras: list[Member | None]
    ) -> str | None:
        """The rule for one or more properties in any order. A None member has no valid value."""
        members = {key: member for key, member in listed.items() if member}
        repeatable = [member for member in extras if member]
        if not shape.required <= members.keys():
            return None
        if len(shape.required) > MAX_TRACKED:
            self.cases.leave_to_validator("required")
        least, most = shape.min_properties, shape.max_properties
        is_counted = least > max(len(shape.required), 1) or most is not None
        if is_counted and not can_count(len(members), bool(repeatable)):
            self.cases.leave_to_validator("minProperties or maxProperties")
        required = [member for key, member in members.items() if key in shape.required]
        optional = [member for key, member in members.items() if key not in shape.required]
        return any_order(self._lark, required, optional, repeatable, least, most, self._max_early)

    def raw_extra_key(self, shape: ObjectShape, extra: ExtraProperties, any_key: str) -> str:
        """A terminal for the keys of `extra` without quotes, among those that `any_key` allows."""
        conditions = [any_key]
        if extra.pattern is None:
            patterns = [other.pattern for other in shape.extras if other.pattern is not None]
            conditions += [
                f"~{regex}" for regex in map(self.scalars.raw_pattern, patterns) if regex
            ]
        elif regex := self.scalars.raw_pattern(extra.pattern):
            conditions.append(regex)
        if shape.properties:
            conditions.append(f"~{either([literal(key) for key in shape.properties])}")
        return self._lark.terminal(" & ".join(conditions))

    def _extra_key(self, shape: ObjectShape, extra: ExtraProperties) -> str:
        """Lark for the keys of `extra` as JSON strings."""
        lark = self._lark
        unlisted = _KEY
        if shape.properties:
            unlisted += f" & ~{either([json_spellings(key) for key in shape.properties])}"
        if len(shape.extras) == 1:
            return lark.terminal(unlisted)
        # A pattern applies to the decoded key, so keys with escapes need a rule of their own.
        plain = lark.terminal(rf'"\"" {self.raw_extra_key(shape, extra, _UNESCAPED_KEY)} "\""')
        escaped: str | None = lark.terminal(rf"{unlisted} & /[^\\]*\\.*/")
        if extra.pattern is not None and self.scalars.raw_pattern(extra.pattern):
            patterns = [{"pattern": extra.pattern}, {"pattern": _NEEDS_ESCAPE}]
            with contextlib.suppress(BadGrammar):
                escaped = self.scalars.delegate({"type": "string", "allOf": patterns})
        return lark.rule(f"{plain} | {escaped}") if escaped else plain

    def _body(self, schemas: AllOf) -> str | None:
        self._depth += 1
        choices: dict[str | None, None] = {}
        for case in self.cases.expand(schemas):
            values = self.cases.enum_values(case)
            choices |= dict.fromkeys(self._by_type(case) if values is None else self._enum(values))
        self._depth -= 1
        return " | ".join(choice for choice in choices if choice) or None

    def _by_type(self, case: Case) -> Iterator[str | None]:
        types = allowed_types(case)
        if "null" in types:
            yield '"null"'
        if "boolean" in types:
            yield self._lark.terminal('"true" | "false"')
        if "integer" in types:
            yield self.scalars.number(case, integer="number" not in types)
        if "string" in types:
            yield self.scalars.string(case)
        if "array" in types:
            yield self._array(case)
        if "object" in types:
            yield self.object(self.cases.object_shape(case))

    def _enum(self, values: list[Any]) -> Iterator[str | None]:
        if scalars := [value for value in values if not isinstance(value, dict | list)]:
            yield self._lark.terminal(" | ".join(map(json_spellings, scalars)))
        for value in values:
            if isinstance(value, dict | list):
                yield self.value([schema_of_value(value)])

    def _array(self, case: Case) -> str | None:
        json = self._json
        least, most = self.cases.counts(case, "Items")
        prefix: list[str] = []  # the rules for `prefixItems`
        for index in range(max((len(s.get("prefixItems", ())) for s in case), default=0)):
            if index == most or not (rule := self.value([_item_schema(s, index) for s in case])):
                most = index
                break
            prefix.append(rule)
        rest = None
        if most is None or most > len(prefix):
            rest = self.value([schema.get("items", True) for schema in case])
        if rest is None:
            most = len(prefix)
        elif not prefix:
            prefix = [rest]
        if most is not None and least > most:
            return None

        tail = json.close_array
        if rest and most != len(prefix):
            count = repeat(max(least - len(prefix), 0), most and most - len(prefix))
            tail = f"{self._lark.rule(f'{json.comma} {rest}')}{count} {tail}"
        for index in reversed(range(len(prefix))):
            choices = [f"{json.comma if index else ''} {prefix[index]} {tail}"]
            choices += [json.close_array] if index >= least else []
            tail = self._lark.rule(" | ".join(choices))
        return f"{json.open_array} {tail}"


def _matches_nothing(name: str) -> str:
    """A body for the rule `name` that recurses without end, so that no text matches it."""
    return f'{name} "!"'


def _item_schema(schema: Schema, index: int) -> Schema | bool:
    prefix = schema.get("prefixItems", ())
    item: Schema | bool = prefix[index] if index < len(prefix) else schema.get("items", True)
    return item
