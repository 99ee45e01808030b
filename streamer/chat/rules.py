"""Builds the grammars that constrain an answer, and the schemas that validate it afterwards."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field

import deepseek_recipe as recipe

from dsv41_stream.errors import BudgetError, InputError
from dsv41_stream.grammar.context import CompileContext
from dsv41_stream.grammar.guidance import compile_lock, lark_grammar
from dsv41_stream.grammar.json_schema.normalize import Schema, normalize
from dsv41_stream.grammar.json_schema.validation import TimeBudget, check_json
from dsv41_stream.grammar.matcher import MaskVocabulary, can_start_with
from dsv41_stream.grammar.to_lark import ANSWER_SCHEMA, to_lark
from dsv41_stream.sampling.params import Grammar
from dsv41_stream.tokenizer import Tokenizer

from .events import ToolCall
from .formats.base import Format, Tool, forces_call, offered_tools, tools_to_unwrap


@dataclass
class Checks:
    """Validates finished output. The schemas are kept as JSON text, which takes less memory."""

    message: str | None = None  # for the whole text, including a prefix that it continues
    generated: str | None = None  # for the generated text alone
    calls: dict[str, str] = field(default_factory=dict)  # by the tool's name
    _budget: TimeBudget = field(default_factory=TimeBudget)

    def check_call(self, call: ToolCall) -> None:
        """Raise InvalidOutput if the arguments break their tool's schema."""
        if call.name in self.calls:
            what = f"The model's call of {call.name[:80]!a}"
            check_json(call.arguments, self.calls[call.name], what, self._budget)

    def check_text(self, text: str, generated_from: int) -> None:
        """Raise InvalidOutput if `text` is invalid. The model wrote `text[generated_from:]`."""
        for schema, start in ((self.message, 0), (self.generated, generated_from)):
            if schema:
                check_json(text[start:], schema, "The model's answer", self._budget)


@dataclass
class Rules:
    """An answer's grammar, as text until the request runs: `answer`, `calls` or neither."""

    answer: str | None = None  # for all that follows the reasoning, tool calls included
    calls: str | None = None  # a lazy grammar, for each tool-call block in free text
    written: list[int] = field(default_factory=list)  # the start of `answer` that is in the prompt
    checks: Checks = field(default_factory=Checks)
    notices: tuple[str, ...] = ()


class RuleMaker:
    """Builds `Rules`, and compiles them once, so that a bad grammar is refused before any work."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: MaskVocabulary, has_memory: bool) -> None:
        self.has_memory = has_memory  # the plan has a `grammars` part
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary

    def for_completion(self, grammar: Grammar | None) -> Rules:
        if grammar is None:
            return Rules()
        self._check_memory()
        context = CompileContext()
        with compile_lock:
            lark, schema = to_lark(grammar, context, in_prompt=False)
            answer = lark_grammar(lark)
            can_start_with(self._vocabulary, answer, [])
        checks = Checks(generated=_as_text(schema) if schema else None)
        return Rules(answer=answer, checks=checks, notices=tuple(context.notices))

    def for_chat(
        self, conversation: recipe.Conversation, form: Format, grammar: Grammar | None
    ) -> Rules:
        if grammar or offered_tools(conversation) or _response_format(conversation):
            self._check_memory()
        has_schema = forces_call(conversation) or any(t.strict for t in offered_tools(conversation))
        if not (has_schema or grammar or _response_format(conversation)):
            return self._for_chat(conversation, form, grammar)  # cheap, so it needs no lock
        with compile_lock:
            return self._for_chat(conversation, form, grammar)

    def _for_chat(
        self, conversation: recipe.Conversation, form: Format, grammar: Grammar | None
    ) -> Rules:
        context = CompileContext()
        tools = _tools(conversation, context)
        response_format = _response_format(conversation)
        if forces_call(conversation):
            answer = lark_grammar("start: calls\n" + form.calls_rules(tools, context, lazy=False))
            rules = Rules(answer=answer, written=form.opening(conversation))
            can_start_with(self._vocabulary, answer, [])
        elif wanted := grammar or response_format:
            start = "start: @answer"
            if tools:
                start += " | calls\n" + form.calls_rules(tools, context, lazy=False)
            lark, schema = to_lark(wanted, context, in_prompt=grammar is None)
            rules = Rules(answer=lark_grammar(start, answer=lark))
            text = _as_text(schema) if schema else None
            # A response format describes the whole message. A grammar, only what is generated.
            if grammar:
                rules.checks = Checks(_beside_grammar(response_format, context), text)
            else:
                rules.checks = Checks(message=text)
                rules.written = self._prefix_tokens(conversation)
            assert rules.answer
            if not can_start_with(self._vocabulary, rules.answer, rules.written):
                raise InputError(
                    "The message that the answer continues breaks the response format. "
                    "Correct that message, or leave one of the two out."
                )
        else:
            rules = self._for_free_text(tools, form, context)
        rules.checks.calls = {t.name: _as_text(t.schema) for t in tools if t.schema is not None}
        rules.notices = tuple(context.notices)
        return rules

    def _check_memory(self) -> None:
        if not self.has_memory:
            raise BudgetError(
                "The memory budget is too small for tools, response formats and grammars. "
                "Raise --mem-budget, or use fewer contexts."
            )

    def _prefix_tokens(self, conversation: recipe.Conversation) -> list[int]:
        last = conversation.messages[-1]
        return self._tokenizer.encode(last.content if last.prefix else "", special=False)

    def _for_free_text(self, tools: Sequence[Tool], form: Format, context: CompileContext) -> Rules:
        if not tools:
            return Rules()
        calls = lark_grammar("start: calls\n" + form.calls_rules(tools, context, lazy=True))
        if any(tool.schema is not None for tool in tools):  # names alone always compile
            can_start_with(self._vocabulary, calls, [])
        return Rules(calls=calls)


def _as_text(schema: Schema) -> str:
    return json.dumps(schema, separators=(",", ":"))


def _beside_grammar(response_format: Grammar | None, context: CompileContext) -> str | None:
    """The schema of a response format that comes with a grammar, and so is only validated."""
    if response_format is None:
        return None
    if response_format.kind != "json":
        raise InputError("An answer follows one grammar or regex. Send only one.")
    context.notice("the response format", "checked only when the answer is finished")
    return _as_text(normalize(response_format.source, context, ANSWER_SCHEMA))


def _tools(conversation: recipe.Conversation, context: CompileContext) -> list[Tool]:
    forced = forces_call(conversation)
    unwrap = tools_to_unwrap(conversation)
    tools = []
    for offered in offered_tools(conversation):
        tool = Tool(offered.name, None, offered.name in unwrap)
        if offered.strict or forced:
            tool = tool._replace(schema=normalize(offered.parameters or {}, context, tool.where))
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
