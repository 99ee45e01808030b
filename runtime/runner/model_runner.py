"""Runs a batch through the forward pass, and gives each layer its experts and table rows."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from time import perf_counter
from typing import cast

import numpy as np
from numpy.typing import NDArray

from dsv41_stream.common.types import Bytes, Floats
from dsv41_stream.expert_store.arena import ExpertId
from dsv41_stream.expert_store.fetch import ExpertFetch
from dsv41_stream.expert_store.guesses import MIN_GUESS_ROWS, rank_guesses
from dsv41_stream.expert_store.mirrors import MirrorFile
from dsv41_stream.expert_store.prefetch import MIN_PREFETCH_ROWS, Prefetcher
from dsv41_stream.expert_store.read_pool import ReadTimeout
from dsv41_stream.expert_store.rows import RowCache
from dsv41_stream.expert_store.telemetry import Recorder, SegmentRecord, StepRecord
from dsv41_stream.expert_store.visits import DecodeVisits
from dsv41_stream.runtime.backends.base import (
    Backend,
    BoundSegment,
    Moe,
    OperationTimes,
    Program,
    State,
)
from dsv41_stream.runtime.backends.timed import TimedBackend
from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.graph.batch import Batch, Phase
from dsv41_stream.runtime.graph.views import View
from dsv41_stream.runtime.graph.wave import Tile, Wave
from dsv41_stream.runtime.models.base import Network, Networks, Steps
from dsv41_stream.runtime.weights.store import WeightStore

from .decode_loop import DecodeLoop, join_stages
from .hashed_routes import HashedRoutes
from .routes import likeliest_first, start_reads, tally
from .stages import Bind, Stage, by_segment, compile_stages
from .table_rows import HOST_ROWS, Fetched, TableRows

Poll = Callable[[], object]  # raises to cancel
TakeLogits = Callable[[int, Floats], object]  # a batch row, and [rows from it on, vocab]
SaveRing = Callable[[int, View, int], object]  # a segment's number, a ring, a checkpoint's length
Pauses = Generator[None, None, None]  # work that yields wherever it can be paused

EMBEDDED_AT_ONCE = 128  # tokens in one read of embedding rows, which queues behind Engram's reads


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
    segment: int = 0  # in prefill, the one that is bound
    table_rows: dict[int, Fetched] = field(default_factory=dict)  # by Engram table
    # Between pipeline stages. Each is given the network whose workspace the step runs in.
    receive: Callable[[Network], object] | None = None  # writes activations in place of embeddings
    send: Callable[[Network], object] | None = None  # reads them after the last layer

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
        step.table_rows = self._table_rows.fetch(step.batch)  # read while the inputs are written
        self.write_inputs(step, network)
        if step.receive:
            step.receive(network)
            self._bind(step)
        yield from self.run_stages(step, self._stages(step.batch, network))
        if step.send:
            step.send(network)

    def start_timers(self) -> Callable[[], OperationTimes]:
        """Time each operation from now on. Returns a function that reads the totals."""
        if read_timers := self.backend.start_timers():
            return read_timers
        timed = TimedBackend(self.backend)
        self.backend = cast(Backend, timed)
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
                yield from self._run_loop(step, stage)
            elif isinstance(stage, Moe) and not can_pause:
                self._run_moe(step, stage)
            elif isinstance(stage, Moe):
                if stage.layer + 2 == self._layers.stop:  # this wave has no more to predict
                    self._read_for_next_wave(step.batch, stage.layer)
                with self.store.reader.background():  # decoding's reads go first
                    self._run_moe(step, stage)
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

    @cached_property
    def _visits(self) -> DecodeVisits:
        return DecodeVisits(self.store.experts, self.backend.arena, self.store.reader)

    def _run_loop(self, step: Step, loop: DecodeLoop) -> Pauses:
        """Run the loop in C, and in Python each stage that C gives back."""
        at = 0
        while at < len(loop.stages):
            yield
            if self.store.experts.is_quiet:
                at, needs_python = self._run_in_c(step, loop, at)
                if not needs_python:
                    continue
            stage = loop.stages[at]
            if not isinstance(stage, Moe):
                stage()
            elif self.store.reader.reads_in_c and not self.store.experts.pins_ahead:
                # A guess's read would still be under way, and keep the next layer from C too.
                self._run_moe(step, stage._replace(guesses=()))
            else:
                self._run_moe(step, stage)
            at += 1

    def _run_in_c(self, step: Step, loop: DecodeLoop, first: int) -> tuple[int, bool]:
        """Returns the first stage that has not ended, and whether only Python can run it."""
        log = loop.log
        try:
            at, needs_python = self._visits.serve(log, lambda visits: loop.program(visits, first))
        except BaseException:
            for lease in log.unfinished or ():
                lease.release()
            raise
        moes = [stage for stage in loop.stages[first:] if isinstance(stage, Moe)]
        step.record.expert_wait_seconds += log.wait_seconds
        log.record(self._recorder, step.record, [moe.layer for moe in moes])
        if log.unfinished is None:
            return at, needs_python

        moe = moes[log.done]
        expert_ids = log.routes[log.done].copy()
        visit = (moe.layer, *tally(expert_ids), len(expert_ids))
        missed = log.missed_in(log.done)
        fetch = ExpertFetch.under_way(self.store.experts, *visit, log.unfinished, missed)
        self._run_fetched(step, moe, expert_ids, fetch)
        return at + 1, False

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

    def _run_moe(self, step: Step, moe: Moe) -> None:
        """Run a layer's shared and routed experts. It holds leases throughout, and cannot pause."""
        backend = self.backend
        cache = self.store.experts
        shared = moe.shared
        if backend.queues_programs:  # then the shared expert covers the wait for the routes too
            finish_reads = start_reads(backend, (*moe.routes, *moe.guesses))
            for program in shared:
                program()
            shared = []
            parts = finish_reads()
        else:
            parts = list(map(backend.read, (*moe.routes, *moe.guesses)))
        guesses = parts[len(moe.routes) :]
        del parts[len(moe.routes) :]
        routes = parts[0] if len(parts) == 1 else np.concatenate(parts)
        expert_ids = routes.view(np.int32)  # [rows, top_k]

        decoding = step.batch.phase is not Phase.PREFILL
        if guesses:
            fetch = self._fetch(step, moe, expert_ids)
            ranked = rank_guesses(guesses[0].view(np.int32), guesses[1].view(np.float32))
            self._run_fetched(step, moe, expert_ids, fetch, shared, ranked)
        elif decoding and (lease := cache.use_if_resident(moe.layer, tally(expert_ids)[0])):
            for program in shared:
                program()
            for program in moe.routed:
                backend.run_experts(program, moe.slot_of, lease)
            self._recorder.route(step.record, moe.rows, moe.layer, expert_ids, [])
        else:
            self._run_fetched(step, moe, expert_ids, self._fetch(step, moe, expert_ids), shared)

    def _fetch(self, step: Step, moe: Moe, expert_ids: NDArray[np.int32]) -> ExpertFetch:
        """Starts the reads of the layer's missing experts."""
        decoding = step.batch.phase is not Phase.PREFILL
        visit = (moe.layer, *tally(expert_ids), len(expert_ids))
        return ExpertFetch(self.store.experts, *visit, decoding, self._prefetcher)

    def _run_fetched(
        self,
        step: Step,
        moe: Moe,
        expert_ids: NDArray[np.int32],
        fetch: ExpertFetch,
        shared: Sequence[Program] = (),
        likely_next: Sequence[ExpertId] = (),
    ) -> None:
        """Runs `shared`, and then the routed experts as they arrive."""
        with closing(fetch):
            if likely_next:
                fetch.guess_next(likely_next, when_idle=2 if self.backend.queues_programs else 1)
            for program in shared:
                program()
            is_done = self._run_as_read(step, moe, fetch)
        if is_done:
            self._recorder.route(step.record, moe.rows, moe.layer, expert_ids, fetch.missed)
        else:  # an expert that runs twice writes the same rows twice
            self._run_fetched(step, moe, expert_ids, self._fetch(step, moe, expert_ids))

    def _run_as_read(self, step: Step, moe: Moe, fetch: ExpertFetch) -> bool:
        """Run experts as their reads end. False asks for a retry.

        A read that timed out is worth retrying if it was a mirror's or an earlier step's.
        """
        for lease in fetch:
            if lease.reads:
                step.poll()
                began = perf_counter()
                try:
                    lease.wait()
                except ReadTimeout as error:
                    is_own = not set(lease.experts).isdisjoint(fetch.missed)
                    if is_own and not isinstance(error.file, MirrorFile):
                        raise
                    return False
                finally:
                    step.record.expert_wait_seconds += perf_counter() - began
            for program in moe.routed:
                self.backend.run_experts(program, moe.slot_of, lease)
        return True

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
