"""A real GPU, through the CUDA or HIP runtime that torch has loaded.

The two libraries have the same calls under different prefixes. Calling them directly keeps
torch's allocators, which round sizes up and hold on to what is freed, out of the budget.
"""

from __future__ import annotations

import ctypes
import os
import re
import sys
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from ctypes import byref, c_size_t, c_ulonglong, c_void_p
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

from dsv41_stream.errors import BudgetError, DeviceError, StreamError
from dsv41_stream.expert_store.memory import Bytes
from dsv41_stream.runtime.backends.base import Program

from .device import Buffer, Device, Wait
from .launch import Launch, Variant, compile_for, reading
from .pinning import LongTermPin, Pin
from .targets import Target

# The same numbers in HIP and CUDA.
OUT_OF_MEMORY = 2
NOT_READY = 600
NON_BLOCKING_STREAM = 1
SLEEPING_EVENT = 1  # BlockingSync: without it, a thread that waits for the event spins
NO_TIMING = 2
COPY_ANY_WAY = 4
CAPTURE_THIS_THREAD = 1
MAPPED = 2
COARSE_GRAINED = 8  # HIP's alone

POLL_SECONDS = 0.005  # sleeping through a layer's wait has cost other engines a tenth
# Triton calls `ast.parse`, which two threads could not do at once before 3.11.8 and 3.12.2.
_PARSES_IN_THREADS = sys.version_info >= (3, 12, 2) or (3, 11, 8) <= sys.version_info < (3, 12)
COMPILERS = 4 if _PARSES_IN_THREADS else 1


def loaded_runtime(amd: bool) -> ctypes.CDLL:
    name = "libamdhip64" if amd else "libcudart"
    found = re.search(rf"/.*/{name}[^/\n]*\.so[^/\n]*$", Path("/proc/self/maps").read_text(), re.M)
    if not found:
        raise StreamError(f"torch has not loaded {name}. Install torch's own ROCm or CUDA wheel.")
    return ctypes.CDLL(found[0])


def _run(kernel: Any, grid: Sequence[int], arguments: Sequence[int], stream: c_void_p) -> None:
    """Not `kernel[grid]`, which calls Triton's hooks: that can clear a failed launch's error."""
    launcher = kernel.run  # which loads the binary
    loaded = (kernel.function, kernel.packed_metadata)
    hooks = (None, None, None)  # their metadata, before, and after
    launcher(*grid, stream.value, *loaded, *hooks, *arguments, None)  # None for `C`


