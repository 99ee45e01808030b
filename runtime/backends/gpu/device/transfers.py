"""Copies between host and device, through anonymous memory: file-backed pages can stall a GPU."""

from __future__ import annotations

import itertools
import queue
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from dsv41_stream.common.types import Bytes
from dsv41_stream.expert_store.files import Extent
from dsv41_stream.expert_store.memory import PAGE, allocate, round_up
from dsv41_stream.expert_store.read_pool import THREADS
from dsv41_stream.expert_store.readers import FileReader

from .base import Buffer, Device, Wait
from .pinning import RING_BYTES, STAGE_BYTES, Pin

Pieces = list[tuple[int, Bytes]]  # addresses on the device, each with its host memory


def register_pinned(device: Device, memory: Bytes, pin: Pin, *, for_kernels: bool) -> Buffer | None:
    """Maps memory for the GPU, or returns None. Freeing the buffer also releases the pin."""
    with ExitStack() as release:
        release.callback(pin.release)
        if pin.remedies:
            pin.lock_unpinned()
        mapped = device.register(memory, for_kernels=for_kernels)
        if not mapped:
            return None
        release.callback(lambda: mapped.free())  # which keeps it from being dropped, and so freed
        return Buffer(mapped.address, mapped.size, release.pop_all().close)


def _register_for_copies(device: Device, memory: Bytes) -> Buffer | None:
    """Pins and maps memory. If the driver refuses, copies still work, more slowly."""
    return register_pinned(device, memory, device.pin(memory), for_kernels=False)


def _copy(target: Bytes, source: Bytes) -> None:
    """Copies through memoryviews, since numpy would release the GIL."""
    target.data[:] = source.data


class CopyRing:
    """A pinned buffer for asynchronous copies. It wraps only after the queue has drained."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._memory = allocate(RING_BYTES)
        self._used = 0
        self._numbers = itertools.count()
        self._arriving: dict[int, tuple[Bytes, Bytes]] = {}  # each read's room and target
        self.pinned = _register_for_copies(device, self._memory)

    def _take(self, size: int) -> Bytes:
        if self._used + size > RING_BYTES:
            self.wait()
        start = self._used
        self._used += round_up(size, 256)
        return self._memory[start : start + size]

    def wait(self) -> None:
        self._device.wait()
        self._deliver(list(self._arriving))
        self._used = 0

    def _deliver(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if arrived := self._arriving.pop(number, None):
                room, part = arrived
                _copy(part, room)

    def write(self, address: int, data: Bytes) -> None:
        for at in range(0, data.size, RING_BYTES):
            part = data[at : at + RING_BYTES]
            room = self._take(part.size)
            _copy(room, part)
            self._device.copy(address + at, room.ctypes.data, part.size)

    def _queue_read(self, address: int, data: Bytes) -> None:
        for at in range(0, data.size, RING_BYTES):
            part = data[at : at + RING_BYTES]
            room = self._take(part.size)
            self._device.copy(room.ctypes.data, address + at, part.size)
            self._arriving[next(self._numbers)] = room, part

    def read(self, pieces: Pieces) -> None:
        for address, data in pieces:
            self._queue_read(address, data)
        self.wait()

    def start_read(self, pieces: Pieces) -> Wait:
        """Queues the copies. Returns a function that waits for them, and for no later work."""
        for address, data in pieces:
            self._queue_read(address, data)
        copies = list(self._arriving)
        copied = self._device.record_polled_event()

        def finish() -> None:
            copied()
            self._deliver(copies)

        return finish


class Staging:
    """A pinned buffer for each reading thread, between the file and device memory."""

    def __init__(self, device: Device, reader: FileReader) -> None:
        self._device = device
        self._reader = reader
        memory = allocate(THREADS * STAGE_BYTES)
        self.pinned = _register_for_copies(device, memory)
        self._free: queue.SimpleQueue[Bytes] = queue.SimpleQueue()
        for buffer in np.split(memory, THREADS):
            self._free.put(buffer)

    def read(self, extent: Extent, address: int, ready: Wait | None = None) -> None:
        """Put `extent` at `address + extent.lead`, once `ready` has returned."""
        with self._buffer() as buffer:
            for at in range(0, extent.size, STAGE_BYTES - PAGE):
                part = extent.part(at, min(STAGE_BYTES - PAGE, extent.size - at))
                self._reader.read(part, buffer[: part.room])
                if ready:
                    ready()
                source = buffer.ctypes.data + part.lead
                self._device.upload(address + extent.lead + at, source, part.size)

    @contextmanager
    def _buffer(self) -> Iterator[Bytes]:
        try:
            buffer = self._free.get_nowait()
        except queue.Empty:  # threads whose reads hang have kept theirs
            buffer = None
        try:
            yield allocate(STAGE_BYTES) if buffer is None else buffer
        finally:
            if buffer is not None:
                self._free.put(buffer)
