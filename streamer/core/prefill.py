"""Reading a prompt, in steps that each end at a checkpoint."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from functools import partial

from dsv41_stream.engram.tables import Floats
from dsv41_stream.expert_store.telemetry import StepRecord
from dsv41_stream.kv_cache.cache import KVCache
from dsv41_stream.runtime.model_runner import Step, TakeLogits
from dsv41_stream.runtime.network import SPARE_ROWS
from dsv41_stream.runtime.weight_store import Progress

from .sequence import Cancel, SequenceState

CHECKPOINT_SPACING = 16384  # each one costs a prompt's tail


class Prefill:
    """Brings a transcript's state up to its tokens, then appends `new`."""

    def __init__(
        self, transcript: SequenceState, new: array[int], cancel: Cancel, progress: Progress | None
    ) -> None:
        self._transcript, self._cancel, self._progress = transcript, cancel, progress
        self._tokens = transcript.tokens + new
        self._logits: Floats | None = None

    def run(self, logit_rows: int, take: TakeLogits, marks: Sequence[int] = ()) -> None:
        """`take` gets the logits of the last `logit_rows` tokens, and `marks` get checkpoints."""
        own, total = self._transcript, len(self._tokens)
        first_logits, end = total - logit_rows, 0
        self._first = own.reusable(first_logits)
        while end < total:
            with own.turn(self._cancel) as state:
                state.go_back(min(len(own.tokens), max(first_logits, end)))
                start, end = state.length, self._step_end(state, marks)
                if start in marks:
                    state.keep_checkpoint()
                wanted = end - max(first_logits, start)
                self._step(state, end, wanted, take)
                if end >= len(own.tokens):
                    own.replace(self._tokens[:end], self._logits, end)
                if end - start > SPARE_ROWS or end in marks:
                    state.keep_checkpoint()
        self._report(total, 0, 0)

    def _step_end(self, state: KVCache, marks: Sequence[int]) -> int:
        start, total = state.length, len(self._tokens)
        useful = [m for m in marks if start < m < total - SPARE_ROWS and state.has_rings]
        end = min(useful, default=total)
        return start + CHECKPOINT_SPACING if end - start >= 2 * CHECKPOINT_SPACING else end

    def _step(self, state: KVCache, end: int, wanted: int, take: TakeLogits) -> None:
        """Gives one row of logits even if none is wanted, so that no NaN is committed."""

        def keep(rows: Floats) -> None:
            self._logits = rows[-1].copy()
            if wanted > 0:
                take(rows)

        own, start = self._transcript, state.length
        record = StepRecord(own.number, "prefill", start, end - start)
        poll, report = partial(own.poll, self._cancel), partial(self._report, start)
        own.run(state, Step(state.memory, self._tokens, record, poll, max(wanted, 1), keep, report))

    def _report(self, start: int, done: int, _: int) -> None:
        if self._progress:
            self._progress(start + done - self._first, len(self._tokens) - self._first)
