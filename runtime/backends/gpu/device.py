"""The one seam between the backend and a GPU, and the interpreter's side of it."""

from __future__ import annotations

import ctypes
import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from dsv41_stream.common.types import Bytes
from dsv41_stream.expert_store.memory import allocate
from dsv41_stream.runtime.backends.base import Announce, Program

from .launch import Launch, Variant, interpret
from .pinning import Pin
from .targets import INTERPRETER, Target

Wait = Callable[[], None]


class Buffer:
    """Memory that kernels can address, until it is dropped or `free` is called."""

    def __init__(self, address: int, size: int, release: Callable[[], object]) -> None:
        self.address = address
        self.size = size
        self.free = weakref.finalize(self, release)
        self.free.atexit = False  # the driver may have gone by then


class Device(ABC):
    """One queue of work, which runs in order. Only `upload` and marks are for other threads."""

    target: Target
    shares_memory: bool  # with the host, as an APU does
    announce: Announce | None = None  # hears of a fallback that comes after the start

    def pin(self, memory: Bytes) -> Pin:
        """Keep host memory from moving, where `register` does not. It comes first."""
        return Pin()

    @abstractmethod
    def allocate(self, size: int) -> Buffer:
        """Zeroed device memory."""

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
        """A graph that queues launches which have run before; None if capturing fails.

        Its memory is freed when it is dropped.
        """

    @abstractmethod
    def mark(self) -> Wait:
        """Record an event. The result sleeps until all that was queued before it has run."""

    def polled_mark(self) -> Wait:
        """Like `mark`, for a wait so short that sleeping through it would cost time."""
        return self.mark()

    @abstractmethod
    def wait(self) -> None:
        """Until the queue is empty."""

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

    def mark(self) -> Wait:
        return lambda: None

    def wait(self) -> None:
        pass

    def close(self) -> None:
        pass
