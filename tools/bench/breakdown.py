"""Where a step's time goes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter, thread_time
from typing import Any

from dsv41_stream.expert_store.cache import Lease
from dsv41_stream.runtime.backends.base import Backend, OperationTimes, Program
from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.graph.views import View

ATTENTION = (
    ops.Attend,
    ops.IndexQuery,
    ops.IndexScores,
    ops.TopGroups,
    ops.TopBlocks,
    ops.WriteCache,
    ops.CompressGroup,
)


def _part_of(operation: type) -> str:
    if operation is ops.RoutedFfn:
        return "experts"
    return "attention" if operation in ATTENTION else "dense"


class Timers:
    """Splits a stretch of time by a backend's timers. It begins at `clear`."""

    def __init__(self, read_timers: Callable[[], OperationTimes]) -> None:
        self._read_timers = read_timers
        self.clear()

    def clear(self) -> None:
        self._start = self._read_timers()

    def shares(self, total: float, waiting: float, on_core: float) -> dict[str, float]:
        """Of steps that took `total` seconds, in which their thread ran for `on_core`.

        Between kernels that thread either runs Python and the expert cache, or is stalled: the
        readers have its core or the GIL.
        """
        now = self._read_timers()
        seconds = dict.fromkeys(("dense", "experts", "attention"), 0.0)
        for operation, taken in now.seconds.items():
            seconds[_part_of(operation)] += taken - self._start.seconds.get(operation, 0)
        seconds["disk"] = waiting
        between = max(total - sum(seconds.values()), 0)
        in_kernels = now.on_core - self._start.on_core
        seconds["python"] = min(max(on_core - in_kernels, 0), between)
        seconds["stalled"] = between - seconds["python"]
        return {name: value / total for name, value in seconds.items()}


class TimedBackend:
    """Stands in for a backend that has no timers, and runs its operations one at a time."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._seconds: defaultdict[type, float] = defaultdict(float)
        self._on_core = 0.0
        self.read = backend.read
        self.write = backend.write

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def compile(self, stretch: Sequence[ops.Op], *, decoding: bool) -> Program:
        if isinstance(stretch[0], ops.RoutedFfn):
            return self._backend.compile(stretch, decoding=decoding)
        parts = [(type(op), self._backend.compile([op], decoding=decoding)) for op in stretch]
        return partial(self._run, parts)

    def _run(self, parts: list[tuple[type, Program]]) -> None:
        on_core = thread_time()
        began = perf_counter()
        for operation, program in parts:
            program()
            self._backend.finish()
            now = perf_counter()
            self._seconds[operation] += now - began
            began = now
        self._on_core += thread_time() - on_core

    def run_experts(self, program: Program, slot_of: View, lease: Lease) -> None:
        self._run([(ops.RoutedFfn, partial(self._backend.run_experts, program, slot_of, lease))])

    def read_timers(self) -> OperationTimes:
        return OperationTimes(dict(self._seconds), self._on_core)
