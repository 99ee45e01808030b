"""How bytes reach a device: always from anonymous memory, since file-backed pages can stall it."""

from __future__ import annotations

import itertools
import math
import queue
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from dsv41_stream.common.types import Bytes
from dsv41_stream.errors import StreamError
from dsv41_stream.expert_store.arena import ExpertFiles, ExpertId, SlotId
from dsv41_stream.expert_store.files import Extent
from dsv41_stream.expert_store.memory import PAGE, allocate, round_up
from dsv41_stream.expert_store.readers import THREADS, FileReader, Read
from dsv41_stream.runtime.backends.base import Spaces

from .device import Buffer, Device, Wait
from .pinning import RING_BYTES, STAGE_BYTES, Pin

Pieces = list[tuple[int, Bytes]]  # addresses on the device, each with its host memory

PROBE_BYTES = 512 << 20
POOR_SPEED = 0.7  # of device memory's; a bad mapping has been reported at a quarter
# A block that fits in any GPU's L2 cache, and how often to read it to tell whether it stays there.
CACHED_BYTES = 512 << 10
CACHED_PASSES = 512
OVERREAD = PAGE  # kernels may load a word past the last block
_USE_DEVICE = "`--slot-memory device` plans for the GPU's own memory, which holds fewer experts."


def slot_alignment(files: ExpertFiles) -> int:
    """What divides the offset of every expert's matrices, up to 16."""
    alignment = 16
    for layer in range(len(files.layers)):
        for part in files.parts(layer, ExpertId(0)):
            alignment = math.gcd(alignment, part.offset, part.size)
    return alignment


def _register(device: Device, memory: Bytes, pin: Pin, *, for_kernels: bool) -> Buffer | None:
    """The buffer takes over the pin."""
    with ExitStack() as release:
        release.callback(pin.release)
        if pin.remedies:
            pin.do_without()
        mapped = device.register(memory, for_kernels=for_kernels)
        if not mapped:
            return None
        release.callback(lambda: mapped.free())  # which keeps it from being dropped, and so freed
        return Buffer(mapped.address, mapped.size, release.pop_all().close)


def _register_for_copies(device: Device, memory: Bytes) -> Buffer | None:
    """If it is refused, copies are only slower."""
    return _register(device, memory, device.pin(memory), for_kernels=False)


def _copy(target: Bytes, source: Bytes) -> None:
    """Through memoryviews, since numpy would let go of the GIL."""
    target.data[:] = source.data


class Ring:
    """Pinned room for queued copies. It is used again only after a wait for the queue."""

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
        """The result waits for these copies, and for nothing that is queued after them."""
        for address, data in pieces:
            self._queue_read(address, data)
        copies = list(self._arriving)
        copied = self._device.polled_mark()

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


class Slots:
    """The expert arena: host memory that kernels read in place, or else device memory."""

    def __init__(
        self, spaces: Spaces, device: Device, reader: FileReader, staging: Staging, dense: Buffer
    ) -> None:
        self._files = spaces.experts
        self._reader = reader
        self._staging = staging
        sizes = np.repeat(spaces.slots.sizes, spaces.slots.counts)
        self._starts: list[int] = (np.cumsum(sizes) - sizes).tolist()
        self.table = np.zeros((spaces.slots.slots, 3), np.int64)  # [slots, gate / up / down]
        self.in_use: dict[SlotId, Wait] = {}  # until the last kernel that reads the slot has run
        self.alignment = slot_alignment(self._files)
        arena = Arena(device, spaces.slots.bytes + OVERREAD, spaces.slot_memory, dense)
        self.host = arena.host
        self.buffer = arena.buffer
        self.notes = tuple(arena.notes)

    def fill(self, layer: int, expert: ExpertId, slot: SlotId) -> list[Read]:
        reads = []
        at = self._starts[slot]
        ready = self.in_use.get(slot)
        for column, part in enumerate(self._files.parts(layer, expert)):
            self.table[slot, column] = at + part.lead
            if self.host is not None and ready is None:  # the usual miss, which takes no GIL
                reads.append(self._reader.submit(part, self.host[at : at + part.room]))
            else:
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


class Arena:
    """The memory of the slots. With `auto`, the device's takes over if the host's serves badly.

    `yardstick` is device memory, to compare speeds with.
    """

    def __init__(self, device: Device, size: int, slot_memory: str, yardstick: Buffer) -> None:
        self._device = device
        self._can_move = slot_memory == "auto"
        self.notes: list[str] = []
        self.host: Bytes | None = None
        mapped = None
        if device.shares_memory and slot_memory != "device":
            self.host = allocate(size)
            mapped = self._map(self.host, yardstick)
        if not mapped:
            self.host = None  # given back first: the budget has room for only one of the two
        self.buffer = mapped or device.allocate(size)

    def _map(self, memory: Bytes, yardstick: Buffer) -> Buffer | None:
        """None where the slots move to the device."""
        pin = self._device.pin(memory)
        if pin.remedies and self._can_move:
            pin.release()
            self._moved("this host does not let them be pinned in its own", *pin.remedies)
            return None
        mapped = _register(self._device, memory, pin, for_kernels=True)
        if not mapped:
            if not self._can_move:
                raise StreamError(f"The GPU's driver refused to map the slots. {_USE_DEVICE}")
            self._moved("its driver refused to map the host's")
            return None
        if pin.remedies:
            problem = "The slots are not pinned, so the GPU may stall for many seconds at a time."
            self.notes.append(" ".join([problem, *pin.remedies, _USE_DEVICE]))
        with ExitStack() as undo:
            undo.callback(mapped.free)
            if slowly := self._slowness(mapped, yardstick):
                if self._can_move:
                    self._moved(f"it {slowly}")
                    return None
                self.notes.append(f"The GPU {slowly}. {_USE_DEVICE}")
            undo.pop_all()
        return mapped

    def _moved(self, reason: str, *remedies: str) -> None:
        self.notes.append(" ".join([f"The slots are in the GPU's memory: {reason}.", *remedies]))

    def _slowness(self, mapped: Buffer, yardstick: Buffer) -> str | None:
        """What is wrong with the GPU's reads of the mapped memory, if anything."""

        def share(most: int, passes: int) -> float:
            size = min(mapped.size, yardstick.size, most)
            speed = self._device.read_speed(mapped.address, size, passes)
            if math.isinf(speed):  # the interpreter's
                return 1.0
            return speed / self._device.read_speed(yardstick.address, size, passes)

        if (once := share(PROBE_BYTES, 1)) < POOR_SPEED:
            return f"reads host memory at {once:.0%} of the speed of its own"
        # An older ROCm maps it uncached, whatever the flags say. Only a second read shows that.
        if (again := share(CACHED_BYTES, CACHED_PASSES)) < POOR_SPEED:
            return (
                f"does not cache host memory, and rereads it at {again:.0%} of the speed of its "
                "own (a ROCm from before mid-2026 does that)"
            )
        return None
