"""The grammar of a calls block in DSML. `dsml_parser` shows such a block.

The lexer is greedy and stops only at a marker, so each rule runs from one marker to the next and
names what may follow there.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from dsv41_stream.sampling.grammar import literal, regex, too_complex
from dsv41_stream.sampling.schemas import (
    KEYWORDS,
    MAX_DEPTH,
    Schema,
    Schemas,
    json_rule,
    resolve,
    whole_match,
)

from .base import TEXT_AFTER_BLOCK, Tool

MAX_PARAMETERS = 256  # each adds a level to the grammar

_TERMINALS = r"""
OPEN: /\n{0,2}</
CLOSE: /\n{0,2}<\//
KEY: /[^"\x00-\x1f]{1,128}/
ANY_TEXT: /(?s:.*)/
STRING: ANY_TEXT "</"
STRING_PLAIN_OPEN: ANY_TEXT "</parameter>\n<"
STRING_PLAIN_CLOSE: ANY_TEXT "</parameter>\n</"
"""
_ANY_STRING = "STRING"
_ENFORCED_AT_TOP = {"type", "properties", "required", "additionalProperties"}


class _Next(NamedTuple):
    """What may follow the next marker: after `<`, and after `</`. None: nothing may."""

    opened: str | None
    closed: str | None


def dsml_rules(marker: int, tools: Sequence[Tool], schemas: Schemas, lazy: bool) -> str:
    return _Builder(f"<[{marker}]>", schemas).build(tools, lazy)


class _Builder:
    def __init__(self, marker: str, schemas: Schemas) -> None:
        self._marker = marker
        self._schemas = schemas
        self._lines = [_TERMINALS]

    def build(self, tools: Sequence[Tool], lazy: bool) -> str:
        marker = self._marker
        end_block = f'" calls>" {TEXT_AFTER_BLOCK if lazy else ""}'
        between = self._tags(_Next("invoke", end_block))
        after_call = _Next(None, '" invoke>" between')
        if lazy:  # the model may leave out the block's own tags, or a call's closer
            self._lines.append(f'calls: {marker} (" calls>" {between} | invoke)')
            self._lines.append(rf"between: {between} | /\n{{1,2}}/?")
            after_free_call = _Next("invoke", f"{after_call.closed} | {end_block}")
        else:
            self._lines.append(f'calls: OPEN {marker} " calls>" OPEN {marker} invoke')
            self._lines.append(f"between: {between}")
            after_free_call = after_call

        any_value = json_rule({})
        free = self._any_parameters("KEY", [_ANY_STRING], any_value, after_free_call)
        free_body = self._rule(self._tags(free))
        calls = []
        for tool in tools:
            name = self._schemas.count(literal(f'{tool.name}">'))
            if tool.schema is None:
                calls.append(f"{name} {free_body}")
            else:
                calls.append(f"{name} {self._tags(self._parameters(tool, after_call))}")
        self._lines.append(f'invoke: " invoke name=\\"" ({" | ".join(calls)})')
        return "\n".join(self._lines)

    def _rule(self, body: str) -> str:
        name = f"rule{len(self._lines)}"
        self._lines.append(f"{name}: {body}")
        return name

    def _terminal(self, body: str) -> str:
        name = f"TERMINAL{len(self._lines)}"
        self._lines.append(f"{name}: {body}")
        return name

    def _tags(self, then: _Next, opener: str = "OPEN", closer: str = "CLOSE") -> str:
        choices = []
        if then.opened:
            choices.append(f"{opener} {self._marker} ({then.opened})")
        if then.closed:
            choices.append(f"{closer} {self._marker} ({then.closed})")
        return f"({' | '.join(choices)})"

    def _parameters(self, tool: Tool, then: _Next) -> _Next:
        """In the schema's order, which is built from the last one back."""
        where = f"the tool {tool.name}"
        schema = self._top_level(tool.schema, where)
        declared = schema.get("properties")
        properties = dict(declared) if isinstance(declared, dict) else {}
        required = schema.get("required")
        required = [str(key) for key in required] if isinstance(required, list) else []
        # Unless the schema speaks of other parameters, those that it lists are taken for all.
        others = schema.get("additionalProperties", not properties)
        for key in required:
            properties.setdefault(key, others or True)
        if len(properties) > MAX_PARAMETERS:
            raise too_complex(f"a tool has over {MAX_PARAMETERS} parameters")

        keys = {key: self._schemas.count(literal(key)) for key in properties}
        if others is not False:
            other_key = self._terminal(f"KEY & ~({' | '.join(keys.values())})") if keys else "KEY"
            strings, value = self._values(self._schemas.prepare(others, where, tool.schema))
            then = self._any_parameters(other_key, strings, value, then)
        for key, value_schema in reversed(properties.items()):
            if value_schema is False:
                continue
            strings, value = self._values(self._schemas.prepare(value_schema, where, tool.schema))
            parameter = self._rule(self._parameter(keys[key], strings, value, then))
            if key in required:
                then = _Next(parameter, None)
            else:
                then = _Next(self._rule(_either(parameter, then.opened)), then.closed)
        return then

    def _top_level(self, root: Any, where: str) -> Schema:
        schema = root
        for _ in range(MAX_DEPTH):
            target = resolve(schema.get("$ref"), root)
            if "properties" in schema or not isinstance(target, dict):
                break
            schema = target
        for keyword in sorted(KEYWORDS.intersection(schema) - _ENFORCED_AT_TOP):
            self._schemas.notice(where, f"{keyword} is not enforced at the top level")
        return dict(schema)

    def _any_parameters(self, key: str, strings: list[str], value: str | None, end: _Next) -> _Next:
        """Any number of them, each with a key that matches the terminal `key`."""
        name = f"repeated{len(self._lines)}"
        self._lines.append("")  # keeps the name taken
        again = _Next(_either(name, end.opened), end.closed)
        self._lines.append(f"{name}: {self._parameter(key, strings, value, again)}")
        return again

    def _values(self, schema: Schema) -> tuple[list[str], str | None]:
        """Terminals for the values written as they are, and a rule for those written as JSON."""
        bodies = _string_bodies(schema, schema, set())
        strings = [self._terminal(f'({body}) "</"') if body else _ANY_STRING for body in bodies]
        only_strings = strings and schema.get("type") == "string"
        return strings, None if only_strings else json_rule(schema)

    def _parameter(self, key: str, strings: list[str], value: str | None, then: _Next) -> str:
        close = self._rule(f'{self._marker} " parameter>" {self._tags(then)}')
        as_text = [f"{string} {close}" for string in strings]
        if _ANY_STRING in strings:
            as_text.append(self._tags(then, "STRING_PLAIN_OPEN", "STRING_PLAIN_CLOSE"))
            # Never matches, since ANY_TEXT takes the "x". But it shows llguidance at a glance
            # that all text is allowed, which makes the mask after a "<" 30 times faster.
            as_text.append('ANY_TEXT "x"')
        choices = []
        if as_text:
            choices.append(f'"true\\">" ({" | ".join(as_text)})')
        if value:
            choices.append(f'"false\\">" {self._rule(value)} "</" {close}')
        head = self._terminal(rf'" parameter name=\"" {key} "\" string=\""')
        return f"{head} ({' | '.join(choices)})"


def _either(first: str, second: str | None) -> str:
    return f"{first} | {second}" if second else first


def _string_bodies(schema: Any, root: Schema, followed: set[str]) -> list[str]:
    """Lark for the strings that `schema` allows, with "" for any string.

    Those that have no such form, as with a `format`, are left to be written as JSON.
    """
    if isinstance(schema, bool):
        return [""] if schema else []
    keywords = schema.keys() - {"$defs"}
    if keywords == {"$ref"} and schema["$ref"] not in followed:
        followed.add(schema["$ref"])
        return _string_bodies(resolve(schema["$ref"], root), root, followed)
    if keywords == {"anyOf"}:
        return [body for item in schema["anyOf"] for body in _string_bodies(item, root, followed)]
    if "string" not in schema.get("type", "string"):  # a name, or a list of them
        return []
    if keywords & {"$ref", "anyOf", "allOf", "oneOf", "format"}:
        return []

    conditions = []
    for values in ([schema["const"]] if "const" in schema else None, schema.get("enum")):
        if values is not None:
            texts = [literal(value) for value in values if isinstance(value, str)]
            if not texts:
                return []
            conditions.append(f"({' | '.join(texts)})")
    if keywords & {"minLength", "maxLength"}:
        longest = int(schema["maxLength"]) if "maxLength" in schema else ""
        conditions.append(f"/(?s:.{{{int(schema.get('minLength', 0))},{longest}}})/")
    if "pattern" in schema:
        pattern = whole_match(schema["pattern"])
        if not pattern:
            return []
        conditions.append(regex(pattern))
    return [" & ".join(conditions)]
