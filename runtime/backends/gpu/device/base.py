"""The `Device` interface between the backend and a GPU, and its form for Triton's interpreter."""

from __future__ import annotations

import ctypes
import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from dsv41_stream.common.types import Bytes
from dsv41_stream.expert_store.memory import allocate
from dsv41_stream.runtime.backends.base import Announce, Program
from dsv41_stream.runtime.backends.gpu.launch import Launch, Variant, interpret
from dsv41_stream.runtime.backends.gpu.targets import INTERPRETER, Target

from .pinning import Pin

Wait = Callable[[], None]


class Buffer:
    """Memory that kernels can address, until it is dropped or `free` is called."""

    def __init__(self, address: int, size: int, release: Callable[[], object]) -> None:
        self.address = address
        self.size = size
        self.free = weakref.finalize(self, release)
        self.free.atexit = False  # the driver may have gone by then


class Device(ABC):
    """One in-order queue of work. Other threads may only `upload` and wait for events."""

    target: Target
    shares_memory: bool  # with the host, as an APU does
    announce: Announce | None = None  # tells the user of a fallback after startup

    def pin(self, memory: Bytes) -> Pin:
        """Pin host memory, on devices whose `register` does not. Call it before `register`."""
        return Pin()

    @abstractmethod
    def allocate(self, size: int) -> Buffer:
        """Allocate zeroed device memory."""

    @abstractmethod
    def register(self, memory: Bytes, *, for_kernels: bool = False) -> Buffer | None:
        """Map anonymous host memory, for copies or for kernels; None if the driver refuses."""

    def grown_bytes(self) -> int:
        """How much more device memory is in use than before this was opened, by any process.

        The process's resident size does not show it.
        """
        return 0

    @abstractmethod
    def read_speed(self, address: int, size: int, passes: int = 1) -> float:
        """Bytes per second at which one kernel reads this memory `passes` times."""

    @abstractmethod
    def copy(self, target: int, source: int, size: int) -> None:
        """Queue a copy between the host and the device, in either direction."""

    @abstractmethod
    def upload(self, target: int, source: int, size: int) -> None:
        """Copy to the device beside the queue, and wait for that copy alone."""

    @abstractmethod
    def load(self, variants: Sequence[Variant]) -> None:
        """Compile and load these binaries now, which their first launch would do otherwise."""

    @abstractmethod
    def launch(self, launches: Sequence[Launch]) -> None: ...

    @abstractmethod
    def capture(self, launches: Sequence[Launch]) -> Program | None:
        """Capture launches that have run before as a graph. Returns None if capturing fails.

        The graph's memory is freed when it is dropped.
        """

    @abstractmethod
    def record_event(self) -> Wait:
        """Returns a function that sleeps until all that is queued now has run."""

    def record_polled_event(self) -> Wait:
        """Like `record_event`, for a wait so short that sleeping through it would cost time."""
        return self.record_event()

    @abstractmethod
    def wait(self) -> None:
        """Wait until the queue is empty."""

    @abstractmethod
    def close(self) -> None: ...


class Interpreter(Device):
    """Triton's interpreter, on host memory. All work is done when its call returns."""

    shares_memory = True

    def __init__(self, target: Target = INTERPRETER) -> None:
        self.target = target

    def allocate(self, size: int) -> Buffer:
        held = [allocate(size, huge=False)]
        return Buffer(held[0].ctypes.data, size, held.clear)

    def register(self, memory: Bytes, *, for_kernels: bool = False) -> Buffer | None:
        return Buffer(memory.ctypes.data, memory.size, [memory].clear)

    def read_speed(self, address: int, size: int, passes: int = 1) -> float:
        return math.inf

    def copy(self, target: int, source: int, size: int) -> None:
        ctypes.memmove(target, source, size)

    def upload(self, target: int, source: int, size: int) -> None:
        ctypes.memmove(target, source, size)

    def load(self, variants: Sequence[Variant]) -> None:
        pass

    def launch(self, launches: Sequence[Launch]) -> None:
        for launch in launches:
            interpret(launch)

    def capture(self, launches: Sequence[Launch]) -> Program | None:
        return None

    def record_event(self) -> Wait:
        return lambda: None

    def wait(self) -> None:
        pass

    def close(self) -> None:
        pass
