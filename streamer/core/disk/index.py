"""An index of a state folder's files, so that a request need not list the folder.

A file's name is `vVERSION-LENGTH_DIGEST-...context`. Each pair is a prefix hash: a length, and a
digest of the conversation's tokens up to there. The last is the hash of its stem: the part of the
prompt that the next turn repeats.
"""

from __future__ import annotations

import hashlib
import os
import re
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_NAME = re.compile(r"v([12])((?:-(?:0|[1-9]\d{0,8})_[0-9a-f]{16})+)\.context")
# The index has a column for each hash, and these rows. A file's size is in its stem's column only.
_DIGEST, _LENGTH, _FILE, _VERSION, _IS_STEM, _SIZE, _USED_NS = range(7)
_ROWS = 7


class PrefixHash(NamedTuple):
    length: int
    digest: int  # 64 bits


class Entry(NamedTuple):
    name: str
    size: int
    used_ns: int


def file_name(version: int, hashes: Sequence[PrefixHash]) -> str:
    pairs = (f"{length}_{digest:016x}" for length, digest in sorted(hashes))
    return f"v{version}-{'-'.join(pairs)}.context"


def parse_name(name: str) -> tuple[int, list[PrefixHash]] | None:
    """The version and the hashes. None for any name that `file_name` does not give."""
    match = _NAME.fullmatch(name)
    if not match:
        return None
    pairs = (pair.split("_") for pair in match[2][1:].split("-"))
    hashes = [PrefixHash(int(length), int(digest, 16)) for length, digest in pairs]
    return (int(match[1]), hashes) if hashes == sorted(hashes) else None


class FolderIndex:
    """A numpy table of 56 bytes per hash. Python objects would take ten times that."""

    def __init__(self) -> None:
        self._table: NDArray[np.uint64] = np.zeros((_ROWS, 0), np.uint64)  # sorted by digest
        self._lengths: dict[int, NDArray[np.uint64]] = {}  # by version, until the next change

    def scan(self, folder: Path) -> None:
        """Match the index to the folder. Only new files are examined."""
        known = np.unique(self._table[_FILE])
        present = array("Q")
        new = array("Q")
        with os.scandir(folder) as entries:
            for entry in entries:
                key = np.uint64(_key(entry.name))
                at = known.searchsorted(key)
                if at < len(known) and known[at] == key:
                    present.append(int(key))
                elif _NAME.fullmatch(entry.name):
                    with suppress(FileNotFoundError):  # another engine has just deleted it
                        if entry.is_file():
                            new.extend(_columns(entry.name, entry.stat()))
        self._keep(np.isin(self._table[_FILE], np.frombuffer(present, np.uint64)))
        self._insert(new)

    def add(self, name: str, status: os.stat_result) -> None:
        self.remove(name)
        self._insert(array("Q", _columns(name, status)))

    def remove(self, *names: str) -> None:
        keys = np.array([_key(name) for name in names], np.uint64)
        self._keep(~np.isin(self._table[_FILE], keys))

    def _keep(self, wanted: NDArray[np.bool_]) -> None:
        if not wanted.all():
            self._table = self._table.compress(wanted, axis=1)
            self._lengths.clear()

    def _insert(self, columns: array[int]) -> None:
        new = np.frombuffer(columns, np.uint64).reshape(-1, _ROWS).T
        table = np.concatenate([self._table, new], axis=1)
        order = table[_DIGEST].argsort(kind="stable")  # quick where most is sorted already
        self._table = table  # frees the old one before the sorted copy is made
        self._table = table.take(order, axis=1)
        self._lengths.clear()

    def lengths(self, version: int, above: int, up_to: int) -> list[int]:
        """The lengths in that range at which any file has a hash, ascending."""
        if version not in self._lengths:
            of_version = self._table[_VERSION] == version
            self._lengths[version] = np.unique(self._table[_LENGTH, of_version])
        lengths = self._lengths[version]
        start, end = lengths.searchsorted(np.array([above + 1, up_to + 1], np.uint64))
        return list(lengths[start:end].tolist())

    def has_version(self, version: int) -> bool:
        return bool((self._table[_VERSION] == version).any())

    def matches(
        self, hashes: Sequence[PrefixHash], stems_only: bool = False
    ) -> Iterator[tuple[int, str]]:
        """The length and the name of each file with one of `hashes`, the longest first."""
        table = self._table
        digests = np.array([prefix.digest for prefix in hashes], np.uint64)
        starts = table[_DIGEST].searchsorted(digests, "left")
        ends = table[_DIGEST].searchsorted(digests, "right")
        hits: list[int] = np.flatnonzero(starts < ends).tolist()
        for hit in sorted(hits, key=lambda hit: -hashes[hit].length):
            same = table[:, starts[hit] : ends[hit]]
            files = same[_FILE, same[_IS_STEM] == 1] if stems_only else same[_FILE, ::-1]
            for file in files:
                yield hashes[hit].length, _name_of(table, file)

    def total_bytes(self, without: str | None = None) -> int:
        return int(self._table[_SIZE].sum(where=self._table[_FILE] != _key(without or "")))

    def oldest_first(self) -> Iterator[Entry]:
        """The files as they are now, the least recently used first."""
        table = self._table
        stems = np.flatnonzero(table[_IS_STEM])
        for column in stems[table[_USED_NS, stems].argsort()]:
            file, size, used_ns = table[[_FILE, _SIZE, _USED_NS], column]
            yield Entry(_name_of(table, file), int(size), int(used_ns))


def _key(name: str) -> int:
    return int.from_bytes(hashlib.sha256(os.fsencode(name)).digest()[:8])


def _columns(name: str, status: os.stat_result) -> Iterator[int]:
    version, hashes = parse_name(name) or (0, [])
    key = _key(name)
    for number, (length, digest) in enumerate(hashes, 1):
        is_stem = number == len(hashes)
        size = status.st_size if is_stem else 0
        yield from (digest, length, key, version, is_stem, size, max(status.st_mtime_ns, 0))


def _name_of(table: NDArray[np.uint64], file: np.uint64) -> str:
    own = table[:, np.flatnonzero(table[_FILE] == file)].tolist()
    return file_name(own[_VERSION][0], list(map(PrefixHash, own[_LENGTH], own[_DIGEST])))
