"""The file that keeps a model's quantized dense matrices between starts.

Version 1 is a page that begins with `header`, each matrix on pages of its own, and a checksum of
the header and all matrices. Its reader knows the matrices' sizes, so there is no index.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate
from pathlib import Path

from xxhash import xxh3_128

from dsv41_stream.common.atomic import replacing, settle
from dsv41_stream.common.types import Bytes
from dsv41_stream.expert_store.files import Extent, ModelFile
from dsv41_stream.expert_store.memory import PAGE, round_up

from .identity import DenseHash

VERSION = 1
CHECKSUM_BYTES = 16
UNSETTLED_BYTES = 8 << 20  # the most that writing leaves in the page cache


def header(key: str) -> bytes:
    return f"dsv41-stream dense weights, version {VERSION}\n{key}\n".encode()


def offsets(sizes: Sequence[int]) -> list[int]:
    """Where each matrix starts, and last where the checksum does."""
    return list(accumulate((round_up(size, PAGE) for size in sizes), initial=PAGE))


def _checksum(key: str, digests: Iterable[int]) -> bytes:
    return xxh3_128(header(key) + b"".join(d.to_bytes(16, "little") for d in digests)).digest()


def write(path: Path, key: str, sizes: Sequence[int], matrices: Iterable[Iterable[Bytes]]) -> None:
    """Write the file atomically. Each matrix comes as consecutive pieces."""
    digests = []
    settled = 0
    with replacing(path) as file:
        file.write(header(key).ljust(PAGE, b"\0"))
        for size, pieces in zip(sizes, matrices, strict=True):
            hashed = DenseHash(size)
            start = file.tell()
            for piece in pieces:
                hashed.add(file.tell() - start, piece.data)
                file.write(piece.data)
                if file.tell() - settled >= UNSETTLED_BYTES:
                    settle(file)
                    settled = file.tell()
            file.write(bytes(-size % PAGE))
            digests.append(hashed.digest)
        file.write(_checksum(key, digests))


class DenseFile(ModelFile):
    """Open for reading. Trust what was read from `extents` only once `is_sound` says so."""

    decides_io = False

    def __init__(self, path: Path, key: str, sizes: Sequence[int]) -> None:
        super().__init__(path)
        *starts, self._checksum_at = offsets(sizes)
        self.extents = [Extent(self, *place) for place in zip(starts, sizes, strict=True)]
        self._key = key

    def check_unchanged(self) -> None:
        """The checksum decides. So another process may touch or delete the file meanwhile."""

    def is_sound(self, digests: Iterable[int]) -> bool:
        """Whether these are the `DenseHash` digests of the matrices written under this key."""
        stored = bytearray(CHECKSUM_BYTES)
        self.read_into(memoryview(stored), self._checksum_at)
        self.drop_pages(self._checksum_at, CHECKSUM_BYTES)
        return stored == _checksum(self._key, digests)
