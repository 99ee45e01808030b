"""The `triton` backend. Programs are queued, and only `read` and `finish` wait for them."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dsv41_stream.common.types import Bytes
from dsv41_stream.expert_store.arena import ExpertId, SlotId
from dsv41_stream.expert_store.cache import Lease, Reads
from dsv41_stream.expert_store.files import Extent
from dsv41_stream.expert_store.read_pool import Read
from dsv41_stream.expert_store.readers import FileReader
from dsv41_stream.runtime.backends.base import Backend, BoundSegment, Program, Spaces
from dsv41_stream.runtime.graph.batch import MAX_DECODE_ROWS
from dsv41_stream.runtime.graph.ops import Op, RoutedFfn
from dsv41_stream.runtime.graph.views import Space, View

from .device.base import Buffer, Device, Wait
from .device.graphs import DEFAULT_GRAPH_BUDGET, GraphBudget, Graphs
from .device.slots import OVERREAD, PROBE_BYTES, Slots
from .device.transfers import CopyRing, Pieces, Staging
from .kernels.codebooks import codebooks
from .launch import Launch
from .lowering import lower, prefill_matmul
from .lowering.arguments import Binder, Reserved


class PrefillExperts:
    """Prefill's `RoutedFfn`, which runs once for each lease (a set of experts held in slots).

    The host cuts the routes, (token, expert) pairs, into tiles of one expert. A layer has a hundred
    leases, so that is done once for them all.
    """

    def __init__(self, backend: TritonBackend, op: RoutedFfn) -> None:
        binder = backend.binder
        self._backend = backend
        self._op = op
        self._tiles_at_once = (
            prefill_matmul.ffn_scratch(binder, op)[0].rows // binder.tiles.routed_m
        )
        self._tiles_of: list[NDArray[np.int32]] = []  # by expert
        self._launches: dict[int, list[Launch]] = {}  # by the number of routes

    def __call__(self) -> None:
        backend = self._backend
        binder = backend.binder
        if not self._tiles_of:  # a prefill program serves one wave only
            chosen = backend.read(self._op.experts).view(np.int32).ravel()
            self._tiles_of = _tiles_by_expert(chosen, self._op.slot_of.cols, binder.tiles.routed_m)
        experts = np.flatnonzero(backend.leased[:, 0] >= 0)
        tiles = [self._tiles_of[expert] for expert in experts.tolist()]
        all_routes = np.concatenate(tiles)  # [tiles, routed_m]
        all_offsets = backend.leased[experts.repeat(list(map(len, tiles)))]  # [tiles, 3]
        for first in range(0, len(all_routes), self._tiles_at_once):
            routes = all_routes[first : first + self._tiles_at_once].ravel()
            offsets = all_offsets[first : first + self._tiles_at_once]
            count = len(routes)
            if count not in self._launches:
                self._launches[count] = list(prefill_matmul.ffn_batch(binder, self._op, count))
            backend.write(binder.reserved.routes.columns(0, count), routes)
            backend.write(binder.reserved.offsets.first(len(offsets)), offsets)
            backend.device.launch(self._launches[count])


def _tiles_by_expert(chosen: NDArray[np.int32], experts: int, size: int) -> list[NDArray[np.int32]]:
    """Each expert's routes as `[tiles, size]`, padded with -1."""
    counts = np.bincount(chosen, minlength=experts)
    padding = -counts % size
    tile_ends = np.cumsum(counts + padding) // size
    padding_before = np.cumsum(padding) - padding
    places = np.arange(len(chosen)) + padding_before.repeat(counts)
    tiles = np.full((tile_ends[-1], size), -1, np.int32)
    tiles.flat[places] = np.argsort(chosen, kind="stable")
    return np.split(tiles, tile_ends[:-1])


