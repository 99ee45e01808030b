"""A real GPU, through the CUDA or HIP runtime that torch has loaded.

The two libraries have the same calls under different prefixes. Calling them directly keeps
torch's allocators, which round sizes up and hold on to what is freed, out of the budget.

Beside a busy Python thread, taking the GIL back costs 5 ms, and a token makes hundreds of calls.
So calls hold the GIL, and a wait polls with it held. Only slow calls release it.
"""

from __future__ import annotations

import ctypes
import os
import re
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from ctypes import byref, c_size_t, c_ulonglong, c_void_p
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

from dsv41_stream.common.types import Bytes
from dsv41_stream.errors import BudgetError, DeviceError, StreamError
from dsv41_stream.runtime.backends.base import Program
from dsv41_stream.runtime.backends.gpu.launch import Launch, Variant, compile_for, read_probe
from dsv41_stream.runtime.backends.gpu.targets import Target

from .base import Buffer, Device, Wait
from .pinning import LongTermPin, Pin

# The same numbers in HIP and CUDA.
OUT_OF_MEMORY = 2
NOT_READY = 600
NON_BLOCKING_STREAM = 1
# BlockingSync. HIP sleeps only if no other flag is set beside it, not even DisableTiming.
SLEEPING_EVENT = 1
COPY_ANY_WAY = 4
# Other modes refuse a `Free`, which the garbage collector may call in the middle of a capture.
CAPTURE_RELAXED = 2
MAPPED = 2
COARSE_GRAINED = 8  # HIP's alone
BLOCKING_WAITS = 4  # DeviceScheduleBlockingSync

BOUNCE_BYTES = 4 << 20
POLL_SECONDS = 0.005  # sleeping through a layer's wait has cost other engines a tenth
# Triton calls `ast.parse`, which two threads could not do at once before 3.11.8 and 3.12.2.
_PARSES_IN_THREADS = sys.version_info >= (3, 12, 2) or (3, 11, 8) <= sys.version_info < (3, 12)
COMPILERS = 4 if _PARSES_IN_THREADS else 1


def loaded_runtime(amd: bool) -> ctypes.CDLL:
    """The HIP or CUDA library that torch has loaded."""
    name = "libamdhip64" if amd else "libcudart"
    found = re.search(rf"/.*/{name}[^/\n]*\.so[^/\n]*$", Path("/proc/self/maps").read_text(), re.M)
    if not found:
        raise StreamError(f"torch has not loaded {name}. Install torch's own ROCm or CUDA wheel.")
    return ctypes.CDLL(found[0])


def ask_for_blocking_waits(library: ctypes.CDLL) -> None:
    """Stops an idle ROCm from spinning a core. It affects every later stream of the process."""
    if library.hipSetDeviceFlags(BLOCKING_WAITS):
        library.hipGetLastError()


def _run(kernel: Any, grid: Sequence[int], arguments: Sequence[int], stream: c_void_p) -> None:
    """Launches a kernel. `kernel[grid]` would call Triton's hooks, which can swallow an error."""
    launcher = kernel.run  # which loads the binary
    loaded = (kernel.function, kernel.packed_metadata)
    hooks = (None, None, None)  # their metadata, before, and after
    launcher(*grid, stream.value, *loaded, *hooks, *arguments, None)  # None for `C`


def amd_used_bytes(root: Path = Path("/")) -> int:
    """The GTT and video memory that all processes hold, on all of AMD's GPUs."""
    cards = root / "sys/class/drm"
    counters = [
        path
        for kind in ("gtt", "vram")
        for path in cards.glob(f"card*/device/mem_info_{kind}_used")
    ]
    return sum(int(path.read_text()) for path in counters)


class Graph:
    """A captured graph. Calling it replays it; dropping it or calling `free` destroys it."""

    def __init__(self, launch: Program, release: Callable[[], object]) -> None:
        self._launch = launch
        self.free = weakref.finalize(self, release)
        self.free.atexit = False  # the driver may have gone by then

    def __call__(self) -> None:
        self._launch()


