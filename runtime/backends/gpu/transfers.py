"""How bytes reach a device: always from anonymous memory, since file-backed pages can stall it."""

from __future__ import annotations

import math
import queue
from concurrent.futures import Future
from contextlib import ExitStack

import numpy as np

from dsv41_stream.expert_store.arena import ExpertId, SlotId
from dsv41_stream.expert_store.files import Extent
from dsv41_stream.expert_store.memory import PAGE, Bytes, allocate, round_up
from dsv41_stream.expert_store.readers import THREADS, FileReader
from dsv41_stream.runtime.backends.base import Spaces

from .device import Buffer, Device, Wait

RING_BYTES = 8 << 20
STAGE_BYTES = 4 << 20
PINNED_BYTES = RING_BYTES + THREADS * STAGE_BYTES
PROBE_BYTES = 512 << 20
POOR_SPEED = 0.7  # of device memory's; a bad mapping has been reported at a quarter
OVERREAD = PAGE  # kernels may load a word past the last block


class Ring:
    """Pinned room for queued copies. It is used again only after a wait for the queue."""

    def __init__(self, device: Device) -> None:
        self._device, self._memory, self._used = device, allocate(RING_BYTES), 0
        self.pinned = device.register(self._memory)  # unpinned, copies are only slower

    def _take(self, size: int) -> Bytes:
        if self._used + size > RING_BYTES:
            self.wait()
        start, self._used = self._used, self._used + round_up(size, 256)
        return self._memory[start : start + size]

    def wait(self) -> None:
        self._device.wait()
        self._used = 0

    def write(self, address: int, data: Bytes) -> None:
        for at in range(0, data.size, RING_BYTES):
            part = data[at : at + RING_BYTES]
            room = self._take(part.size)
            room[:] = part
            self._device.copy(address + at, room.ctypes.data, part.size)

    def read(self, address: int, data: Bytes) -> None:
        for at in range(0, data.size, RING_BYTES):
            part = data[at : at + RING_BYTES]
            room = self._take(part.size)
            self._device.copy(room.ctypes.data, address + at, part.size)
            self.wait()
            part[:] = room


class Staging:
    """A pinned buffer for each reading thread, between the file and device memory."""

    def __init__(self, device: Device, reader: FileReader) -> None:
        self._device, self._reader = device, reader
        memory = allocate(THREADS * STAGE_BYTES)
        self.pinned = device.register(memory)
        self._free: queue.SimpleQueue[Bytes] = queue.SimpleQueue()
        for buffer in np.split(memory, THREADS):
            self._free.put(buffer)

    def read(self, extent: Extent, address: int, ready: Wait | None = None) -> None:
        """Put `extent` at `address + extent.lead`, once `ready` has returned."""
        buffer = self._free.get()
        try:
            for at in range(0, extent.size, STAGE_BYTES - PAGE):
                part = extent.part(at, min(STAGE_BYTES - PAGE, extent.size - at))
                self._reader.read(part, buffer[: part.room])
                if ready:
                    ready()
                source = buffer.ctypes.data + part.lead
                self._device.upload(address + extent.lead + at, source, part.size)
        finally:
            self._free.put(buffer)


class Slots:
    """The expert arena: host memory that kernels read in place, or else device memory."""

    def __init__(
        self, spaces: Spaces, device: Device, reader: FileReader, staging: Staging, dense: Buffer
    ) -> None:
        self._files, self._reader, self._staging = spaces.experts, reader, staging
        sizes = np.repeat(spaces.slots.sizes, spaces.slots.counts)
        self._starts: list[int] = (np.cumsum(sizes) - sizes).tolist()
        self.table = np.zeros((spaces.slots.slots, 3), np.int64)
        self.in_use: dict[SlotId, Wait] = {}  # until the last kernel that reads the slot has run
        parts = [
            p for n in range(len(self._files.layers)) for p in self._files.parts(n, ExpertId(0))
        ]
        self.alignment = math.gcd(16, *(math.gcd(part.offset, part.size) for part in parts))
        size = spaces.slots.bytes + OVERREAD
        shared = _shared_arena(device, size, dense) if device.shares_memory else None
        self.host = shared[0] if shared else None
        self.buffer = shared[1] if shared else device.allocate(size)

    def fill(self, layer: int, expert: ExpertId, slot: SlotId) -> list[Future[None]]:
        reads, at, ready = [], self._starts[slot], self.in_use.get(slot)
        for column, part in enumerate(self._files.parts(layer, expert)):
            self.table[slot, column] = at + part.lead
            reads.append(self._reader.pool.submit(self._read, part, at, ready))
            at += part.room
        return reads

    def _read(self, part: Extent, at: int, ready: Wait | None) -> None:
        if self.host is None:
            self._staging.read(part, self.buffer.address + at, ready)
            return
        if ready:
            ready()
        self._reader.read(part, self.host[at : at + part.room])


def _shared_arena(device: Device, size: int, yardstick: Buffer) -> tuple[Bytes, Buffer] | None:
    """None, with the memory given back, if it cannot be registered or reads poorly."""
    memory = allocate(size)
    if not (mapped := device.register(memory, for_kernels=True)):
        return None
    probe = min(size, yardstick.size, PROBE_BYTES)
    with ExitStack() as undo:
        undo.callback(mapped.free)
        speed = device.read_speed(mapped.address, probe)
        if speed < POOR_SPEED * device.read_speed(yardstick.address, probe):
            return None
        undo.pop_all()
    return memory, mapped
