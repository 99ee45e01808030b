"""Timers for a backend whose kernels have none of their own."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from time import perf_counter, thread_time
from typing import Any

from dsv41_stream.expert_store.cache import Lease
from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.graph.views import View

from .base import Backend, OperationTimes, Program


class TimedBackend:
    """Wraps a backend, and waits for each operation so as to time it. That slows it down."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._seconds: defaultdict[type, float] = defaultdict(float)
        self._on_core = 0.0
        self.read = backend.read
        self.write = backend.write

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def compile(self, operations: Sequence[ops.Op], *, decoding: bool) -> Program:
        if isinstance(operations[0], ops.RoutedFfn):
            return self._backend.compile(operations, decoding=decoding)
        parts = [(type(op), self._backend.compile([op], decoding=decoding)) for op in operations]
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
