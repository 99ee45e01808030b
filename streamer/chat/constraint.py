"""Which tokens may come next: by the answer's grammars, and by the rules of the reasoning."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dsv41_stream.common.types import Floats
from dsv41_stream.grammar.matcher import MaskVocabulary, Matcher
from dsv41_stream.sampling.params import SamplingParams
from dsv41_stream.sampling.processors import LogitsProcessor

from .events import Text
from .loops import LoopDetector
from .parser import Parser, Stage
from .rules import Rules

MAX_EARLY_ENDS = 4  # end tokens that are drawn again in one reasoning, before it is ended


class Constraint(LogitsProcessor):
    """The last processor. Its own parser tells it the stage, so it agrees with the output's."""

    def __init__(
        self,
        rules: Rules,
        parser: Parser,
        vocabulary: MaskVocabulary,
        params: SamplingParams,
        end_of_reasoning: int | None = None,
    ) -> None:
        self._rules = rules
        self._parser = parser
        self._vocabulary = vocabulary
        self._ignore_eos = params.ignore_eos
        self._budget = params.thinking_budget  # the reasoning tokens that are left
        self._end_of_reasoning = end_of_reasoning
        self._loops = LoopDetector()
        self._matcher: Matcher | None = None
        self._redrawing = False  # an end token was drawn for this place, and rejected
        self._redrew_last = False  # the same, for the place before
        self._early_ends = 0
        self._answer_owed = False  # the model tried to end in its reasoning, and has not answered

    @property
    def idle(self) -> bool:
        if self._parser.stage is Stage.REASONING:
            return self._budget != 0
        return not (self._rules.answer or (self._rules.calls and self._parser.stage is Stage.CALLS))

    def apply(self, logits: Floats) -> Floats:
        if self._redrawing:
            logits[list(self._vocabulary.ends)] = -np.inf
        if self._parser.stage is Stage.REASONING:
            if self._budget == 0 or logits.max() == -np.inf:
                logits.fill(-np.inf)
                logits[self._end_of_reasoning] = 0
            return logits
        if self._redrawing and logits.max() == -np.inf:  # the caller allows nothing else
            logits[min(self._vocabulary.ends)] = 0
        matcher = self._current_matcher()
        return matcher.mask(logits) if matcher else logits

    def rejects(self, token: int) -> bool:
        """An end token that would leave the answer empty, or a call half written."""
        if token not in self._vocabulary.ends or self._ignore_eos or self._redrawing:
            return False
        if self._parser.stage is not Stage.REASONING:
            self._redrawing = self._parser.call_pending or self._answer_owed
        elif not self._ends_with_valid_call():
            self._redrawing = True
            self._answer_owed = not self._rules.answer  # else the grammar knows
            self._early_ends += 1
            if self._redrew_last or self._early_ends >= MAX_EARLY_ENDS:  # it is not quoting
                self._budget = 0
        return self._redrawing

    def accept(self, token: int) -> None:
        self._redrew_last, self._redrawing = self._redrawing, False
        if self._parser.stage is Stage.REASONING:
            if self._budget:
                self._budget -= 1
            if self._loops.push(token):
                self._budget = 0
        if token in self._vocabulary.ends:  # with ignore_eos the answer goes on from where it was
            return
        if matcher := self._current_matcher():
            matcher.consume([token])
        pieces = self._parser.push(token)
        in_calls = self._parser.stage is Stage.CALLS
        if self._answer_owed:
            has_text = any(isinstance(piece, Text) and piece.text.strip() for piece in pieces)
            self._answer_owed = not (has_text or in_calls)
        if not self._rules.answer and not in_calls:
            self._matcher = None

    def num_allowed(self, draft: Sequence[int]) -> int:
        if self._parser.stage is Stage.REASONING and self._budget is not None:
            return min(len(draft), self._budget + 1)
        return self._matcher.num_allowed(draft) if self._matcher else len(draft)

    def release(self) -> None:
        """Frees the grammar's memory until the next token."""
        if self._matcher:
            self._matcher.release()

    def _ends_with_valid_call(self) -> bool:
        """Whether the model has made its call, and only left out the end of the reasoning."""
        block = self._parser.drafted_call
        grammar = self._rules.answer or self._rules.calls
        if not (block and grammar):
            return False
        matcher = Matcher(self._vocabulary, grammar)
        for token in block:
            if not matcher.num_allowed([token]):
                return False
            matcher.consume([token])
        return matcher.num_allowed([min(self._vocabulary.ends)]) == 1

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
