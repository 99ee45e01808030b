"""What the model runner asks of a backend, and the part that backends in host memory share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dsv41_stream.common.types import Bytes
from dsv41_stream.expert_store.arena import ExpertFiles, ExpertId, SlotArena, SlotId, SlotLayout
from dsv41_stream.expert_store.cache import Lease, Reads
from dsv41_stream.expert_store.files import Extent
from dsv41_stream.expert_store.memory import allocate, discard
from dsv41_stream.expert_store.read_pool import Read
from dsv41_stream.expert_store.readers import FileReader
from dsv41_stream.runtime.graph.ops import Op
from dsv41_stream.runtime.graph.views import Space, View
from dsv41_stream.runtime.models.base import Network

Program = Callable[[], None]  # compiled operations; calling it runs or queues them
Announce = Callable[[str], object]  # tells the user of a long wait that is about to begin
# From the capsule of `DecodeVisits.serve` and the first stage to run, to the first stage that has
# not ended, and whether only Python can go on with that one.
LoopProgram = Callable[[object, int], tuple[int, bool]]
State = Any  # a context's KV cache, opaque to all but its backend


class Moe(NamedTuple):
    """A layer's experts, compiled: everything from its `Routed` to its `NeedExperts`."""

    layer: int
    rows: Sequence[int]  # of the batch
    routes: list[View]  # [rows, top_k], for each range of rows
    shared: list[Program]  # they need no routed expert, so they run while those are read
    routed: list[Program]  # for each range of rows; they run once for each lease
    slot_of: View
    guesses: Sequence[View] = ()  # in decoding: the next layer's predicted experts and weights


class OperationTimes(NamedTuple):
    """What a backend's kernels have taken so far."""

    seconds: dict[type, float]  # for each kind of operation
    on_core: float  # the calling thread's processor time in them


class BoundSegment(NamedTuple):
    """Adjacent rows of a batch that belong to one context. The first is at `position`."""

    state: State
    position: int = 0
    rows: int = 1


class Spaces(NamedTuple):
    """Everything that a backend holds, in bytes. `state` is one context's."""

    work: int
    dense: int
    state: int
    slots: SlotLayout
    experts: ExpertFiles
    slot_memory: str = "auto"  # where a GPU keeps the slots: host, device, or whichever works
    graphs: int | None = None  # the most for captured graphs; None leaves it to the backend


class BackendSpec(NamedTuple):
    """A backend as the planner sees it, before anything is allocated."""

    name: str
    open: Callable[[Spaces, FileReader], Backend]
    overhead: Mapping[str, int]  # beyond its `Spaces`, under the plan's headings
    device_bytes: int | None = None  # free on a discrete GPU, where the `Spaces` then live
    notes: tuple[str, ...] = ()  # for the user: why this is not the fastest backend
    device: str = "CPU"  # its name, for the user
    shares_memory: bool = False  # a GPU that can read the slots in the host's memory
    # Tests the GPU kernels that these networks will run, and returns the spec to open.
    check: Callable[[Sequence[Network]], BackendSpec] | None = None
    graph_bytes: int = 0  # that captured graphs may take, for each layer
    graphs_give_way: bool = False  # a plan that would not fit may give them less


