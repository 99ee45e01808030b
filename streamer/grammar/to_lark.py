"""Converts each kind of `Grammar` that a request may give into Lark text."""

from __future__ import annotations

import re

from dsv41_stream.common.json_data import well_formed
from dsv41_stream.errors import InputError
from dsv41_stream.sampling.params import Grammar

from .context import MAX_BRANCHES, MAX_PATTERN, CompileContext
from .errors import BadGrammar, too_complex
from .guidance import lark_regex
from .json_schema.compiler import SchemaCompiler
from .json_schema.normalize import Schema, normalize
from .json_schema.patterns import strip_anchors
from .lark import Lark, literal

ANSWER_SCHEMA = "the schema of the answer"  # its name in notices


def to_lark(
    grammar: Grammar, context: CompileContext, in_prompt: bool
) -> tuple[str, Schema | None]:
    """Return the Lark text, and for a JSON Schema also its normalized form.

    `in_prompt` says whether the model sees the schema.
    """
    source = grammar.source
    if grammar.kind == "json":
        schema = normalize(source, context, ANSWER_SCHEMA)
        lark = Lark()
        value = SchemaCompiler(lark, context, schema, ANSWER_SCHEMA, in_prompt).value([schema])
        if not value:
            raise BadGrammar("no value matches it")
        lark.define("start", value)
        return lark.text(), schema
    if grammar.kind == "choice":
        is_list = isinstance(source, list | tuple) and source
        if not (is_list and all(isinstance(text, str) for text in source)):
            raise InputError('The choices must be a list of strings, such as ["yes", "no"].')
        choices = context.count(" | ".join(literal(well_formed(text)) for text in source))
        return f"start: CHOICE\nCHOICE: {choices}", None
    if not isinstance(source, str):
        raise InputError("A grammar or a regular expression must be a string.")
    source = context.count(well_formed(source))
    if len(re.findall(r"\\[pPwWdDsS]", source)) > MAX_PATTERN:
        raise too_complex(f"it has over {MAX_PATTERN:,} character classes")
    if grammar.kind == "regex":
        return f"start: {lark_regex(strip_anchors(source) or source)}", None
    return _gbnf_to_lark(source), None


def _gbnf_to_lark(source: str) -> str:
    """Text that is Lark already is returned as it is."""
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
