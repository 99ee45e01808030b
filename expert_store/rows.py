"""A bounded cache over a table of small rows that stays on disk."""

import threading

import numpy as np
from numpy.typing import NDArray

from dsv41_stream.errors import ReadError

from .files import Extent
from .memory import PAGE, Bytes, allocate
from .pool import HAS_C
from .readers import MAPPED_WINDOW, FileReader

if HAS_C:
    from . import _store

RowIds = NDArray[np.int64]
TAG_BYTES = 8
BATCH_BYTES = MAPPED_WINDOW  # page cache that one thread holds at a time, as for any other read


class RowCache:
    """Direct-mapped: row ids are hashes or tokens, so a smarter policy would buy little.

    The cache is csrc/rows.c, and any number of threads may gather at once. Where one of its reads
    goes wrong, or no compiler built it, the rows are read in Python and not kept.
    """

    def __init__(self, table: Extent, row_bytes: int, capacity: int, reader: FileReader) -> None:
        self._table = table
        self.row_bytes = row_bytes
        self._reader = reader
        self._counting = threading.Lock()
        self.hits = 0
        self.misses = 0
        if HAS_C:
            rows = allocate(capacity * row_bytes, huge=False)
            tags = allocate(capacity * TAG_BYTES, huge=False)
            count = table.size // row_bytes
            self._cache = _store.Rows(table.offset, count, row_bytes, PAGE, BATCH_BYTES, rows, tags)

    def gather(self, ids: RowIds) -> Bytes:
        """A copy of the rows, `[len(ids), row_bytes]`."""
        out = np.empty((len(ids), self.row_bytes), np.uint8)
        self.gather_into(out, np.ascontiguousarray(ids, np.int64), ids.argsort())
        return out

    def gather_into(self, out: Bytes, ids: RowIds, order: NDArray[np.int64]) -> None:
        """Sets `out[i]` to row `ids[i]` for each `i` of `order`. Ascending ids share reads."""
        tally = None
        if HAS_C and self._reader.in_c:
            source = self._table.file.source(direct=False)
            tally = source and self._cache.gather(source, ids, order, out)
        hits, bytes_read = tally or (0, self._read(out, ids, order))
        self._reader.count(bytes_read)
        with self._counting:
            self.hits += hits
            self.misses += len(order) - hits

    def _read(self, out: Bytes, ids: RowIds, order: NDArray[np.int64]) -> int:
        file = self._table.file
        size = self.row_bytes
        batch_rows = max(1, BATCH_BYTES // (size + 2 * PAGE))
        try:
            for first in range(0, len(order), batch_rows):
                places = order[first : first + batch_rows]
                offsets = (self._table.offset + ids[places] * size).tolist()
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
