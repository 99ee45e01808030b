"""Which rows run next. It holds ids and lengths: no tensor, no backend and no clock."""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence

from dsv41_stream.runtime.graph.batch import (
    CHECKPOINT_SPACING,
    MAX_DECODE_ROWS,
    Batch,
    Phase,
    Segment,
)
from dsv41_stream.runtime.graph.wave import MAX_WAVE_CHECKPOINTS, SPARE_ROWS

# A prompt with this little left does not wait for the prefill workspace. It takes the decode one,
# a few rows at a time.
SHORT_PROMPT = 128


class Schedulable:
    """What the scheduler knows of a request."""

    def __init__(self) -> None:
        self.kv_id = -1
        self.tokens = array("i")  # the prompt, and then what has been generated
        self.num_computed = 0  # of `tokens`, those that the KV cache has
        self.logits_from = 0  # the first position of the prompt whose logits are wanted
        self.checkpoints: tuple[int, ...] = ()  # ascending; the last is the prompt's end
        self.tail_start = 0  # as in `Segment`

    @property
    def room(self) -> int:
        """How many tokens it could take now."""
        raise NotImplementedError


# (most tokens by kv_id, spare rows, requests in the batch) -> draft tokens by kv_id
Propose = Callable[[Mapping[int, int], int, int], Mapping[int, Sequence[int]]]


def prompt_checkpoints(start: int, end: int, marks: Iterable[int]) -> tuple[int, ...]:
    """For a prompt that is read from `start` to `end`. The one at its end serves the last few."""
    lengths = {end, *range(0, end, CHECKPOINT_SPACING)}
    lengths.update(mark for mark in marks if mark < end - SPARE_ROWS)
    return tuple(sorted(length for length in lengths if length > start))


