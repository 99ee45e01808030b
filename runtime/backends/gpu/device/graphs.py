"""Captures decode programs as HIP or CUDA graphs, up to the number that the plan pays for."""

from __future__ import annotations

import itertools
import os
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from dsv41_stream.runtime.backends.base import Program
    from dsv41_stream.runtime.backends.gpu.launch import Launch

    from .base import Device

PATIENCE = 32  # eager runs of a program between two looks for an idle graph to replace


class GraphBudget(NamedTuple):
    """The bytes that graphs may take for each layer, and what one graph costs."""

    per_layer: int
    per_graph: int

    def graphs(self, layers: int) -> int:
        return self.per_layer * layers // self.per_graph


# A graph holds 4 MiB in some releases of ROCm, and a batch size needs two for each layer and a few
# more. Until graphs are measured, the plan has room for three such batch sizes.
DEFAULT_GRAPH_BUDGET = GraphBudget(per_layer=30 << 20, per_graph=4 << 20)
# Once measured they may take this much: six batch sizes, as a draft of five tokens needs.
LARGEST_GRAPH_BUDGET = DEFAULT_GRAPH_BUDGET._replace(per_layer=52 << 20)


def graphs_are_on() -> bool:
    return os.environ.get("DSV41_GRAPHS") != "0"  # capture has hung some drivers


class DecodeProgram:
    """A program that launches its kernels one by one until it is given a graph."""

    def __init__(self, graphs: Graphs, launches: Sequence[Launch]) -> None:
        self._graphs = graphs
        self.launches = launches
        self.graph: Program | None = None
        self.last_run = -1  # on the clock of `Graphs`
        self.waiting_since = 0  # on the same clock
        self.eager_runs = 0

    def __call__(self) -> None:
        self._graphs.run(self)


class Graphs:
    """A cache of at most `limit` graphs. It evicts those of batch sizes that are no longer used."""

    def __init__(self, device: Device, limit: int) -> None:
        self._device = device
        self._limit = limit
        self._can_capture = graphs_are_on() and limit > 0
        self._clock = itertools.count()
        self._captured: weakref.WeakSet[DecodeProgram] = weakref.WeakSet()
        self._programs: weakref.WeakValueDictionary[tuple[Launch, ...], DecodeProgram]
        self._programs = weakref.WeakValueDictionary()

    def program(self, launches: Sequence[Launch]) -> DecodeProgram:
        """Equal launches, such as every layer's routed experts, share one program."""
        return self._programs.setdefault(tuple(launches), DecodeProgram(self, launches))

    def run(self, program: DecodeProgram) -> None:
        has_run = program.last_run >= 0  # which loaded its kernels, as a capture cannot
        now = next(self._clock)
        if has_run and not program.graph and self._can_capture and self._make_room(program, now):
            program.graph = self._device.capture(program.launches)
            self._can_capture = program.graph is not None
            self._captured.add(program)
        if program.graph:
            program.graph()
        else:
            self._device.launch(program.launches)
        program.last_run = now

    def _make_room(self, program: DecodeProgram, now: int) -> bool:
        """Whether `program` may be captured. Evicts a graph only if it has long been idle.

        Evicting the least recently used at once would recapture every graph at every step.
        """
        if len(self._captured) < self._limit:
            return True
        if not program.eager_runs:
            program.waiting_since = now
        program.eager_runs = (program.eager_runs + 1) % PATIENCE
        if program.eager_runs:
            return False
        oldest = min(self._captured, key=lambda other: other.last_run)
        if oldest.last_run > program.waiting_since:
            return False
        oldest.graph = None
        self._captured.remove(oldest)
        return True
