"""Checks a finished value against its whole schema, with `jsonschema`, in bounded time.

This runs on the engine thread. So each keyword that a schema could make slow has a version of our
own, which watches the time.
"""

from __future__ import annotations

import functools
import json
import math
import time
from collections.abc import Callable, Hashable, Iterator
from fractions import Fraction
from typing import Any

from dsv41_stream.grammar.errors import InvalidOutput

from .normalize import UNRESOLVED, Schema, ref_target
from .patterns import FORMATS, compile_pattern

SECONDS = 0.25  # of CPU time for one answer's checks, and for any one regex search
SECONDS_PER_CHARACTER = 50e-6  # more for a long value

Errors = Iterator[Exception]


class Uncheckable(Exception):
    """The check of a value cannot be finished. The message says why."""


class TimeBudget:
    """The CPU time that is left for one answer's checks."""

    def __init__(self, seconds: float | None = None) -> None:
        self.seconds = SECONDS if seconds is None else seconds


def check_json(text: str, schema: str, what: str, budget: TimeBudget) -> None:
    """Raise InvalidOutput unless `text` is valid. `schema` is normalized, and given as JSON."""
    budget.seconds += len(text) * SECONDS_PER_CHARACTER
    try:
        value = json.loads(text, parse_float=_finite, parse_constant=_finite)
    except (ValueError, RecursionError) as error:
        raise InvalidOutput(
            f"{what} is not valid JSON ({error}). Ask again, with no stop string that can cut it."
        ) from None
    root = json.loads(schema)
    try:
        problem = Validator(root, budget).first_error(value, root)
    except Uncheckable as error:
        raise InvalidOutput(
            f"{what} cannot be checked against its schema: {error}. Give a simpler schema."
        ) from None
    if problem:
        raise InvalidOutput(f"{what} breaks its schema: {problem}. Ask again.")


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:40]} is not a finite number")
    return number


def _hash_key(value: Any) -> Hashable:
    """A hashable key that is equal for equal JSON values: 1 equals 1.0, but not true."""
    if isinstance(value, dict):
        return frozenset((key, _hash_key(item)) for key, item in value.items())
    if isinstance(value, list):
        return (None, *map(_hash_key, value))
    key: Hashable = (isinstance(value, bool), value)
    return key


