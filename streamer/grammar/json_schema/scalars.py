"""Lark rules for the numbers and strings of a schema."""

from __future__ import annotations

import contextlib
import json
from decimal import Decimal
from typing import Any

from dsv41_stream.grammar.context import MAX_PATTERN
from dsv41_stream.grammar.errors import BadGrammar
from dsv41_stream.grammar.guidance import lark_regex
from dsv41_stream.grammar.lark import Lark, either, literal, repeat

from .cases import AllOf, Case, Cases, allowed_types
from .normalize import Schema
from .number_ranges import Bound, multiples_regex, number_regex, tightest_high, tightest_low
from .patterns import FORMATS, search_to_fullmatch

MAX_LENGTH = 4_096  # for minLength and maxLength: the lexer keeps a state for each byte so far
MAX_MULTIPLE = 10**18  # llguidance counts in 64 bits

_JSON_OPTIONS = {"whitespace_flexible": False, "json_allow_general_unicode_escapes": True}


def json_spellings(value: Any) -> str:
    """Lark for each way in which JSON encoders write this string, number, boolean or null."""
    values = [value]
    if type(value) in (int, float) and abs(value) < 2**53 and value == int(value):
        values = [int(value), float(value)]
    texts = {json.dumps(v, ensure_ascii=escape): None for v in values for escape in (False, True)}
    return " | ".join(map(literal, texts))


class Scalars:
    """Adds rules to `lark`. A method that returns None has found that no value is valid."""

    def __init__(self, lark: Lark, cases: Cases) -> None:
        self._lark = lark
        self._cases = cases

    def number(self, case: Case, integer: bool) -> str | None:
        lows = _bounds(case, "minimum", "exclusiveMinimum")
        highs = _bounds(case, "maximum", "exclusiveMaximum")
        low = tightest_low(*lows) if lows else None
        high = tightest_high(*highs) if highs else None
        pattern = number_regex(low, high, integer)
        if not pattern:
            return None
        regexes = [f"/{pattern}/"]
        steps = []  # the values of multipleOf that no regex of ours describes
        for step in (Decimal(str(s["multipleOf"])) for s in case if "multipleOf" in s):
            if multiples := multiples_regex(step):
                regexes.append(f"/{multiples}/")
            else:
                steps.append(step)
        # With two decimal places or more, llguidance misses multiples that are written with fewer.
        if steps and len(regexes) == 1 and all(step * 10 == int(step * 10) for step in steps):
            with contextlib.suppress(BadGrammar):
                return self._multiples(steps, lows, highs, integer)
        if steps:
            self._cases.leave_to_validator("multipleOf")
        return self._lark.terminal(" & ".join(regexes))

    def string(self, case: Case) -> str | None:
        """The rule for a JSON string, with its quotes and escapes."""
        shortest, longest = self._cases.counts(case, "Length", MAX_LENGTH)
        if longest is not None and shortest > longest:
            return None
        schema: Schema = {"type": "string", "minLength": shortest}
        if longest is not None:
            schema["maxLength"] = longest
        if patterns := _patterns(case):
            with contextlib.suppress(BadGrammar):
                if max(map(len, patterns)) <= MAX_PATTERN:
                    return self.delegate(schema | {"allOf": [{"pattern": p} for p in patterns]})
            self._cases.leave_to_validator("pattern")
        return self._lark.rule(_json_directive(schema))

    def raw_strings(self, schemas: AllOf) -> list[str]:
        """Terminal bodies for the valid strings, without quotes or escapes. "" is any string."""
        bodies = []
        for case in self._cases.expand(schemas):
            values = self._cases.enum_values(case)
            if values is not None:
                texts = [literal(value) for value in values if isinstance(value, str)]
                bodies += [either(texts)] if texts else []
            elif "string" in allowed_types(case) and self.string(case):
                shortest, longest = self._cases.counts(case, "Length", MAX_LENGTH)
                regexes = [regex for regex in map(self.raw_pattern, _patterns(case)) if regex]
                if shortest or longest is not None:
                    regexes.append(f"/(?s:.{repeat(shortest, longest)})/")
                bodies.append(" & ".join(regexes))
        return [""] if "" in bodies else bodies

    def raw_pattern(self, pattern: str) -> str | None:
        """A Lark regex for the raw strings that match `pattern`. None if the lexer has none."""
        whole = search_to_fullmatch(pattern) if len(pattern) <= MAX_PATTERN else None
        if whole is None or self._cases.context.rule_error(lark_regex(whole)):
            self._cases.leave_to_validator("pattern")
            return None
        return lark_regex(whole)

    def delegate(self, schema: Schema) -> str | None:
        """A rule from llguidance's own schema compiler. Raises BadGrammar if that refuses."""
        body = _json_directive(schema)
        error = self._cases.context.rule_error(body)
        if error and "Unsatisfiable" not in error:
            raise BadGrammar(error)
        return None if error else self._lark.rule(body)

    def _multiples(
        self, steps: list[Decimal], lows: list[Bound], highs: list[Bound], integer: bool
    ) -> str | None:
        low = tightest_low(*lows, Bound(Decimal(-MAX_MULTIPLE)))
        high = tightest_high(*highs, Bound(Decimal(MAX_MULTIPLE)))
        whole = integer or any(step == int(step) for step in steps)
        rule = self.delegate({
            "type": "integer" if whole else "number",
            "allOf": [{"multipleOf": float(step)} for step in steps],
            "exclusiveMinimum" if low.exclusive else "minimum": float(low.value),
            "exclusiveMaximum" if high.exclusive else "maximum": float(high.value),
        })  # fmt: skip
        return rule and (f'{rule} ".0"?' if whole and not integer else rule)


def _json_directive(schema: Schema) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _JSON_OPTIONS}, ensure_ascii=False)}"


def _bounds(case: Case, inclusive: str, exclusive: str) -> list[Bound]:
    return [
        Bound(Decimal(str(schema[keyword])), keyword == exclusive)
        for schema in case
        for keyword in (inclusive, exclusive)
        if keyword in schema
    ]


def _patterns(case: Case) -> list[str]:
    patterns = [schema["pattern"] for schema in case if "pattern" in schema]
    return patterns + [FORMATS[schema["format"]] for schema in case if "format" in schema]
