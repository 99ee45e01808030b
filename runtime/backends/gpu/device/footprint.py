"""Measures the memory that torch, Triton, the GPU's runtime and its graphs take of the budget."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from dsv41_stream.expert_store.memory import round_up

from .graphs import DEFAULT_GRAPH_BUDGET, LARGEST_GRAPH_BUDGET, GraphBudget, graphs_are_on

if TYPE_CHECKING:
    from dsv41_stream.runtime.backends.gpu.launch import Launch, Variant

    from .base import Device

MIB = 1 << 20
# For what comes after the measurement: lowered programs, library pages that are touched later,
# and the driver's page tables.
GROWTH_BYTES = 768 * MIB
STEP_BYTES = 64 * MIB  # so that noise seldom changes a plan from one start to the next
LEAST_GRAPH_BYTES = 256 << 10
MOST_GRAPHS_PER_LAYER = 48  # enough for every batch size
PROBE_GRAPHS = 16  # in a round, unless they take PROBE_BYTES first
PROBE_BYTES = 32 * MIB
PROBE_LAUNCHES = 24  # in each: as in a layer's longest program


class Footprint(NamedTuple):
    process_bytes: int  # in the process and on the device together
    graphs: GraphBudget


ALLOWANCE = Footprint(
    2 << 30, DEFAULT_GRAPH_BUDGET
)  # until it is measured, and in `dsv41-stream plan`


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


class Meter:
    """Adds up what the runtime takes as it starts. A host application's memory is left out."""

    # Libraries stay loaded, so a later engine of this process would not see itself pay for them.
    most_bytes = 0

    def __init__(self) -> None:
        self._bytes = 0
        self._footprint: Footprint | None = None

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Counts how much the process grows in this block."""
        before = resident_bytes()
        yield
        self._bytes += max(resident_bytes() - before, 0)

    def footprint(
        self, open_device: Callable[[], Device], variants: Sequence[Variant]
    ) -> Footprint:
        """Starts the device, loads these binaries and captures some graphs. It measures once."""
        if not self._footprint:
            self._footprint = self._measure(open_device, variants)
        return self._footprint

    def _measure(self, open_device: Callable[[], Device], variants: Sequence[Variant]) -> Footprint:
        from dsv41_stream.runtime.backends.gpu.launch import read_probe

        resident = resident_bytes()
        with closing(open_device()) as device, ExitStack() as stack:
            words = device.allocate(8192)
            stack.callback(words.free)
            stack.callback(device.wait)
            launch, _ = read_probe(words.address, words.address + 4096, 4096)
            device.load(variants)
            device.launch([launch])
            for copy in (device.copy, device.upload):  # a queue's memory comes with its first use
                copy(words.address + 4096, words.address, 64)
            device.wait()
            self._bytes += max(resident_bytes() - resident + device.grown_bytes(), 0)
            graphs = _graph_budget(device, [launch] * PROBE_LAUNCHES)
        Meter.most_bytes = max(Meter.most_bytes, round_up(self._bytes, STEP_BYTES))
        return Footprint(Meter.most_bytes + GROWTH_BYTES, graphs)


def _graph_budget(device: Device, launches: Sequence[Launch]) -> GraphBudget:
    """Measures a graph's cost, and makes room for every batch size or as many as may fit."""
    if not graphs_are_on():
        return DEFAULT_GRAPH_BUDGET._replace(per_layer=0)
    held = []  # or the second round would reuse the memory of the first
    cost = LEAST_GRAPH_BYTES
    for _ in range(2):  # another program may free device memory during one round
        before = resident_bytes() + device.grown_bytes()
        count = 0
        grown = 0
        while count < PROBE_GRAPHS and grown < PROBE_BYTES:
            graph = device.capture(launches)
            if not graph:
                return DEFAULT_GRAPH_BUDGET
            held.append(graph)
            graph()  # some of its memory comes with the first launch
            device.wait()
            count += 1
            grown = resident_bytes() + device.grown_bytes() - before
        cost = max(cost, grown // count)
    cost = round_up(cost, LEAST_GRAPH_BYTES)
    return GraphBudget(min(LARGEST_GRAPH_BUDGET.per_layer, MOST_GRAPHS_PER_LAYER * cost), cost)
