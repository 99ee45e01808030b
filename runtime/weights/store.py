"""A loaded model's weights: dense ones in memory, and caches for experts and table rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from time import perf_counter

from dsv41_stream.common.types import Progress
from dsv41_stream.engram.tables import RowTable
from dsv41_stream.errors import ReadError
from dsv41_stream.expert_store.arena import ExpertId, SlotLayout
from dsv41_stream.expert_store.cache import PRELOAD, ExpertCache, Note
from dsv41_stream.expert_store.mirrors import MirrorFile
from dsv41_stream.expert_store.policies import POLICIES
from dsv41_stream.expert_store.read_pool import THREADS, Poll, Read, timeouts_of, wait_all
from dsv41_stream.expert_store.readers import FileReader
from dsv41_stream.expert_store.rows import TAG_BYTES, RowCache
from dsv41_stream.expert_store.sharing import SlotSharing
from dsv41_stream.runtime.backends.base import Backend
from dsv41_stream.runtime.models.base import Model

from .dense import DenseLoader

PRELOAD_GROUP = 4 * THREADS


def streamed_tables(model: Model) -> list[RowTable]:
    """Engram's tables, then the token embedding unless it is resident anyway."""
    tables = [engram.table for engram in model.engrams]
    if model.tied_embedding is None:
        tables.append(model.embedding)
    return tables


def row_capacity(table: RowTable, room: int) -> int:
    return max(1, min(table.rows, room // (table.row_bytes + TAG_BYTES)))


class WeightStore:
    """Owns the expert cache and the row caches. `row_room` is the bytes of each row cache."""

    def __init__(
        self,
        model: Model,
        backend: Backend,
        reader: FileReader,
        slots: SlotLayout,
        policy: str,
        row_room: int,
        note: Note,
    ) -> None:
        self._model = model
        self._backend = backend
        self.reader = reader
        experts = model.experts
        ranking = POLICIES[policy](len(experts.layers) * experts.per_layer, experts.per_layer)
        self.experts = ExpertCache(slots, experts.per_layer, ranking, backend.fill, note)
        self.sharing = SlotSharing(self.experts) if slots.givable else None
        self.can_miss = slots.slots < experts.count
        self.rows = [
            RowCache(table.extent, table.row_bytes, row_capacity(table, row_room), reader)
            for table in streamed_tables(model)
        ]

    def load_dense(self, progress: Progress, notice: Callable[[str], object]) -> None:
        """Load the dense weights, and take the identity of each of the model's files."""
        loader = DenseLoader(self._model.weights, self._backend, self.reader, progress, notice)
        loader.load(self._timed("dense"))

    def load_experts(self, progress: Progress) -> None:
        """Read the experts that are not in memory yet. For a cache that has room for all."""
        files = self._model.experts
        groups: list[tuple[int, list[ExpertId], int]] = []  # layer, experts, bytes
        for layer, count in enumerate(files.counts):
            if not count:  # another machine's layer
                continue
            expert_bytes = sum(tensor.size for tensor in files.layers[layer]) // count
            everyone = [ExpertId(expert) for expert in range(count)]
            absent = sorted(set(everyone) - set(self.experts.resident(layer, everyone)))
            for first in range(0, len(absent), PRELOAD_GROUP):
                group = absent[first : first + PRELOAD_GROUP]
                groups.append((layer, group, len(group) * expert_bytes))
        total = sum(size for _, _, size in groups)
        done = 0
        draft = self._model.draft
        first_of_draft = len(files.layers) - (len(draft.experts.layers) if draft else 0)
        with self._timed("preload"):
            for layer, group, size in groups:
                try:
                    self._preload(layer, group, partial(progress, done, total))
                except ReadError:
                    if layer < first_of_draft:
                        raise
                    break  # a draft that cannot be read costs only speed
                done += size
                progress(done, total)

    def _preload(self, layer: int, experts: list[ExpertId], poll: Poll) -> None:
        reads = self.experts.load(layer, experts, PRELOAD)
        wait_all(reads, poll)
        if any(isinstance(error.file, MirrorFile) for error in timeouts_of(reads)):
            reads = self.experts.load(layer, experts, PRELOAD)  # without that mirror
        _wait(reads, poll)

    @contextmanager
    def _timed(self, reason: str) -> Iterator[None]:
        """Record a bulk load, from which telemetry can tell the drive's speed without any miss."""
        before = self.reader.bytes_read
        began = perf_counter()
        yield
        size = self.reader.bytes_read - before
        seconds = round(perf_counter() - began, 6)
        self.experts.note("transfer", reason=reason, bytes_read=size, seconds=seconds)


def _wait(reads: Sequence[Read], poll: Poll) -> None:
    for read in reads:
        wait_all([read], poll)
        read.result()
