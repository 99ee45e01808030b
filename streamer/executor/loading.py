"""From a path to a running executor: validate, plan, allocate, and read the dense weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from dsv41_stream.common.types import FilePath, Progress
from dsv41_stream.config import EngineConfig
from dsv41_stream.distributed.peers import Peers
from dsv41_stream.distributed.planning import (
    Share,
    agree_on_options,
    check_same_weights,
    plan_all_shares,
    plan_own_share,
)
from dsv41_stream.distributed.shard import Shard
from dsv41_stream.distributed.world import rank_of_process, world_of
from dsv41_stream.errors import ReadError
from dsv41_stream.expert_store.readers import WATCH_STEP, FileReader
from dsv41_stream.expert_store.telemetry import OnRecord, Recorder, Stats
from dsv41_stream.memory import host
from dsv41_stream.memory.parts import ROW_CACHE_BYTES
from dsv41_stream.memory.plan import Plan
from dsv41_stream.runtime.backends import choose_backend
from dsv41_stream.runtime.backends.base import Announce, BackendSpec, Spaces
from dsv41_stream.runtime.models.base import Model
from dsv41_stream.runtime.models.registry import open_model
from dsv41_stream.runtime.runner.model_runner import ModelRunner
from dsv41_stream.runtime.runner.step import Poll, ignore
from dsv41_stream.runtime.weights.mirror_check import mirrored
from dsv41_stream.runtime.weights.store import WeightStore

from . import recording
from .auto_draft import with_auto_draft
from .executor import Executor
from .pipeline import Pipeline
from .worker import Worker


def open_configured(
    path: FilePath,
    config: EngineConfig,
    *,
    with_encoder: bool = True,
    allow_truncated: bool = False,
) -> Model:
    """Open a model's files, with the draft and encoder that `config` names. Close it after use."""
    return open_model(
        path,
        config.draft_file,
        config.revision,
        config.tail,
        config.dense,
        vision=config.vision if with_encoder else None,
        allow_truncated=allow_truncated,
    )


