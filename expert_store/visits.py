"""Lets the decode loop in C use the expert cache, so that a step does not need the GIL."""

from __future__ import annotations

from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from . import _store
from .arena import ExpertId, SlotArena
from .cache import EMPTY, MAX_MISSES, ExpertCache, Lease
from .files import ModelFile
from .guesses import rank_guesses
from .memory import PAGE
from .mirrors import Shares, split
from .read_pool import Read, Task
from .readers import FileReader
from .telemetry import Recorder, StepRecord

T = TypeVar("T")

PARTS = 3  # of an expert: gate, up and down
NO_SOURCE = (-1, 0, 0, 0)


@dataclass
class VisitLog:
    """What one call of the loop did. A visit is one layer's use of its routed experts."""

    routes: NDArray[np.int32]  # [visits, rows, top_k]
    missed: NDArray[np.int32]  # [visits, MAX_MISSES], padded with -1
    seconds: NDArray[np.float64]  # [visits]
    guesses: NDArray[np.int32]  # [visits, (experts, their weights' bits), rows, top_k]
    # [visits, (the expert prefetched for it, whether it made a guess, the expert read for that)]
    outcomes: NDArray[np.int32]
    done: int = 0  # visits
    misses: int = 0  # of those visits
    wait_seconds: float = 0.0
    # If a slow or failed read stopped the next visit: a lease for each miss that has not run.
    unfinished: list[Lease] | None = None

    @classmethod
    def for_visits(cls, visits: int, rows: int, top_k: int) -> VisitLog:
        return cls(
            routes=np.zeros((visits, rows, top_k), np.int32),
            missed=np.zeros((visits, MAX_MISSES), np.int32),
            seconds=np.zeros(visits),
            guesses=np.zeros((visits, 2, rows, top_k), np.int32),
            outcomes=np.zeros((visits, 3), np.int32),
        )

    def missed_in(self, visit: int) -> list[ExpertId]:
        """The experts that had to be read for a visit, early or not."""
        return _experts(self.outcomes[visit, :1]) + _experts(self.missed[visit])

    def record(self, recorder: Recorder, step: StepRecord, layers: list[int]) -> None:
        """Reports the visits that are done. `layers` are theirs, in order."""
        if not recorder.recording:
            recorder.count(step, self.routes[: self.done].size, self.misses)
            return
        rows = range(self.routes.shape[1])
        for visit, seconds in enumerate(self.seconds[: self.done].tolist()):
            self._record_guess(recorder, visit, layers[visit])
            chosen = self.routes[visit].copy()
            recorder.route(step, rows, layers[visit], chosen, self.missed_in(visit), seconds)
        if self.unfinished is not None:
            self._record_guess(recorder, self.done, layers[self.done])

    def _record_guess(self, recorder: Recorder, visit: int, layer: int) -> None:
        if self.outcomes[visit, 1]:
            ids, weights = self.guesses[visit]
            ranked = rank_guesses(ids, weights.view(np.float32))
            read = _experts(self.outcomes[visit, 2:])
            recorder.note("guess", layer=layer + 1, experts=ranked, read=read)


def _experts(padded: NDArray[np.int32]) -> list[ExpertId]:
    return [expert for expert in padded.tolist() if expert != EMPTY]


class DecodeVisits:
    """The Python side of csrc/visits.c, for slots in host memory."""

    def __init__(self, cache: ExpertCache, arena: SlotArena, reader: FileReader) -> None:
        self._cache = cache
        self._arena = arena
        self._reader = reader
        layers = arena.files.layers
        self._files = list(dict.fromkeys(part.file for parts in layers for part in parts))
        self._layer_parts = array("q")  # [layers, PARTS, (file, offset, bytes of one expert)]
        for parts, count in zip(layers, arena.files.counts, strict=True):
            for part in parts:
                size = part.size // max(count, 1)
                self._layer_parts.extend((self._files.index(part.file), part.offset, size))
        self._slot_starts = array("q", arena.starts)
        self._tasks: tuple[Task, ...] = ()

    def serve(self, log: VisitLog, loop: Callable[[object], T]) -> T:
        """Calls `loop` with the capsule of csrc/visits.h, and fills in `log`.

        The cache must be `is_quiet`. The caller releases the leases of `log.unfinished`.
        """
        pool = self._reader.pool
        pool.start_threads()
        shares = {file: self._reader.shares(file) for file in self._files}
        ways = max(map(len, shares.values()))
        sources = array("q")  # [files, ways, (a `Source`, where its share ends)]
        for own in shares.values():
            own += own[-1:] * (ways - len(own))  # which get empty pieces
            for copy, share_end in own:
                sources.extend((*(self._reader.direct_source(copy) or NO_SOURCE), share_end))
        if len(self._tasks) != (count := (MAX_MISSES + 1) * PARTS * ways):
            self._tasks = tuple(Task(pool, object, ()) for _ in range(count))
        cache = self._cache
        with cache.arrays_for_c() as shared:
            arrays = (
                *(shared.slot_of, shared.number_in, shared.barred, shared.class_of_layer),
                *(self._arena.memory, self._arena.table, self._slot_starts, self._layer_parts),
                *(sources, shared.free_slots, shared.size_classes, shared.guess),
                *(log.routes, log.missed, log.seconds, log.guesses, log.outcomes),
            )
            visits = _store.Visits(cache.policy.in_c, pool.queue, self._tasks, PAGE, ways, arrays)
            try:
                return loop(visits.interface())
            finally:
                log.done, log.misses, log.wait_seconds, evictions, *stalled = visits.outcome()
                cache.evictions += evictions
                log.unfinished = None
                layer, have_run, guessed = stalled
                unread = {}  # (layer, expert), by the place of its jobs
                if layer != EMPTY:
                    missed = list(enumerate(_experts(log.missed[log.done])))[have_run:]
                    unread = {place: (layer, expert) for place, expert in missed}
                if guessed != EMPTY:
                    guessed_layer, expert = divmod(guessed, cache.per_layer)
                    unread[MAX_MISSES] = (guessed_layer, ExpertId(expert))
                if layer != EMPTY or unread:
                    self._take_over(visits, unread, shares)
                if layer != EMPTY:
                    log.unfinished = [cache.lease_adopted(layer, expert) for _, expert in missed]

    def _take_over(
        self,
        visits: _store.Visits,
        unread: dict[int, tuple[int, ExpertId]],
        shares: dict[ModelFile, Shares],
    ) -> None:
        """Turns the reads that C started into ordinary ones, which try again if they fail."""
        tasks = self._tasks
        self._tasks = ()
        started = {}
        for place, (layer, expert) in unread.items():
            rooms = self._arena.rooms(layer, expert, self._cache.slot_of(layer, expert))
            pieces = [each for part, room in rooms for each in split(part, room, shares[part.file])]
            own = zip(tasks[place * len(pieces) :], pieces, strict=False)
            started[layer, expert] = [(task, piece) for task, piece in own if piece[1].size]
            for task, piece in started[layer, expert]:
                task.file = piece[0]
                task.set_work(self._reader.read_from, piece)
        visits.hand_over()

        for (layer, expert), jobs in started.items():
            reads: list[Read] = []
            for task, piece in jobs:
                has_failed = task.cancelled()
                reads.append(self._reader.submit_to(*piece) if has_failed else task)
            self._cache.adopt(layer, expert, reads)
