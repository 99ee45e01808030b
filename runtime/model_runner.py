"""Runs a batch through the forward pass, and serves its hand-offs from the weight store."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from dsv41_stream.engram.tables import Floats
from dsv41_stream.expert_store.arena import ExpertId
from dsv41_stream.expert_store.fetch import ExpertFetch
from dsv41_stream.expert_store.telemetry import Recorder, SegmentRecord, StepRecord

from . import ops
from .backends.base import Backend, BoundSegment, State
from .batch import Batch, Phase
from .network import Network, Networks
from .stages import Experts, Stage, compile_stages
from .table_rows import HOST_ROWS, Fetched, TableRows
from .views import View
from .wave import Tile, Wave
from .weight_store import WeightStore

Poll = Callable[[], object]  # raises to cancel
TakeLogits = Callable[[int, Floats], object]  # a batch row, and [rows from it on, vocab]
SaveRing = Callable[[View, int], object]  # a ring, and the length of its checkpoint
Pauses = Generator[None, None, None]  # it runs when it is iterated


def ignore(*arguments: object) -> None:
    pass


@dataclass
class Step:
    """A batch in progress."""

    batch: Batch
    bound: list[BoundSegment]
    record: StepRecord
    poll: Poll = ignore
    take_logits: TakeLogits = ignore
    save_ring: SaveRing = ignore
    share_done: float = 0.0
    table_rows: list[Fetched] = field(default_factory=list)  # by Engram table

    @classmethod
    def of(cls, batch: Batch, states: Sequence[State]) -> Step:
        bound = []
        records = []
        for segment, state in zip(batch.segments, states, strict=True):
            rows = len(segment.token_ids)
            bound.append(BoundSegment(state, segment.position, rows))
            records.append(
                SegmentRecord(segment.kv_id, segment.position, rows, segment.num_draft_tokens)
            )
        return cls(batch, bound, StepRecord(batch.phase.value, records))


class ModelRunner:
    def __init__(
        self, networks: Networks, backend: Backend, store: WeightStore, recorder: Recorder
    ) -> None:
        self.networks = networks
        self.backend = backend
        self.store = store
        self.tails = networks.prefill.tails()
        self._model = networks.prefill.model
        self._recorder = recorder
        self._table_rows = TableRows(self._model, backend, store)
        self._decode_stages: dict[int, list[Stage]] = {}  # by the number of rows
        self._recorded_row_hits = 0
        self._recorded_row_misses = 0

    def forward(self, step: Step) -> Pauses:
        """Yields wherever it holds no lease. Advance it inside `running`, then call `finish`."""
        batch = step.batch
        network = self.networks.prefill if batch.can_pause else self.networks.decode
        step.table_rows = self._table_rows.fetch(batch)
        self.write_inputs(step, network)
        yield from self.run_stages(step, self._stages(batch, network))

    @contextmanager
    def running(self, step: Step) -> Iterator[None]:
        """One stay of a step on the backend, which other steps use while it pauses."""
        record = step.record
        bytes_before = self.store.reader.bytes_read
        evictions_before = self.store.experts.evictions
        began = record.lap = perf_counter()
        try:
            self.backend.bind(step.bound)
            yield
        finally:
            record.seconds += perf_counter() - began
            record.bytes_read += self.store.reader.bytes_read - bytes_before
            record.evictions += self.store.experts.evictions - evictions_before

    def finish(self, step: Step) -> None:
        """Records a step, however it ended. Nothing of it is under way afterwards."""
        futures.wait([rows for rows in step.table_rows if not rows.cancel()])
        hits = sum(cache.hits for cache in self.store.rows)
        misses = sum(cache.misses for cache in self.store.rows)
        step.record.row_hits = hits - self._recorded_row_hits
        step.record.row_misses = misses - self._recorded_row_misses
        self._recorded_row_hits = hits
        self._recorded_row_misses = misses
        self._recorder.step(step.record)

    def _stages(self, batch: Batch, network: Network) -> Iterable[Stage]:
        size = batch.num_rows
        if batch.phase is Phase.PREFILL:
            [segment] = batch.segments
            wave = Wave.of_prompt(segment, self.tails)
            return compile_stages(self.backend, network.forward(wave), decoding=False)
        if size not in self._decode_stages:  # whose rows they are is data, bound at run time
            steps = network.forward(network.whole_wave(size))
            self._decode_stages[size] = list(compile_stages(self.backend, steps, decoding=True))
        return self._decode_stages[size]

    def run_stages(self, step: Step, stages: Iterable[Stage]) -> Pauses:
        remaining = iter(stages)
        for stage in remaining:
            if isinstance(stage, ops.Routed):
                self._run_moe(step, stage, remaining)
                step.share_done = (stage.layer + 1) / (len(self.tails) + 1)
            elif isinstance(stage, ops.NeedRows):
                yield from self._table_rows.write(stage, step.table_rows[stage.table], step.record)
            elif isinstance(stage, ops.SaveRing):
                step.save_ring(stage.ring, step.bound[0].position + stage.end)
            elif isinstance(stage, ops.Logits):
                logits = self.backend.read(stage.rows).view(np.float32)  # [rows, vocab]
                logits *= self._model.logit_scale
                step.take_logits(stage.at, logits)
            else:
                assert callable(stage)
                yield
                stage()
        self.backend.finish()

    def _run_moe(self, step: Step, routed: ops.Routed, remaining: Iterator[Stage]) -> None:
        """From the routes to the last expert. Slots are leased throughout, so it cannot pause."""
        rows, expert_ids = self._read_routes(routed)
        experts, counts = _tally(expert_ids)
        decoding = step.batch.phase is not Phase.PREFILL
        fetch = ExpertFetch(self.store.experts, routed.layer, experts, counts, len(rows), decoding)
        try:
            while not isinstance(stage := next(remaining), Experts):
                assert callable(stage)
                stage()
            for lease in fetch:
                if lease.reads:
                    step.poll()
                    began = perf_counter()
                    lease.wait()
                    step.record.expert_wait_seconds += perf_counter() - began
                for program in stage.programs:
                    self.backend.run_experts(program, stage.slot_of, lease)
        finally:
            fetch.close()
        self._recorder.route(step.record, rows, routed.layer, expert_ids, fetch.missed)

    def _read_routes(self, routed: ops.Routed) -> tuple[Sequence[int], NDArray[np.int32]]:
        """The batch's rows that were routed, and their experts: [rows, top_k]."""
        parts = [self.backend.read(tile.of(routed.experts)) for tile in routed.rows]
        if len(parts) == 1:
            return range(routed.rows[0].at, routed.rows[0].end), parts[0].view(np.int32)
        rows = [row for tile in routed.rows for row in range(tile.at, tile.end)]
        return rows, np.concatenate(parts).view(np.int32)

    def write_inputs(self, step: Step, network: Network) -> None:
        segments = step.batch.segments
        tokens = [token for segment in segments for token in segment.token_ids]
        positions = np.concatenate([np.arange(s.position, s.end) for s in segments])
        image_rows = iter(segments[0].image_rows)
        for tile in Tile(0, len(tokens)).split(HOST_ROWS):
            ids = tokens[tile.at : tile.end]
            embedded = self._embed(step, [max(token, 0) for token in ids])
            for row, token in enumerate(ids):
                if token < 0:
                    embedded[row] = next(image_rows)
            for view, rows in network.inputs(tile, embedded):
                self.backend.write(view, rows)
            for rope, view in network.ropes.items():
                self.backend.write(tile.of(view), rope.angles(positions[tile.at : tile.end]))

    def _embed(self, step: Step, tokens: Sequence[int]) -> Floats:
        """[tokens, hidden]"""
        if tied := self._model.tied_embedding:
            raw = np.concatenate([self.backend.read(tied.span(token, 1)) for token in tokens])
        else:
            began = perf_counter()
            raw = self.store.rows[-1].gather(np.array(tokens, np.int64))
            step.record.row_wait_seconds += perf_counter() - began
        return self._model.embedding.decode(raw)


def _tally(expert_ids: NDArray[np.int32]) -> tuple[list[ExpertId], list[int]]:
    """The distinct experts, ascending, and how many tokens chose each."""
    if len(expert_ids) == 1:
        return expert_ids[0].tolist(), [1] * expert_ids.size
    experts, counts = np.unique(expert_ids, return_counts=True)
    return experts.tolist(), counts.tolist()
