"""`Profiler`: where an engine's time goes."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from dsv41_stream.core.engine_thread import EngineThread
from dsv41_stream.core.job import Command
from dsv41_stream.expert_store.telemetry import Stats
from dsv41_stream.runtime.backends.base import OperationTimes
from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.runner.model_runner import ModelRunner

from .waiting import run

T = TypeVar("T")
KERNEL_GROUPS = ("dense", "experts", "attention")
_ATTENTION = (
    ops.Attend,
    ops.IndexQuery,
    ops.IndexScores,
    ops.TopGroups,
    ops.TopBlocks,
    ops.WriteCache,
    ops.CompressGroup,
)


def _group_of(operation: type) -> str:
    if operation is ops.RoutedFfn:
        return "experts"
    return "attention" if operation in _ATTENTION else "dense"


class Snapshot(NamedTuple):
    """An engine's clocks and counters at one moment."""

    seconds: float  # wall clock
    cpu_seconds: float  # of the engine's thread
    kernels: OperationTimes
    stats: Stats

    def shares_since(self, start: Snapshot) -> dict[str, float]:
        """Split the time since `start` into shares that add up to 1.

        They are `KERNEL_GROUPS`, `disk` (waiting for reads), `python` (the engine's thread ran
        outside of kernels), and `stalled` (another thread had its core or the GIL).
        """
        total = self.seconds - start.seconds
        seconds = dict.fromkeys(KERNEL_GROUPS, 0.0)
        for operation, taken in self.kernels.seconds.items():
            seconds[_group_of(operation)] += taken - start.kernels.seconds.get(operation, 0)
        seconds["disk"] = _disk_wait(self.stats) - _disk_wait(start.stats)
        rest = max(total - sum(seconds.values()), 0)
        in_kernels = self.kernels.on_core - start.kernels.on_core
        seconds["python"] = min(max(self.cpu_seconds - start.cpu_seconds - in_kernels, 0), rest)
        seconds["stalled"] = rest - seconds["python"]
        return {name: value / total for name, value in seconds.items()}


def _disk_wait(stats: Stats) -> float:
    return stats.expert_wait_seconds + stats.row_wait_seconds


class Profiler:
    """Made by `Engine.profiler`. Take a `snapshot` before and after some work, and compare them."""

    def __init__(self, thread: EngineThread, stats: Callable[[], Stats]) -> None:
        self._thread = thread
        self._stats = stats
        self._read_timers: Callable[[], OperationTimes] = lambda: OperationTimes({}, 0.0)
        self._cpu_clock = self._between_steps(
            lambda _: time.pthread_getcpuclockid(threading.get_ident())
        )

    def snapshot(self) -> Snapshot:
        """Any thread may call this while the engine is open, even from a logits processor."""
        cpu_seconds = time.clock_gettime(self._cpu_clock)
        return Snapshot(time.perf_counter(), cpu_seconds, self._read_timers(), self._stats())

    def time_kernels(self) -> bool:
        """Time each kernel from now on, which slows the engine until it sleeps or is closed.

        Returns False, and does nothing, if the layers are split between machines.
        """
        if self._thread.life.opened.peers.size > 1:
            return False
        self._read_timers = self._between_steps(lambda runner: runner.start_timers())
        return True

    def device_read_speed(self) -> float | None:
        """Measure the GPU's memory bandwidth, in bytes a second. None without a GPU."""
        return self._between_steps(lambda runner: runner.backend.read_speed())

    def _between_steps(self, function: Callable[[ModelRunner], T]) -> T:
        """Call `function` on the engine's thread, and return its result."""
        results: list[T] = []
        run(
            self._thread,
            Command(lambda executor: results.append(function(executor.workers[0].runner))),
        )
        return results[0]