class Validator:
    """Checks values against the subschemas of one normalized schema."""

    def __init__(self, root: Schema, budget: TimeBudget) -> None:
        import jsonschema

        self._root = root
        self._budget = budget
        self._deadline = 0.0
        self._error = jsonschema.ValidationError
        self._compiled = functools.lru_cache(16)(compile_pattern)
        self._enums: dict[int, set[Hashable]] = {}  # by the id of the schema's list
        replaced: dict[str, Callable[..., Errors]] = {
            "$ref": self._ref,
            UNRESOLVED: self._unresolved,
            "anyOf": self._any_of,
            "oneOf": self._one_of,
            "enum": self._enum,
            "multipleOf": self._multiple_of,
            "uniqueItems": self._unique_items,
            "pattern": self._pattern,
            "format": self._format,
            "patternProperties": self._pattern_properties,
            "additionalProperties": self._additional_properties,
            "unevaluatedProperties": functools.partial(self._unevaluated, dict),
            "unevaluatedItems": functools.partial(self._unevaluated, list),
        }
        base = jsonschema.Draft202012Validator
        keywords = {name: self._timed(rule) for name, rule in (base.VALIDATORS | replaced).items()}
        extend: Callable[..., Any] = jsonschema.validators.extend
        self._validator = extend(base, keywords)(True)

    def first_error(self, value: Any, schema: Schema | bool) -> str | None:
        """The first thing that is wrong with `value`, if any. Raises Uncheckable."""
        self._deadline = time.thread_time() + self._budget.seconds
        try:
            error = next(self._validator.descend(value, schema), None)
        except TimeoutError:
            raise Uncheckable("it takes too long") from None
        except RecursionError:
            raise Uncheckable("it nests too deep") from None
        finally:
            self._budget.seconds = self._deadline - time.thread_time()
        if error is None:
            return None
        place = "".join(f"/{step}" for step in error.absolute_path) or "the top"
        return f"{error.validator or 'false'} fails at {place[:120]!a} ({error.message[-160:]!a})"

    def matches(self, pattern: str, text: str) -> bool:
        """Whether `pattern` is found in `text`. Raises TimeoutError."""
        compiled = self._compiled(pattern)
        assert compiled  # `normalize` drops a pattern that does not compile
        return compiled.search(text, timeout=SECONDS) is not None

    def _check_time(self) -> None:
        if time.thread_time() > self._deadline:
            raise TimeoutError

    def _timed(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            self._check_time()
            return rule(*arguments)

        return timed

    def _search(self, pattern: str, text: str) -> bool:
        self._check_time()
        return self.matches(pattern, text)

    def _is_valid(self, value: Any, schema: Schema | bool) -> bool:
        self._check_time()
        return next(self._validator.descend(value, schema), None) is None

    # Each keyword gets (validator, the keyword's value, the value to check, the schema).

    def _ref(self, validator: Any, ref: str, value: Any, _: Schema) -> Errors:
        yield from validator.descend(value, ref_target(self._root, ref))

    def _unresolved(self, validator: Any, ref: str, value: Any, _: Schema) -> Errors:
        raise Uncheckable(f"the $ref {ref!a} points outside it, and nothing is fetched")

    def _any_of(self, validator: Any, parts: list[Any], value: Any, _: Schema) -> Errors:
        if not any(self._is_valid(value, part) for part in parts):
            yield self._error("no branch matches")

    def _one_of(self, validator: Any, parts: list[Any], value: Any, _: Schema) -> Errors:
        if (count := sum(self._is_valid(value, part) for part in parts)) != 1:
            yield self._error(f"{count} branches match")

    def _enum(self, validator: Any, choices: list[Any], value: Any, _: Schema) -> Errors:
        if id(choices) not in self._enums:
            self._enums[id(choices)] = set(map(_hash_key, choices))
        if _hash_key(value) not in self._enums[id(choices)]:
            yield self._error("the value is not listed")

    def _multiple_of(self, validator: Any, step: float, value: Any, _: Schema) -> Errors:
        """In decimal arithmetic: as floats, 0.07 is not a multiple of 0.01."""
        if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
            yield self._error(f"{value} is not a multiple of {step}")

    def _unique_items(self, validator: Any, unique: bool, value: Any, _: Schema) -> Errors:
        if unique and isinstance(value, list) and len(set(map(_hash_key, value))) < len(value):
            yield self._error("an item is repeated")

    def _pattern(self, validator: Any, pattern: str, value: Any, _: Schema) -> Errors:
        if isinstance(value, str) and not self._search(pattern, value):
            yield self._error(f"{value[:60]} does not match")

    def _format(self, validator: Any, name: str, value: Any, schema: Schema) -> Errors:
        return self._pattern(validator, FORMATS[name], value, schema)

    def _pattern_properties(self, validator: Any, parts: Schema, value: Any, _: Schema) -> Errors:
        for pattern, part in parts.items() if isinstance(value, dict) else ():
            for key in value:
                if self._search(pattern, key):
                    yield from validator.descend(value[key], part, path=key)

    def _additional_properties(
        self, validator: Any, part: Any, value: Any, schema: Schema
    ) -> Errors:
        for key in value if isinstance(value, dict) else ():
            if not self._is_declared(key, schema):
                yield from self._descend(value, key, part)

    def _unevaluated(
        self, kind: type[Any], validator: Any, part: Any, value: Any, schema: Schema
    ) -> Errors:
        if isinstance(value, kind):
            keyword = "unevaluatedProperties" if kind is dict else "unevaluatedItems"
            seen = self._evaluated(value, {k: v for k, v in schema.items() if k != keyword})
            for key in value if kind is dict else range(len(value)):
                if key not in seen:
                    yield from self._descend(value, key, part)

    def _descend(self, value: Any, key: str | int, part: Schema | bool) -> Errors:
        if part is False:
            yield self._error(f"{str(key)[:60]} is not allowed")
        else:
            yield from self._validator.descend(value[key], part, path=key)

    def _is_declared(self, key: str, schema: Schema) -> bool:
        if key in schema.get("properties", ()):
            return True
        return any(self._search(pattern, key) for pattern in schema.get("patternProperties", ()))

    def _evaluated(self, value: Any, schema: Schema | bool) -> set[Any]:
        """The keys or indexes of `value` that `schema` and its matching subschemas cover."""
        self._check_time()
        if isinstance(schema, bool):
            return set()
        parts = [*schema.get("allOf", ()), *schema.get("anyOf", ()), *schema.get("oneOf", ())]
        seen: set[Any]
        if isinstance(value, dict):
            if "additionalProperties" in schema or "unevaluatedProperties" in schema:
                return set(value)
            seen = {key for key in value if self._is_declared(key, schema)}
            parts += [p for key, p in schema.get("dependentSchemas", {}).items() if key in value]
        else:
            if "items" in schema or "unevaluatedItems" in schema:
                return set(range(len(value)))
            seen = set(range(len(schema.get("prefixItems", ()))))
            if "contains" in schema:
                seen |= {i for i, v in enumerate(value) if self._is_valid(v, schema["contains"])}
        if "$ref" in schema:
            parts.append(ref_target(self._root, schema["$ref"]))
        if "if" in schema:
            holds = self._is_valid(value, schema["if"])
            parts += [schema["if"], schema.get("then" if holds else "else", True)]
        for part in parts:
            if self._is_valid(value, part):
                seen |= self._evaluated(value, part)
        return seen
