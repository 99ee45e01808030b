"""Puts a trial's few megabytes where a real model's data would lie.

A real arena has tens of GiB, and prefill uses part of it as workspace. The self-check cannot
allocate that much inside every budget. But a kernel sees only a base address and an offset, so it
gets a base that is `FAR` too low and offsets that are `FAR` too high. A kernel that cuts an offset
to 32 bits then misses its data, as it would in the real arena.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from dsv41_stream.common.types import Bytes
from dsv41_stream.expert_store.arena import ExpertId, SlotId
from dsv41_stream.expert_store.cache import Lease, Reads
from dsv41_stream.expert_store.files import Extent
from dsv41_stream.expert_store.memory import PAGE, round_up
from dsv41_stream.expert_store.read_pool import Read
from dsv41_stream.expert_store.readers import FileReader
from dsv41_stream.runtime.backends.base import Backend, BoundSegment, Program, Spaces
from dsv41_stream.runtime.backends.gpu.backend import TritonBackend
from dsv41_stream.runtime.backends.gpu.device.base import Buffer
from dsv41_stream.runtime.graph.ops import Op
from dsv41_stream.runtime.graph.views import Space, View

from .trial import Open

FAR = 86 << 30  # its low 32 bits are negative as a signed number, which shows a sign extension


class FarOffsets(Backend):
    """The triton backend, with the experts and the KV cache at offsets past `FAR`.

    If `borrowed`, the workspace lies in the slot arena.
    """

    def __init__(
        self, open_backend: Open, spaces: Spaces, reader: FileReader, *, borrowed: bool
    ) -> None:
        self._work_at = spaces.slots.bytes if borrowed else None
        if borrowed:  # as one more slot, which no cache knows of
            slots = spaces.slots
            sizes = (*slots.sizes, round_up(spaces.work, PAGE))
            slots = replace(slots, sizes=sizes, counts=(*slots.counts, 1))
            spaces = spaces._replace(work=0, slots=slots)
        backend = open_backend(spaces, reader)
        assert isinstance(backend, TritonBackend)
        self._backend = backend

    def _moved(self, view: View) -> View:
        if not view.rows:
            return view
        if view.space is Space.STATE:
            return view._replace(offset=view.offset + FAR)
        if view.space is Space.SLOTS:  # an expert's matrix, which gives the kernel its base
            return view._replace(offset=view.offset - FAR)
        if view.space is Space.WORK and self._work_at is not None:
            return view._replace(space=Space.SLOTS, offset=view.offset + self._work_at)
        return view

    def _moved_op(self, op: Any) -> Any:
        return op._make(self._moved(field) if isinstance(field, View) else field for field in op)

    def fill(self, layer: int, expert: ExpertId, slot: SlotId) -> Reads:
        reads = self._backend.fill(layer, expert, slot)
        self._backend.slots.table[slot] += FAR
        return reads

    def new_state(self) -> Buffer:
        state = self._backend.new_state()
        # The lambda keeps `state` from being dropped, and so freed.
        return Buffer(state.address - FAR, state.size + FAR, lambda: state.free())

    def compile(self, ops: Sequence[Op], *, decoding: bool) -> Program:
        return self._backend.compile(list(map(self._moved_op, ops)), decoding=decoding)

    def read(self, view: View) -> Bytes:
        return self._backend.read(self._moved(view))

    def write(self, view: View, rows: NDArray[Any]) -> None:
        self._backend.write(self._moved(view), rows)

    def run_experts(self, program: Program, slot_of: View, lease: Lease) -> None:
        self._backend.run_experts(program, self._moved(slot_of), lease)

    def load(self, extent: Extent, room: int) -> Read:
        return self._backend.load(extent, room)

    def bind(self, segments: Sequence[BoundSegment]) -> None:
        self._backend.bind(segments)

    def finish(self) -> None:
        self._backend.finish()

    def close(self) -> None:
        self._backend.close()
