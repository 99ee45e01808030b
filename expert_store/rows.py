"""A bounded cache over a table of small rows that stays on disk."""

import threading
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from dsv41_stream.errors import ReadError

from .files import Extent
from .memory import PAGE, Bytes, allocate
from .readers import FileReader

RowIds = NDArray[np.int64]
TAG_BYTES = 8
RUN_BYTES = 64 << 10  # neighbouring rows are read together, up to this many bytes
BATCH_BYTES = 2 << 20  # page cache that one table's reads hold at a time


class RowCache:
    """Direct-mapped: row ids are hashes or tokens, so a smarter policy would buy little."""

    def __init__(self, table: Extent, row_bytes: int, capacity: int, reader: FileReader) -> None:
        self._table, self._row_bytes, self._reader = table, row_bytes, reader
        self._rows = allocate(capacity * row_bytes, huge=False).reshape(capacity, row_bytes)
        self._tags = allocate(capacity * TAG_BYTES, huge=False).view(np.int64)  # row id + 1
        self._turn = threading.Lock()
        self.hits = self.misses = 0

    def gather(self, ids: RowIds) -> Bytes:
        """A copy of the rows, `[len(ids), row_bytes]`. Misses are fetched as one batch."""
        with self._turn:
            places = ids % len(self._tags)
            out: Bytes = self._rows[places]
            absent = np.flatnonzero(self._tags[places] != ids + 1)
            if len(absent):
                absent = absent[np.argsort(ids[absent], kind="stable")]
                try:
                    self._fetch(ids[absent], out, absent)
                except OSError as error:
                    raise ReadError(f"{self._table.file.path}: {error.strerror}.") from error
                kept = absent[np.unique(places[absent], return_index=True)[1]]
                self._tags[places[kept]] = 0
                for at in range(0, len(kept), 256):
                    self._rows[places[kept[at : at + 256]]] = out[kept[at : at + 256]]
                self._tags[places[kept]] = ids[kept] + 1
            self.hits += len(ids) - len(absent)
            self.misses += len(absent)
            return out

    def _fetch(self, ids: RowIds, out: Bytes, targets: NDArray[np.intp]) -> None:
        file, width = self._table.file, self._row_bytes
        landing = np.empty((RUN_BYTES // width + 1, width), np.uint8)
        flat = landing.reshape(-1).data
        for batch in self._batches(ids):
            try:
                for _, _, run in batch:  # queue them all, so that the drive works on them together
                    file.prefetch(run.offset, run.size)
                for first, end, run in batch:
                    file.read_into(flat[: run.size], run.offset)
                    out[targets[first:end]] = landing[ids[first:end] - ids[first]]
            finally:
                for _, _, run in batch:
                    file.drop_pages(run.offset, run.size)
            self._reader.count(sum(run.size for _, _, run in batch))
        file.check_unchanged()

    def _batches(self, ids: RowIds) -> Iterator[list[tuple[int, int, Extent]]]:
        """Runs of nearby rows, as (first, end) within the ascending `ids` and their extent."""
        width = self._row_bytes
        apart = (np.diff(ids) * width > width + PAGE) | (np.diff(ids * width // RUN_BYTES) != 0)
        batch: list[tuple[int, int, Extent]] = []
        first = held = 0
        for end in [*(np.flatnonzero(apart) + 1).tolist(), len(ids)]:
            low, high = int(ids[first]), int(ids[end - 1]) + 1
            run = self._table.part(low * width, (high - low) * width)
            if batch and held + run.room > BATCH_BYTES:
                yield batch
                batch, held = [], 0
            batch.append((first, end, run))
            first, held = end, held + run.room
        yield batch
