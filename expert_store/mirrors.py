"""Copies of a model on other drives, and which drive gets the next read."""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

from dsv41_stream.common.types import Bytes
from dsv41_stream.errors import ReadError

from .files import Extent, ModelFile, Source
from .memory import PAGE

WHOLE = 1024  # the sum of the drives' shares of a read, as in csrc/visits.c
MOST_WAYS = 4  # drives that share one read, likewise
LEAST_SPEED = 0.25  # of the fastest drive's. A slower one would add more latency than it saves

Shares = list[tuple[ModelFile, int]]  # each copy of a file, and where its share of WHOLE ends


class MirrorFile(ModelFile):
    """A copy of a model file. Any change of its ctime, which cannot be set back, ends its use."""

    decides_io = False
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

    def end_of(self, size: int, now: float) -> float:
        return max(self.busy_until, now) + size / self.speed

    def give(self, size: int, now: float) -> None:
        self.busy_until = self.end_of(size, now)
        self.bytes_given += size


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
            holders = [drive for drive in self.drives if extent.file in drive.copies]
            if not holders:
                return extent.file  # a draft's, say
            drive = min(holders, key=lambda drive: drive.end_of(extent.size, now))
            drive.give(extent.size, now)
            return drive.copies[extent.file]

    def shares(self, file: ModelFile) -> Shares:
        """How to split a read that somebody waits for, so that its pieces end together."""
        holders = [drive for drive in self.drives if file in drive.copies]
        if not holders:
            return [(file, WHOLE)]
        fastest = sorted(holders, key=lambda drive: -drive.speed)[:MOST_WAYS]
        drives = [drive for drive in fastest if drive.speed >= LEAST_SPEED * fastest[0].speed]
        ends = list(itertools.accumulate(drive.speed for drive in drives))
        return [
            (drive.copies[file], round(WHOLE * end / ends[-1]))
            for drive, end in zip(drives, ends, strict=True)
        ]

    def give(self, copy: ModelFile, piece: Extent) -> None:
        """Count a read that `choose` did not place."""
        with self._lock:
            for drive in self.drives:
                if drive.copies.get(piece.file) is copy:
                    drive.give(piece.size, perf_counter())

    def has(self, copy: ModelFile) -> bool:
        return any(copy in drive.copies.values() for drive in self.drives)

    def drop(self, copy: ModelFile, error: ReadError) -> None:
        """Stop using the drive of this copy. Its files stay open for reads under way."""
        with self._lock:
            failed = [drive for drive in self.drives if copy in drive.copies.values()]
            self.drives = [drive for drive in self.drives if drive not in failed]
        for drive in failed:
            self._notice(dropped(drive.name, error))


def split(extent: Extent, room: Bytes, shares: Shares) -> Iterator[tuple[ModelFile, Extent, Bytes]]:
    """Cut a read at page boundaries: each copy's piece, which may be empty, and its room."""
    pages = extent.room // PAGE
    first = 0
    for copy, share_end in shares:
        last = pages * share_end // WHOLE * PAGE
        start, end = (min(max(at - extent.lead, 0), extent.size) for at in (first, last))
        yield copy, extent.part(start, end - start), room[first:last]
        first = last


def dropped(name: str, why: object) -> str:
    """The notice for a mirror that is not used."""
    return f"Reading without the mirror {name}. {why}"
