"""Picks the rows of the next batch. It works on ids and lengths: no tensor, backend or clock.

A batch is either one decode step of several requests, or a wave: a chunk of one prompt, as in
chunked prefill. A long wave pauses between layers, so that decode steps can run meanwhile.
"""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from dsv41_stream.runtime.graph.batch import (
    CHECKPOINT_SPACING,
    MAX_DECODE_ROWS,
    Batch,
    Phase,
    Segment,
)
from dsv41_stream.runtime.graph.wave import MAX_WAVE_CHECKPOINTS, SPARE_ROWS

from .request import Request

# A prompt with this few tokens left does not wait for a paused wave. It runs in the decode
# workspace, a few rows at a time.
SHORT_PROMPT = 128

# (most draft tokens by kv_id, spare rows, requests in the batch) -> draft tokens by kv_id
Propose = Callable[[Mapping[int, int], int, int], Mapping[int, Sequence[int]]]


def prompt_checkpoints(start: int, end: int, requested: Iterable[int]) -> tuple[int, ...]:
    """The lengths at which a prefill from `start` to `end` keeps a checkpoint, ascending.

    The one at `end` also serves the last few lengths before it.
    """
    lengths = {end, *range(0, end, CHECKPOINT_SPACING)}
    lengths.update(length for length in requested if length < end - SPARE_ROWS)
    return tuple(sorted(length for length in lengths if length > start))