class OpenModel:
    """The model's files, the links to other ranks, the plan and the telemetry. A context manager.

    It holds no weights, and outlasts a sleep. The files stay open, so a wake reads the same ones
    even if their names now lead elsewhere.
    `poll` raises to stop waiting for other ranks, and `wake` is called when one sends something.
    """

    def __init__(
        self,
        path: FilePath,
        config: EngineConfig,
        on_record: OnRecord | None = None,
        announce: Announce = ignore,
        poll: Poll = ignore,
        wake: Callable[[], object] = ignore,
    ) -> None:
        self.announce = announce
        self.poll = poll
        self._identities: list[str] = []
        # Bytes read and milliseconds evicted before the present load, and that load.
        self._counted: tuple[int, int, LoadedModel | None] = (0, 0, None)
        with ExitStack() as stack:
            reopen = partial(open_configured, path, with_encoder=rank_of_process(config) == 0)
            self.model = reopen(config)
            stack.callback(self.model.close)
            for files in self.model.weights.sources:
                files.check_no_holes()  # before any long wait
            spec = choose_backend(config.backend, config.thread_count, announce, config.slot_memory)
            self.peers = peers = stack.enter_context(Peers(world_of(config), announce, poll, wake))
            machine = host.probe(gpu=spec.name == "triton")
            plan = partial(plan_all_shares, peers.size, config=config, spec=spec, host=machine)
            drafted = with_auto_draft(self.model, config, reopen, plan, peers)
            self.model = stack.enter_context(drafted)
            self.config = agree_on_options(peers, self.model, config)
            self._plan_and_check(spec, partial(plan_own_share, peers, self.model, self.config))
            share = self.share
            self.plan = share.plan  # each load that succeeds puts its own here

            self.recorder = Recorder(share.config.telemetry, on_record)
            stack.callback(self.recorder.close)
            if self.recorder.recording:
                header = recording.header(share.model, share.config, self.spec, share.plan)
                self.recorder.begin(header)
            self._stack = stack.pop_all()

    def plan_again(self, config: EngineConfig, least_contexts: int) -> None:
        """Plan for the memory that is free now. The backend and the context length stay."""
        earlier = self.plan

        def plan_share(spec: BackendSpec, machine: host.Host) -> Share:
            options = config
            while True:
                share = plan_own_share(self.peers, self.model, options, spec, machine)
                if share.plan.context_length != earlier.context_length:
                    options = replace(options, context_length=earlier.context_length)
                elif share.plan.contexts < least_contexts:
                    options = replace(options, contexts=least_contexts)
                else:
                    return share

        spec = self.spec
        if spec.name == "triton":  # its free memory has changed, and other sizes need a self-check
            spec = choose_backend(spec.name, config.thread_count, self.announce, config.slot_memory)
        self._plan_and_check(spec, plan_share)

    def _plan_and_check(
        self, spec: BackendSpec, plan_share: Callable[[BackendSpec, host.Host], Share]
    ) -> None:
        """Plan, and run the backend's self-check while the whole budget is still free for it.

        The check also measures what the backend's runtime takes. If that differs from the estimate
        on any rank, or a rank falls back to another backend, all of them plan again.
        """
        check = spec.check
        checked_sizes = None
        while True:
            machine = host.probe(gpu=spec.name == "triton")
            share = plan_share(spec, machine)
            plan = share.plan
            planned_for = _planning_inputs(spec)
            self.networks = self.model.networks(plan._sizes)
            if check and plan._sizes != checked_sizes:  # other sizes may run other binaries
                checked_sizes = plan._sizes
                spec = check(self.networks)._replace(check=None)
                if spec.name != plan.backend:
                    check = None
                plan = replace(plan, notes=tuple(dict.fromkeys(plan.notes + spec.notes)))
            if not any(self.peers.gather(_planning_inputs(spec) != planned_for, bool)):
                self.spec, self.machine, self.share = spec, machine, share._replace(plan=plan)
                return

    def check_same_as_before(self) -> None:
        """After a load. Raises ReadError if it read other weights than the first load did."""
        sources = self.model.weights.sources
        self._identities = self._identities or [files.identity for files in sources]
        for files, identity in zip(sources, self._identities, strict=True):
            if files.identity != identity:
                raise ReadError(f"{files.path} was rewritten. Restore it, or open it again.")

    def note_sleep(self) -> None:
        """Tell telemetry that the expert cache is empty."""
        self.recorder.note("sleep")
        for layer, count in enumerate(self.share.model.experts.counts):
            if count:
                self.recorder.note("drop", layer=layer, experts=list(range(count)))
        if self.peers.rank:  # rank 0's next pipeline adds these up from zero
            self.recorder.stats = Stats()

    def stats(self) -> Stats:
        """A snapshot of the counters, over all loads. For any thread."""
        bytes_read, evicted_ms = self._totals()
        stats = self.recorder.stats  # its bytes are the other ranks'
        return replace(stats, bytes_read=bytes_read + stats.bytes_read, evicted_ms=evicted_ms)

    def _totals(self) -> tuple[int, int]:
        bytes_read, evicted_ms, loaded = self._counted
        if loaded:
            return bytes_read + loaded.reader.bytes_read, evicted_ms + loaded.evicted_ms()
        return bytes_read, evicted_ms

    @contextmanager
    def counting(self, loaded: LoadedModel) -> Iterator[None]:
        self._counted = (*self._totals(), loaded)
        try:
            yield
        finally:
            self._counted = (*self._totals(), None)

    def __enter__(self) -> OpenModel:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)  # the other ranks are told of an error


