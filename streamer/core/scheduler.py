"""Picks the rows of the next batch. It works on ids and lengths: no tensor, backend or clock.

A batch is either one decode step of several requests, or a wave: the next chunk of each prompt
that waits, as far as they fit. A long wave pauses between layers, so that decode steps can run
meanwhile.
"""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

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
# Every few rows then read their own experts. So short prompts do wait for a wave that is not this
# many times as long as all of them, and share the next.
PASSING_RATIO = 4
RESTART_SHARE = 0.1  # a wave that has done less than this starts again, if more prompts can join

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


def _tokens_left(request: Request) -> int:
    return request.checkpoints[-1] - request.num_computed


class Waves(Protocol):
    """What the scheduler asks of the executor."""

    all_experts_fit: bool  # then nobody needs the memory that a paused wave holds

    def max_wave_rows(self) -> int: ...
    def fits_in_wave(self, segments: Sequence[Segment]) -> bool: ...
    def is_paused(self, batch: Batch) -> bool: ...
    def drop_paused_wave(self) -> None: ...


class _PausedWave(NamedTuple):
    """The wave that holds the prefill workspace, which is borrowed from the expert cache."""

    batch: Batch
    share_done: float = 0.0
    left: frozenset[int] = frozenset()  # the kv_ids whose requests were cancelled, or have failed

    @property
    def is_orphaned(self) -> bool:
        return len(self.left) == len(self.batch.segments)

    @property
    def kv_ids(self) -> list[int]:
        return [segment.kv_id for segment in self.batch.segments]


class Scheduler:
    """Call `schedule` for a batch, and `update` once it has run or paused.

    `lookback` is how many earlier tokens a segment needs. `depth` decode batches may be in flight
    at once: one for each machine.

    The scheduler owns the paused wave. It goes on for the others when one of its requests leaves.
    That of a lone request is kept for a retry, until another request wants to run.
    """

    def __init__(
        self, waves: Waves, lookback: int, propose: Propose | None = None, depth: int = 1
    ) -> None:
        self._waves = waves
        self._lookback = lookback
        self._propose = propose
        self._depth = depth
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
        paused = self._paused
        if paused and request.kv_id in paused.kv_ids:
            paused = self._paused = paused._replace(left=paused.left | {request.kv_id})
            if paused.is_orphaned and len(paused.left) > 1:
                self._drop_wave()

    def requests_of(self, wave: Batch) -> list[Request | None]:
        """The request of each segment of a prefill batch, or None where it has left."""
        left = self._left(wave)
        return [None if s.kv_id in left else self._prefilling[s.kv_id] for s in wave.segments]

    def _left(self, wave: Batch) -> frozenset[int]:
        return self._paused.left if self._paused and self._paused.batch is wave else frozenset()

    def replan(self, request: Request, max_lost_rows: int) -> bool:
        """Whether its checkpoints may change now. That drops a paused wave that it is in."""
        paused = self._paused
        if paused and request.kv_id in paused.kv_ids:
            if paused.share_done * paused.batch.num_rows > max_lost_rows:
                return False
            self._drop_wave()
        return True

    def _drop_wave(self) -> None:
        self._paused = None
        self._waves.drop_paused_wave()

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
        if paused and paused.is_orphaned and paused.left.isdisjoint(self._prefilling):
            self._paused = None
            if not self._waves.all_experts_fit:
                self._waves.drop_paused_wave()

    def _not_in_flight(self, requests: list[Request]) -> list[Request]:
        busy = {segment.kv_id for batch in self._in_flight for segment in batch.segments}
        return [request for request in requests if request.kv_id not in busy]

    def update(self, batch: Batch, seconds: float, share_done: float) -> None:
        """Record that `batch` ran for that long. Its requests go to the back of their queue."""
        prefill = batch.phase is Phase.PREFILL
        self._decode_seconds_owed += seconds if prefill else -seconds
        if batch.can_pause:  # it has resumed any orphaned wave, or has taken its workspace
            paused = _PausedWave(batch, share_done, self._left(batch))
            self._paused = paused if share_done < 1 else None
        if not prefill:
            self._in_flight.remove(batch)
        queue = self._prefilling if prefill else self._decoding
        for segment in batch.segments:
            if segment.kv_id in queue:
                queue[segment.kv_id] = queue.pop(segment.kv_id)

    def _prefill_batch(self) -> Batch | None:
        queue = list(self._prefilling.values())
        paused = self._paused
        if not paused or paused.is_orphaned:
            return self._pack(queue, self._waves.max_wave_rows()) if queue else None
        members = [request for request in self.requests_of(paused.batch) if request]
        if paused.left and not self._waves.is_paused(paused.batch):
            # The context of one that left has changed, which dropped the wave. Nobody joins now, so
            # that requests which come and go cannot hold up the others for ever.
            self._paused = None
            return self._pack(members, self._waves.max_wave_rows())

        in_wave = set(paused.kv_ids)
        waiting = [request for request in queue if request.kv_id not in in_wave]
        short = [request for request in waiting if _tokens_left(request) <= SHORT_PROMPT]
        max_passing = max(paused.batch.num_rows // PASSING_RATIO, MAX_DECODE_ROWS)
        if 0 < sum(map(_tokens_left, short)) <= max_passing:
            if queue.index(short[0]) < queue.index(members[0]):  # they take turns
                return self._pack(short, MAX_DECODE_ROWS)
        elif waiting and paused.share_done < RESTART_SHARE and not paused.left:
            larger = self._pack([*members, *waiting], self._waves.max_wave_rows())
            if len(larger.segments) > len(members):
                return larger
        return paused.batch

    def _pack(self, requests: Sequence[Request], max_rows: int) -> Batch:
        """The first request's next chunk, and those of the others that fit beside it, uncut."""
        first, *others = requests
        segments = [self._prefill_segment(first, max_rows)]
        spare = max_rows - len(segments[0].token_ids)
        for request in others:
            rows = _wave_end(request, request.num_computed, max_rows) - request.num_computed
            if rows <= spare and not (first.runs_alone or request.runs_alone):
                segment = self._prefill_segment(request, max_rows)
                if self._waves.fits_in_wave([*segments, segment]):
                    segments.append(segment)
                    spare -= rows
        return Batch(Phase.PREFILL, tuple(segments))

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
