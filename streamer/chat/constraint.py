"""What an answer may hold at each stage: its grammar, its calls' grammar, its thinking budget."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import deepseek_recipe as recipe
import numpy as np

from dsv41_stream.engram.tables import Floats
from dsv41_stream.sampling.grammar import MaskVocabulary, Matcher, can_start_with, lark_grammar
from dsv41_stream.sampling.params import Grammar, SamplingParams
from dsv41_stream.sampling.processors import LogitsProcessor
from dsv41_stream.sampling.schemas import Schemas
from dsv41_stream.tokenizer import Tokenizer

from .formats.base import Format, Tool, forces_call, offered_tools
from .parser import Parser, Stage


@dataclass
class Rules:
    """Grammars as text, which cost little while their request waits. At most one is set."""

    answer: str | None = None  # of all that follows the reasoning, calls included
    calls: str | None = None  # of each calls block in a free answer
    written: list[int] = field(default_factory=list)  # what the prompt holds of `answer`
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
        answer = lark_grammar(schemas.lark(grammar))
        can_start_with(self._vocabulary, answer, [])
        return Rules(answer=answer, notices=tuple(schemas.notices))

    def for_chat(
        self, conversation: recipe.Conversation, form: Format, grammar: Grammar | None
    ) -> Rules:
        schemas = Schemas()
        tools = _tools(conversation)
        response_format = _response_format(conversation)
        if grammar and response_format:
            schemas.notice("the response format", "not enforced, since there is a grammar")
        wanted = grammar or response_format
        last = conversation.messages[-1]

        rules = None
        if forces_call(conversation):
            answer = lark_grammar("start: calls\n" + form.calls_rules(tools, schemas, lazy=False))
            rules = Rules(answer=answer, written=form.opening(conversation))
            can_start_with(self._vocabulary, answer, [])
        elif wanted:
            start = "start: @answer"
            if tools:
                start += " | calls\n" + form.calls_rules(tools, schemas, lazy=False)
            answer = lark_grammar(start, answer=schemas.lark(wanted))
            # A response format describes the whole message. A grammar, only what is generated.
            begun = last.content if last.prefix and not grammar else ""
            written = self._tokenizer.encode(begun, markers=False)
            if can_start_with(self._vocabulary, answer, written):
                rules = Rules(answer=answer, written=written)
            else:
                schemas.notice("the response format", "not enforced: the answer's start breaks it")
        rules = rules or self._for_free_answer(tools, form, schemas)
        rules.notices = tuple(schemas.notices)
        return rules

    def _for_free_answer(self, tools: Sequence[Tool], form: Format, schemas: Schemas) -> Rules:
        if not tools:
            return Rules()
        calls = lark_grammar("start: calls\n" + form.calls_rules(tools, schemas, lazy=True))
        if any(tool.schema is not None for tool in tools):  # names alone always compile
            can_start_with(self._vocabulary, calls, [])
        return Rules(calls=calls)


def _tools(conversation: recipe.Conversation) -> list[Tool]:
    forced = forces_call(conversation)
    tools = []
    for tool in offered_tools(conversation):
        schema = tool.parameters if tool.strict or forced else None
        tools.append(Tool(tool.name, schema if isinstance(schema, dict) else None))
    return tools


def _response_format(conversation: recipe.Conversation) -> Grammar | None:
    if conversation.response_format == "json_object":
        return Grammar("json", {"type": "object"})
    if conversation.response_format == "json_schema":
        return Grammar("json", conversation.response_schema)
    if conversation.response_format == "regex":
        return Grammar("regex", conversation.response_regex)
    return None


class Constraint(LogitsProcessor):
    """The last processor. Its own parser tells it the stage, so it agrees with the output's."""

    def __init__(
        self,
        rules: Rules,
        parser: Parser,
        vocabulary: MaskVocabulary,
        params: SamplingParams,
        reasoning_markers: tuple[int, int] | None = None,
    ) -> None:
        self._rules = rules
        self._parser = parser
        self._vocabulary = vocabulary
        self._budget = params.thinking_budget  # the reasoning tokens that are left
        self._reasoning_markers = reasoning_markers
        self._matcher: Matcher | None = None

    @property
    def idle(self) -> bool:
        if self._rules.answer:
            return False
        if self._parser.stage is Stage.REASONING:
            return self._budget != 0
        return self._parser.stage is Stage.TEXT

    def apply(self, logits: Floats) -> Floats:
        if self._parser.stage is Stage.REASONING and self._reasoning_markers:
            end_of_reasoning, opens_call = self._reasoning_markers
            if self._budget == 0:
                logits.fill(-np.inf)
                logits[end_of_reasoning] = 0
            elif self._rules.answer:  # the answer is still owed
                logits[[opens_call, *self._vocabulary.ends]] = -np.inf
            return logits
        matcher = self._current_matcher()
        return matcher.mask(logits) if matcher else logits

    def accept(self, token: int) -> None:
        if self._budget and self._parser.stage is Stage.REASONING:
            self._budget -= 1
        if token in self._vocabulary.ends:  # with ignore_eos the answer goes on from where it was
            return
        if matcher := self._current_matcher():
            matcher.consume([token])
        self._parser.push(token)
        if not self._rules.answer and self._parser.stage is not Stage.CALLS:
            self._matcher = None

    def num_allowed(self, draft: Sequence[int]) -> int:
        if self._parser.stage is Stage.REASONING and self._budget is not None:
            return min(len(draft), self._budget + 1)
        return self._matcher.num_allowed(draft) if self._matcher else len(draft)

    def _current_matcher(self) -> Matcher | None:
        """Made when it is first needed, so only running requests hold a compiled grammar."""
        stage = self._parser.stage
        if self._matcher or stage is Stage.REASONING:
            return self._matcher
        if self._rules.answer:
            self._matcher = Matcher(self._vocabulary, self._rules.answer)
            self._matcher.consume(self._rules.written)
        elif self._rules.calls and stage is Stage.CALLS:
            self._matcher = Matcher(self._vocabulary, self._rules.calls)
            self._matcher.consume(self._parser.block_opening)
        return self._matcher
