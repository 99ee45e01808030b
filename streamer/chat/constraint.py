"""The logits processor that enforces grammars, and makes sure that reasoning leads to an answer."""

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

MAX_EARLY_ENDS = 4  # rejected end tokens in the reasoning, after which its end is forced


class Constraint(LogitsProcessor):
    """Masks logits by the request's `Rules`. It runs after all other logits processors.

    It also forces the end of the reasoning when the thinking budget is spent or the model loops.
    It has a parser of its own, which sees the same tokens as the output's.
    """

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
        self._resampling = False  # an end token was sampled at this position, and rejected
        self._resampled_last = False  # the same, at the previous position
        self._early_ends = 0
        self._needs_answer = False  # the model tried to end in its reasoning, and has not answered

    @property
    def has_grammar(self) -> bool:
        return bool(self._rules.answer or self._rules.calls)

    @property
    def idle(self) -> bool:
        if self._parser.stage is Stage.REASONING:
            return self._budget != 0
        return not (self._rules.answer or (self._rules.calls and self._parser.stage is Stage.CALLS))

    def apply(self, logits: Floats) -> Floats:
        if self._resampling:
            logits[list(self._vocabulary.ends)] = -np.inf
        if self._parser.stage is Stage.REASONING:
            if self._budget == 0 or logits.max() == -np.inf:
                logits.fill(-np.inf)
                logits[self._end_of_reasoning] = 0
            return logits
        if self._resampling and logits.max() == -np.inf:  # the caller allows nothing else
            logits[min(self._vocabulary.ends)] = 0
        matcher = self._current_matcher()
        return matcher.mask(logits) if matcher else logits

    def rejects(self, token: int) -> bool:
        """Whether `token` is an end token that would leave no answer, or half a tool call."""
        if token not in self._vocabulary.ends or self._ignore_eos or self._resampling:
            return False
        if self._parser.stage is not Stage.REASONING:
            self._resampling = self._parser.call_pending or self._needs_answer
        elif not self._ends_with_valid_call():
            self._resampling = True
            self._needs_answer = not self._rules.answer  # a grammar enforces this itself
            self._early_ends += 1
            if self._resampled_last or self._early_ends >= MAX_EARLY_ENDS:  # it really means to end
                self._budget = 0
        return self._resampling

    def accept(self, token: int) -> None:
        self._resampled_last, self._resampling = self._resampling, False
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
        if self._needs_answer:
            has_text = any(isinstance(piece, Text) and piece.text.strip() for piece in pieces)
            self._needs_answer = not (has_text or in_calls)
        if not self._rules.answer and not in_calls:
            self._matcher = None

    def num_allowed(self, draft: Sequence[int]) -> int:
        if self._parser.stage is Stage.REASONING and self._budget is not None:
            return min(len(draft), self._budget + 1)
        return self._matcher.num_allowed(draft) if self._matcher else len(draft)

    def release(self) -> None:
        """Free the grammar's memory until the next token."""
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
        """The matcher that applies now. It is built late, so waiting requests hold none."""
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
