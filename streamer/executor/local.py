"""The executor of one machine: a `ModelRunner`, and the KV caches that it runs on."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from dsv41_stream.kv_cache.cache import KVCache, saved_bytes
from dsv41_stream.kv_cache.serialization import Cache
from dsv41_stream.runtime.graph.batch import Batch
from dsv41_stream.runtime.models.base import Block
from dsv41_stream.runtime.runner.draft_runner import Anchor, DraftRunner
from dsv41_stream.runtime.runner.model_runner import ModelRunner, Pauses, Poll, Step, TakeLogits

from .base import Executor


class _Running(NamedTuple):
    step: Step
    pauses: Pauses


class LocalExecutor(Executor):
    def __init__(self, runner: ModelRunner) -> None:
        self.runner = runner
        self._caches: dict[int, KVCache] = {}
        self._paused: _Running | None = None  # it holds the prefill workspace
        self._done: Step | None = None  # waiting for `commit`
        self._draft_runner: DraftRunner | None = None
        network = runner.networks.decode
        if network.draft:
            self._draft_runner = DraftRunner(runner, network.draft)

    def execute(self, batch: Batch, poll: Poll, take_logits: TakeLogits) -> float:
        running = self._resume(batch) or self._start(batch)
        step = running.step
        can_pause = batch.can_pause
        step.poll = poll
        step.take_logits = take_logits
        try:
            with self.runner.running(step):
                for _ in running.pauses:
                    if can_pause:
                        self._paused = running
                        return step.share_done
                    poll()
        except BaseException:
            self._drop(running)
            raise
        self._done = step
        return 1.0

    def _resume(self, batch: Batch) -> _Running | None:
        if not (batch.can_pause and self._paused):
            return None
        paused = self._paused
        self._paused = None
        if paused.step.batch.is_same(batch):
            return paused
        self._drop(paused)
        return None

    def _start(self, batch: Batch) -> _Running:
        caches = [self._caches[segment.kv_id] for segment in batch.segments]
        for segment, cache in zip(batch.segments, caches, strict=True):
            cache.begin(segment)
        step = Step.of(batch, [cache.memory for cache in caches])
        step.save_ring = caches[0].save_ring
        return _Running(step, self.runner.forward(step))

    def _drop(self, running: _Running) -> None:
        running.pauses.close()
        self.runner.finish(running.step)
        self.runner.backend.finish()

    def drop_paused_wave(self) -> None:
        paused, self._paused = self._paused, None
        if paused:
            self._drop(paused)

    def _drop_paused(self, kv_id: int) -> None:
        if self._paused and self._paused.step.batch.segments[0].kv_id == kv_id:
            self.drop_paused_wave()

    def commit(self, lengths: Sequence[int | None]) -> None:
        step = self._done
        assert step
        self._done = None
        segments = zip(step.batch.segments, step.record.segments, lengths, strict=True)
        for segment, record, length in segments:
            if length is not None:
                self._caches[segment.kv_id].commit(segment, length)
                record.committed = True
                record.accepted = segment.num_draft_tokens - (segment.end - length)
        self.runner.finish(step)

    def draft(self, anchors: Sequence[Anchor]) -> list[Block]:
        assert self._draft_runner
        states = [self._caches[anchor.kv_id].memory for anchor in anchors]
        return self._draft_runner.propose(anchors, states)

    def allocate(self, kv_id: int) -> None:
        network = self.runner.networks.prefill
        backend = self.runner.backend
        has_rings = any(cache.window for cache in network.caches)
        self._caches[kv_id] = KVCache(network, backend, backend.new_state(), has_rings)

    def free(self, kv_id: int) -> None:
        self._drop_paused(kv_id)
        self.runner.backend.bind([])
        del self._caches[kv_id]

    def reusable(self, kv_id: int, length: int) -> int:
        cache = self._caches.get(kv_id)
        return cache.nearest(length) if cache else 0

    def is_whole(self, kv_id: int) -> bool:
        return self._caches[kv_id].is_whole

    def truncate(self, kv_id: int, length: int) -> int:
        self._drop_paused(kv_id)
        cache = self._caches[kv_id]
        cache.go_back(length)
        return cache.length

    def copy(self, source_id: int, kv_id: int, length: int) -> None:
        self._caches[kv_id].copy_from(self._caches[source_id], length)

    def checkpoint(self, kv_id: int) -> None:
        self._caches[kv_id].keep_checkpoint()

    def num_bytes(self, kv_id: int) -> int:
        cache = self._caches[kv_id]
        return saved_bytes(cache.network, cache.length, len(cache.checkpoints))

    def stored(self, kv_id: int) -> AbstractContextManager[Cache]:
        return nullcontext(self._caches[kv_id])

    def close(self) -> None:
        for kv_id in list(self._caches):
            self.free(kv_id)