def _wave_end(request: Request, start: int, max_rows: int) -> int:
    ahead = [length for length in request.checkpoints if length > start]
    return min(
        start + max_rows,
        (start // CHECKPOINT_SPACING + 1) * CHECKPOINT_SPACING,
        ahead[min(MAX_WAVE_CHECKPOINTS, len(ahead) - 1)],
    )


class _PausedWave(NamedTuple):
    """The wave that holds the prefill workspace, which is borrowed from the expert cache."""

    batch: Batch
    is_orphaned: bool = False  # its request has left, but a retry could still resume it

    def includes(self, kv_id: int) -> bool:
        return any(segment.kv_id == kv_id for segment in self.batch.segments)


class Scheduler:
    """Call `schedule` for a batch, and `update` once it has run or paused.

    `max_wave_rows()` is the longest wave that fits now. `lookback` is how many earlier tokens a
    segment needs. `depth` decode batches may be in flight at once: one for each machine.

    The scheduler owns the paused wave. An orphaned one is kept until another request wants to run.
    Then `drop_wave` is called, which gives the expert cache its slots back.
    """

    def __init__(
        self,
        max_wave_rows: Callable[[], int],
        lookback: int,
        propose: Propose | None = None,
        depth: int = 1,
        drop_wave: Callable[[], object] | None = None,
    ) -> None:
        self._max_wave_rows = max_wave_rows
        self._lookback = lookback
        self._propose = propose
        self._depth = depth
        self._drop_wave = drop_wave
        # Both by `kv_id`, longest wait first.
        self._prefilling: dict[int, Request] = {}
        self._decoding: dict[int, Request] = {}
        self._in_flight: list[Batch] = []  # decode batches that `update` has not seen yet
        self._paused: _PausedWave | None = None
        self._decode_seconds_owed = 0.0

    def add_prompt(self, request: Request) -> None:
        self._prefilling[request.kv_id] = request

    def add_decode(self, request: Request) -> None:
        self._prefilling.pop(request.kv_id, None)
        self._decoding[request.kv_id] = request

    def remove(self, request: Request) -> None:
        self._prefilling.pop(request.kv_id, None)
        self._decoding.pop(request.kv_id, None)
        if self._paused and self._paused.includes(request.kv_id):
            self._paused = self._paused._replace(is_orphaned=True)

    def schedule(self) -> Batch | None:
        """The next batch, if any. When both have work, prefill and decode share time equally."""
        ready = [request for request in self._decoding.values() if request.tokens_allowed > 0]
        size = min(math.ceil(len(ready) / self._depth), MAX_DECODE_ROWS)
        if ready or self._prefilling:
            self._drop_orphaned_wave()
        if not (ready and self._prefilling):
            self._decode_seconds_owed = 0.0
        if self._in_flight:
            ready = self._not_in_flight(ready) if len(self._in_flight) < self._depth else []
        if ready and (self._decode_seconds_owed > 0 or not self._prefilling):
            self._in_flight.append(self._decode_batch(ready[:size]))
            return self._in_flight[-1]
        return self._prefill_batch()

    def _drop_orphaned_wave(self) -> None:
        paused = self._paused
        if paused and paused.is_orphaned and not any(map(paused.includes, self._prefilling)):
            self._paused = None
            if self._drop_wave:
                self._drop_wave()

    def _not_in_flight(self, requests: list[Request]) -> list[Request]:
        busy = {segment.kv_id for batch in self._in_flight for segment in batch.segments}
        return [request for request in requests if request.kv_id not in busy]

    def update(self, batch: Batch, seconds: float, done: bool) -> None:
        """Record that `batch` ran for that long. Its requests go to the back of their queue."""
        prefill = batch.phase is Phase.PREFILL
        self._decode_seconds_owed += seconds if prefill else -seconds
        if batch.can_pause:  # it has resumed any orphaned wave, or has taken its workspace
            self._paused = None if done else _PausedWave(batch)
        if not prefill:
            self._in_flight.remove(batch)
        queue = self._prefilling if prefill else self._decoding
        for segment in batch.segments:
            if segment.kv_id in queue:
                queue[segment.kv_id] = queue.pop(segment.kv_id)

    def _prefill_batch(self) -> Batch | None:
        paused = self._paused
        for request in self._prefilling.values():
            if not paused or paused.is_orphaned:
                max_rows = self._max_wave_rows()
            elif paused.includes(request.kv_id):
                return paused.batch
            elif request.checkpoints[-1] - request.num_computed <= SHORT_PROMPT:
                max_rows = MAX_DECODE_ROWS
            else:
                continue
            return Batch(Phase.PREFILL, (self._prefill_segment(request, max_rows),))
        return None

    def _prefill_segment(self, request: Request, max_rows: int) -> Segment:
        start = request.num_computed
        end = _wave_end(request, start, max_rows)
        next_end = _wave_end(request, end, max_rows) if end < request.checkpoints[-1] else end
        return self._segment(request, end, draft=())._replace(
            logits_from=request.logits_from,
            checkpoints=tuple(length for length in request.checkpoints if length > start),
            tail_start=request.tail_start,
            next_ids=request.tokens[end:next_end],
        )

    def _decode_batch(self, requests: list[Request]) -> Batch:
        """One row per request. Spare rows go to known tokens that the cache lacks, then drafts."""
        spare = MAX_DECODE_ROWS - len(requests)
        ends = []
        max_drafted = {}
        for request in requests:
            behind = len(request.tokens) - request.num_computed - 1
            extra = min(behind, spare, SPARE_ROWS - 1)
            spare -= extra
            ends.append(request.num_computed + 1 + extra)
            if not behind and request.tokens_allowed > 1:
                max_drafted[request.kv_id] = min(request.tokens_allowed, SPARE_ROWS) - 1
        drafts: Mapping[int, Sequence[int]] = {}
        if self._propose and max_drafted and spare:
            drafts = self._propose(max_drafted, spare, len(requests))
        segments = [
            self._segment(request, end, drafts.get(request.kv_id, ()))
            for request, end in zip(requests, ends, strict=True)
        ]
        return Batch(Phase.DECODE, tuple(segments))

    def _segment(self, request: Request, end: int, draft: Sequence[int]) -> Segment:
        start = request.num_computed
        return Segment(
            kv_id=request.kv_id,
            position=start,
            token_ids=request.tokens[start:end] + array("i", draft),
            earlier_ids=request.tokens[max(start - self._lookback, 0) : start],
            num_draft_tokens=len(draft),
        )
