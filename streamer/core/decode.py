"""Generating: each step runs the newest token, with any guesses at the next ones."""

from __future__ import annotations

from array import array
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter

from dsv41_stream.engram.tables import Floats
from dsv41_stream.expert_store.telemetry import StepRecord
from dsv41_stream.kv_cache.cache import KVCache
from dsv41_stream.runtime.model_runner import Step
from dsv41_stream.speculative.controller import DraftToken

from .prefill import Prefill
from .sequence import Cancel, SequenceState


class Decoder:
    def __init__(
        self,
        transcript: SequenceState,
        sampler: Callable[[Floats], int],
        stops: frozenset[int],
        cancel: Cancel,
    ) -> None:
        self._transcript, self._sampler, self._stops = transcript, sampler, stops
        self._cancel, self._poll = cancel, partial(transcript.poll, cancel)

    def generate(self, count: int) -> Iterator[int]:
        own, limit = self._transcript, self._transcript.core.plan.context_length
        chosen: deque[int] = deque()
        seen, length = None, 0
        while count and len(own.tokens) < limit:
            own.check_open()
            self._poll()
            if own.tokens is not seen or len(own.tokens) != length:  # changed since the last yield
                own.check_not_empty()
                chosen = deque(self._begin())
            chosen = chosen or deque(self._step(min(count, limit - len(own.tokens))))
            token = chosen.popleft()
            own.logits = None  # first: another thread may be forking
            own.tokens.append(token)
            seen, length, count = own.tokens, len(own.tokens), count - 1
            yield token
            if token in self._stops:
                return

    def _begin(self) -> list[int]:
        """The first token, unless the last one of the transcript is for a decode step to run."""
        own = self._transcript
        last = len(own.tokens) - 1
        if own.logits is None and (last < own.prompt_end or own.reusable(last) < last):
            Prefill(own, array("i"), self._cancel, None).run(1, lambda rows: None)
        with own.turn(self._cancel) as state:
            state.go_back(len(own.tokens) - (own.logits is None))
            if own.logits is None:
                return []
            state.keep_checkpoint()
            return [self._sampler(own.logits)]

    def _step(self, room: int) -> list[int]:
        """Up to `room` tokens."""
        own = self._transcript
        with own.turn(self._cancel) as state:
            state.go_back(len(own.tokens) - 1)
            drafting, began = own.core.drafting, perf_counter()
            if not drafting:
                return self._verify(state, [])
            guesses = []
            if drafting.pacer.should_draft() and room > 1 and state.length == len(own.tokens) - 1:
                guesses = drafting.guess(own.tokens, state.memory, own.number, self._poll)
            verified, drafted = min(drafting.pacer.choose(guesses), room - 1), perf_counter()
            chosen = self._verify(state, guesses[:verified])
            drafting.pacer.judge(guesses, chosen)
            drafting.pacer.account(
                drafted - began, perf_counter() - drafted, verified, len(chosen) - 1
            )
            return chosen

    def _verify(self, state: KVCache, guesses: list[DraftToken]) -> list[int]:
        """Samples each row as plain decoding would, for as long as the guesses agree."""
        own, ids = self._transcript, array("i", [guess.token for guess in guesses])
        start = len(own.tokens) - 1
        record = StepRecord(own.number, "decode", state.length, start - state.length + 1 + len(ids))
        record.drafted = len(ids)
        chosen: list[int] = []

        def sample(rows: Floats) -> None:
            for row, guess in zip(rows, [*ids, None], strict=True):
                chosen.append(self._sampler(row))
                if chosen[-1] != guess or guess in self._stops:
                    return
                record.accepted += 1

        tokens = own.tokens + ids if ids else own.tokens
        own.run(state, Step(state.memory, tokens, record, self._poll, 1 + len(ids), sample))
        state.length = start + len(chosen)
        return chosen
