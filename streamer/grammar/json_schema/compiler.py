"""Turns a normal schema into Lark rules that allow all of its valid values.

llguidance's own `%json` fixes the order of an object's properties, lets a number run on for ever,
and refuses some recursive schemas. So it compiles only single strings and multiples here.

Wherever a keyword cannot be followed, the rules allow more and never less. The finished value is
validated for those.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from dsv41_stream.grammar.context import MAX_PATTERN, Schemas
from dsv41_stream.grammar.errors import BadGrammar, too_complex
from dsv41_stream.grammar.lark import MAX_EARLY, MAX_TRACKED, Item, Lark, can_count, either, literal
from dsv41_stream.grammar.matcher import regex

from .normalize import TYPES, UNRESOLVED, Schema, definition
from .number_ranges import Bound, multiples_regex, number_regex, tightest_high, tightest_low
from .patterns import FORMATS, search_as_match
from .validation import Clock, Uncheckable, Validator

Parts = Sequence[Schema | bool]  # a value has to match all of them
Case = list[Schema]  # the same, with each $ref followed and one choice made of each union

MAX_CASES = 256  # unions that apply to one value multiply
MAX_LENGTH = 4_096  # for minLength and maxLength: the lexer keeps a state for each byte so far
MAX_COUNT = 10_000  # for the bounds on items and properties
MAX_MULTIPLE = 10**18  # llguidance counts in 64 bits
_MAX_RECURSION = 32  # deeper values are compiled later, from a queue

_BLANKS = r"[ \n\r\t]{0,64}"  # bounded, or a model can write blanks for ever
_LEAF_OPTIONS = {"whitespace_flexible": False, "json_allow_general_unicode_escapes": True}
_PLAIN_KEY = r'/[^"\\\x00-\x1f]*/'
_NEEDS_ESCAPE = r'["\\\x00-\x1f]'
# No \u escape of printable ASCII, which would be a second spelling of a listed key.
_KEY = (
    r'/"([^"\\\x00-\x1f]|\\["\\bfnrt]'
    r"|\\u(00[0189a-fA-F][0-9a-fA-F]|007[fF]|0[1-9a-fA-F][0-9a-fA-F]{2}|[1-9a-fA-F][0-9a-fA-F]{3})"
    r')*"/'
)
_CHOICES = "choices"  # marks a union while it waits to be split into cases
_LINKS = {"$ref", "$defs", "allOf", "anyOf"}  # what these ask for is in the case already
_CHECKED_LAST = (
    *("not", "if", "oneOf", "contains", "uniqueItems", "propertyNames"),
    *("dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
)


class Others(NamedTuple):
    """A kind of property that an object does not list by name."""

    pattern: str | None  # that its key matches
    parts: Parts


class ObjectShape(NamedTuple):
    properties: dict[str, Parts]
    required: set[str]
    others: list[Others]
    fewest: int
    most: int | None

    @property
    def may_be_empty(self) -> bool:
        return not self.required and not self.fewest


class Punctuation:
    """JSON's terminals, each with the blanks that may stand beside it."""

    def __init__(self, lark: Lark) -> None:
        self.comma = lark.terminal(f"/{_BLANKS},{_BLANKS}/")
        self.colon = lark.terminal(f"/{_BLANKS}:{_BLANKS}/")
        self.open_object = lark.terminal(rf"/\{{{_BLANKS}/")
        self.close_object = lark.terminal(rf"/{_BLANKS}\}}/")
        self.open_array = lark.terminal(rf"/\[{_BLANKS}/")
        self.close_array = lark.terminal(rf"/{_BLANKS}\]/")


def json_spellings(value: Any) -> str:
    """Lark for a string, number, boolean or null, as JSON encoders write it."""
    values = [value]
    if type(value) in (int, float) and abs(value) < 2**53 and value == int(value):
        values = [int(value), float(value)]
    texts = {json.dumps(v, ensure_ascii=escape): None for v in values for escape in (False, True)}
    return " | ".join(map(literal, texts))


