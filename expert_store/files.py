"""An open model file, and byte ranges of it."""

from __future__ import annotations

import errno
import os
import stat
import threading
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from dsv41_stream.errors import InputError, ReadError

from .memory import PAGE, round_up

READ_ATTEMPTS = 3
INTERRUPTIONS = 1000  # in a row, before they count as a fault
SAMPLES = 64  # pages by which a restored file is recognized, until it has an identity

Source = tuple[int, int, int, int]  # a descriptor, and its file's size, mtime and ctime (-1: any)


class ModelFile:
    """An open GGUF. It keeps its descriptors, so renaming or replacing the file changes nothing."""

    decides_io = True  # if it refuses direct reads, the reader stops making them
    timeout_seconds = 15.0  # after which a read fails

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe must not hang the open
        except OSError as error:
            raise InputError(
                f"{path}: {error.strerror}. Give the path of a readable GGUF file."
            ) from error
        status = os.fstat(self.fd)
        if not stat.S_ISREG(status.st_mode):
            os.close(self.fd)
            raise InputError(f"{path} is not a regular file. Give the path of a GGUF file.")
        self.size = status.st_size
        self._stamp = (status.st_size, status.st_mtime_ns)
        self._refused: tuple[int, int] | None = None  # the stamp of the last change reported
        self._content: int | None = None
        # Whether the file holds what it did. A loaded model puts its identity's check here.
        self.is_as_opened: Callable[[], bool] | None = None
        self._checking = threading.Lock()
        os.posix_fadvise(self.fd, 0, 0, os.POSIX_FADV_RANDOM)  # read-ahead would leave pages behind
        try:  # by the descriptor: the name may lead to another file by now
            self.direct_fd: int | None = os.open(
                f"/proc/self/fd/{self.fd}", os.O_RDONLY | os.O_DIRECT
            )
        except OSError:
            self.direct_fd = None

    def read_into(self, target: memoryview, offset: int) -> None:
        """Fill `target` through the page cache. The caller drops the pages."""
        self.complete(lambda done: os.preadv(self.fd, [target[done:]], offset + done), len(target))

    def complete(self, read_from: Callable[[int], int], size: int, *, direct: bool = False) -> None:
        """Call `read_from(bytes done)` until `size` are in, through short reads and faults."""
        done = 0
        faults = 0
        interruptions = 0
        while done < size:
            try:
                count = read_from(done)
            except OSError as error:
                if direct and error.errno == errno.EINVAL:
                    raise  # the caller falls back
                if error.errno in (errno.EINTR, errno.EAGAIN):
                    interruptions += 1
                else:
                    faults += 1
                if faults < READ_ATTEMPTS and interruptions < INTERRUPTIONS:
                    continue
                raise ReadError(
                    f"{self.path}: {error.strerror}. Check the drive and its cable, then retry."
                ) from error
            if count == 0:
                self._refused = self._current_stamp()
                raise self._changed()
            done += count
            interruptions = 0

    def check_unchanged(self) -> None:
        """Call after a read. Raises ReadError if the file was rewritten, until it is restored."""
        stamp = self._current_stamp()
        if stamp == self._stamp and self._content is not None:
            return
        with self._checking:
            stamp = self._current_stamp()  # another thread may have held the lock for seconds
            if stamp == self._stamp:
                if self._content is None:
                    self._content = self._sample()
                return
            written_again = self._refused not in (None, stamp) and stamp[0] == self.size
            if not (written_again and self._is_restored() and self._current_stamp() == stamp):
                self._refused = stamp
                raise self._changed()
            self._stamp = stamp
            self._refused = None

    def _is_restored(self) -> bool:
        return self.is_as_opened() if self.is_as_opened else self._sample() == self._content

    def source(self, direct: bool) -> Source | None:
        """What the C side needs to read it, and to check it as `check_unchanged` does."""
        fd = self.direct_fd if direct else self.fd
        if fd is None or self._content is None:  # the first check must take its samples
            return None
        return (fd, *self._stamp, -1)

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self.fd)
        return status.st_size, status.st_mtime_ns

    def _sample(self) -> int:
        page = memoryview(bytearray(min(PAGE, self.size)))
        digest = 0
        for i in range(SAMPLES):
            offset = (self.size - len(page)) * i // (SAMPLES - 1)
            self.read_into(page, offset)
            self.drop_pages(offset, len(page))
            digest = zlib.crc32(page, digest)
        return digest

    def _changed(self) -> ReadError:
        return ReadError(
            f"{self.path} was truncated or rewritten while in use. Restore it, or open it again."
        )

    def prefetch(self, offset: int, size: int) -> None:
        os.posix_fadvise(self.fd, offset, size, os.POSIX_FADV_WILLNEED)

    def drop_pages(self, offset: int, size: int) -> None:
        start = offset - offset % PAGE  # the kernel keeps pages that are only partly named
        end = round_up(offset + size, PAGE)
        os.posix_fadvise(self.fd, start, end - start, os.POSIX_FADV_DONTNEED)

    def close(self) -> None:
        for fd in (self.fd, self.direct_fd):
            if fd is not None and fd >= 0:
                os.close(fd)
        self.fd = -1
        self.direct_fd = None


class Extent(NamedTuple):
    """A byte range of a file."""

    file: ModelFile
    offset: int
    size: int

    @property
    def lead(self) -> int:
        """Reads cover whole pages, so this many other bytes land ahead of the extent's own."""
        return self.offset % PAGE

    @property
    def room(self) -> int:
        """The bytes that a read of this extent writes."""
        return round_up(self.lead + self.size, PAGE)

    def part(self, start: int, size: int) -> Extent:
        return Extent(self.file, self.offset + start, size)
