"""The `direct` and `mmap` ways to bring an extent into memory, on a pool of threads."""

import ctypes
import errno
import mmap
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

from dsv41_stream.errors import ReadError

from .files import Extent, ModelFile
from .memory import PAGE, Bytes

READERS = ("auto", "direct", "mmap")
THREADS = 12
MAPPED_WINDOW = 1 << 20
PREFETCH_STEP = 128 << 10  # one WILLNEED reads no more than the device's read-ahead size
WATCH_STEP = 128 << 20
PAGE_CACHE_BYTES = THREADS * MAPPED_WINDOW

_process_vm_readv = ctypes.CDLL(None, use_errno=True).process_vm_readv
_process_vm_readv.restype = ctypes.c_ssize_t
_process_vm_readv.argtypes = (ctypes.c_int, *(ctypes.c_void_p, ctypes.c_ulong) * 2, ctypes.c_ulong)
_IoVector = ctypes.c_size_t * 2


Read = Future[None]


def wait_all(reads: Iterable[Read]) -> None:
    """Until each has ended, however it ends."""
    futures.wait(reads)


class FileReader:
    in_c = True  # False sends every read through `read`

    def __init__(self, kind: str = "auto") -> None:
        self.direct = kind != "mmap"
        self.bytes_read = 0
        self.pool = ThreadPoolExecutor(THREADS, thread_name_prefix="dsv41-read")
        # One thread: malloc keeps a wave's temporaries for each thread that has ever had them.
        self.row_pool = ThreadPoolExecutor(1, thread_name_prefix="dsv41-rows")
        self._counting = threading.Lock()
        self._unfilled, self._next_check = 0, 0
        self._check_free: Callable[[int], object] | None = None

    def watch(self, unfilled: int, check_free: Callable[[int], object]) -> None:
        """The next `unfilled` bytes land in memory that the system has yet to find. Now and then
        a read first asks `check_free(bytes)`, and fails if that raises."""
        self._unfilled, self._check_free = self.bytes_read + unfilled, check_free

    @property
    def kind(self) -> str:
        return "direct" if self.direct else "mmap"

    @contextmanager
    def background(self) -> Iterator[None]:
        """What this thread submits meanwhile is read-ahead."""
        yield

    def submit(self, extent: Extent, room: Bytes) -> Future[None]:
        return self.pool.submit(self.read, extent, room)

    def read(self, extent: Extent, room: Bytes) -> None:
        """Put `extent` at `room[extent.lead:]`. `room` is page-aligned and `extent.room` long."""
        file, start, size = extent.file, extent.offset - extent.lead, extent.lead + extent.size
        if self._check_free and self._next_check <= (done := self.bytes_read) < self._unfilled:
            self._check_free(min(WATCH_STEP, self._unfilled - done))
            self._next_check = done + WATCH_STEP
        try:
            if not (self.direct and _read_direct(file, start, size, room)):
                self.direct = False
                for at in range(0, size, MAPPED_WINDOW):
                    _read_mapped(file, start + at, room[at : min(at + MAPPED_WINDOW, size)])
        except OSError as error:
            raise ReadError(f"{file.path}: {error.strerror}. Check the drive.") from error
        file.check_unchanged()
        self.count(extent.size)

    def count(self, size: int) -> None:
        with self._counting:
            self.bytes_read += size

    def close(self) -> None:
        for pool in (self.row_pool, self.pool):
            pool.shutdown(cancel_futures=True)


def _read_direct(file: ModelFile, start: int, size: int, room: Bytes) -> bool:
    """False where the file system refuses direct reads, which some do only at the read."""
    fd = file.direct_fd
    if fd is None:
        return False

    def read_from(done: int) -> int:
        again = done % PAGE  # a short read may end off the alignment that the next one needs
        count = os.preadv(fd, [room[done - again :].data], start + done - again)
        if 0 < count <= again and os.fstat(fd).st_size == file.size:
            raise OSError(errno.EINVAL, "Direct reads make no progress")
        return max(count - again, 0)

    try:
        file.complete(read_from, size, direct=True)
    except OSError:
        return False
    return True


def _read_mapped(file: ModelFile, start: int, target: Bytes) -> None:
    """Maps one window at a time: page tables for a mapping of the whole file would only grow."""
    size = len(target)
    for at in range(0, size, PREFETCH_STEP):
        file.prefetch(start + at, min(PREFETCH_STEP, size - at))
    try:
        if not _copy_from_mapping(file, start, target):
            file.read_into(target.data, start)  # retries, and names the fault if there is one
    finally:
        file.drop_pages(start, size)


def _copy_from_mapping(file: ModelFile, start: int, target: Bytes) -> bool:
    """The kernel does the copy, so a page that is gone gives an error code instead of SIGBUS."""
    try:
        mapping = mmap.mmap(file.fd, len(target), prot=mmap.PROT_READ, offset=start)
    except (OSError, ValueError):
        return False
    with mapping:
        mapping.madvise(mmap.MADV_RANDOM)
        source = _IoVector(np.frombuffer(mapping, np.uint8).ctypes.data, len(target))
        copied = _process_vm_readv(
            os.getpid(), _IoVector(target.ctypes.data, len(target)), 1, source, 1, 0
        )
    return bool(copied == len(target))
