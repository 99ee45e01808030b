"""The memory of the expert cache's slots, and how an expert is read into one."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np

from dsv41_stream.common.types import Bytes
from dsv41_stream.errors import StreamError
from dsv41_stream.expert_store.arena import ExpertFiles, ExpertId, SlotId
from dsv41_stream.expert_store.files import Extent
from dsv41_stream.expert_store.memory import PAGE, allocate
from dsv41_stream.expert_store.read_pool import Read
from dsv41_stream.expert_store.readers import FileReader
from dsv41_stream.runtime.backends.base import Spaces

from .base import Buffer, Device, Wait
from .transfers import Staging, register_pinned

PROBE_BYTES = 512 << 20
POOR_SPEED = 0.7  # of device memory's; a bad mapping has been reported at a quarter
# A block that fits in any GPU's L2 cache, and how often to read it to tell whether it stays there.
CACHED_BYTES = 512 << 10
CACHED_PASSES = 512
OVERREAD = PAGE  # kernels may load a word past the last block
_USE_DEVICE = "`--slot-memory device` plans for the GPU's own memory, which holds fewer experts."


def slot_alignment(files: ExpertFiles) -> int:
    """The largest power of two, up to 16, that divides the offset of every expert matrix."""
    alignment = 16
    for layer in range(len(files.layers)):
        for part in files.parts(layer, ExpertId(0)):
            alignment = math.gcd(alignment, part.offset, part.size)
    return alignment


class Slots:
    """The expert slots, in host memory that kernels read in place, or else in device memory."""

    def __init__(
        self, spaces: Spaces, device: Device, reader: FileReader, staging: Staging, dense: Buffer
    ) -> None:
        self._files = spaces.experts
        self._reader = reader
        self._staging = staging
        self._starts = spaces.slots.starts()
        self.table = np.zeros((len(self._starts), 3), np.int64)  # [slots, gate / up / down]
        # Slots that queued kernels may still read. Each entry gives an event that follows those.
        self.in_use: dict[SlotId, Callable[[], Wait]] = {}
        self.alignment = slot_alignment(self._files)
        arena = Arena(device, spaces.slots.bytes + OVERREAD, spaces.slot_memory, dense)
        self.host = arena.host
        self.buffer = arena.buffer
        self.notes = tuple(arena.notes)

    def fill(self, layer: int, expert: ExpertId, slot: SlotId) -> list[Read]:
        """Starts reading an expert into a slot, once no queued kernel uses that slot."""
        reads = []
        at = self._starts[slot]
        ready = use() if (use := self.in_use.get(slot)) else None
        for column, part in enumerate(self._files.parts(layer, expert)):
            self.table[slot, column] = at + part.lead
            if self.host is not None and ready is None:  # the usual miss, which takes no GIL
                reads += self._reader.submit_split(part, self.host[at : at + part.room])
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
    """The one allocation that holds all slots.

    On an APU it is host memory. With `auto` it moves to the device if the host's cannot be pinned
    or mapped, or reads slowly. `baseline` is device memory, to compare read speeds with.
    """

    def __init__(self, device: Device, size: int, slot_memory: str, baseline: Buffer) -> None:
        self._device = device
        self._can_move = slot_memory == "auto"
        self.notes: list[str] = []
        self.host: Bytes | None = None
        mapped = None
        if device.shares_memory and slot_memory != "device":
            self.host = allocate(size)
            mapped = self._map(self.host, baseline)
        if not mapped:
            self.host = None  # given back first: the budget has room for only one of the two
        self.buffer = mapped or device.allocate(size)

    def _map(self, memory: Bytes, baseline: Buffer) -> Buffer | None:
        """Pins and maps host memory. Returns None if the slots should move to the device."""
        pin = self._device.pin(memory)
        if pin.remedies and self._can_move:
            pin.release()
            self._moved("this host does not let them be pinned in its own", *pin.remedies)
            return None
        mapped = register_pinned(self._device, memory, pin, for_kernels=True)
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
            if slowly := self._slowness(mapped, baseline):
                if self._can_move:
                    self._moved(f"it {slowly}")
                    return None
                self.notes.append(f"The GPU {slowly}. {_USE_DEVICE}")
            undo.pop_all()
        return mapped

    def _moved(self, reason: str, *remedies: str) -> None:
        self.notes.append(" ".join([f"The slots are in the GPU's memory: {reason}.", *remedies]))

    def _slowness(self, mapped: Buffer, baseline: Buffer) -> str | None:
        """What is wrong with the GPU's reads of the mapped memory, if anything."""

        def share(most: int, passes: int) -> float:
            size = min(mapped.size, baseline.size, most)
            speed = self._device.read_speed(mapped.address, size, passes)
            if math.isinf(speed):  # the interpreter's
                return 1.0
            return speed / self._device.read_speed(baseline.address, size, passes)

        if (once := share(PROBE_BYTES, 1)) < POOR_SPEED:
            return f"reads host memory at {once:.0%} of the speed of its own"
        # An older ROCm maps it uncached, whatever the flags say. Only a second read shows that.
        if (again := share(CACHED_BYTES, CACHED_PASSES)) < POOR_SPEED:
            return (
                f"does not cache host memory, and rereads it at {again:.0%} of the speed of its "
                "own (a ROCm from before mid-2026 does that)"
            )
        return None