class JsonGrammar:
    """Adds the rules of one schema to `lark`. `where` names the schema in notices.

    Where the prompt has not `shown` the schema, the model learns of a required property only from
    the grammar. So it cannot make up others before it has written those.
    """

    def __init__(
        self, lark: Lark, schemas: Schemas, root: Schema, where: str, shown: bool = True
    ) -> None:
        self._early = MAX_EARLY if shown else 0
        self.root = root
        self._lark = lark
        self._schemas = schemas
        self._where = where
        self._marks = Punctuation(lark)
        self._rules: dict[frozenset[int], str | None] = {}  # by the ids of the parts
        self._kept: list[Parts] = []  # so that those ids stay taken
        self._used_early: set[str | None] = set()  # names given out before their rules were made
        self._queue: list[tuple[str, Parts]] = []
        self._depth = 0
        self._validator: Validator | None = None

    def value(self, parts: Parts) -> str | None:
        """The rule for the JSON values that match all of `parts`, or None if there are none."""
        parts = [part for part in parts if part is not True and part != {}]
        key = frozenset(map(id, parts))
        if key in self._rules:
            self._used_early.add(self._rules[key])
            return self._rules[key]
        self._kept.append(parts)
        name = self._rules[key] = self._lark.new_name()
        if self._depth >= _MAX_RECURSION:
            self._queue.append((name, parts))
            return name
        body = self._body(parts)
        if name in self._used_early:
            self._lark.define(name, body or _nothing(name))
            self._rules[key] = name if body else None
        else:
            self._rules[key] = body and self._lark.rule(body)
        while self._queue and not self._depth:
            name, parts = self._queue.pop()
            self._lark.define(name, self._body(parts) or _nothing(name))
        return self._rules[key]

    def object_shapes(self, parts: Parts) -> Iterator[ObjectShape]:
        """The kinds of object that match `parts`."""
        for case in self._cases(parts):
            listed = self._listed(case)
            if listed is not None:
                yield from (self._shape([_exactly(v)]) for v in listed if isinstance(v, dict))
            elif "object" in _types(case):
                yield self._shape(case)

    def raw_strings(self, parts: Parts) -> list[str]:
        """Lark terminals for the strings that match `parts`, unquoted. "" is any string."""
        bodies = []
        for case in self._cases(parts):
            listed = self._listed(case)
            if listed is not None:
                texts = [literal(value) for value in listed if isinstance(value, str)]
                bodies += [either(texts)] if texts else []
            elif "string" in _types(case) and self._string(case):
                shortest, longest = self._counts(case, "Length", MAX_LENGTH)
                conditions = [c for c in map(self._searched, _patterns(case)) if c]
                if shortest or longest is not None:
                    conditions.append(f"/(?s:.{_repeat(shortest, longest)})/")
                bodies.append(" & ".join(conditions))
        return [""] if "" in bodies else bodies

    def other_key(self, shape: ObjectShape, others: Others, any_key: str) -> str:
        """A Lark terminal for the unquoted keys of `others`, among those that `any_key` allows."""
        conditions = [any_key]
        if others.pattern is None:
            patterns = [self._searched(o.pattern) for o in shape.others if o.pattern is not None]
            conditions += [f"~{pattern}" for pattern in patterns if pattern]
        elif pattern := self._searched(others.pattern):
            conditions.append(pattern)
        if shape.properties:
            conditions.append(f"~{either([literal(key) for key in shape.properties])}")
        return self._lark.terminal(" & ".join(conditions))

    def members(
        self, shape: ObjectShape, listed: dict[str, Item | None], others: list[Item]
    ) -> str | None:
        """A rule for one or more properties in any order. None in `listed` has no valid value."""
        items = {key: item for key, item in listed.items() if item}
        if not shape.required <= items.keys():
            return None
        if len(shape.required) > MAX_TRACKED:
            self._checked_last("required")
        counted = shape.fewest > max(len(shape.required), 1) or shape.most is not None
        if counted and not can_count(len(items), bool(others)):
            self._checked_last("minProperties or maxProperties")
        required = [item for key, item in items.items() if key in shape.required]
        optional = [item for key, item in items.items() if key not in shape.required]
        return self._lark.any_order(
            required, optional, others, shape.fewest, shape.most, self._early
        )

    def object(self, shape: ObjectShape) -> str | None:
        """Lark for the JSON objects of that shape, or None if there are none."""
        marks = self._marks

        def item(key: str, parts: Parts) -> Item | None:
            if not (value := self.value(parts)):
                return None
            more = self._lark.rule(f"{marks.colon} {value} {marks.comma}")
            last = self._lark.rule(f"{marks.colon} {value} {marks.close_object}")
            return Item(key, more, last)

        listed = {
            key: item(self._lark.terminal(json_spellings(key)), parts)
            for key, parts in shape.properties.items()
        }
        others = [item(self._other_json_key(shape, kind), kind.parts) for kind in shape.others]
        members = self.members(shape, listed, [other for other in others if other])
        choices = [members] if members else []
        choices += [marks.close_object] if shape.may_be_empty else []
        return f"{marks.open_object} {either(choices)}" if choices else None

    # Unions

    def _body(self, parts: Parts) -> str | None:
        self._depth += 1
        choices: dict[str | None, None] = {}
        for case in self._cases(parts):
            listed = self._listed(case)
            choices |= dict.fromkeys(self._typed(case) if listed is None else self._enum(listed))
        self._depth -= 1
        return " | ".join(choice for choice in choices if choice) or None

    def _cases(self, parts: Parts) -> Iterator[Case]:
        # Each entry: the parts taken so far by id, those left, and the product of the unions met.
        stack: list[tuple[dict[int, Schema], list[Schema | bool], int]] = [({}, [*parts][::-1], 1)]
        while stack:
            self._schemas.check_time()
            taken, left, width = stack.pop()
            while left:
                part = left.pop()
                if part is False:
                    break
                if part is True or id(part) in taken:
                    continue
                if _CHOICES in part:
                    choices = part[_CHOICES]
                    if width > 1 and width * len(choices) > MAX_CASES:
                        self._checked_last("anyOf")
                        continue
                    width *= len(choices)
                    stack += [(dict(taken), [*left, choice], width) for choice in choices[::-1]]
                    break
                taken[id(part)] = part
                left += self._inner_parts(part)
            else:
                yield list(taken.values())

    def _inner_parts(self, part: Schema) -> list[Schema | bool]:
        """What else applies to the same value."""
        for keyword in _CHECKED_LAST:
            if keyword in part and (part[keyword] or keyword != "uniqueItems"):
                self._checked_last(keyword)
        if UNRESOLVED in part:
            self._schemas.notice(self._where, "a value under a $ref that is not inside it fails")
        inner: list[Schema | bool] = [{_CHOICES: part[k]} for k in ("anyOf", "oneOf") if k in part]
        inner += part.get("allOf", [])[::-1]
        if "$ref" in part:
            inner.append(definition(self.root, part["$ref"]))
        return inner

    def _typed(self, case: Case) -> Iterator[str | None]:
        types = _types(case)
        if "null" in types:
            yield '"null"'
        if "boolean" in types:
            yield self._lark.terminal('"true" | "false"')
        if "integer" in types:
            yield self._number(case, integer="number" not in types)
        if "string" in types:
            yield self._string(case)
        if "array" in types:
            yield self._array(case)
        if "object" in types:
            yield self.object(self._shape(case))

    # Enums

    def _listed(self, case: Case) -> list[Any] | None:
        """The valid values, if `enum` or `const` lists them."""
        for part in case:
            if values := [part["const"]] if "const" in part else part.get("enum"):
                if sum(len(each.keys() - _LINKS) for each in case) == 1:
                    return list(values)
                return [value for value in values if self._is_valid(value, case)]
            if "enum" in part:
                return []
        return None

    def _enum(self, values: list[Any]) -> Iterator[str | None]:
        if plain := [value for value in values if not isinstance(value, dict | list)]:
            yield self._lark.terminal(" | ".join(map(json_spellings, plain)))
        for value in values:
            if isinstance(value, dict | list):
                yield self.value([_exactly(value)])

    def _is_valid(self, value: Any, case: Case) -> bool:
        self._schemas.check_time()
        try:
            return self._checker().problem(value, {"allOf": case}) is None
        except Uncheckable as error:
            raise too_complex(f"its listed values cannot be checked: {error}") from None

    def _checker(self) -> Validator:
        self._validator = self._validator or Validator(self.root, Clock(self._schemas.seconds_left))
        return self._validator

    # Numbers and strings

    def _number(self, case: Case, integer: bool) -> str | None:
        lows = _bounds(case, "minimum", "exclusiveMinimum")
        highs = _bounds(case, "maximum", "exclusiveMaximum")
        low = tightest_low(*lows) if lows else None
        high = tightest_high(*highs) if highs else None
        pattern = number_regex(low, high, integer)
        if not pattern:
            return None
        conditions = [f"/{pattern}/"]
        steps = []  # that need arithmetic
        for step in (Decimal(str(part["multipleOf"])) for part in case if "multipleOf" in part):
            if multiples := multiples_regex(step):
                conditions.append(f"/{multiples}/")
            else:
                steps.append(step)
        # With two decimal places or more, llguidance misses multiples that are written with fewer.
        if steps and len(conditions) == 1 and all(step * 10 == int(step * 10) for step in steps):
            with contextlib.suppress(BadGrammar):
                return self._multiples(steps, lows, highs, integer)
        if steps:
            self._checked_last("multipleOf")
        return self._lark.terminal(" & ".join(conditions))

    def _multiples(
        self, steps: list[Decimal], lows: list[Bound], highs: list[Bound], integer: bool
    ) -> str | None:
        low = tightest_low(*lows, Bound(Decimal(-MAX_MULTIPLE)))
        high = tightest_high(*highs, Bound(Decimal(MAX_MULTIPLE)))
        whole = integer or any(step == int(step) for step in steps)
        leaf = self._leaf({
            "type": "integer" if whole else "number",
            "allOf": [{"multipleOf": float(step)} for step in steps],
            "exclusiveMinimum" if low.exclusive else "minimum": float(low.value),
            "exclusiveMaximum" if high.exclusive else "maximum": float(high.value),
        })  # fmt: skip
        return leaf and (f'{leaf} ".0"?' if whole and not integer else leaf)

    def _string(self, case: Case) -> str | None:
        shortest, longest = self._counts(case, "Length", MAX_LENGTH)
        if longest is not None and shortest > longest:
            return None
        leaf: Schema = {"type": "string", "minLength": shortest}
        if longest is not None:
            leaf["maxLength"] = longest
        if patterns := _patterns(case):
            try:
                if max(map(len, patterns)) <= MAX_PATTERN:
                    return self._leaf(leaf | {"allOf": [{"pattern": p} for p in patterns]})
            except BadGrammar:
                pass
            self._checked_last("pattern")
        return self._lark.rule(_json_rule(leaf))

    def _leaf(self, schema: Schema) -> str | None:
        """A rule that llguidance compiles, or None if nothing matches. Raises BadGrammar."""
        body = _json_rule(schema)
        problem = self._schemas.problem(body)
        if problem and "Unsatisfiable" not in problem:
            raise BadGrammar(problem)
        return None if problem else self._lark.rule(body)

    def _searched(self, pattern: str) -> str | None:
        """A Lark regex for the unquoted strings that match, or None if the lexer has none."""
        whole = search_as_match(pattern) if len(pattern) <= MAX_PATTERN else None
        if whole is None or self._schemas.problem(regex(whole)):
            self._checked_last("pattern")
            return None
        return regex(whole)

    # Arrays and objects

    def _array(self, case: Case) -> str | None:
        marks = self._marks
        fewest, most = self._counts(case, "Items", MAX_COUNT)
        firsts: list[str] = []  # the rules of the items that have a place of their own
        for index in range(max((len(part.get("prefixItems", ())) for part in case), default=0)):
            if index == most or not (rule := self.value([_item(part, index) for part in case])):
                most = index
                break
            firsts.append(rule)
        rest = None
        if most is None or most > len(firsts):
            rest = self.value([part.get("items", True) for part in case])
        if rest is None:
            most = len(firsts)
        elif not firsts:
            firsts = [rest]
        if most is not None and fewest > most:
            return None

        tail = marks.close_array
        if rest and most != len(firsts):
            count = _repeat(max(fewest - len(firsts), 0), most and most - len(firsts))
            tail = f"{self._lark.rule(f'{marks.comma} {rest}')}{count} {tail}"
        for index in reversed(range(len(firsts))):
            choices = [f"{marks.comma if index else ''} {firsts[index]} {tail}"]
            choices += [marks.close_array] if index >= fewest else []
            tail = self._lark.rule(" | ".join(choices))
        return f"{marks.open_array} {tail}"

    def _shape(self, case: Case) -> ObjectShape:
        required = [key for part in case for key in part.get("required", ())]
        keys = dict.fromkeys([*(k for part in case for k in part.get("properties", ())), *required])
        properties: dict[str, Parts] = {
            key: [inner for part in case for inner in self._property(part, key)] for key in keys
        }
        unpatterned = [part for part in case if "patternProperties" not in part]
        always = [part.get("additionalProperties", True) for part in unpatterned]
        others = [
            Others(pattern, [inner, *always])
            for part in case
            for pattern, inner in part.get("patternProperties", {}).items()
        ]
        others.append(Others(None, [part.get("additionalProperties", True) for part in case]))
        fewest, most = self._counts(case, "Properties", MAX_COUNT)
        return ObjectShape(properties, set(required), others, fewest, most)

    def _property(self, part: Schema, key: str) -> Parts:
        """What `part` asks of the property `key`."""
        self._schemas.check_time()
        inner = [part["properties"][key]] if key in part.get("properties", ()) else []
        for pattern, schema in part.get("patternProperties", {}).items():
            self._schemas.check_time()
            try:
                inner += [schema] if self._checker().matches(pattern, key) else []
            except TimeoutError:
                raise too_complex("a pattern takes too long to match") from None
        return inner or [part.get("additionalProperties", True)]

    def _other_json_key(self, shape: ObjectShape, others: Others) -> str:
        lark = self._lark
        unlisted = _KEY
        if shape.properties:
            unlisted += f" & ~{either([json_spellings(key) for key in shape.properties])}"
        if len(shape.others) == 1:
            return lark.terminal(unlisted)
        # A pattern speaks of the key's own characters, so keys with escapes are taken apart.
        plain = lark.terminal(rf'"\"" {self.other_key(shape, others, _PLAIN_KEY)} "\""')
        escaped: str | None = lark.terminal(rf"{unlisted} & /[^\\]*\\.*/")
        if others.pattern is not None and self._searched(others.pattern):
            patterns = [{"pattern": others.pattern}, {"pattern": _NEEDS_ESCAPE}]
            with contextlib.suppress(BadGrammar):
                escaped = self._leaf({"type": "string", "allOf": patterns})
        return lark.rule(f"{plain} | {escaped}") if escaped else plain

    def _counts(self, case: Case, what: str, limit: int) -> tuple[int, int | None]:
        """The bounds that min`what` and max`what` set, as far as `limit`."""
        fewest = max((part.get(f"min{what}", 0) for part in case), default=0)
        most = min((part[f"max{what}"] for part in case if f"max{what}" in part), default=None)
        if fewest > limit:
            self._checked_last(f"min{what}")
        if most is not None and most > limit:
            self._checked_last(f"max{what}")
            most = None
        return min(fewest, limit), most

    def _checked_last(self, keyword: str) -> None:
        self._schemas.notice(self._where, f"{keyword} is checked only when the value is finished")