class Backend(ABC):
    """Holds the memory and runs the operations. It takes one call at a time, in order."""

    slot_memory = "host"  # where the slots lie
    notes: tuple[str, ...] = ()  # for the user: what had to be done another way
    queues_programs = False  # a program returns at once, and the device runs it later
    arena: SlotArena  # only a backend that has loops needs one

    @abstractmethod
    def load(self, extent: Extent, room: int) -> Read:
        """Start reading a dense tensor to `room + extent.lead`."""

    @abstractmethod
    def fill(self, layer: int, expert: ExpertId, slot: SlotId) -> Reads:
        """Start reading an expert. The slot is not written while earlier programs still use it."""

    @abstractmethod
    def new_state(self) -> State:
        """A zeroed KV cache. It is freed once it is dropped and no longer bound."""

    @abstractmethod
    def bind(self, segments: Sequence[BoundSegment]) -> None:
        """Say which KV cache and position each row of the batch has. No segments: unbind.

        `at` counts the rows of the batch, in which the segments follow each other. A lone segment
        has every row, however many. Several have at most MAX_DECODE_ROWS together, and only run
        decoding programs. `read` and `write` reach the first segment's state.
        """

    @abstractmethod
    def compile(self, ops: Sequence[Op], *, decoding: bool) -> Program:
        """Make a program. One for decoding has at most MAX_DECODE_ROWS rows, and is reused."""

    def compile_loop(self, stages: Sequence[Program | Moe]) -> LoopProgram | None:
        """A decode step's stages as one call, or None if the model runner has to run each."""
        return None

    def start_timers(self) -> Callable[[], OperationTimes] | None:
        """A function that reads the kernels' own timers, or None if they have none."""
        return None

    @abstractmethod
    def read(self, view: View) -> Bytes:
        """A copy of the rows' bytes, once all earlier programs have finished."""

    def start_read(self, view: View) -> Callable[[], Bytes]:
        """`read` in two steps. The second does not wait for programs queued after the first."""
        rows = self.read(view)
        return lambda: rows

    @abstractmethod
    def write(self, view: View, rows: NDArray[Any]) -> None:
        """`rows` holds the view's bytes, for each row or once for all."""

    @abstractmethod
    def run_experts(self, program: Program, slot_of: View, lease: Lease) -> None:
        """Run a `RoutedFfn` on the experts of a lease whose reads have finished."""

    def read_speed(self) -> float | None:
        """Bytes a second at which a device reads its memory; None for the host's own."""
        return None

    @abstractmethod
    def finish(self) -> None:
        """Wait for all programs, and raise what went wrong in them."""

    @abstractmethod
    def close(self) -> None: ...


class HostBackend(Backend):
    """A backend in host memory: programs run when called, and reads land in place."""

    def __init__(self, spaces: Spaces, reader: FileReader) -> None:
        self._reader = reader
        self._state_bytes = spaces.state
        self.memory = {
            Space.WORK: allocate(spaces.work),
            Space.DENSE: allocate(spaces.dense),
            Space.STATE: _UNBOUND.state,
            Space.SLOTS: allocate(spaces.slots.bytes),
        }
        self.segments: tuple[BoundSegment, ...] = (_UNBOUND,)
        self.slot_table = np.zeros((len(spaces.slots.starts()), 3), np.int64)  # a `SlotTable`
        slots = self.memory[Space.SLOTS]
        self.arena = SlotArena(spaces.experts, spaces.slots, slots, self.slot_table, reader)

    def load(self, extent: Extent, room: int) -> Read:
        return self._reader.submit(extent, self.memory[Space.DENSE][room : room + extent.room])

    def fill(self, layer: int, expert: ExpertId, slot: SlotId) -> Reads:
        return self.arena.fill(layer, expert, slot)

    def new_state(self) -> Bytes:
        return allocate(self._state_bytes, huge=False)  # a short context touches few pages

    def bind(self, segments: Sequence[BoundSegment]) -> None:
        self.segments = tuple(segments) or (_UNBOUND,)
        self.memory[Space.STATE] = self.segments[0].state

    def bytes_of(self, view: View) -> Bytes:
        """The view's own memory, `[rows, bytes in a row]`."""
        shape = view.rows, view.row_bytes
        return np.ndarray(shape, np.uint8, self.memory[view.space], view.offset, (view.stride, 1))

    def read(self, view: View) -> Bytes:
        rows = self.bytes_of(view)
        # numpy would release the GIL for the copy.
        return np.frombuffer(bytearray(rows.data), np.uint8).reshape(rows.shape)

    def write(self, view: View, rows: NDArray[Any]) -> None:
        self.bytes_of(view)[...] = rows.view(np.uint8)

    def run_experts(self, program: Program, slot_of: View, lease: Lease) -> None:
        """Without numpy, which takes several times as long for so few numbers."""
        raw = self.memory[slot_of.space].data[slot_of.offset : slot_of.offset + 4 * slot_of.cols]
        raw[:] = b"\xff" * len(raw)  # -1
        slots = raw.cast("i")
        for expert, slot in zip(lease.experts, lease.slots, strict=True):
            slots[expert] = slot
        program()

    def finish(self) -> None:
        pass

    def close(self) -> None:
        for space in (Space.WORK, Space.DENSE, Space.SLOTS):  # a caller's traceback may hold them
            discard(self.memory[space], 0, len(self.memory[space]))
        self.segments = ()
        self.memory.clear()
        del self.arena


_UNBOUND = BoundSegment(np.zeros(0, np.uint8))
