"""Keeps host memory where it is, for as long as an AMD GPU maps it.

Registering memory with ROCm does not pin it. When compaction, reclaim or a `fork` touches one of
its pages, the driver stops all of the process's GPU work until it has mapped the range again.
`mlock` stops reclaim but not compaction. The one long-term pin that Linux offers to a user is that
of io_uring's fixed buffers, so the memory is registered with rings that never do any I/O.
"""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import weakref
from ctypes import c_long, c_size_t, c_void_p

from dsv41_stream.common.types import Bytes
from dsv41_stream.expert_store.memory import PAGE
from dsv41_stream.expert_store.read_pool import THREADS

RING_BYTES = 8 << 20  # for queued copies
STAGE_BYTES = 4 << 20  # for each reading thread
PINNED_BYTES = RING_BYTES + THREADS * STAGE_BYTES  # besides the slots

RAISE_MEMLOCK = (
    "Raise `ulimit -l`: put `* - memlock unlimited` in /etc/security/limits.conf and log in again "
    "(systemd: `LimitMEMLOCK=infinity`; Docker: `--ulimit memlock=-1`)."
)
ALLOW_IO_URING = (
    "Allow io_uring: `sysctl kernel.io_uring_disabled=0`, and in a container a seccomp profile "
    "that lets its calls through."
)
_LARGEST_BUFFER = 1 << 30  # that io_uring takes
_IO_URING_SETUP = 425  # on x86-64 and arm64 alike
_IO_URING_REGISTER = 427
_REGISTER_BUFFERS = 0
_UNREGISTER_BUFFERS = 1
_PARAMS_BYTES = 120  # struct io_uring_params

_libc = ctypes.CDLL(None, use_errno=True)


class Pin:
    """A pin that does nothing, for devices that need none."""

    def __init__(self) -> None:
        self.remedies: list[str] = []  # for what the host refused

    def lock_unpinned(self) -> None:
        """If pinning was refused: fault the memory in, and `mlock` it if that is allowed."""

    def release(self) -> None:
        pass


class LongTermPin(Pin):
    """Pins memory through io_uring. It stops at the first refusal, and fills `remedies`."""

    def __init__(self, memory: Bytes) -> None:
        super().__init__()
        self._memory = memory
        self._rings: list[int] = []
        self._close = weakref.finalize(self, _close_rings, self._rings)
        self._close.atexit = False
        self._range = c_void_p(memory.ctypes.data), c_size_t(memory.size)
        _libc.madvise(*self._range, mmap.MADV_DONTFORK)
        for start in range(0, memory.size, _LARGEST_BUFFER):
            if not self._pin(memory[start : start + _LARGEST_BUFFER]):
                return
        self._lock()

    def _pin(self, piece: Bytes) -> bool:
        """Faults in and pins one piece. Each gets its own ring, since within one ring Linux
        compares every huge page with all the pages before it."""
        ring = _syscall(_IO_URING_SETUP, 1, ctypes.create_string_buffer(_PARAMS_BYTES))
        if ring >= 0:
            self._rings.append(ring)
            iovec = (c_size_t * 2)(piece.ctypes.data, piece.size)
            if _syscall(_IO_URING_REGISTER, ring, _REGISTER_BUFFERS, iovec, 1) == 0:
                return True
        self.remedies.append(
            RAISE_MEMLOCK if ctypes.get_errno() == errno.ENOMEM else ALLOW_IO_URING
        )
        return False

    def _lock(self) -> None:
        if _libc.mlock(*self._range) and RAISE_MEMLOCK not in self.remedies:
            self.remedies.append(RAISE_MEMLOCK)

    def lock_unpinned(self) -> None:
        self._memory[::PAGE] = 0  # a write, or every page would be the shared page of zeros
        self._lock()

    def release(self) -> None:
        """Unpins the memory. The `mlock` ends only when it is unmapped."""
        self._close()


def _syscall(*arguments: object) -> int:
    widened = (c_long(value) if isinstance(value, int) else value for value in arguments)
    return int(_libc.syscall(*widened))


def _close_rings(rings: list[int]) -> None:
    for ring in rings:
        _syscall(_IO_URING_REGISTER, ring, _UNREGISTER_BUFFERS, None, 0)  # `close` alone is lazy
        os.close(ring)
