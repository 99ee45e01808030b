"""A bounded cache over a table of small rows that stays on disk."""

import threading

import numpy as np
from numpy.typing import NDArray

from dsv41_stream.common.types import Bytes
from dsv41_stream.errors import ReadError

from . import _store
from .files import Extent
from .memory import PAGE, allocate
from .read_pool import Poll, Read, RowsRead, reading, wait_all
from .readers import MAPPED_WINDOW, FileReader

RowIds = NDArray[np.int64]
TAG_BYTES = 8
BATCH_BYTES = MAPPED_WINDOW  # page cache that one thread holds at a time, as for any other read


class RowCache:
    """A direct-mapped cache. Row ids are hashes or tokens, so a smarter policy would gain little.

    The cache is csrc/rows.c, and any number of threads may gather at once. Where one of its reads
    goes wrong, the rows are read in Python and not kept.
    """

    def __init__(self, table: Extent, row_bytes: int, capacity: int, reader: FileReader) -> None:
        self._table = table
        self.row_bytes = row_bytes
        self._reader = reader
        self._counting = threading.Lock()
        self._misses_in_python = 0
        rows = allocate(capacity * row_bytes, huge=False)
        tags = allocate(capacity * TAG_BYTES, huge=False)
        count = table.size // row_bytes
        self._cache = _store.Rows(table.offset, count, row_bytes, PAGE, BATCH_BYTES, rows, tags)

    @property
    def hits(self) -> int:
        return self._cache.counts()[0]

    @property
    def misses(self) -> int:
        return self._cache.counts()[1] + self._misses_in_python

    def gather(self, ids: RowIds, poll: Poll | None = None) -> Bytes:
        """A copy of the rows, `[len(ids), row_bytes]`. `poll` is called while a read is slow."""
        ids = np.ascontiguousarray(ids, np.int64)
        out = np.empty((len(ids), self.row_bytes), np.uint8)
        if read := self.start_gather(out, ids, ids.argsort()):
            wait_all([read], poll)
            read.result()
        return out

    def start_gather(self, out: Bytes, ids: RowIds, order: NDArray[np.int64]) -> Read | None:
        """`gather_into` on a reader thread, which needs no GIL for it. None if it is done."""
        if self._cache.copy_if_cached(ids, out):
            return None
        file = self._table.file
        source = file.source(direct=False) if self._reader.in_c else None
        direct = source and RowsRead(file, source, self._cache, ids, order, out)
        return self._reader.pool.submit(self.gather_into, out, ids, order, direct=direct)

    def gather_into(self, out: Bytes, ids: RowIds, order: NDArray[np.int64]) -> None:
        """Sets `out[i]` to row `ids[i]` for each `i` of `order`. Ascending ids share reads."""
        file = self._table.file
        source = file.source(direct=False) if self._reader.in_c else None
        with reading(file):
            bytes_read = source and self._cache.gather(source, ids, order, out)
        if bytes_read is None:
            bytes_read = self._read(out, ids, order)
            with self._counting:
                self._misses_in_python += len(order)
        self._reader.count(bytes_read)

    def _read(self, out: Bytes, ids: RowIds, order: NDArray[np.int64]) -> int:
        file = self._table.file
        size = self.row_bytes
        batch_rows = max(1, BATCH_BYTES // (size + 2 * PAGE))
        try:
            for first in range(0, len(order), batch_rows):
                places = order[first : first + batch_rows]
                offsets = (self._table.offset + ids[places] * size).tolist()
                with reading(file):
                    try:
                        for offset in offsets:  # so that the drive works on them together
                            file.prefetch(offset, size)
                        for place, offset in zip(places, offsets, strict=True):
                            file.read_into(out[place].data, offset)
                    finally:
                        for offset in offsets:
                            file.drop_pages(offset, size)
        except OSError as error:
            raise ReadError(f"{file.path}: {error.strerror}. Check the drive.") from error
        file.check_unchanged()
        return len(order) * size
