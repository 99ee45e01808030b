"""The `triton` backend. Programs are queued, and only `read` and `finish` wait for them."""

from __future__ import annotations

import math
import os
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dsv41_stream.expert_store.arena import ExpertId, SlotId
from dsv41_stream.expert_store.cache import Lease, Reads
from dsv41_stream.expert_store.files import Extent
from dsv41_stream.expert_store.memory import Bytes
from dsv41_stream.expert_store.readers import FileReader
from dsv41_stream.runtime.backends.base import Backend, BoundSegment, Program, Spaces
from dsv41_stream.runtime.ops import Op, RoutedFfn
from dsv41_stream.runtime.views import Space, View, row_bytes

from . import products
from .arguments import Binder, Reserved, codebooks
from .device import Buffer, Device
from .launch import Launch
from .lowering import lower
from .transfers import OVERREAD, PROBE_BYTES, Ring, Slots, Staging


class Replayed:
    """Launches eagerly once, which loads the kernels, and from then on replays a graph."""

    def __init__(self, backend: TritonBackend, launches: Sequence[Launch]) -> None:
        self._backend, self._launches = backend, launches
        self._graph: Program | None = None
        self._has_run = False

    def __call__(self) -> None:
        backend = self._backend
        if self._has_run and not self._graph and backend.use_graphs:
            self._graph = backend.device.capture(self._launches)
            backend.use_graphs = self._graph is not None
        if self._graph:
            self._graph()
        else:
            backend.device.launch(self._launches)
        self._has_run = True


class Sweep:
    """A prompt's `RoutedFfn`. The host cuts each lease's routes into tiles of one expert."""

    def __init__(self, backend: TritonBackend, op: RoutedFfn) -> None:
        self._backend, self._op = backend, op
        self._chosen: NDArray[np.int32] | None = None

    def __call__(self) -> None:
        backend, op, binder = self._backend, self._op, self._backend.binder
        if self._chosen is None:  # a prompt's programs are compiled for one wave
            self._chosen = backend.read(op.experts).view(np.int32).ravel()
        size, padded, experts = binder.tiles.routed_m, [], []
        for expert in np.flatnonzero(backend.leased[:, 0] >= 0):
            own = np.flatnonzero(self._chosen == expert)
            padded += [own, np.full(-len(own) % size, -1)]
            experts += [expert] * -(-len(own) // size)
        routes, room = (
            np.concatenate(padded).astype(np.int32),
            products.ffn_scratch(binder, op)[0].rows,
        )
        for first in range(0, len(routes), room):
            batch, tiles = routes[first : first + room], experts[first // size :][: room // size]
            backend.write(binder.own.routes.columns(0, len(batch)), batch)
            backend.write(binder.own.offsets.first(len(tiles)), backend.leased[tiles])
            backend.device.launch(list(products.ffn_batch(binder, op, len(batch))))


class TritonBackend(Backend):
    def __init__(self, spaces: Spaces, reader: FileReader, device: Device) -> None:
        self.device, self._reader, self._state_bytes = device, reader, spaces.state
        self.use_graphs = os.environ.get("DSV41_GRAPHS") != "0"  # capture has hung some drivers
        self.leased = np.zeros((0, 3), np.int64)  # each expert's offsets in the arena, or -1
        self._buffers: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self._state: Buffer | None = None
        with ExitStack() as undo:
            undo.callback(self.close)
            own = Reserved(spaces.work)
            self._work = self._keep(device.allocate(own.size))
            self._dense = self._keep(device.allocate(spaces.dense + OVERREAD))
            self._ring, self._staging = Ring(device), Staging(device, reader)
            self._buffers.update(filter(None, (self._ring.pinned, self._staging.pinned)))
            self.slots = Slots(spaces, device, reader, self._staging, self._dense)
            self._bases = {
                Space.WORK: self._work.address,
                Space.DENSE: self._dense.address,
                Space.SLOTS: self._keep(self.slots.buffer).address,
            }
            self.binder = Binder(device.target, own, self._bases, self.slots.alignment)
            self.write(own.books, codebooks()[0])
            self.finish()  # uploads do not wait for the queue, which zeroes their targets
            undo.pop_all()

    def _keep(self, buffer: Buffer) -> Buffer:
        self._buffers.add(buffer)
        return buffer

    def load(self, extent: Extent, room: int) -> Future[None]:
        return self._reader.pool.submit(self._staging.read, extent, self._dense.address + room)

    def fill(self, layer: int, expert: ExpertId, slot: SlotId) -> Reads:
        return self.slots.fill(layer, expert, slot)

    def new_state(self) -> Buffer:
        return self._keep(self.device.allocate(self._state_bytes + OVERREAD))

    def bind(self, segments: Sequence[BoundSegment]) -> None:
        [(state, position, _)] = segments or [BoundSegment(None)]
        self._state = state
        if state:
            self.write(self.binder.own.step, np.array([state.address, position], np.int64))

    def compile(self, ops: Sequence[Op], *, decoding: bool) -> Program:
        if isinstance(ops[0], RoutedFfn) and not decoding:
            assert len(ops) == 1, "a hand-off ends every stretch"
            return Sweep(self, ops[0])
        launches = list(lower(self.binder, ops, decoding=decoding))
        return Replayed(self, launches) if decoding else lambda: self.device.launch(launches)

    def run_experts(self, program: Program, slot_of: View, lease: Lease) -> None:
        """Slot ids become offsets here, so that the device needs no copy of the slot table."""
        self.leased = np.full((slot_of.cols, 3), -1, np.int64)
        self.leased[lease.experts] = self.slots.table[lease.slots]
        if not isinstance(program, Sweep):
            self.write(self.binder.own.offsets.first(slot_of.cols), self.leased)
        try:
            program()
        finally:
            self.slots.in_use.update(dict.fromkeys(lease.slots, self.device.mark()))

    def _pieces(self, view: View, rows: Bytes) -> list[tuple[int, Bytes]]:
        """The view's contiguous runs, each with its part of `rows`."""
        base = self._state.address if view.space is Space.STATE and self._state else None
        start = (base or self._bases[view.space]) + view.offset
        if view.stride == rows.shape[1]:
            return [(start, rows.reshape(-1))]
        return [(start + i * view.stride, row) for i, row in enumerate(rows)]

    def read(self, view: View) -> Bytes:
        rows = np.empty((view.rows, row_bytes(view.dtype, view.cols)), np.uint8)
        for address, piece in self._pieces(view, rows):
            self._ring.read(address, piece)
            self.slots.in_use.clear()
        return rows

    def write(self, view: View, rows: NDArray[Any]) -> None:
        shape = view.rows, row_bytes(view.dtype, view.cols)
        for address, piece in self._pieces(view, np.broadcast_to(rows.view(np.uint8), shape)):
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
