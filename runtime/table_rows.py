"""Engram's rows for a batch: fetched beside the compute, and written when their layer is due."""

from __future__ import annotations

from collections.abc import Generator
from concurrent import futures
from time import perf_counter

import numpy as np

from dsv41_stream.engram.hashing import NO_ROW
from dsv41_stream.expert_store.memory import Bytes
from dsv41_stream.expert_store.rows import RowIds
from dsv41_stream.expert_store.telemetry import StepRecord

from . import ops
from .backends.base import Backend
from .batch import Batch
from .network import Model
from .wave import Tile
from .weight_store import WeightStore

HOST_ROWS = 32  # tokens whose rows the host decodes at once
GATHER_ROWS = 4096  # table rows fetched at once: a decode step's wait behind a prompt's
ROW_WAIT_SECONDS = 0.02  # between two pauses of a prompt that waits for its table rows

Fetched = futures.Future[Bytes]  # [batch rows * columns, row_bytes]


class TableRows:
    def __init__(self, model: Model, backend: Backend, store: WeightStore) -> None:
        self._engrams = model.engrams
        self._backend = backend
        self._store = store

    def fetch(self, batch: Batch) -> list[Fetched]:
        """Starts the reads of every table."""
        return [self._fetch(batch, table) for table in range(len(self._engrams))]

    def _fetch(self, batch: Batch, table: int) -> Fetched:
        ngrams = self._engrams[table].hash
        ids = []
        for segment in batch.segments:
            tokens = [*segment.earlier_ids, *segment.token_ids]
            ids.append(ngrams.rows(tokens, len(segment.earlier_ids), len(tokens)).reshape(-1))
        reader = self._store.reader
        pool = reader.row_pool if batch.can_pause else reader.pool  # never behind a paused prompt
        return pool.submit(self._gather, table, np.concatenate(ids))

    def _gather(self, table: int, ids: RowIds) -> Bytes:
        rows = np.empty((len(ids), self._engrams[table].table.row_bytes), np.uint8)
        order = np.argsort(ids, kind="stable")  # so that neighbours on disk are read together
        order = order[ids[order] != NO_ROW]
        for at in range(0, len(order), GATHER_ROWS):
            part = order[at : at + GATHER_ROWS]
            rows[part] = self._store.rows[table].gather(ids[part])
        return rows

    def write(
        self, need: ops.NeedRows, fetched: Fetched, record: StepRecord
    ) -> Generator[None, None, None]:
        """Yields while it waits."""
        engram = self._engrams[need.table]
        while not fetched.done():
            yield
            began = perf_counter()
            futures.wait([fetched], ROW_WAIT_SECONDS)
            record.row_wait_seconds += perf_counter() - began
        raw = fetched.result()[need.at * engram.columns :]  # [rows * columns, row_bytes]
        for tile in Tile(0, need.out.rows).split(HOST_ROWS):
            values = engram.table.decode(raw[tile.at * engram.columns : tile.end * engram.columns])
            self._backend.write(tile.of(need.out), values.reshape(tile.size, -1))
