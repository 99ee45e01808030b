"""Lets the decode loop in C use the expert cache, so that a step does not need the GIL."""

from __future__ import annotations

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from . import _store
from .arena import ExpertId, SlotArena
from .cache import MAX_MISSES, ExpertCache, Lease
from .memory import PAGE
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
    seconds: NDArray[np.float64] = field(init=False)  # [visits]
    done: int = 0  # visits
    misses: int = 0  # of those visits
    wait_seconds: float = 0.0
    # If a slow or failed read stopped the next visit: a lease for each miss that has not run.
    unfinished: list[Lease] | None = None

    def __post_init__(self) -> None:
        self.seconds = np.zeros(len(self.routes))

    @classmethod
    def for_visits(cls, visits: int, rows: int, top_k: int) -> VisitLog:
        routes = np.zeros((visits, rows, top_k), np.int32)
        return cls(routes, np.zeros((visits, MAX_MISSES), np.int32))

    def missed_in(self, visit: int) -> list[ExpertId]:
        return [expert for expert in self.missed[visit].tolist() if expert >= 0]

    def record(self, recorder: Recorder, step: StepRecord, layers: list[int]) -> None:
        """Reports the visits that are done. `layers` are theirs, in order."""
        if not recorder.recording:
            recorder.count(step, self.routes[: self.done].size, self.misses)
            return
        rows = range(self.routes.shape[1])
        for visit, seconds in enumerate(self.seconds[: self.done].tolist()):
            chosen = self.routes[visit].copy()
            recorder.route(step, rows, layers[visit], chosen, self.missed_in(visit), seconds)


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
        if not self._tasks:
            self._tasks = tuple(Task(pool, object, ()) for _ in range(MAX_MISSES * PARTS))
        sources = array("q")
        for file in self._files:
            sources.extend(self._reader.direct_source(file) or NO_SOURCE)
        cache = self._cache
        with cache.arrays_for_c() as shared:
            arrays = (
                *(shared.slot_of, shared.number_in, shared.barred, shared.class_of_layer),
                *(self._arena.memory, self._arena.table, self._slot_starts, self._layer_parts),
                *(sources, shared.free_slots, shared.size_classes),
                *(log.routes, log.missed, log.seconds),
            )
            visits = _store.Visits(cache.policy.in_c, pool.queue, self._tasks, PAGE, arrays)
            try:
                return loop(visits.interface())
            finally:
                outcome = visits.outcome()
                log.done, log.misses, log.wait_seconds, evictions, layer, have_run = outcome
                cache.evictions += evictions
                log.unfinished = None
                if layer >= 0:
                    missed = log.missed_in(log.done)
                    log.unfinished = self._take_over(visits, layer, missed, have_run)

    def _take_over(
        self, visits: _store.Visits, layer: int, missed: list[ExpertId], have_run: int
    ) -> list[Lease]:
        """Turns the reads that C started into ordinary ones, which try again if they fail."""
        tasks = iter(self._tasks[have_run * PARTS :])
        self._tasks = ()
        started = {}
        for expert in missed[have_run:]:
            rooms = self._arena.rooms(layer, expert, self._cache.slot_of(layer, expert))
            started[expert] = [(next(tasks), part, room) for part, room in rooms]
            for task, part, room in started[expert]:
                task.file = part.file
                task.set_work(self._reader.read, (part, room))
        visits.hand_over()

        leases = []
        for expert, parts in started.items():
            reads: list[Read] = []
            for task, part, room in parts:
                has_failed = task.cancelled()
                reads.append(self._reader.submit(part, room) if has_failed else task)
            leases.append(self._cache.adopt(layer, expert, reads))
        return leases
