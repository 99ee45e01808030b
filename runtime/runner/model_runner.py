"""Runs a batch through the forward pass, and gives each layer its experts and table rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from time import perf_counter
from typing import cast

import numpy as np

from dsv41_stream.common.types import Bytes
from dsv41_stream.expert_store.guesses import MIN_GUESS_ROWS
from dsv41_stream.expert_store.prefetch import MIN_PREFETCH_ROWS, Prefetcher
from dsv41_stream.expert_store.rows import RowCache
from dsv41_stream.expert_store.telemetry import Recorder
from dsv41_stream.runtime.backends.base import (
    Backend,
    Moe,
    OperationTimes,
)
from dsv41_stream.runtime.backends.timed import TimedBackend
from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.graph.batch import Batch, Phase
from dsv41_stream.runtime.graph.wave import Tile, Wave
from dsv41_stream.runtime.models.base import Network, Networks, Steps
from dsv41_stream.runtime.weights.store import WeightStore

from .decode_loop import DecodeLoop, join_stages
from .hashed_routes import HashedRoutes
from .moe_runner import MoeRunner
from .routes import likeliest_first, tally
from .stages import Bind, Stage, by_segment, compile_stages
from .step import Pauses, Step
from .table_rows import HOST_ROWS, TableRows

EMBEDDED_AT_ONCE = 128  # tokens in one read of embedding rows, which queues behind Engram's reads


class ModelRunner:
    """Compiles a network's operations for a backend, runs them, and does its `HostOp`s.

    It runs `layers`, or all. `tables` are then the caches of those layers' Engram tables.
    """

    def __init__(
        self,
        networks: Networks,
        backend: Backend,
        store: WeightStore,
        recorder: Recorder,
        layers: range | None = None,
        tables: Mapping[int, RowCache] | None = None,
    ) -> None:
        self.networks = networks
        self.backend = backend
        self.store = store
        self.tails = networks.prefill.tails()
        self._model = networks.prefill.model
        self._recorder = recorder
        self._layers = range(len(self.tails)) if layers is None else layers
        if tables is None:
            tables = dict(enumerate(store.rows[: len(self._model.engrams)]))
        self._table_rows = TableRows(self._model, backend, store.reader, tables)
        self._hashed = HashedRoutes(self._model, store.reader, self._layers)
        self._counted_rows = list(tables.values())  # the caches whose hits its steps record
        if self._layers.start == 0 and not self._model.tied_embedding:
            self._counted_rows.append(store.rows[-1])
        self._decode_stages: dict[int, list[Stage | DecodeLoop]] = {}  # by the number of rows
        self._prefetcher = Prefetcher(store.experts)
        self._moe = MoeRunner(backend, store, recorder, self._prefetcher)
        self._recorded_bytes = 0
        self._recorded_row_hits = 0
        self._recorded_row_misses = 0

    def forward(self, step: Step) -> Pauses:
        """Run one step, yielding between programs. Advance it inside `running`, then `release`."""
        batch = step.batch
        if not batch.can_pause:
            evictions = self.store.experts.evictions
            try:
                self._read_hashed(batch)
                yield from self._forward(step, self.networks.decode)
            finally:
                self._prefetcher.end_step()
            if self.store.sharing and batch.phase is Phase.DECODE:  # its programs have ended
                self.store.sharing.after_decode_step(self.store.experts.evictions - evictions)
            return
        network = self.networks.prefill.for_wave(batch.num_rows)
        with self.borrow(network.work.size), closing(self._prefetcher):
            yield from self._forward(step, network)

    def _forward(self, step: Step, network: Network) -> Pauses:
        def fetch_rows() -> None:
            step.table_rows = self._table_rows.fetch(step.batch)

        stages = self._stages(step.batch, network)
        if self.backend.queues_programs and step.batch.phase is not Phase.PREFILL:
            stages = list(stages)
            place = 1 if stages and callable(stages[0]) else 0  # once the GPU has work
            stages.insert(place, fetch_rows)
        else:
            fetch_rows()  # they are read while the inputs are written
        self.write_inputs(step, network)
        if step.receive:
            step.receive(network)
            self._bind(step)
        yield from self.run_stages(step, stages)
        if step.send:
            step.send(network)

    def start_timers(self) -> Callable[[], OperationTimes]:
        """Time each operation from now on. Returns a function that reads the totals."""
        if read_timers := self.backend.start_timers():
            return read_timers
        timed = TimedBackend(self.backend)
        self.backend = self._moe.backend = cast(Backend, timed)
        self._decode_stages.clear()  # they were compiled without timers
        return timed.read_timers

    @contextmanager
    def borrow(self, size: int) -> Iterator[None]:
        """Reserve `size` bytes of prefill workspace, taking expert slots if the plan says so."""
        if not self.networks.prefill.sizes.borrowed:
            yield
            return
        self.store.experts.lend(size)
        try:
            yield
        finally:
            self.backend.finish()  # queued programs still write there
            self.store.experts.reclaim()

    @contextmanager
    def running(self, step: Step) -> Iterator[None]:
        """Bind the step's KV caches and time it, until it ends or pauses for another step."""
        record = step.record
        reads_went_on = self.store.experts.pins_ahead or self._prefetcher.for_next_wave
        if not reads_went_on:  # since the last step ended or paused
            self._recorded_bytes = self.store.reader.bytes_read
        evictions_before = self.store.experts.evictions
        began = record.lap = perf_counter()
        try:
            self.store.experts.poll = step.poll
            self._bind(step)
            yield
        finally:
            self.store.experts.poll = None
            record.seconds += perf_counter() - began
            bytes_read = self.store.reader.bytes_read
            record.bytes_read += bytes_read - self._recorded_bytes
            self._recorded_bytes = bytes_read
            record.evictions += self.store.experts.evictions - evictions_before

    def _bind(self, step: Step) -> None:
        is_prefill = step.batch.phase is Phase.PREFILL
        self.backend.bind([step.bound[step.segment]] if is_prefill else step.bound)

    def release(self, step: Step) -> None:
        """Stop a step's reads and complete its record, however it ended."""
        for rows in step.table_rows.values():
            rows.cancel()
        hits = sum(cache.hits for cache in self._counted_rows)
        misses = sum(cache.misses for cache in self._counted_rows)
        step.record.row_hits += hits - self._recorded_row_hits
        step.record.row_misses += misses - self._recorded_row_misses
        self._recorded_row_hits = hits
        self._recorded_row_misses = misses

    def finish(self, step: Step) -> None:
        """Release a step, and give its record to telemetry."""
        self.release(step)
        self._recorder.step(step.record)

    def wave_of(self, batch: Batch) -> Wave:
        if batch.phase is Phase.PREFILL:
            return Wave.of_prompts(batch.segments, self.tails)
        # A GPU's layer takes about as long as one read, so there even one row gains from a guess.
        has_rows = batch.num_rows >= MIN_GUESS_ROWS or self.backend.queues_programs
        guesses = self.store.can_miss and has_rows
        return Wave.whole(batch.num_rows, len(self.tails))._replace(guesses_routes=guesses)

    def _stages(self, batch: Batch, network: Network) -> Iterable[Stage | DecodeLoop]:
        if batch.phase is Phase.PREFILL:
            wave = self.wave_of(batch)
            steps = network.forward(wave, self._layers)
            return compile_stages(self.backend, by_segment(steps, wave), decoding=False)
        size = batch.num_rows
        if size not in self._decode_stages:  # whose rows they are is data, bound at run time
            steps = network.forward(self.wave_of(batch), self._layers)
            self._decode_stages[size] = self.compile_decoding(steps)
        return self._decode_stages[size]

    def compile_decoding(self, steps: Steps) -> list[Stage | DecodeLoop]:
        """Compile a decode pass once. The stages serve every batch of that size."""
        return list(join_stages(self.backend, compile_stages(self.backend, steps, decoding=True)))

    def run_stages(self, step: Step, stages: Iterable[Stage | DecodeLoop]) -> Pauses:
        can_pause = step.batch.can_pause
        for stage in stages:
            if callable(stage):
                yield
                stage()
            elif isinstance(stage, DecodeLoop):
                yield from self._moe.run_loop(step, stage)
            elif isinstance(stage, Moe) and not can_pause:
                self._moe.run(step, stage)
            elif isinstance(stage, Moe):
                if stage.layer + 2 == self._layers.stop:  # this wave has no more to predict
                    self._read_for_next_wave(step.batch, stage.layer)
                with self.store.reader.background():  # decoding's reads go first
                    self._moe.run(step, stage)
                step.share_done = (stage.layer + 1) / (len(self.tails) + 1)
            elif isinstance(stage, Bind):
                step.segment = stage.segment
                self._bind(step)
            elif isinstance(stage, ops.PrefetchExperts):
                self._prefetch(stage)
            elif isinstance(stage, ops.NeedRows):
                yield from self._table_rows.write(stage, step.table_rows[stage.table], step.record)
            elif isinstance(stage, ops.SaveRing):
                length = step.bound[step.segment].position + stage.end
                step.save_ring(step.segment, stage.ring, length)
            else:
                logits = self.backend.read(stage.rows).view(np.float32)  # [rows, vocab]
                if self._model.logit_scale != 1:
                    logits *= self._model.logit_scale
                step.take_logits(stage.at, logits)
        self.backend.finish()

    def _prefetch(self, predicted: ops.PrefetchExperts) -> None:
        guesses = [self.backend.read(rows.of(predicted.experts)) for rows in predicted.rows]
        experts = likeliest_first(np.concatenate(guesses).view(np.int32))
        is_hashed = predicted.layer in self._hashed.layers
        with self.store.reader.background():
            self._prefetcher.predict(predicted.layer, experts, "wave" if is_hashed else None)

    def _read_hashed(self, batch: Batch) -> None:
        """Start the reads of a short step's hashed layers, before anything is computed."""
        for layer in self._hashed.layers:
            if batch.phase is Phase.PREFILL and not self._runs_every_row(layer):
                return
            tokens = [token for segment in batch.segments for token in segment.token_ids]
            experts, _ = tally(self._hashed.of(layer, tokens))
            self._prefetcher.predict(layer, experts, "step")

    def _runs_every_row(self, layer: int) -> bool:
        """Whether its experts do, in prefill. Only the rows that a later layer takes need them."""
        return self.tails[layer + 1 : layer + 2] == [None]

    def _read_for_next_wave(self, batch: Batch, running_layer: int) -> None:
        """Queue the first hashed layer's reads for the tokens that follow this wave."""
        tokens = [token for segment in batch.segments for token in segment.next_ids]
        for layer in self._hashed.layers[:1]:
            if len(tokens) >= MIN_PREFETCH_ROWS and layer < running_layer:
                experts = likeliest_first(self._hashed.of(layer, tokens))
                self._prefetcher.predict(layer, experts, "next_wave")

    def write_inputs(self, step: Step, network: Network) -> None:
        """Write the batch's embeddings, RoPE angles and hashed routes to the workspace."""
        segments = step.batch.segments
        tokens = [token for segment in segments for token in segment.token_ids]
        positions = np.concatenate([np.arange(s.position, s.end) for s in segments])
        image_rows = (row for segment in segments for row in segment.image_rows)
        for group in Tile(0, len(tokens)).split(EMBEDDED_AT_ONCE):
            ids = tokens[group.at : group.end]
            raw = self._embedding_rows(step, [max(token, 0) for token in ids])
            for tile in group.split(HOST_ROWS):  # decoded rows are large, so only a few at a time
                own = slice(tile.at - group.at, tile.end - group.at)
                embedded = self._model.embedding.decode(raw[own])  # [tile, hidden]
                for row, token in enumerate(ids[own]):
                    if token < 0 and not step.receive:
                        embedded[row] = next(image_rows)
                for view, rows in network.inputs(tile, embedded):
                    self.backend.write(view, rows)
            for rope, view in network.ropes.items():
                self.backend.write(group.of(view), rope.angles(positions[group.at : group.end]))
            for layer in self._hashed.layers:
                self.backend.write(group.of(network.hashed_ids[layer]), self._hashed.of(layer, ids))

    def _embedding_rows(self, step: Step, tokens: Sequence[int]) -> Bytes:
        """The tokens' embeddings as the file stores them, [tokens, bytes in a row]."""
        if step.receive:  # what it receives is written over these
            return np.zeros((len(tokens), self._model.embedding.row_bytes), np.uint8)
        if tied := self._model.tied_embedding:
            return np.concatenate([self.backend.read(tied.span(token, 1)) for token in tokens])
        began = perf_counter()
        raw = self.store.rows[-1].gather(np.array(tokens, np.int64), step.poll)
        step.record.row_wait_seconds += perf_counter() - began
        return raw