def _wave_end(request: Schedulable, start: int, most_rows: int) -> int:
    ahead = [length for length in request.checkpoints if length > start]
    return min(
        start + most_rows,
        (start // CHECKPOINT_SPACING + 1) * CHECKPOINT_SPACING,
        ahead[min(MAX_WAVE_CHECKPOINTS, len(ahead) - 1)],
    )


class Scheduler:
    """`wave` gives the most rows of a wave. `lookback` is how many earlier tokens a segment needs.

    Decoding requests are spread over `depth` batches, so that each machine has one to run.

    The scheduler owns the paused wave, and so the slots that it has borrowed. A wave whose request
    has left stays for a retry, until any other batch runs. Then `drop_wave` is called.
    """

    def __init__(
        self,
        wave: Callable[[], int],
        lookback: int,
        propose: Propose | None = None,
        depth: int = 1,
        drop_wave: Callable[[], object] | None = None,
    ) -> None:
        self._drop_wave = drop_wave
        self._depth = depth
        self._wave = wave
        self._lookback = lookback
        self._propose = propose
        # Both by `kv_id`, longest wait first.
        self._prefilling: dict[int, Schedulable] = {}
        self._decoding: dict[int, Schedulable] = {}
        self._under_way: list[Batch] = []  # decode batches that have yet to be `update`d
        self._paused: Batch | None = None  # the wave that holds the prefill workspace
        self._left_by: int | None = None  # the kv_id of a paused wave that has no request
        self._decode_seconds_owed = 0.0

    def add_prompt(self, request: Schedulable) -> None:
        self._prefilling[request.kv_id] = request

    def add_decode(self, request: Schedulable) -> None:
        self._prefilling.pop(request.kv_id, None)
        self._decoding[request.kv_id] = request

    def remove(self, request: Schedulable) -> None:
        self._prefilling.pop(request.kv_id, None)
        self._decoding.pop(request.kv_id, None)
        if self._paused and self._paused.segments[0].kv_id == request.kv_id:
            self._paused = None
            self._left_by = request.kv_id

    def schedule(self) -> Batch | None:
        """While there are both, prompts and decoding each get half of the time."""
        ready = [request for request in self._decoding.values() if request.room > 0]
        size = min(math.ceil(len(ready) / self._depth), MAX_DECODE_ROWS)
        if ready or self._prefilling:
            self._drop_left_wave()
        if not (ready and self._prefilling):
            self._decode_seconds_owed = 0.0
        if self._under_way:
            ready = self._not_under_way(ready) if len(self._under_way) < self._depth else []
        if ready and (self._decode_seconds_owed > 0 or not self._prefilling):
            self._under_way.append(self._decode_batch(ready[:size]))
            return self._under_way[-1]
        return self._prefill_batch()

    def _drop_left_wave(self) -> None:
        if self._left_by is not None and self._left_by not in self._prefilling:
            self._left_by = None
            if self._drop_wave:
                self._drop_wave()

    def _not_under_way(self, requests: list[Schedulable]) -> list[Schedulable]:
        busy = {segment.kv_id for batch in self._under_way for segment in batch.segments}
        return [request for request in requests if request.kv_id not in busy]

    def update(self, batch: Batch, seconds: float, done: bool) -> None:
        """`batch` has run for that long. Its requests go to the back of their queue."""
        prefill = batch.phase is Phase.PREFILL
        self._decode_seconds_owed += seconds if prefill else -seconds
        if batch.can_pause:
            self._paused = None if done else batch
            self._left_by = None  # this wave has gone on with it, or has taken its workspace
        if not prefill:
            self._under_way.remove(batch)
        queue = self._prefilling if prefill else self._decoding
        for segment in batch.segments:
            if segment.kv_id in queue:
                queue[segment.kv_id] = queue.pop(segment.kv_id)

    def _prefill_batch(self) -> Batch | None:
        for request in self._prefilling.values():
            if not self._paused:
                return self._wave_of(request, self._wave())
            if self._paused.segments[0].kv_id == request.kv_id:
                return self._paused
            if request.checkpoints[-1] - request.num_computed <= SHORT_PROMPT:
                return self._wave_of(request, MAX_DECODE_ROWS)
        return None

    def _wave_of(self, request: Schedulable, most_rows: int) -> Batch:
        start = request.num_computed
        end = _wave_end(request, start, most_rows)
        next_end = _wave_end(request, end, most_rows) if end < request.checkpoints[-1] else end
        segment = self._segment(request, end, draft=())._replace(
            logits_from=request.logits_from,
            checkpoints=tuple(length for length in request.checkpoints if length > start),
            tail_start=request.tail_start,
            next_ids=request.tokens[end:next_end],
        )
        return Batch(Phase.PREFILL, (segment,))

    def _decode_batch(self, requests: list[Schedulable]) -> Batch:
        """One row each. The spare ones go to catching up with known tokens, then to drafts."""
        spare = MAX_DECODE_ROWS - len(requests)
        ends = []
        most_drafted = {}
        for request in requests:
            behind = len(request.tokens) - request.num_computed - 1
            extra = min(behind, spare, SPARE_ROWS - 1)
            spare -= extra
            ends.append(request.num_computed + 1 + extra)
            if not behind and request.room > 1:
                most_drafted[request.kv_id] = min(request.room, SPARE_ROWS) - 1
        drafts: Mapping[int, Sequence[int]] = {}
        if self._propose and most_drafted and spare:
            drafts = self._propose(most_drafted, spare, len(requests))
        segments = [
            self._segment(request, end, drafts.get(request.kv_id, ()))
            for request, end in zip(requests, ends, strict=True)
        ]
        return Batch(Phase.DECODE, tuple(segments))

    def _segment(self, request: Schedulable, end: int, draft: Sequence[int]) -> Segment:
        start = request.num_computed
        return Segment(
            kv_id=request.kv_id,
            position=start,
            token_ids=request.tokens[start:end] + array("i", draft),
            earlier_ids=request.tokens[max(start - self._lookback, 0) : start],
            num_draft_tokens=len(draft),
        )
