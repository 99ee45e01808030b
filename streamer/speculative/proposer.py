"""An engine's source of draft tokens: its DSpark draft, or else copies."""

from __future__ import annotations

import functools
from array import array
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter

from dsv41_stream.runtime.batch import Batch
from dsv41_stream.runtime.draft_runner import Block

from .controller import DraftController, DraftToken
from .dspark import draft_tokens
from .ngram import copied

RunDraft = Callable[[int, int, int], Block]  # kv_id, position, anchor


class Proposer:
    """Call `propose` for the requests of a batch, and `observe` once that has run."""

    def __init__(self, run_draft: RunDraft | None) -> None:
        self._run_draft = run_draft
        self._controller = functools.cache(DraftController)  # one for each batch size
        self._drafts: dict[int, list[DraftToken]] = {}  # by kv_id
        self._seconds = 0.0

    def propose(self, kv_id: int, tokens: array[int], batch_size: int) -> list[int]:
        controller = self._controller(batch_size)
        self._drafts.pop(kv_id, None)
        if not controller.should_draft():
            return []
        began = perf_counter()
        draft = self._drafts[kv_id] = self.guess(kv_id, tokens)
        self._seconds += perf_counter() - began
        return [guess.token for guess in draft[: controller.choose(draft)]]

    def guess(self, kv_id: int, tokens: array[int]) -> list[DraftToken]:
        if self._run_draft is None or len(tokens) < 2:
            return copied(tokens)
        return draft_tokens(self._run_draft(kv_id, len(tokens) - 1, tokens[-1]))

    def observe(self, batch: Batch, seconds: float, sampled: Mapping[int, Sequence[int]]) -> None:
        """`sampled` has each `kv_id`'s new tokens."""
        controller = self._controller(len(batch.segments))
        for kv_id, tokens in sampled.items():
            controller.judge(self._drafts.pop(kv_id, ()), tokens)
        verified = sum(segment.num_draft_tokens for segment in batch.segments)
        accepted = sum(max(len(tokens) - 1, 0) for tokens in sampled.values())
        controller.account(self._seconds, seconds, verified, accepted)
        self._seconds = 0.0
