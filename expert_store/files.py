"""An open model file, and byte ranges of it."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from .errors import InputError, ReadError
from .memory import PAGE, round_up

READ_ATTEMPTS = 3


class ModelFile:
    """Holds its descriptors, so a file that is renamed or replaced keeps giving the same bytes."""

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
        self.size, self._modified = status.st_size, status.st_mtime_ns
        os.posix_fadvise(self.fd, 0, 0, os.POSIX_FADV_RANDOM)  # read-ahead would leave pages behind
        try:
            self.direct_fd: int | None = os.open(path, os.O_RDONLY | os.O_DIRECT)
        except OSError:
            self.direct_fd = None

    def read_into(self, target: memoryview, offset: int) -> None:
        """Fill `target` through the page cache. The caller drops the pages."""
        self.complete(lambda done: os.preadv(self.fd, [target[done:]], offset + done), len(target))

    def complete(self, read_from: Callable[[int], int], size: int) -> None:
        """Call `read_from(bytes done)` until `size` bytes are in, through short reads and faults."""
        done = failures = 0
        while done < size:
            try:
                count = read_from(done)
            except OSError as error:
                if error.errno == errno.EINVAL:
                    raise
                failures += error.errno not in (errno.EINTR, errno.EAGAIN)
                if failures < READ_ATTEMPTS:
                    continue
                raise ReadError(
                    f"{self.path}: {error.strerror}. Check the drive and its cable, then retry."
                ) from error
            if count == 0:
                raise self._changed()
            done += count

    def check_unchanged(self) -> None:
        status = os.fstat(self.fd)
        if (status.st_size, status.st_mtime_ns) != (self.size, self._modified):
            raise self._changed()

    def _changed(self) -> ReadError:
        return ReadError(
            f"{self.path} was truncated or rewritten while in use. Restore it and open it again."
        )

    def prefetch(self, offset: int, size: int) -> None:
        os.posix_fadvise(self.fd, offset, size, os.POSIX_FADV_WILLNEED)

    def drop_pages(self, offset: int, size: int) -> None:
        start = offset - offset % PAGE  # the kernel keeps pages that are only partly named
        os.posix_fadvise(
            self.fd, start, round_up(offset + size, PAGE) - start, os.POSIX_FADV_DONTNEED
        )

    def close(self) -> None:
        for fd in (self.fd, self.direct_fd):
            if fd is not None and fd >= 0:
                os.close(fd)
        self.fd, self.direct_fd = -1, None


class Extent(NamedTuple):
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