class Gpu(Device):
    """An AMD or NVIDIA GPU. `library` is its HIP or CUDA runtime."""

    def __init__(self, target: Target, shares_memory: bool, library: ctypes.CDLL) -> None:
        self.target = target
        self.shares_memory = shares_memory
        self._releasing_gil = library
        self._holding_gil = ctypes.PyDLL(library._name)
        self._prefix = "hip" if target.amd else "cuda"
        self._function("GetErrorString").restype = ctypes.c_char_p
        self._kernels: dict[Variant, Any] = {}
        self._graphs: weakref.WeakSet[Graph] = weakref.WeakSet()
        self._bounces: dict[range, int] = {}  # a bounce buffer for each host arena
        self._used_before = self.used_bytes()
        self._streams: list[c_void_p] = []
        self._queue = self._new_stream()
        self._uploads = self._new_stream()
        self._captures = self._new_stream()  # so that a failed capture cannot spoil the queue

    def _new_stream(self) -> c_void_p:
        self._streams.append(self._create("StreamCreateWithFlags", NON_BLOCKING_STREAM))
        return self._streams[-1]

    def _function(self, name: str, slow: bool = False) -> Any:
        return getattr(self._releasing_gil if slow else self._holding_gil, self._prefix + name)

    def _try(self, name: str, *arguments: object, slow: bool = False) -> int:
        """Calls the runtime and returns its status. A `slow` call releases the GIL."""
        if status := int(self._function(name, slow)(*arguments)):
            self._function("GetLastError")()  # or torch would raise it at its next call
        return status

    def _check(self, name: str, status: int) -> None:
        if status:
            reason = self._function("GetErrorString")(status).decode()
            raise DeviceError(
                f"The GPU failed in {self._prefix}{name}: {reason}. Run `dsv41-stream doctor`, or "
                "use the cpu backend."
            )

    def _call(self, name: str, *arguments: object, slow: bool = False) -> None:
        self._check(name, self._try(name, *arguments, slow=slow))

    def _create(self, name: str, *arguments: object) -> c_void_p:
        handle = c_void_p()
        self._call(name, byref(handle), *arguments)
        return handle

    def allocate(self, size: int) -> Buffer:
        buffer = self._malloc(size)
        self._call("MemsetAsync", c_void_p(buffer.address), 0, c_size_t(size), self._queue)
        return buffer

    def _malloc(self, size: int) -> Buffer:
        address = c_void_p()
        status = self._try("Malloc", byref(address), c_size_t(size), slow=True)
        if status == OUT_OF_MEMORY:
            raise BudgetError(
                f"The GPU refused {size >> 20} MiB. Lower the memory budget or close other "
                "programs; `dsv41-stream doctor` shows the GPU's limits."
            )
        self._check("Malloc", status)
        return Buffer(address.value or 0, size, partial(self._try, "Free", address, slow=True))

    def pin(self, memory: Bytes) -> Pin:
        return LongTermPin(memory) if self.target.amd else Pin()  # CUDA pins what it registers

    def register(self, memory: Bytes, *, for_kernels: bool = False) -> Buffer | None:
        host = c_void_p(memory.ctypes.data)
        mapped = c_void_p()
        flags = MAPPED | COARSE_GRAINED if for_kernels and self.target.amd else MAPPED
        if self._try("HostRegister", host, c_size_t(memory.size), flags, slow=True):
            return None

        def unregister(held: Bytes = memory) -> None:
            self._try("HostUnregister", host, slow=True)

        with ExitStack() as release:
            release.callback(unregister)
            if self._try("HostGetDevicePointer", byref(mapped), host, 0):
                return None
            address = mapped.value or 0
            if for_kernels:
                bounce = self._malloc(BOUNCE_BYTES)
                release.callback(lambda: bounce.free())  # which keeps it from being dropped
                arena = range(address, address + memory.size)
                self._bounces[arena] = bounce.address
                release.callback(self._bounces.pop, arena)
            return Buffer(address, memory.size, release.pop_all().close)

    def grown_bytes(self) -> int:
        return self.used_bytes() - self._used_before

    def used_bytes(self) -> int:
        if self.target.amd:  # whose MemGetInfo is wrong on an APU
            return amd_used_bytes()
        free = c_size_t()
        total = c_size_t()
        self._call("MemGetInfo", byref(free), byref(total))
        return total.value - free.value

    def read_speed(self, address: int, size: int, passes: int = 1) -> float:
        sums = self.allocate(4096)
        launch, size = read_probe(sums.address, address, size)
        launch = launch._replace(grid=(launch.grid[0], passes, 1))  # the kernel ignores that axis
        seconds = []
        try:
            for _ in range(4):  # the first compiles
                began = perf_counter()
                self.launch([launch] * 4)
                self.wait()
                seconds.append(perf_counter() - began)
        finally:
            sums.free()
        return 4 * passes * size / min(seconds)

    def _copy(self, target: int, source: int, size: int, stream: c_void_p) -> None:
        addresses = c_void_p(target), c_void_p(source)
        self._call("MemcpyAsync", *addresses, c_size_t(size), COPY_ANY_WAY, stream)

    def copy(self, target: int, source: int, size: int) -> None:
        for arena, bounce in self._bounces.items():
            if size and (target in arena or source in arena):
                # A copy from host memory to host memory would wait for the whole queue.
                for at in range(0, size, BOUNCE_BYTES):
                    part = min(size - at, BOUNCE_BYTES)
                    self._copy(bounce, source + at, part, self._queue)
                    self._copy(target + at, bounce, part, self._queue)
                return
        self._copy(target, source, size, self._queue)

    def upload(self, target: int, source: int, size: int) -> None:
        self._copy(target, source, size, self._uploads)
        wait = self._record_event(self._uploads)  # StreamSynchronize would spin
        wait()

    def load(self, variants: Sequence[Variant]) -> None:
        with self._triton_errors():
            for kernel in self._compiled(variants):
                _ = kernel.run  # which loads the binary

    def launch(self, launches: Sequence[Launch]) -> None:
        self._launch(launches, self._queue)

    def _compiled(self, variants: Sequence[Variant]) -> list[Any]:
        with suppress(KeyError):  # one look for each: a variant is slow to hash
            return [self._kernels[variant] for variant in variants]
        missing = list(set(variants).difference(self._kernels))
        with ThreadPoolExecutor(min(COMPILERS, os.cpu_count() or 1)) as pool:
            compiled = pool.map(partial(compile_for, self.target), missing)
            self._kernels.update(zip(missing, compiled, strict=True))
        return [self._kernels[variant] for variant in variants]

    def _launch(self, launches: Sequence[Launch], stream: c_void_p) -> None:
        with self._triton_errors():
            kernels = self._compiled([launch.variant for launch in launches])
            for launch, kernel in zip(launches, kernels, strict=True):
                _run(kernel, launch.grid, launch.arguments, stream)

    @contextmanager
    def _triton_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Triton's have no common base
            self._function("GetLastError")()
            cause: BaseException = error
            if isinstance(error, SystemError):  # its launcher can return with an error set
                cause = error.__cause__ or error
            raise DeviceError(
                f"Triton could not run a kernel ({type(cause).__name__}: {cause}). Run "
                "`dsv41-stream doctor`, or use the cpu backend."
            ) from error

    def capture(self, launches: Sequence[Launch]) -> Program | None:
        graph = self._capture(launches)
        if not graph and self.announce:
            self.announce("The GPU could not capture a graph. Decoding goes on, more slowly.")
        return graph

    def _capture(self, launches: Sequence[Launch]) -> Program | None:
        graph = c_void_p()
        ready = c_void_p()
        complete = False
        if self._try("StreamBeginCapture", self._captures, CAPTURE_RELAXED):
            return None
        try:
            self._launch(launches, self._captures)
            complete = True
        except StreamError:
            pass  # a fault that is not the capture's comes again when launched eagerly
        finally:
            complete &= not self._try("StreamEndCapture", self._captures, byref(graph))
        if complete:
            complete = not self._try(
                "GraphInstantiateWithFlags", byref(ready), graph, c_ulonglong()
            )
        if graph:
            self._try("GraphDestroy", graph)
        if not complete:
            return None
        captured = Graph(
            partial(self._call, "GraphLaunch", ready, self._queue),
            partial(self._try, "GraphExecDestroy", ready),
        )
        self._graphs.add(captured)
        return captured

    def record_event(self) -> Wait:
        return self._record_event(self._queue)

    def record_polled_event(self) -> Wait:
        return self._record_event(self._queue, polled=True)

    def _record_event(self, stream: c_void_p, polled: bool = False) -> Wait:
        event = self._create("EventCreateWithFlags", SLEEPING_EVENT)

        def wait() -> None:
            # Threads that share an event never poll it: HIP locks it while one of them sleeps.
            is_done = polled and self._poll("EventQuery", event)
            self._call("EventSynchronize", event, slow=not is_done)

        weakref.finalize(wait, self._try, "EventDestroy", event).atexit = False
        self._call("EventRecord", event, stream)
        return wait

    def _poll(self, query: str, handle: c_void_p) -> bool:
        """Whether the work ended, or failed, within POLL_SECONDS."""
        deadline = perf_counter() + POLL_SECONDS
        while self._try(query, handle) == NOT_READY:
            if perf_counter() > deadline:
                return False
        return True

    def wait(self) -> None:
        if not self._poll("StreamQuery", self._queue):
            sleep = self._record_event(self._queue)  # StreamSynchronize would spin
            sleep()
        self._call("StreamSynchronize", self._queue)

    def close(self) -> None:
        for graph in list(self._graphs):
            graph.free()
        while self._streams:
            self._try("StreamDestroy", self._streams.pop())
        self._kernels.clear()