class TritonBackend(Backend):
    queues_programs = True

    def __init__(
        self,
        spaces: Spaces,
        reader: FileReader,
        device: Device,
        graph_budget: GraphBudget = DEFAULT_GRAPH_BUDGET,
    ) -> None:
        self.device = device
        self._reader = reader
        self._state_bytes = spaces.state
        most_graphs = graph_budget.graphs(layers=sum(map(bool, spaces.experts.counts)))
        if spaces.graphs is not None:
            most_graphs = min(most_graphs, spaces.graphs // graph_budget.per_graph)
        self._graphs = Graphs(device, most_graphs)
        self.leased = np.zeros((0, 3), np.int64)  # each expert's offsets in the arena, or -1
        self._buffers: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self._states: list[Buffer] = []  # held while they are bound
        with ExitStack() as undo:
            undo.callback(self.close)
            reserved = Reserved(spaces.work)
            self._work = self._keep(device.allocate(reserved.size))
            self._dense = self._keep(device.allocate(spaces.dense + OVERREAD))
            self._ring = CopyRing(device)
            self._staging = Staging(device, reader)
            self._buffers.update(filter(None, (self._ring.pinned, self._staging.pinned)))
            self.slots = Slots(spaces, device, reader, self._staging, self._dense)
            self._bases = {
                Space.WORK: self._work.address,
                Space.DENSE: self._dense.address,
                Space.SLOTS: self._keep(self.slots.buffer).address,
            }
            self.binder = Binder(device.target, reserved, self._bases, self.slots.alignment)
            self.write(reserved.codebooks, codebooks()[0])
            self.finish()  # uploads do not wait for the queue, which zeroes their targets
            undo.pop_all()

    def _keep(self, buffer: Buffer) -> Buffer:
        self._buffers.add(buffer)
        return buffer

    def load(self, extent: Extent, room: int) -> Read:
        return self._reader.pool.submit(self._staging.read, extent, self._dense.address + room)

    def fill(self, layer: int, expert: ExpertId, slot: SlotId) -> Reads:
        return self.slots.fill(layer, expert, slot)

    def new_state(self) -> Buffer:
        return self._keep(self.device.allocate(self._state_bytes + OVERREAD))

    def bind(self, segments: Sequence[BoundSegment]) -> None:
        """Writes each row's context and position to `Reserved.step`, so graphs serve any batch."""
        self._states = [segment.state for segment in segments]
        entries = []  # [rows, (state address, position)]
        for segment in segments:
            rows = MAX_DECODE_ROWS if len(segments) == 1 else segment.rows
            entries += [(segment.state.address, segment.position + row) for row in range(rows)]
        assert len(entries) <= MAX_DECODE_ROWS
        if entries:
            self.write(self.binder.reserved.step.first(len(entries)), np.array(entries, np.int64))

    def compile(self, ops: Sequence[Op], *, decoding: bool) -> Program:
        if isinstance(ops[0], RoutedFfn) and not decoding:
            assert len(ops) == 1, "a routed FFN is a program of its own"
            return PrefillExperts(self, ops[0])
        launches = list(lower(self.binder, ops, decoding=decoding))
        return self._graphs.program(launches) if decoding else lambda: self.device.launch(launches)

    def run_experts(self, program: Program, slot_of: View, lease: Lease) -> None:
        """Runs a routed FFN. Slot ids become offsets here, so the device needs no slot table."""
        size = self.slots.table.strides[0]  # of an expert's three offsets
        table = self.slots.table.data.cast("B")
        leased = bytearray(b"\xff" * size) * slot_of.cols  # numpy would release the GIL
        for expert, slot in zip(lease.experts, lease.slots, strict=True):
            leased[expert * size : (expert + 1) * size] = table[slot * size : (slot + 1) * size]
        self.leased = np.frombuffer(leased, np.int64).reshape(-1, 3)
        if not isinstance(program, PrefillExperts):
            self.write(self.binder.reserved.offsets.first(slot_of.cols), self.leased)
        try:
            program()
        finally:
            self.slots.in_use.update(dict.fromkeys(lease.slots, self._event_after(program)))

    def _event_after(self, program: Program) -> Callable[[], Wait]:
        """Returns a function that gives an event which follows this run of `program`."""
        if isinstance(program, PrefillExperts):
            event = self.device.record_event()
            return lambda: event
        # Decoding almost never refills a slot that is still in use, so it records one only then.
        return lambda: self.device.record_event()

    def _pieces(self, view: View, rows: Bytes) -> Pieces:
        """The view's contiguous runs, each with its part of `rows`."""
        base = self._states[0].address if view.space is Space.STATE else self._bases[view.space]
        start = base + view.offset
        if view.stride == rows.shape[1]:
            return [(start, rows.reshape(-1))]
        return [(start + number * view.stride, row) for number, row in enumerate(rows)]

    def read(self, view: View) -> Bytes:
        rows = np.empty((view.rows, view.row_bytes), np.uint8)
        self._ring.read(self._pieces(view, rows))
        self.slots.in_use.clear()
        return rows

    def start_read(self, view: View) -> Callable[[], Bytes]:
        rows = np.empty((view.rows, view.row_bytes), np.uint8)
        copied = self._ring.start_read(self._pieces(view, rows))
        in_use = self.slots.in_use
        earlier_uses = list(in_use.items())

        def finish_read() -> Bytes:
            copied()
            for slot, use in earlier_uses:
                if in_use.get(slot) is use:
                    del in_use[slot]
            return rows

        return finish_read

    def write(self, view: View, rows: NDArray[Any]) -> None:
        shape = (view.rows, view.row_bytes)
        data = rows.view(np.uint8)
        if data.shape != shape:
            data = np.broadcast_to(data, shape)
        for address, piece in self._pieces(view, data):
            self._ring.write(address, piece)

    def read_speed(self) -> float | None:
        speed = self.device.read_speed(self._dense.address, min(self._dense.size, PROBE_BYTES))
        return speed if math.isfinite(speed) else None

    def finish(self) -> None:
        self._ring.wait()
        self.slots.in_use.clear()

    def close(self) -> None:
        with ExitStack() as release:
            release.callback(vars(self).clear)  # programs may outlive this object's use
            release.callback(self.device.close)
            for buffer in list(self._buffers):
                release.callback(buffer.free)
            self.device.wait()
