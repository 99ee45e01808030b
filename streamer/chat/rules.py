"""What a request asks of its answer, as grammars and as schemas for the finished values."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field

import deepseek_recipe as recipe

from dsv41_stream.errors import InputError
from dsv41_stream.grammar.context import Schemas
from dsv41_stream.grammar.errors import BadGrammar
from dsv41_stream.grammar.json_schema.compiler import JsonGrammar
from dsv41_stream.grammar.json_schema.normalize import Schema
from dsv41_stream.grammar.json_schema.validation import Clock, check_json
from dsv41_stream.grammar.lark import Lark
from dsv41_stream.grammar.matcher import MaskVocabulary, can_start_with, compiling, lark_grammar
from dsv41_stream.sampling.params import Grammar
from dsv41_stream.tokenizer import Tokenizer

from .events import ToolCall
from .formats.base import Format, Tool, forces_call, offered_tools, tools_to_unwrap

_ANSWER = "the schema of the answer"


@dataclass
class Checks:
    """Normal schemas as JSON text, which costs little while the request waits."""

    message: str | None = None  # of all the message's text, with any start that it continues
    generated: str | None = None  # of the generated text alone
    calls: dict[str, str] = field(default_factory=dict)  # by the tool's name
    _clock: Clock = field(default_factory=Clock)

    def check_call(self, call: ToolCall) -> None:
        """Raises InvalidOutput."""
        if call.name in self.calls:
            what = f"The model's call of {call.name[:80]!a}"
            check_json(call.arguments, self.calls[call.name], what, self._clock)

    def check_text(self, text: str, generated_from: int) -> None:
        """Raises InvalidOutput."""
        for schema, start in ((self.message, 0), (self.generated, generated_from)):
            if schema:
                check_json(text[start:], schema, "The model's answer", self._clock)


@dataclass
class Rules:
    """Grammars as text, which cost little while their request waits. At most one is set."""

    answer: str | None = None  # of all that follows the reasoning, calls included
    calls: str | None = None  # of each calls block in a free answer
    written: list[int] = field(default_factory=list)  # what the prompt holds of `answer`
    checks: Checks = field(default_factory=Checks)
    notices: tuple[str, ...] = ()


class RuleMaker:
    """Compiles what a request brought, so that a bad grammar is refused on the caller's thread."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: MaskVocabulary) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary

    def for_completion(self, grammar: Grammar | None) -> Rules:
        if grammar is None:
            return Rules()
        schemas = Schemas()
        with compiling:
            lark, schema = _compiled(grammar, schemas, shown=False)
            answer = lark_grammar(lark)
            can_start_with(self._vocabulary, answer, [])
        return Rules(answer=answer, checks=Checks(generated=schema), notices=tuple(schemas.notices))

    def for_chat(
        self, conversation: recipe.Conversation, form: Format, grammar: Grammar | None
    ) -> Rules:
        has_schema = forces_call(conversation) or any(t.strict for t in offered_tools(conversation))
        if not (has_schema or grammar or _response_format(conversation)):
            return self._for_chat(conversation, form, grammar)  # cheap, so it waits for nobody
        with compiling:
            return self._for_chat(conversation, form, grammar)

    def _for_chat(
        self, conversation: recipe.Conversation, form: Format, grammar: Grammar | None
    ) -> Rules:
        schemas = Schemas()
        tools = _tools(conversation, schemas)
        response_format = _response_format(conversation)
        if forces_call(conversation):
            answer = lark_grammar("start: calls\n" + form.calls_rules(tools, schemas, lazy=False))
            rules = Rules(answer=answer, written=form.opening(conversation))
            can_start_with(self._vocabulary, answer, [])
        elif wanted := grammar or response_format:
            start = "start: @answer"
            if tools:
                start += " | calls\n" + form.calls_rules(tools, schemas, lazy=False)
            lark, schema = _compiled(wanted, schemas, shown=grammar is None)
            rules = Rules(answer=lark_grammar(start, answer=lark))
            # A response format describes the whole message. A grammar, only what is generated.
            if grammar:
                rules.checks = Checks(_beside_grammar(response_format, schemas), schema)
            else:
                rules.checks = Checks(message=schema)
                rules.written = self._begun(conversation)
            assert rules.answer
            if not can_start_with(self._vocabulary, rules.answer, rules.written):
                raise InputError(
                    "The message that the answer continues breaks the response format. "
                    "Correct that message, or leave one of the two out."
                )
        else:
            rules = self._for_free_answer(tools, form, schemas)
        rules.checks.calls = {t.name: _as_text(t.schema) for t in tools if t.schema is not None}
        rules.notices = tuple(schemas.notices)
        return rules

    def _begun(self, conversation: recipe.Conversation) -> list[int]:
        last = conversation.messages[-1]
        return self._tokenizer.encode(last.content if last.prefix else "", special=False)

    def _for_free_answer(self, tools: Sequence[Tool], form: Format, schemas: Schemas) -> Rules:
        if not tools:
            return Rules()
        calls = lark_grammar("start: calls\n" + form.calls_rules(tools, schemas, lazy=True))
        if any(tool.schema is not None for tool in tools):  # names alone always compile
            can_start_with(self._vocabulary, calls, [])
        return Rules(calls=calls)


def _as_text(schema: Schema) -> str:
    return json.dumps(schema, separators=(",", ":"))


def _compiled(grammar: Grammar, schemas: Schemas, shown: bool) -> tuple[str, str | None]:
    """Lark text, and for a JSON Schema its normal form as text."""
    if grammar.kind != "json":
        return schemas.lark(grammar), None
    schema = schemas.normalize(grammar.source, _ANSWER)
    lark = Lark()
    value = JsonGrammar(lark, schemas, schema, _ANSWER, shown).value([schema])
    if not value:
        raise BadGrammar("no value matches it")
    lark.define("start", value)
    return lark.text(), _as_text(schema)


def _beside_grammar(response_format: Grammar | None, schemas: Schemas) -> str | None:
    """The schema that an answer is checked against, where a grammar guides it instead."""
    if response_format is None:
        return None
    if response_format.kind != "json":
        raise InputError("An answer follows one grammar or regex. Send only one.")
    schemas.notice("the response format", "checked only when the answer is finished")
    return _as_text(schemas.normalize(response_format.source, _ANSWER))


def _tools(conversation: recipe.Conversation, schemas: Schemas) -> list[Tool]:
    forced = forces_call(conversation)
    unwrap = tools_to_unwrap(conversation)
    tools = []
    for offered in offered_tools(conversation):
        tool = Tool(offered.name, None, offered.name in unwrap)
        if offered.strict or forced:
            tool = tool._replace(schema=schemas.normalize(offered.parameters or {}, tool.where))
        tools.append(tool)
    return tools


def _response_format(conversation: recipe.Conversation) -> Grammar | None:
    if conversation.response_format == "json_object":
        return Grammar("json", {"type": "object"})
    if conversation.response_format == "json_schema":
        return Grammar("json", conversation.response_schema)
    if conversation.response_format == "regex":
        return Grammar("regex", conversation.response_regex)
    return None
