"""From a path to a model in memory: validate, plan, allocate, and read the dense weights."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from dsv41_stream.common.types import Progress
from dsv41_stream.config import EngineConfig
from dsv41_stream.distributed.executor import PipelineExecutor
from dsv41_stream.distributed.member import Member, world_of
from dsv41_stream.distributed.peers import Peers
from dsv41_stream.distributed.rank import Rank
from dsv41_stream.distributed.shard import whole_of
from dsv41_stream.executor import Executor
from dsv41_stream.executor.local import LocalExecutor
from dsv41_stream.expert_store.readers import FileReader
from dsv41_stream.expert_store.telemetry import OnRecord, Recorder
from dsv41_stream.memory import host
from dsv41_stream.memory.plan import ROW_ROOM, Plan, make_plan
from dsv41_stream.runtime.backends import choose_backend
from dsv41_stream.runtime.backends.base import Announce, BackendSpec, Spaces
from dsv41_stream.runtime.models.base import Model, Networks
from dsv41_stream.runtime.models.registry import open_model
from dsv41_stream.runtime.runner.model_runner import ModelRunner, Poll, ignore
from dsv41_stream.runtime.weights.mirror_check import mirrored
from dsv41_stream.runtime.weights.store import WeightStore

from . import recording


def open_configured(
    path: str | os.PathLike[str],
    config: EngineConfig,
    *,
    with_encoder: bool = True,
    allow_truncated: bool = False,
) -> Model:
    """The model with all that the options add to it. The caller closes it."""
    return open_model(
        path,
        config.draft_file,
        config.revision,
        config.tail,
        config.dense,
        vision=config.vision if with_encoder else None,
        allow_truncated=allow_truncated,
    )


class LoadedModel:
    """Holds every file, thread and buffer of an engine, until `close`.

    On several machines, `model` and `networks` are this rank's part. `poll` then raises to stop
    waiting for the others, and `wake` is called when one of them sends something.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        config: EngineConfig,
        progress: Progress,
        on_record: OnRecord | None = None,
        announce: Announce | None = None,
        poll: Poll = ignore,
        wake: Callable[[], object] = ignore,
    ) -> None:
        self.config = config
        self.member: Member | None = None
        world = world_of(config)
        with ExitStack() as stack:
            self.model = open_configured(path, config, with_encoder=not (world and world.rank))
            stack.callback(self.model.close)
            for files in self.model.weights.sources:
                files.check_no_holes()  # before any long wait
            spec = choose_backend(config.backend, config.thread_count, announce, config.slot_memory)
            if world:
                (announce or ignore)(f"Waiting for all {world.size} ranks at {world.address}.")
                peers = stack.enter_context(Peers(world, poll, wake))
                self.member = Member(peers, self.model, config)
            spec, machine, plan = self._plan_and_check(spec)
            config = self.config
            model = self.model
            self._in_host_memory = spec.name != "triton"

            self.recorder = Recorder(config.telemetry, on_record)
            stack.callback(self.recorder.close)
            if self.recorder.recording:
                self.recorder.begin(recording.header(model, config, spec, plan))

            self.reader = FileReader(config.io)
            mirrors = mirrored(self.reader, model.files.files, config.mirrors, progress, announce)
            plan = replace(plan, notes=plan.notes + stack.enter_context(mirrors))
            spaces = Spaces(
                work=self.networks.decode.work.size,
                dense=model.weights.dense_bytes,
                state=self.networks.prefill.state.size,
                slots=plan._layout,
                experts=model.experts,
                slot_memory=_allowed_slot_memory(config, plan, machine),
            )
            if not self._in_host_memory and spec.device_bytes is None:
                host.check_still_free(spaces.dense + spaces.slots.bytes)  # an APU pins it at once
            self.backend = spec.open(spaces, self.reader)
            stack.callback(self.backend.close)
            stack.callback(self.reader.close)  # first: reads write to the backend's memory
            notes = plan.notes + self.backend.notes
            self.plan = replace(plan, slot_memory=self.backend.slot_memory, notes=notes)

            self.store = WeightStore(
                model,
                self.backend,
                self.reader,
                plan._layout,
                config.policy,
                ROW_ROOM,
                self.recorder.note,
            )
            self.store.load_dense(self.guarded(progress))
            if self._in_host_memory:
                self.reader.watch(plan._layout.bytes, host.check_still_free)
            self._evicted_at_start = host.evicted_ms() or 0
            if self.member:
                self.member.wait_until_all_are_loaded()
            self.mapped_backend = self.backend
            self.executor = self._make_executor(poll)
            stack.callback(self.executor.close)
            self._stack = stack.pop_all()

    def _make_executor(self, poll: Poll) -> Executor:
        if not self.member:
            runner = ModelRunner(self.networks, self.backend, self.store, self.recorder)
            return LocalExecutor(runner)

        def preload() -> None:
            self.store.load_experts(self.guarded(lambda done, total: poll()))

        rank = Rank(self.member, self.backend, self.store, self.recorder, preload)
        self.mapped_backend = rank.stages[0].runner.backend
        encoder = self.networks.decode.encoder
        self.networks = Networks(*map(whole_of, self.networks))
        self.networks.decode.encoder = encoder
        return PipelineExecutor(rank)

    def hang_up(self, error: BaseException) -> None:
        """Tell the other ranks, if there are any, why this one has stopped."""
        if self.member:
            self.member.peers.hang_up(error)

    def _plan_and_check(self, spec: BackendSpec) -> tuple[BackendSpec, host.Host, Plan]:
        """The check runs before anything is allocated, so that it has the budget.

        It also measures what the backend's runtime takes. If that differs from the allowance on
        any rank, or a rank falls back to another backend, all of them plan again.
        """
        check = spec.check
        checked_sizes = None
        while True:
            machine = host.probe(gpu=spec.name == "triton")
            plan = self._make_plan(spec, machine)
            planned = _needs(spec)
            self.networks = self.model.networks(plan._sizes)
            if check and plan._sizes != checked_sizes:  # other sizes may run other binaries
                checked_sizes = plan._sizes
                spec = check(Networks(*map(whole_of, self.networks)))._replace(check=None)
                if spec.name != plan.backend:
                    check = None
                notes = dict.fromkeys(plan.notes + spec.notes)
                plan = replace(plan, notes=tuple(notes))
            changed = _needs(spec) != planned
            if not (self.member.any_says(changed) if self.member else changed):
                return spec, machine, plan

    def _make_plan(self, spec: BackendSpec, machine: host.Host) -> Plan:
        if not self.member:
            return make_plan(self.model, self.config, spec, machine)
        share = self.member.plan(spec, machine)
        self.model = share.shard.model
        self.config = share.config
        return share.plan

    @property
    def all_experts_fit(self) -> bool:
        if self.member:
            return self.member.share.all_fit
        return self.plan.slots >= self.model.experts.count

    def evicted_ms(self) -> int:
        """How long the GPU's driver has stalled this process since the load. For any thread."""
        if self._in_host_memory:
            return 0
        return max((host.evicted_ms() or 0) - self._evicted_at_start, 0)

    def check_room(self, size: int) -> None:
        """Raises if the host can no longer spare `size` bytes that have yet to be touched."""
        if self._in_host_memory:
            host.check_still_free(size)

    def guarded(self, progress: Progress) -> Progress:
        """Progress of a load, which stops if another program takes the memory that it needs."""

        def report(done: int, total: int) -> None:
            self.check_room(total - done)
            if self.member:
                self.member.peers.check()
            progress(done, total)

        return report

    def close(self) -> None:
        self._stack.close()


def _needs(spec: BackendSpec) -> tuple[object, ...]:
    """All that a check may change and a plan depends on."""
    return spec.name, dict(spec.overhead), spec.graph_bytes


def _allowed_slot_memory(config: EngineConfig, plan: Plan, machine: host.Host) -> str:
    """`auto` lets the backend move the slots to the device, so it stays only if they fit there."""
    gpu_limits = [limit.bytes for limit in machine.limits if limit.name in host.GPU_LIMITS]
    if config.slot_memory == "auto" and all(plan.total_bytes <= size for size in gpu_limits):
        return "auto"
    return plan.slot_memory
