"""Works out what a normalized schema asks of one value: its types, bounds and properties.

`$ref`, `allOf` and `anyOf` let several subschemas apply to one value. Here they are expanded into
cases, as in disjunctive normal form: a valid value matches every subschema of at least one case.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from dsv41_stream.grammar.context import CompileContext
from dsv41_stream.grammar.errors import too_complex

from .normalize import TYPES, UNRESOLVED, Schema, ref_target
from .validation import TimeBudget, Uncheckable, Validator

AllOf = Sequence[Schema | bool]  # subschemas that a value has to match together
Case = list[Schema]  # the same, with each $ref followed and one branch taken of each union

MAX_CASES = 256  # unions that apply to one value multiply
MAX_COUNT = 10_000  # for the bounds on items and properties

_UNION = "union"  # the key of an anyOf or oneOf that is still to be split into cases
_EXPANDED = {"$ref", "$defs", "allOf", "anyOf"}  # what these ask for is in the case already
_NOT_IN_GRAMMAR = (
    *("not", "if", "oneOf", "contains", "uniqueItems", "propertyNames"),
    *("dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
)


class ExtraProperties(NamedTuple):
    """An entry of `patternProperties`, or with no pattern, `additionalProperties`."""

    pattern: str | None
    schemas: AllOf


class ObjectShape(NamedTuple):
    """What one case asks of an object."""

    properties: dict[str, AllOf]
    required: set[str]
    extras: list[ExtraProperties]
    min_properties: int = 0
    max_properties: int | None = None

    @property
    def may_be_empty(self) -> bool:
        return not self.required and not self.min_properties


class Cases:
    """Expands the subschemas of `root`. `where` names that schema in notices."""

    def __init__(self, root: Schema, context: CompileContext, where: str) -> None:
        self.context = context
        self._root = root
        self._where = where

    def expand(self, schemas: AllOf) -> Iterator[Case]:
        # Each entry: the subschemas taken so far by id, those left, and the number of cases so far.
        stack: list[tuple[dict[int, Schema], list[Schema | bool], int]] = [
            ({}, [*schemas][::-1], 1)
        ]
        while stack:
            self.context.check_time()
            taken, left, count = stack.pop()
            while left:
                schema = left.pop()
                if schema is False:
                    break
                if schema is True or id(schema) in taken:
                    continue
                if _UNION in schema:
                    branches = schema[_UNION]
                    if count > 1 and count * len(branches) > MAX_CASES:
                        self.leave_to_validator("anyOf")
                        continue
                    count *= len(branches)
                    stack += [(dict(taken), [*left, branch], count) for branch in branches[::-1]]
                    break
                taken[id(schema)] = schema
                left += self._also_applying(schema)
            else:
                yield list(taken.values())

    def enum_values(self, case: Case) -> list[Any] | None:
        """The valid values if the case has an `enum` or a `const`, and otherwise None."""
        for schema in case:
            if "const" in schema or "enum" in schema:
                values = [schema["const"]] if "const" in schema else schema["enum"]
                is_alone = sum(len(each.keys() - _EXPANDED) for each in case) == 1
                return [value for value in values if is_alone or self._is_valid(value, case)]
        return None

    def object_shapes(self, schemas: AllOf) -> Iterator[ObjectShape]:
        """One shape for each kind of object that matches `schemas`."""
        for case in self.expand(schemas):
            values = self.enum_values(case)
            if values is not None:
                objects = [value for value in values if isinstance(value, dict)]
                yield from (self.object_shape([schema_of_value(value)]) for value in objects)
            elif "object" in allowed_types(case):
                yield self.object_shape(case)

    def object_shape(self, case: Case) -> ObjectShape:
        required = [key for schema in case for key in schema.get("required", ())]
        listed = [key for schema in case for key in schema.get("properties", ())]
        properties: dict[str, AllOf] = {
            key: [inner for schema in case for inner in self._property_schemas(schema, key)]
            for key in dict.fromkeys(listed + required)
        }
        always = [s.get("additionalProperties", True) for s in case if "patternProperties" not in s]
        extras = [
            ExtraProperties(pattern, [inner, *always])
            for schema in case
            for pattern, inner in schema.get("patternProperties", {}).items()
        ]
        extras.append(ExtraProperties(None, [s.get("additionalProperties", True) for s in case]))
        return ObjectShape(properties, set(required), extras, *self.counts(case, "Properties"))

    def counts(self, case: Case, what: str, limit: int = MAX_COUNT) -> tuple[int, int | None]:
        """The values of min`what` and max`what`. One above `limit` is left to the validator."""
        least = max((schema.get(f"min{what}", 0) for schema in case), default=0)
        most = min((s[f"max{what}"] for s in case if f"max{what}" in s), default=None)
        if least > limit:
            self.leave_to_validator(f"min{what}")
        if most is not None and most > limit:
            self.leave_to_validator(f"max{what}")
            most = None
        return min(least, limit), most

    def leave_to_validator(self, keyword: str) -> None:
        """Tell the client that the grammar does not enforce `keyword`."""
        self.context.notice(self._where, f"{keyword} is checked only when the value is finished")

    def _also_applying(self, schema: Schema) -> list[Schema | bool]:
        """The subschemas of `schema` that apply to the same value."""
        for keyword in _NOT_IN_GRAMMAR:
            if keyword in schema and (schema[keyword] or keyword != "uniqueItems"):
                self.leave_to_validator(keyword)
        if UNRESOLVED in schema:
            self.context.notice(self._where, "a value under a $ref to another document is invalid")
        more: list[Schema | bool] = [{_UNION: schema[k]} for k in ("anyOf", "oneOf") if k in schema]
        more += schema.get("allOf", [])[::-1]
        if "$ref" in schema:
            more.append(ref_target(self._root, schema["$ref"]))
        return more

    def _property_schemas(self, schema: Schema, key: str) -> AllOf:
        """What `schema` asks of the property `key`."""
        self.context.check_time()
        found = [schema["properties"][key]] if key in schema.get("properties", ()) else []
        for pattern, inner in schema.get("patternProperties", {}).items():
            self.context.check_time()
            try:
                found += [inner] if self._validator.matches(pattern, key) else []
            except TimeoutError:
                raise too_complex("a pattern takes too long to match") from None
        return found or [schema.get("additionalProperties", True)]

    def _is_valid(self, value: Any, case: Case) -> bool:
        self.context.check_time()
        try:
            return self._validator.first_error(value, {"allOf": case}) is None
        except Uncheckable as error:
            raise too_complex(f"its enum cannot be checked: {error}") from None

    @functools.cached_property
    def _validator(self) -> Validator:
        return Validator(self._root, TimeBudget(self.context.seconds_left))


def allowed_types(case: Case) -> set[str]:
    """The JSON types that a value may have. "number" brings "integer" with it."""
    types = set(TYPES)
    for schema in case:
        named = schema.get("type", TYPES)
        names = {named} if isinstance(named, str) else set(named)
        types &= names | ({"integer"} if "number" in names else set())
    return types


def schema_of_value(value: Any) -> Schema:
    """A schema for exactly this array or object, with any whitespace and any order of keys."""
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(value)}
    properties = {key: {"const": item} for key, item in value.items()}
    closed = {"required": list(value), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}