def _nothing(name: str) -> str:
    """The body of a rule that matches no text."""
    return f'{name} "!"'


def _json_rule(schema: Schema) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _LEAF_OPTIONS}, ensure_ascii=False)}"


def _repeat(fewest: int, most: int | None) -> str:
    return f"{{{fewest},{'' if most is None else most}}}"


def _types(case: Case) -> set[str]:
    """With "integer" wherever "number" is."""
    types = set(TYPES)
    for part in case:
        named = part.get("type", TYPES)
        names = {named} if isinstance(named, str) else set(named)
        types &= names | ({"integer"} if "number" in names else set())
    return types


def _bounds(case: Case, inclusive: str, exclusive: str) -> list[Bound]:
    return [
        Bound(Decimal(str(part[keyword])), keyword == exclusive)
        for part in case
        for keyword in (inclusive, exclusive)
        if keyword in part
    ]


def _patterns(case: Case) -> list[str]:
    patterns = [part["pattern"] for part in case if "pattern" in part]
    return patterns + [FORMATS[part["format"]] for part in case if "format" in part]


def _item(part: Schema, index: int) -> Schema | bool:
    firsts = part.get("prefixItems", ())
    item: Schema | bool = firsts[index] if index < len(firsts) else part.get("items", True)
    return item


def _exactly(value: Any) -> Schema:
    """A schema for one array or object, which may be written with any blanks and in any order."""
    if isinstance(value, list):
        firsts = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": firsts, "items": False, "minItems": len(value)}
    properties = {key: {"const": item} for key, item in value.items()}
    closed = {"required": list(value), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}
