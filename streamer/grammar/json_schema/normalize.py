"""Normalizes a JSON Schema of any draft, for the compiler and the validator.

A normalized schema is draft 2020-12 without annotations. Each `$ref` points into its `$defs`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from dsv41_stream.errors import InputError
from dsv41_stream.grammar.context import MAX_BRANCHES, CompileContext
from dsv41_stream.grammar.errors import BadGrammar, too_complex

from .patterns import FORMATS, compile_pattern

Schema = dict[str, Any]

MAX_DEPTH = 64  # of a schema, with each $ref followed
MAX_PROPERTIES = 500  # of one object
TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
UNRESOLVED = "unresolvedRef"  # a keyword of ours: replaces a $ref that points outside the schema

_UP_TO_DRAFT_7 = "http://json-schema.org/draft-0"
_REFS = ("$ref", "$dynamicRef", "$recursiveRef")
# Keywords whose value is a map of subschemas, a list of them, or one.
_MAPS = ("properties", "patternProperties", "dependentSchemas")
_LISTS = ("anyOf", "allOf", "oneOf", "prefixItems")
_SINGLES = (
    *("items", "contains", "unevaluatedItems", "not", "if", "then", "else"),
    *("additionalProperties", "propertyNames", "unevaluatedProperties"),
)
_APPLICATORS = {*_REFS, *_MAPS, *_LISTS, *_SINGLES}


def _is_number(value: object) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and value == int(value)


def _are_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is_type(value: Any) -> bool:
    return all(name in TYPES for name in (value if isinstance(value, list) and value else [value]))


_COUNTS = [
    bound + what
    for bound in ("min", "max")
    for what in ("Length", "Items", "Properties", "Contains")
]
# Whether a keyword's value has the form that the specification asks for.
_WELL_FORMED: dict[str, Callable[[Any], bool]] = {
    "type": _is_type,
    "const": lambda value: True,
    "enum": lambda value: isinstance(value, list),
    "required": _are_names,
    "format": lambda value: isinstance(value, str) and value in FORMATS,
    "pattern": lambda value: isinstance(value, str) and compile_pattern(value) is not None,
    "multipleOf": lambda value: _is_number(value) and value > 0,
    "uniqueItems": lambda value: isinstance(value, bool),
    "dependentRequired": lambda v: isinstance(v, dict) and all(map(_are_names, v.values())),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), _is_number),
    **dict.fromkeys(_COUNTS, _is_count),
}


def normalize(schema: Any, context: CompileContext, where: str) -> Schema:
    """Return a normalized copy of `schema`. `where` names it in notices."""
    if not isinstance(schema, dict | bool):
        raise InputError('A JSON Schema must be an object, such as {"type": "object"}.')
    return _Normalizer(schema, context, where).copy()


def ref_target(root: Schema, ref: str) -> Schema | bool:
    """The subschema that a `$ref` of a normalized schema points at."""
    target: Schema | bool = root["$defs"][ref.removeprefix("#/$defs/")]
    return target


class _Normalizer:
    def __init__(self, root: Schema | bool, context: CompileContext, where: str) -> None:
        from referencing import jsonschema as drafts

        self._root = root
        self._context = context
        self._where = where
        self._names: dict[int, str] = {}  # in `_definitions`, by the id of each $ref's target
        self._definitions: Schema = {}
        self._branches = 0
        dialect = root.get("$schema") if isinstance(root, dict) else None
        dialect = dialect if isinstance(dialect, str) else ""
        self._draft: Any = drafts.specification_with(dialect, default=drafts.DRAFT202012)
        self._ref_hides_siblings = dialect.startswith(_UP_TO_DRAFT_7)

    def copy(self) -> Schema:
        from referencing import Registry

        # A registry with no `retrieve` function fetches nothing.
        resource = self._draft.create_resource(self._root)
        try:
            resolver = Registry().resolver_with_root(resource)
        except (AttributeError, TypeError, ValueError):  # an $id that is no URI
            resolver = Registry().with_resource("", resource).resolver()
        return self._reference("#", resolver, -1) | {"$defs": self._definitions}

    def _copy(self, schema: Any, resolver: Any, depth: int) -> Schema | bool:
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            self._ignore("a subschema")
            return True
        if depth > MAX_DEPTH:
            raise too_complex(f"it nests over {MAX_DEPTH} levels deep, counting each $ref")
        if self._ref_hides_siblings and isinstance(schema.get("$ref"), str):
            schema = {"$ref": schema["$ref"]}
        schema = _upgraded(schema)
        self._branches += not _APPLICATORS.isdisjoint(schema)
        if self._branches > MAX_BRANCHES:
            raise too_complex(f"it has over {MAX_BRANCHES:,} objects, arrays, unions and $refs")

        def inner(part: Any) -> Schema | bool:
            return self._copy(part, self._resolver_for(part, resolver), depth + 1)

        copy: Schema = {}
        references = []
        for keyword, value in schema.items():
            if keyword in _WELL_FORMED:
                self._context.count_json({keyword: value})
            if keyword in _WELL_FORMED and _WELL_FORMED[keyword](value):
                copy[keyword] = int(value) if keyword in _COUNTS else value
            elif keyword in _REFS and isinstance(value, str):
                references.append(self._reference(value, resolver, depth))
            elif keyword in _SINGLES:
                copy[keyword] = inner(value)
            elif keyword in _LISTS and isinstance(value, list) and value:
                self._context.count_json([0] * len(value))
                copy[keyword] = [inner(part) for part in value]
            elif keyword in _MAPS and isinstance(value, dict):
                self._check_keys(keyword, value)
                copy[keyword] = {key: inner(part) for key, part in value.items()}
            elif keyword in _WELL_FORMED or keyword in _APPLICATORS:
                self._ignore(keyword)
        if len(references) > 1:
            copy["allOf"] = copy.get("allOf", []) + references
        elif references:
            copy |= references[0]
        return copy

    def _ignore(self, what: str) -> None:
        self._context.notice(self._where, f"{what} has an unknown value, and is ignored")

    def _check_keys(self, keyword: str, parts: Schema) -> None:
        if len(parts) > MAX_PROPERTIES:
            raise too_complex(f"an object has over {MAX_PROPERTIES} properties")
        self._context.count_json(list(parts))
        if keyword == "patternProperties":
            for pattern in parts:
                if compile_pattern(pattern) is None:  # to ignore it would forbid its properties
                    raise BadGrammar(f"{pattern[:80]!a} in patternProperties is no regex")

    def _resolver_for(self, part: Any, resolver: Any) -> Any:
        """The resolver for the `$ref`s in `part`, whose base an `$id` changes."""
        try:
            return resolver.in_subresource(self._draft.create_resource(part))
        except (AttributeError, TypeError, ValueError):  # no schema, or an $id that is no URI
            return resolver

    def _reference(self, ref: str, resolver: Any, depth: int) -> Schema:
        from referencing.exceptions import Unresolvable

        try:
            target = resolver.lookup(ref)
        except (Unresolvable, AttributeError, TypeError, ValueError):  # or a malformed schema
            return {UNRESOLVED: ref[:80]}
        key = id(target.contents)
        if key not in self._names:
            name = self._names[key] = f"d{len(self._names)}"  # first: it may refer to itself
            self._definitions[name] = self._copy(target.contents, target.resolver, depth + 1)
        return {"$ref": f"#/$defs/{self._names[key]}"}


def _upgraded(schema: Schema) -> Schema:
    """A copy of `schema` in which the keywords of drafts 4 to 2019-09 are those of 2020-12."""
    schema = dict(schema)
    for exclusive, inclusive in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        is_flag = isinstance(schema.get(exclusive), bool)
        if is_flag and schema.pop(exclusive) and inclusive in schema:
            schema[exclusive] = schema.pop(inclusive)
    if isinstance(schema.get("items"), list):
        if first := schema.pop("items"):
            schema["prefixItems"] = first
        if "additionalItems" in schema:
            schema["items"] = schema["additionalItems"]
    if isinstance(dependencies := schema.get("dependencies"), dict):
        names = {key: part for key, part in dependencies.items() if isinstance(part, list)}
        schemas = {key: part for key, part in dependencies.items() if key not in names}
        for keyword, parts in (("dependentRequired", names), ("dependentSchemas", schemas)):
            if parts:
                schema.setdefault(keyword, parts)
    return schema
