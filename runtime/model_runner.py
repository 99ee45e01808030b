"""Runs a forward pass: compiles its stretches, and serves its hand-offs from the store."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dsv41_stream.engram.tables import Floats
from dsv41_stream.errors import StreamError
from dsv41_stream.expert_store.arena import ExpertId
from dsv41_stream.expert_store.fetch import ExpertFetch
from dsv41_stream.expert_store.memory import Bytes
from dsv41_stream.expert_store.telemetry import Recorder, StepRecord

from . import ops
from .backends.base import Backend, BoundSegment, Program, State
from .network import SPARE_ROWS, Network, Steps, Tile, Wave
from .views import View
from .weight_store import Progress, WeightStore

MAX_STRETCH = 64  # operations between two polls for cancellation
HOST_ROWS = 32  # tokens whose rows the host decodes at once

Poll = Callable[[], object]  # raises to cancel
TakeLogits = Callable[[Floats], object]


class Experts(NamedTuple):
    """`NeedExperts`, compiled."""

    program: Program
    slot_of: View


Stage = Program | ops.NeedRows | ops.Routed | Experts | ops.Logits


@dataclass
class Step:
    """Run `tokens` from `record.position` on, and give the logits of the last `logit_rows`."""

    state: State
    tokens: Sequence[int]
    record: StepRecord
    poll: Poll
    logit_rows: int = 0
    take_logits: TakeLogits = lambda rows: None
    progress: Progress | None = None
    rows: list[futures.Future[Bytes]] = field(default_factory=list)  # of each Engram table


class ModelRunner:
    def __init__(self, network: Network, backend: Backend, store: WeightStore, recorder: Recorder):
        self.network, self.backend, self.store, self.recorder = network, backend, store, recorder
        self._model, self._tails = network.model, network.tails()
        self._decode_stages: dict[Wave, list[Stage]] = {}

    def run(self, step: Step) -> None:
        with self.accounted(step):
            for start, wave in self._waves(step):
                self._run_wave(step, start, wave)

    @contextmanager
    def accounted(self, step: Step) -> Iterator[None]:
        """However the block ends, the backend is then idle and the step is recorded."""
        record, before, started = step.record, self._counters(), perf_counter()
        try:
            yield
            self.backend.finish()
            record.committed = True
        finally:
            try:
                futures.wait([rows for rows in step.rows if not rows.cancel()])
                if not record.committed:
                    self.backend.finish()
            finally:
                self.backend.bind([])
                record.seconds += perf_counter() - started
                changes = (now - then for now, then in zip(self._counters(), before, strict=True))
                record.bytes_read, record.evictions, record.row_hits, record.row_misses = changes
                self.recorder.step(record)

    def _counters(self) -> tuple[int, int, int, int]:
        store = self.store
        hits, misses = sum(c.hits for c in store.rows), sum(c.misses for c in store.rows)
        return store.reader.bytes_read, store.experts.evictions, hits, misses

    def _waves(self, step: Step) -> Iterator[tuple[int, Wave]]:
        """The tail skip keeps what the wanted logits need, and a rewind by SPARE_ROWS after it."""
        end, size = step.record.position + step.record.tokens, self.network.sizes.wave
        first_logits = end - step.logit_rows
        exact_from = min(first_logits, end - 1 - SPARE_ROWS)
        firsts = [0 if tail is None else exact_from - tail for tail in self._tails]
        for start in range(step.record.position, end, size):
            count = min(size, end - start)
            first = tuple(min(max(at - start, 0), count) for at in (*firsts, first_logits))
            yield start, Wave(count, first, first[-1])

    def _run_wave(self, step: Step, start: int, wave: Wave) -> None:
        step.poll()
        self.backend.bind([BoundSegment(step.state, start)])
        step.rows.clear()  # first: the plan has room for one wave's
        for table in range(len(self._model.engrams)):
            step.rows.append(self._fetch_rows(step, table, start, wave))
        self._write_inputs(step, start, wave.size)
        stages: Iterable[Stage]
        if step.record.phase != "decode":
            stages = self.compile(self.network.forward(wave), decoding=False)
        elif (stages := self._decode_stages.get(wave, ())) == ():
            stages = list(self.compile(self.network.forward(wave), decoding=True))
            self._decode_stages[wave] = stages
        self.run_stages(step, start, wave.size, stages)

    def compile(self, steps: Steps, *, decoding: bool) -> Iterator[Stage]:
        stretch: list[ops.Op] = []
        for item in steps:
            if not isinstance(item, ops.Handoff):
                stretch.append(item)
                if len(stretch) < MAX_STRETCH:
                    continue
            if stretch:
                yield self.backend.compile(stretch, decoding=decoding)
                stretch = []
            if isinstance(item, ops.NeedExperts):
                yield Experts(self.backend.compile([item.ffn], decoding=decoding), item.ffn.slot_of)
            elif isinstance(item, ops.NeedRows | ops.Routed | ops.Logits):
                yield item
        if stretch:
            yield self.backend.compile(stretch, decoding=decoding)

    def run_stages(self, step: Step, start: int, size: int, stages: Iterable[Stage]) -> None:
        record, visit = step.record, None
        try:
            for stage in stages:
                if isinstance(stage, ops.Routed):
                    routed, chosen = stage, self.backend.read(stage.experts).view(np.int32)
                    experts, counts = _tally(chosen)
                    visit = ExpertFetch(
                        self.store.experts, stage.layer, experts, counts, len(chosen)
                    )
                elif isinstance(stage, Experts):
                    assert visit
                    self._run_experts(step, stage, visit)
                    at, layer = start + routed.at, routed.layer
                    self.recorder.route(record, at, layer, chosen, visit.missed)
                    if step.progress:
                        done = start + size * (layer + 1) // (len(self._tails) + 1)
                        step.progress(done - record.position, record.tokens)
                elif isinstance(stage, ops.NeedRows):
                    self._write_rows(step, stage)
                elif isinstance(stage, ops.Logits):
                    step.take_logits(self._read_logits(stage))
                else:
                    step.poll()
                    stage()
        finally:
            if visit:
                visit.close()

    def _run_experts(self, step: Step, stage: Experts, visit: ExpertFetch) -> None:
        for lease in visit:
            if lease.reads:
                step.poll()
                began = perf_counter()
                lease.wait()
                step.record.expert_wait_seconds += perf_counter() - began
            self.backend.run_experts(stage.program, stage.slot_of, lease)

    def _fetch_rows(self, step: Step, table: int, start: int, wave: Wave) -> futures.Future[Bytes]:
        ids = self._model.engrams[table].hash.rows(step.tokens, start, start + wave.size)
        return self.store.reader.row_pool.submit(self.store.rows[table].gather, ids.reshape(-1))

    def _write_rows(self, step: Step, need: ops.NeedRows) -> None:
        engram, began = self._model.engrams[need.table], perf_counter()
        raw = step.rows[need.table].result()[need.at * engram.columns :]
        step.record.row_wait_seconds += perf_counter() - began
        for tile in Tile(0, need.out.rows).split(HOST_ROWS):
            own = raw[tile.at * engram.columns : (tile.at + tile.size) * engram.columns]
            self.backend.write(tile.of(need.out), engram.table.decode(own).reshape(tile.size, -1))

    def _write_inputs(self, step: Step, start: int, size: int) -> None:
        for tile in Tile(0, size).split(HOST_ROWS):
            tokens = step.tokens[start + tile.at : start + tile.at + tile.size]
            for view, rows in self.network.inputs(tile, self.embed(step, tokens)):
                self.backend.write(view, rows)
            for rope, view in self.network.ropes.items():
                self.backend.write(tile.of(view), rope.angles(start + tile.at, tile.size))

    def embed(self, step: Step, tokens: Sequence[int]) -> Floats:
        if tied := self._model.tied_embedding:
            raw = np.concatenate([self.backend.read(tied.span(token, 1)) for token in tokens])
        else:
            began = perf_counter()
            raw = self.store.rows[-1].gather(np.array(tokens, np.int64))
            step.record.row_wait_seconds += perf_counter() - began
        return self._model.embedding.decode(raw)

    def _read_logits(self, stage: ops.Logits) -> Floats:
        logits: Floats = self.backend.read(stage.rows).view(np.float32)
        if not np.isfinite(logits).all():
            raise StreamError(
                f"{self._model.files.path} gave logits that are not finite. The file may be "
                "damaged: check it with `dsv41-stream doctor --sha256`."
            )
        logits *= self._model.logit_scale
        return logits


def _tally(chosen: NDArray[np.int32]) -> tuple[list[ExpertId], list[int]]:
    """The distinct experts, ascending, and how many tokens chose each."""
    if len(chosen) == 1:
        return chosen[0].tolist(), [1] * chosen.size
    experts, counts = np.unique(chosen, return_counts=True)
    return experts.tolist(), counts.tolist()
