"""A request's JSON Schemas and grammars, within the limits that they share."""

from __future__ import annotations

import json
import re
import time
from typing import Any

from dsv41_stream.common.json_data import well_formed
from dsv41_stream.errors import InputError
from dsv41_stream.sampling.params import Grammar

from .errors import BadGrammar, too_complex
from .json_schema.normalize import MAX_BRANCHES, Normalizer, Schema
from .json_schema.patterns import whole_match
from .lark import literal
from .matcher import compile_problem, lark_grammar, regex

MAX_SIZE = 100_000  # characters of one request's schemas, without their annotations
MAX_PATTERN = 1_000  # characters, and a grammar's Unicode classes: each takes 6 KB to parse
MAX_SECONDS = 3.0  # of processor time
MAX_NOTICES = 16


class Schemas:
    """Belongs to one request, whose schemas share the limits."""

    def __init__(self) -> None:
        self.notices: list[str] = []
        self._size = 0
        self._deadline = time.thread_time() + MAX_SECONDS
        self._problems: dict[str, str | None] = {}

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.thread_time()

    def check_time(self) -> None:
        if self.seconds_left < 0:
            raise too_complex(f"it takes over {MAX_SECONDS:g} seconds to compile")

    def notice(self, where: str, what: str) -> None:
        """The line goes into a log and a header, so it is short and ASCII."""
        line = f"{where}: {what}"[:200].encode("unicode_escape").decode()
        if line not in self.notices and len(self.notices) < MAX_NOTICES:
            self.notices.append(line)

    def normalize(self, schema: Any, where: str) -> Schema:
        """`schema` in the form of `normal_schema`. `where` names it in notices."""
        if not isinstance(schema, dict | bool):
            raise InputError('A JSON Schema must be an object, such as {"type": "object"}.')
        normalizer = Normalizer(schema, self._count_json)
        normal = normalizer.copy()
        for keyword in normalizer.ignored:
            self.notice(where, f"{keyword} has an unknown value, and is ignored")
        return normal

    def problem(self, body: str) -> str | None:
        """Why llguidance cannot compile a Lark rule with that body, if it cannot."""
        if body not in self._problems:
            self._problems[body] = compile_problem(lark_grammar(f"start: {body}"))
            self.check_time()
        return self._problems[body]

    def count(self, text: str) -> str:
        """Counts text that goes into the grammar as it is."""
        self._size += len(text)
        if self._size > MAX_SIZE:
            raise too_complex(f"it has over {MAX_SIZE:,} characters, annotations apart")
        return text

    def _count_json(self, value: object) -> None:
        self.check_time()
        self.count(json.dumps(value, ensure_ascii=False, separators=(",", ":")))

    def lark(self, grammar: Grammar) -> str:
        """Lark text that matches what `grammar` does. Its kind is not `json`."""
        source = grammar.source
        if grammar.kind == "choice":
            if not (isinstance(source, list | tuple) and source and _all_text(source)):
                raise InputError('The choices must be a list of strings, such as ["yes", "no"].')
            choices = self.count(" | ".join(literal(well_formed(text)) for text in source))
            return f"start: CHOICE\nCHOICE: {choices}"
        if not isinstance(source, str):
            raise InputError("A grammar or a regular expression must be a string.")
        source = self.count(well_formed(source))
        if len(re.findall(r"\\[pPwWdDsS]", source)) > MAX_PATTERN:
            raise too_complex(f"it has over {MAX_PATTERN:,} character classes")
        if grammar.kind == "regex":
            return f"start: {regex(whole_match(source) or source)}"
        return _lark_of_gbnf(source)


def _all_text(values: Any) -> bool:
    return all(isinstance(value, str) for value in values)


def _lark_of_gbnf(source: str) -> str:
    """Lark text passes through."""
    from llguidance.gbnf_to_lark import any_to_lark

    if "%json" in source:
        raise InputError("A grammar cannot hold %json. Give the schema as the response format.")
    # Each rule has a colon. Those in strings count too, which errs on the safe side.
    if len(re.findall(r"::=|[:(\[]", source)) > MAX_BRANCHES:
        raise too_complex(f"it has over {MAX_BRANCHES:,} rules and groups")
    try:
        return any_to_lark(source)
    except Exception as error:  # the converter raises nothing narrower
        raise BadGrammar(str(error)[:200]) from error
