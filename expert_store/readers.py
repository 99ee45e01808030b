"""Reads byte ranges of a file into memory on a pool of threads, by direct I/O or by mmap."""

import ctypes
import errno
import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from dsv41_stream.common.types import Bytes
from dsv41_stream.errors import ReadError

from .files import Extent, ModelFile, Source
from .memory import PAGE
from .mirrors import WHOLE, MirrorFile, Mirrors, Shares, split
from .read_pool import THREADS, ExtentRead, Read, ReadPool, ReadTimeout, reading

NEVER = 2**63 - 1
READERS = ("auto", "direct", "mmap")
MAPPED_WINDOW = 1 << 20
PREFETCH_STEP = 128 << 10  # one WILLNEED reads no more than the device's read-ahead size
WATCH_STEP = 128 << 20
PAGE_CACHE_BYTES = THREADS * MAPPED_WINDOW

_process_vm_readv = ctypes.CDLL(None, use_errno=True).process_vm_readv
_process_vm_readv.restype = ctypes.c_ssize_t
_process_vm_readv.argtypes = (ctypes.c_int, *(ctypes.c_void_p, ctypes.c_ulong) * 2, ctypes.c_ulong)
_IoVector = ctypes.c_size_t * 2


class FileReader:
    """A direct read is tried once in C. `read` does retries, mmap and errors in Python."""

    in_c = True  # tests turn it off, to inject faults into every read

    def __init__(self, kind: str = "auto") -> None:
        self.direct = kind != "mmap"
        self.pool = ReadPool(self._on_timeout)
        self.mirrors: Mirrors | None = None
        self.closed = False
        self.on_read: Callable[[Extent, Bytes], object] | None = None  # on the thread that read
        self._unfilled = 0
        self._next_check = NEVER
        self._check_free: Callable[[int], object] | None = None

    @property
    def kind(self) -> str:
        return "direct" if self.direct else "mmap"

    @property
    def bytes_read(self) -> int:
        return self.pool.count(0)

    def count(self, size: int) -> None:
        self.pool.count(size)

    def watch(self, unfilled: int, check_free: Callable[[int], object]) -> None:
        """Guard a load of `unfilled` bytes into memory that has not been touched yet.

        Every WATCH_STEP, a read first calls `check_free(bytes)`, and fails if that raises.
        """
        self._unfilled = self.bytes_read + unfilled
        self._check_free = check_free
        self._check_at(self.bytes_read)

    def _check_at(self, total: int) -> None:
        self._next_check = total if total < self._unfilled else NEVER
        self.pool.check_at(self._next_check)

    @contextmanager
    def background(self) -> Iterator[None]:
        """Give this thread's reads low priority meanwhile. Waiting for one makes it urgent."""
        priority = self.pool.priority
        before = priority.in_background
        priority.in_background = True
        try:
            yield
        finally:
            priority.in_background = before

    @property
    def reads_in_c(self) -> bool:
        return self.in_c and self.direct and not self.on_read

    def submit(self, extent: Extent, room: Bytes) -> Read:
        """Start `read` on a reader thread."""
        if not self.reads_in_c:
            return self.pool.submit(self.read, extent, room)
        return self.submit_to(
            self.mirrors.choose(extent) if self.mirrors else extent.file, extent, room
        )

    def submit_split(self, extent: Extent, room: Bytes) -> list[Read]:
        """Like `submit`, but an urgent read is split between the drives, to end sooner."""
        mirrors = self.mirrors
        if not mirrors or self.pool.priority.in_background:
            return [self.submit(extent, room)]
        reads = []
        for copy, piece, its_room in split(extent, room, mirrors.shares(extent.file)):
            if piece.size:
                mirrors.give(copy, piece)
                reads.append(self.submit_to(copy, piece, its_room))
        return reads

    def submit_to(self, file: ModelFile, extent: Extent, room: Bytes) -> Read:
        """Start `read_from` on a reader thread."""
        direct = None
        if source := self.direct_source(file):
            start = extent.offset - extent.lead
            direct = ExtentRead(file, source, start, extent.lead + extent.size, extent.size, room)
        return self.pool.submit(self.read_from, file, extent, room, direct=direct)

    def shares(self, file: ModelFile) -> Shares:
        return self.mirrors.shares(file) if self.mirrors else [(file, WHOLE)]

    def direct_source(self, file: ModelFile) -> Source | None:
        """What C needs to read `file` by itself. None if only Python can."""
        return file.source(direct=True) if self.reads_in_c else None

    def problem(self) -> str | None:
        """An error message while a read of the model hangs, or else None. For any thread."""
        files = [file for file in self.pool.hung_files() if not isinstance(file, MirrorFile)]
        return str(ReadTimeout(files[0])) if files else None

    def _on_timeout(self, error: ReadTimeout) -> None:
        if self.mirrors and isinstance(error.file, MirrorFile):
            self.mirrors.drop(error.file, error)
            if error.file.direct_fd is not None:
                self.pool.queue.avoid(error.file.direct_fd)

    @contextmanager
    def without_mirrors(self) -> Iterator[None]:
        """Read only from the model, for memory that cannot be given up if a mirror hangs."""
        mirrors = self.mirrors
        self.mirrors = None
        try:
            yield
        finally:
            self.mirrors = mirrors

    def read(self, extent: Extent, room: Bytes) -> None:
        """Put `extent` at `room[extent.lead:]`. `room` is page-aligned and `extent.room` long."""
        file = self.mirrors.choose(extent) if self.mirrors else extent.file
        self.read_from(file, extent, room)

    def read_from(self, file: ModelFile, extent: Extent, room: Bytes) -> None:
        """`read`, from one copy of the extent's file. If a mirror fails, the model serves it."""
        done = self.bytes_read
        if self._check_free and done >= self._next_check:
            if done < self._unfilled:
                self._check_free(min(WATCH_STEP, self._unfilled - done))
            self._check_at(done + WATCH_STEP)
        if self.mirrors and not self.mirrors.has(file):
            file = extent.file  # its mirror was dropped while this read was queued
        try:
            self._read_carefully(file, extent, room)
        except ReadError as error:
            if file is extent.file or not self.mirrors or isinstance(error, ReadTimeout):
                raise
            self.mirrors.drop(file, error)
            self._read_carefully(extent.file, extent, room)
        self.count(extent.size)
        if on_read := self.on_read:
            on_read(extent, room)

    def _read_carefully(self, file: ModelFile, extent: Extent, room: Bytes) -> None:
        start = extent.offset - extent.lead
        size = extent.lead + extent.size
        try:
            with reading(file):
                if not (self.direct and _read_direct(file, start, size, room)):
                    if file.decides_io:
                        self.direct = False
                    for at in range(0, size, MAPPED_WINDOW):
                        _read_mapped(file, start + at, room[at : min(at + MAPPED_WINDOW, size)])
            file.check_unchanged()
        except OSError as error:
            raise ReadError(f"{file.path}: {error.strerror}. Check the drive.") from error

    def close(self) -> None:
        self.closed = True
        self.pool.close()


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