class Gpu(Device):
    def __init__(self, target: Target, shares_memory: bool, library: ctypes.CDLL) -> None:
        self.target = target
        self.shares_memory = shares_memory
        self._library = library
        self._prefix = "hip" if target.amd else "cuda"
        self._function("GetErrorString").restype = ctypes.c_char_p
        self._kernels: dict[Variant, Any] = {}
        self._graphs: list[c_void_p] = []
        self._streams: list[c_void_p] = []
        self._queue = self._new_stream()
        self._uploads = self._new_stream()
        self._captures = self._new_stream()  # so that a failed capture cannot spoil the queue

    def _new_stream(self) -> c_void_p:
        self._streams.append(self._create("StreamCreateWithFlags", NON_BLOCKING_STREAM))
        return self._streams[-1]

    def _function(self, name: str) -> Any:
        return getattr(self._library, self._prefix + name)

    def _try(self, name: str, *arguments: object) -> int:
        if status := int(self._function(name)(*arguments)):
            self._function("GetLastError")()  # or torch would raise it at its next call
        return status

    def _check(self, name: str, status: int) -> None:
        if status:
            reason = self._function("GetErrorString")(status).decode()
            raise DeviceError(
                f"The GPU failed in {self._prefix}{name}: {reason}. Run `dsv41-stream doctor`, or "
                "use the cpu backend."
            )

    def _call(self, name: str, *arguments: object) -> None:
        self._check(name, self._try(name, *arguments))

    def _create(self, name: str, *arguments: object) -> c_void_p:
        handle = c_void_p()
        self._call(name, byref(handle), *arguments)
        return handle

    def allocate(self, size: int) -> Buffer:
        address = c_void_p()
        status = self._try("Malloc", byref(address), c_size_t(size))
        if status == OUT_OF_MEMORY:
            raise BudgetError(
                f"The GPU refused {size >> 20} MiB. Lower the memory budget or close other "
                "programs; `dsv41-stream doctor` shows the GPU's limits."
            )
        self._check("Malloc", status)
        buffer = Buffer(address.value or 0, size, partial(self._try, "Free", address))
        self._call("MemsetAsync", address, 0, c_size_t(size), self._queue)
        return buffer

    def pin(self, memory: Bytes) -> Pin:
        return LongTermPin(memory) if self.target.amd else Pin()  # CUDA pins what it registers

    def register(self, memory: Bytes, *, for_kernels: bool = False) -> Buffer | None:
        host = c_void_p(memory.ctypes.data)
        mapped = c_void_p()
        flags = MAPPED | COARSE_GRAINED if for_kernels and self.target.amd else MAPPED
        if self._try("HostRegister", host, c_size_t(memory.size), flags):
            return None

        def release(held: Bytes = memory) -> None:
            self._try("HostUnregister", host)

        if self._try("HostGetDevicePointer", byref(mapped), host, 0):
            release()
            return None
        return Buffer(mapped.value or 0, memory.size, release)

    def read_speed(self, address: int, size: int) -> float:
        sums = self.allocate(4096)
        launch, size = reading(sums.address, address, size)
        seconds = []
        try:
            for _ in range(4):  # the first compiles
                began = perf_counter()
                self.launch([launch] * 4)
                self.wait()
                seconds.append(perf_counter() - began)
        finally:
            sums.free()
        return 4 * size / min(seconds)

    def _copy(self, target: int, source: int, size: int, stream: c_void_p) -> None:
        addresses = c_void_p(target), c_void_p(source)
        self._call("MemcpyAsync", *addresses, c_size_t(size), COPY_ANY_WAY, stream)

    def copy(self, target: int, source: int, size: int) -> None:
        self._copy(target, source, size, self._queue)

    def upload(self, target: int, source: int, size: int) -> None:
        self._copy(target, source, size, self._uploads)
        wait = self._mark(self._uploads)  # StreamSynchronize would spin
        wait()

    def launch(self, launches: Sequence[Launch]) -> None:
        self._launch(launches, self._queue)

    def _compiled(self, launches: Sequence[Launch]) -> list[Any]:
        with suppress(KeyError):  # one look for each: a variant is slow to hash
            return [self._kernels[launch.variant] for launch in launches]
        missing = list({launch.variant for launch in launches}.difference(self._kernels))
        with ThreadPoolExecutor(min(COMPILERS, os.cpu_count() or 1)) as pool:
            compiled = pool.map(partial(compile_for, self.target), missing)
            self._kernels.update(zip(missing, compiled, strict=True))
        return [self._kernels[launch.variant] for launch in launches]

    def _launch(self, launches: Sequence[Launch], stream: c_void_p) -> None:
        try:
            for launch, kernel in zip(launches, self._compiled(launches), strict=True):
                _run(kernel, launch.grid, launch.arguments, stream)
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
        if self._try("StreamBeginCapture", self._captures, CAPTURE_THIS_THREAD):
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
        self._graphs.append(ready)
        return partial(self._call, "GraphLaunch", ready, self._queue)

    def mark(self) -> Wait:
        return self._mark(self._queue)

    def polled_mark(self) -> Wait:
        return self._mark(self._queue, polled=True)

    def _mark(self, stream: c_void_p, polled: bool = False) -> Wait:
        event = self._create("EventCreateWithFlags", SLEEPING_EVENT | NO_TIMING)

        def wait() -> None:
            if polled:
                self._poll("EventQuery", event)
            self._call("EventSynchronize", event)

        weakref.finalize(wait, self._try, "EventDestroy", event).atexit = False
        self._call("EventRecord", event, stream)
        return wait

    def _poll(self, query: str, handle: c_void_p) -> None:
        deadline = perf_counter() + POLL_SECONDS
        while self._try(query, handle) == NOT_READY and perf_counter() < deadline:
            pass

    def wait(self) -> None:
        self._poll("StreamQuery", self._queue)
        self._call("StreamSynchronize", self._queue)

    def close(self) -> None:
        while self._graphs:
            self._try("GraphExecDestroy", self._graphs.pop())
        while self._streams:
            self._try("StreamDestroy", self._streams.pop())
        self._kernels.clear()
