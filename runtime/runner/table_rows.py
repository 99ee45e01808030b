"""Reads the Engram rows of a batch while it computes, and writes them when a layer needs them."""

from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence
from contextlib import suppress
from time import perf_counter

import numpy as np

from dsv41_stream.engram.hashing import NO_ROW
from dsv41_stream.expert_store.read_pool import CLOSE_SECONDS, Read
from dsv41_stream.expert_store.readers import FileReader
from dsv41_stream.expert_store.rows import RowCache, RowIds
from dsv41_stream.expert_store.telemetry import StepRecord
from dsv41_stream.runtime.backends.base import Backend
from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.graph.batch import Batch, Segment
from dsv41_stream.runtime.graph.wave import Tile
from dsv41_stream.runtime.models.base import Model

HOST_ROWS = 32  # tokens whose rows the host decodes at once
GATHER_ROWS = 4096  # table rows in one call to C, between two checks of whether to stop
WAVE_THREADS = 3  # that share one table's rows
ROW_WAIT_SECONDS = 0.02  # between two pauses of a prompt that waits for its table rows

_NO_IDS: RowIds = np.zeros(0, np.int64)


class Fetched:
    """The reads of one table's rows for one batch, and the rows once they are done."""

    def __init__(self, cache: RowCache, reader: FileReader, ids: RowIds) -> None:
        self.ids = ids  # [batch rows * columns]
        self.rows = np.zeros((len(ids), cache.row_bytes), np.uint8)
        self.followed_by: Segment | None = None  # the segment whose `next_ids` to fetch afterwards
        self.next_table: Fetched | None = None  # of the same wave, which starts when this is in
        self._cache = cache
        self._reader = reader
        order = ids.argsort()  # so that repeats and neighbours on disk are read together
        self._order = order[ids[order] != NO_ROW]
        self._parts = range(0, len(self._order), GATHER_ROWS)
        self._next_parts = iter(self._parts)  # shared by the threads
        self._threads: list[Read] = []
        self._is_short = False
        self.stopped = False

    def start(self, threads: int) -> None:
        """Brings the threads that work on it up to `threads`."""
        while len(self._threads) < min(threads, len(self._parts)):
            self._threads.append(self._reader.pool.submit(self._gather))

    def start_at_once(self) -> None:
        """For a decode step's few rows: one read that needs no GIL, or none if all are cached."""
        self._is_short = True
        if read := self._cache.start_gather(self.rows, self.ids, self._order):
            self._threads.append(read)

    def _gather(self) -> None:
        try:
            for at in self._next_parts:
                if self.stopped or self._reader.closed:
                    return
                self._cache.gather_into(self.rows, self.ids, self._order[at : at + GATHER_ROWS])
        except BaseException:
            self.stopped = True
            raise

    @property
    def started(self) -> bool:
        return self._is_short or bool(self._threads)

    def done(self) -> bool:
        return all(thread.done() for thread in self._threads)

    def wait(self, seconds: float) -> None:
        for thread in self._threads:  # each is waited for, which makes each urgent
            with suppress(TimeoutError):
                thread.exception(seconds / len(self._threads))

    def check(self) -> None:
        for thread in self._threads:
            thread.result()

    def cancel(self) -> bool:
        """Stops the reads and frees the rows. Only a read that hangs may go on afterwards."""
        self.stopped = True
        for thread in self._threads:
            if not thread.cancel():
                with suppress(TimeoutError):  # it keeps its own hold on the rows
                    thread.exception(CLOSE_SECONDS)
        self._threads = []
        self._parts = range(0)
        self.rows = np.zeros((0, 0), np.uint8)
        self.ids = self._order = _NO_IDS
        return True


class TableRows:
    """Starts each batch's row reads, and prefetches those of a prompt's next wave.

    The next wave's rows take the place of this wave's once those are written, so prefetching needs
    no more memory.
    """

    def __init__(
        self, model: Model, backend: Backend, reader: FileReader, caches: Mapping[int, RowCache]
    ) -> None:
        self._engrams = model.engrams
        self._backend = backend
        self._reader = reader
        self._caches = caches  # by table: those that the runner's layers read
        self._ahead: dict[int, Fetched] = {}  # by table
        self._unfinished: dict[int, int | None] = {}  # by table: the last wave's kv_id, if so

    def fetch(self, batch: Batch) -> dict[int, Fetched]:
        """Start the reads of a batch's rows, and return them by table."""
        started = {}
        last_table = None
        for table, cache in self._caches.items():
            if batch.can_pause:
                fetched = self._fetch_wave(table, batch)
                if last_table:  # the first is needed at once, and should have the drive to itself
                    last_table.next_table = fetched
                else:
                    self._start_wave(fetched)
                last_table = fetched
            else:
                fetched = Fetched(cache, self._reader, self._batch_ids(table, batch))
                fetched.start_at_once()
            started[table] = fetched
        return started

    def _ids(self, table: int, earlier_ids: Sequence[int], token_ids: Sequence[int]) -> RowIds:
        tokens = [*earlier_ids, *token_ids]
        return self._engrams[table].hash.rows(tokens, len(earlier_ids), len(tokens)).reshape(-1)

    def _batch_ids(self, table: int, batch: Batch) -> RowIds:
        ids = [self._ids(table, each.earlier_ids, each.token_ids) for each in batch.segments]
        return np.concatenate(ids)

    def _fetch_wave(self, table: int, batch: Batch) -> Fetched:
        ids = self._batch_ids(table, batch)
        fetched = self._ahead.pop(table, None)
        if fetched is None or fetched.stopped or not np.array_equal(fetched.ids, ids):
            if fetched:
                fetched.cancel()
            fetched = Fetched(self._caches[table], self._reader, ids)

        # Where prompts take turns, the next wave is another's and would throw these rows away.
        segment, *others = batch.segments
        takes_turns = others or self._unfinished.get(table) not in (None, segment.kv_id)
        self._unfinished[table] = segment.kv_id if segment.next_ids else None
        if segment.next_ids and not takes_turns:
            fetched.followed_by = segment
        return fetched

    def _start_wave(self, fetched: Fetched) -> None:
        with self._reader.background():
            fetched.start(WAVE_THREADS)

    def _fetch_ahead(self, table: int, segment: Segment) -> None:
        if unused := self._ahead.pop(table, None):
            unused.cancel()
        ids = self._ids(table, [*segment.earlier_ids, *segment.token_ids], segment.next_ids)
        self._ahead[table] = Fetched(self._caches[table], self._reader, ids)
        with self._reader.background():
            self._ahead[table].start(1)

    def write(
        self, need: ops.NeedRows, fetched: Fetched, record: StepRecord
    ) -> Generator[None, None, None]:
        """Decode the rows into the workspace. Yields while it waits for their reads."""
        if not fetched.started:
            self._start_wave(fetched)
        while not fetched.done():
            yield
            began = perf_counter()
            fetched.wait(ROW_WAIT_SECONDS)
            record.row_wait_seconds += perf_counter() - began
        fetched.check()
        if fetched.next_table:
            self._start_wave(fetched.next_table)
        engram = self._engrams[need.table]
        for tile in Tile(0, need.out.rows).split(HOST_ROWS):
            first = (need.at + tile.at) * engram.columns
            values = engram.table.decode(fetched.rows[first : first + tile.size * engram.columns])
            self._backend.write(tile.of(need.out), values.reshape(tile.size, -1))

        segment = fetched.followed_by
        if segment and need.at + need.out.rows == len(segment.token_ids):
            fetched.cancel()
            self._fetch_ahead(need.table, segment)
