"""Where a step's time goes, from running its operations one at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from time import perf_counter, thread_time
from typing import Any

from dsv41_stream.expert_store.cache import Lease
from dsv41_stream.runtime import ops
from dsv41_stream.runtime.backends.base import Backend, Program
from dsv41_stream.runtime.views import View

ATTENTION = (
    ops.Attend,
    ops.IndexQuery,
    ops.IndexScores,
    ops.TopGroups,
    ops.TopBlocks,
    ops.WriteCache,
    ops.CompressGroup,
)


class TimedBackend:
    """Stands in for a backend."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.read = backend.read
        self.write = backend.write

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def compile(self, stretch: Sequence[ops.Op], *, decoding: bool) -> Program:
        if isinstance(stretch[0], ops.RoutedFfn):
            return self._backend.compile(stretch, decoding=decoding)
        parts = [
            (
                "attention" if isinstance(op, ATTENTION) else "dense",
                self._backend.compile([op], decoding=decoding),
            )
            for op in stretch
        ]
        return partial(self._run, parts)

    def _run(self, parts: list[tuple[str, Program]]) -> None:
        on_core = thread_time()
        began = perf_counter()
        for name, program in parts:
            program()
            self._backend.finish()
            now = perf_counter()
            self.seconds[name] += now - began
            began = now
        self.seconds["on a core"] += thread_time() - on_core

    def run_experts(self, program: Program, slot_of: View, lease: Lease) -> None:
        self._run([("experts", partial(self._backend.run_experts, program, slot_of, lease))])

    def shares(self, total: float, waiting: float, on_core: float) -> dict[str, float]:
        """Of steps that took `total` seconds, in which their thread ran for `on_core`.

        Between kernels that thread either runs Python, or is stalled: the readers have its core
        or the GIL.
        """
        seconds = {name: self.seconds[name] for name in ("dense", "experts", "attention")}
        seconds["disk"] = waiting
        between = max(total - sum(seconds.values()), 0)
        seconds["python"] = min(max(on_core - self.seconds["on a core"], 0), between)
        seconds["stalled"] = between - seconds["python"]
        return {name: value / total for name, value in seconds.items()}