class LoadedModel:
    """Holds every buffer and thread that `opened`'s latest plan lists, until `close`.

    `model` and `networks` describe the whole model. Only this rank's share of it is in memory.
    """

    def __init__(self, opened: OpenModel, progress: Progress) -> None:
        share = opened.share
        self.model = opened.model
        self.networks = opened.networks
        self.recorder = opened.recorder
        self.experts = share.model.experts  # of this rank's layers
        self._peers = peers = opened.peers
        self._in_host_memory = opened.spec.name != "triton"
        self.reader = FileReader(share.config.io)
        with ExitStack() as stack:
            stack.callback(self.reader.close)
            self._load_weights(stack, share, opened.spec, opened.machine, progress, opened.announce)
            self._evicted_at_start = host.evicted_ms() or 0
            stack.enter_context(opened.counting(self))
            opened.check_same_as_before()
            if isinstance(share.model, Shard):
                peers.allow_payloads(share.model.max_payload(self.networks.prefill))
            check_same_weights(peers, self.model)

            def preload() -> None:
                self.store.load_experts(self.guarded(lambda done, total: opened.poll()))

            workers = self._make_workers(share.model)
            pipeline = Pipeline(workers, peers, self.recorder, self.plan.contexts, preload)
            self.executor = Executor(pipeline, share.all_experts_fit)
            stack.callback(self.executor.close)
            # It takes the whole model's addresses, wherever this rank has put those bytes.
            self.mapped_backend = self.executor.workers[0].runner.backend
            self._stack = stack.pop_all()

    def _load_weights(
        self,
        stack: ExitStack,
        share: Share,
        spec: BackendSpec,
        machine: host.Host,
        progress: Progress,
        announce: Announce,
    ) -> None:
        """Allocate all that the plan lists, and read the dense weights. `stack` undoes it."""
        model, config, plan, _ = share
        mirrors = mirrored(self.reader, model.files.files, config.mirrors, progress, announce)
        notes = plan.notes + stack.enter_context(mirrors)
        spaces = Spaces(
            work=self.networks.decode.work.size,
            dense=model.weights.dense_bytes,
            state=model.networks(plan._sizes).prefill.state.size,
            slots=plan._layout,
            experts=model.experts,
            slot_memory=_allowed_slot_memory(config, plan, machine),
            graphs=plan.parts.get("graphs", 0),
        )
        if not self._in_host_memory and spec.device_bytes is None:
            host.check_still_free(spaces.dense + spaces.slots.bytes)  # an APU pins it at once
        self.backend = backend = spec.open(spaces, self.reader)
        stack.callback(backend.close)
        stack.callback(self.reader.close)  # first: reads write to the backend's memory
        self.plan = replace(plan, slot_memory=backend.slot_memory, notes=notes + backend.notes)

        note = self.recorder.note
        self.store = WeightStore(
            model, backend, self.reader, plan._layout, config.policy, ROW_CACHE_BYTES, note
        )
        self.store.load_dense(self.guarded(progress), announce)
        if self._in_host_memory:
            self.reader.watch(plan._layout.bytes, host.check_still_free)

    def _make_workers(self, model: Model) -> dict[int, Worker]:
        """Return this rank's workers, by their stage's number."""
        whole = self.networks.prefill
        if not isinstance(model, Shard):
            runner = ModelRunner(self.networks, self.backend, self.store, self.recorder)
            return {0: Worker(runner, whole)}
        own_tables = model.flow.tables_of(model.own_layers)
        row_caches = dict(zip(own_tables, self.store.rows, strict=False))  # the embedding is last
        workers = {}
        for stage in model.own_stages:
            layers = model.stages[stage]
            tables = {table: row_caches[table] for table in model.flow.tables_of(layers)}
            backend = model.mapped(self.backend, stage, whole)
            runner = ModelRunner(self.networks, backend, self.store, self.recorder, layers, tables)
            network = model.with_caches_of([stage], whole)
            workers[stage] = Worker(runner, network, *model.boundaries(stage))
        return workers

    def evicted_ms(self) -> int:
        """How long the GPU's driver has stalled this process since the load. For any thread."""
        if self._in_host_memory:
            return 0
        return max((host.evicted_ms() or 0) - self._evicted_at_start, 0)

    def check_room(self, size: int) -> None:
        """Raise if the host can no longer spare `size` bytes that have yet to be touched."""
        if self._in_host_memory:
            host.check_still_free(size)

    def guarded(self, progress: Progress) -> Progress:
        """Wrap a load's `progress`, to stop it if memory runs short or a rank is lost."""
        next_check = 0

        def report(done: int, total: int) -> None:
            nonlocal next_check
            if done >= next_check:  # a check reads a dozen files, so not at every piece
                self.check_room(total - done)
                next_check = done + min(total // 128, WATCH_STEP)
            self._peers.check()
            progress(done, total)

        return report

    def close(self) -> None:
        self._stack.close()


def _planning_inputs(spec: BackendSpec) -> tuple[object, ...]:
    """All that a self-check may change and a plan depends on."""
    return spec.name, dict(spec.overhead), spec.graph_bytes


def _allowed_slot_memory(config: EngineConfig, plan: Plan, machine: host.Host) -> str:
    """`auto` lets the backend move the slots to the device, so it stays only if they fit there."""
    gpu_limits = [limit.bytes for limit in machine.limits if limit.name in host.GPU_LIMITS]
    if config.slot_memory == "auto" and all(plan.total_bytes <= size for size in gpu_limits):
        return "auto"
    return plan.slot_memory
