"""Copies of a model on other drives, and which drive gets the next read."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

from dsv41_stream.errors import ReadError

from .files import Extent, ModelFile, Source


class MirrorFile(ModelFile):
    """A copy of a model file. Any change of its ctime, which cannot be set back, ends its use."""

    timeout_seconds = 2.0  # the model's own drive can serve the read instead

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._identity = identity(self)

    def source(self, direct: bool) -> Source | None:
        fd = self.direct_fd if direct else self.fd
        _, size, mtime_ns, ctime_ns = self._identity
        return None if fd is None else (fd, size, mtime_ns, ctime_ns)

    def check_unchanged(self) -> None:
        if identity(self) != self._identity:
            raise self._changed()

    def _changed(self) -> ReadError:
        return ReadError(f"{self.path} changed while in use.")


def identity(file: ModelFile) -> tuple[int, int, int, int]:
    """Differs after any write, and for any other file of the same drive."""
    status = os.fstat(file.fd)
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@dataclass
class Drive:
    name: str
    copies: dict[ModelFile, ModelFile]  # of each of the model's files that it holds
    speed: float  # bytes a second, measured
    bytes_given: int = 0
    busy_until: float = 0.0  # if it keeps to its speed


class Mirrors:
    """Shares reads among drives. `home` is the one that holds the model itself."""

    def __init__(self, home: Drive, others: list[Drive], notice: Callable[[str], object]) -> None:
        self.drives = [home, *others]
        self._notice = notice
        self._lock = threading.Lock()

    def choose(self, extent: Extent) -> ModelFile:
        """The copy that would finish this read first, by each drive's speed and queue."""
        with self._lock:
            now = perf_counter()

            def end(drive: Drive) -> float:
                return max(drive.busy_until, now) + extent.size / drive.speed

            holders = [drive for drive in self.drives if extent.file in drive.copies]
            if not holders:
                return extent.file  # a draft's, say
            drive = min(holders, key=end)
            drive.busy_until = end(drive)
            drive.bytes_given += extent.size
            return drive.copies[extent.file]

    def has(self, copy: ModelFile) -> bool:
        return any(copy in drive.copies.values() for drive in self.drives)

    def drop(self, copy: ModelFile, error: ReadError) -> None:
        """Stop using the drive of this copy. Its files stay open for reads under way."""
        with self._lock:
            failed = [drive for drive in self.drives if copy in drive.copies.values()]
            self.drives = [drive for drive in self.drives if drive not in failed]
        for drive in failed:
            self._notice(dropped(drive.name, error))


def dropped(name: str, why: object) -> str:
    """The notice for a mirror that is not used."""
    return f"Reading without the mirror {name}. {why}"
