"""Runs the MoE layers: leases each layer's experts, and runs them as their reads end."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from functools import cached_property, partial
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from dsv41_stream.expert_store.arena import ExpertId
from dsv41_stream.expert_store.cache import Lease
from dsv41_stream.expert_store.fetch import ExpertFetch
from dsv41_stream.expert_store.guesses import rank_guesses
from dsv41_stream.expert_store.mirrors import MirrorFile
from dsv41_stream.expert_store.prefetch import Prefetcher
from dsv41_stream.expert_store.read_pool import ReadTimeout
from dsv41_stream.expert_store.telemetry import Recorder
from dsv41_stream.expert_store.visits import DecodeVisits
from dsv41_stream.runtime.backends.base import (
    Backend,
    Moe,
    Program,
)
from dsv41_stream.runtime.graph.batch import Phase
from dsv41_stream.runtime.weights.store import WeightStore

from .decode_loop import DecodeLoop
from .routes import start_reads, tally
from .step import Pauses, Step


class MoeRunner:
    """Runs one `Moe` stage from Python, or a whole `DecodeLoop` of them in C."""

    def __init__(
        self, backend: Backend, store: WeightStore, recorder: Recorder, prefetcher: Prefetcher
    ) -> None:
        self.backend = backend
        self.store = store
        self._recorder = recorder
        self._prefetcher = prefetcher

    def run(self, step: Step, moe: Moe) -> None:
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
            self._run_routed(moe, lease)
            self._recorder.route(step.record, moe.rows, moe.layer, expert_ids, [])
        else:
            self._run_fetched(step, moe, expert_ids, self._fetch(step, moe, expert_ids), shared)

    def _fetch(self, step: Step, moe: Moe, expert_ids: NDArray[np.int32]) -> ExpertFetch:
        """Starts the reads of the layer's missing experts."""
        decoding = step.batch.phase is not Phase.PREFILL
        visit = (moe.layer, *tally(expert_ids), len(expert_ids))
        # Starting the reads takes longer than the shared expert does, so a GPU gets its work first.
        queues = decoding and self.backend.queues_programs
        queue = partial(self._run_routed, moe) if queues else None
        return ExpertFetch(self.store.experts, *visit, decoding, self._prefetcher, queue)

    def _run_routed(self, moe: Moe, lease: Lease) -> None:
        for program in moe.routed:
            self.backend.run_experts(program, moe.slot_of, lease)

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
            self._run_routed(moe, lease)
        return True

    @cached_property
    def _visits(self) -> DecodeVisits:
        return DecodeVisits(self.store.experts, self.backend.arena, self.store.reader)

    def run_loop(self, step: Step, loop: DecodeLoop) -> Pauses:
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
                self.run(step, stage._replace(guesses=()))
            else:
                self.run(step, stage)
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
