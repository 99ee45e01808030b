"""From a path to a model in memory: validate, plan, allocate, and read the dense weights."""

from __future__ import annotations

import os
from contextlib import ExitStack
from dataclasses import replace

from dsv41_stream.config import EngineConfig
from dsv41_stream.expert_store.readers import FileReader
from dsv41_stream.expert_store.telemetry import OnRecord, Recorder
from dsv41_stream.memory import host
from dsv41_stream.memory.plan import ROW_ROOM, Plan, make_plan
from dsv41_stream.runtime.backends import choose_backend
from dsv41_stream.runtime.backends.base import Announce, Spaces
from dsv41_stream.runtime.models.registry import open_model
from dsv41_stream.runtime.weight_store import Progress, WeightStore

from . import recording


class LoadedModel:
    """Holds every file, thread and buffer of an engine, until `close`."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        config: EngineConfig,
        progress: Progress,
        on_record: OnRecord | None = None,
        announce: Announce | None = None,
    ) -> None:
        with ExitStack() as stack:
            self.model = model = open_model(path, config.draft_file, config.revision, config.tail)
            stack.callback(model.close)
            spec = choose_backend(config.backend, config.thread_count, announce)
            machine = host.probe(gpu=spec.name == "triton")
            plan = make_plan(model, config, spec, machine)
            self._lay_out(plan)
            if spec.check:  # before anything is allocated, so that the check has the budget
                spec = spec.check(self.networks)
                if spec.name == plan.backend:
                    plan = replace(plan, notes=plan.notes + spec.notes)
                else:
                    plan = make_plan(model, config, spec, host.probe(gpu=False))
                    self._lay_out(plan)
            self._in_host_memory = spec.name != "triton"

            self.recorder = Recorder(config.telemetry, on_record)
            stack.callback(self.recorder.close)
            if self.recorder.recording:
                self.recorder.begin(recording.header(model, config, spec, plan))

            self.reader = FileReader(config.io)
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
            self._stack = stack.pop_all()

    def _lay_out(self, plan: Plan) -> None:
        self.networks = self.model.networks(plan._sizes)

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
            progress(done, total)

        return report

    def close(self) -> None:
        self._stack.close()


def _allowed_slot_memory(config: EngineConfig, plan: Plan, machine: host.Host) -> str:
    """`auto` lets the backend move the slots to the device, so it stays only if they fit there."""
    gpu_limits = [limit.bytes for limit in machine.limits if limit.name in host.GPU_LIMITS]
    if config.slot_memory == "auto" and all(plan.total_bytes <= size for size in gpu_limits):
        return "auto"
    return plan.slot_memory
