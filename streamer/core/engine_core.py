"""An open engine's parts, which all of its contexts share."""

from __future__ import annotations

import itertools
import os
from contextlib import ExitStack
from functools import cached_property

from dsv41_stream.config import EngineConfig
from dsv41_stream.expert_store.readers import FileReader
from dsv41_stream.expert_store.telemetry import OnRecord, Recorder
from dsv41_stream.kv_cache.serialization import fingerprint
from dsv41_stream.memory import host
from dsv41_stream.memory.plan import ROW_ROOM, make_plan
from dsv41_stream.runtime.backends import choose_backend
from dsv41_stream.runtime.backends.base import Announce, Spaces
from dsv41_stream.runtime.model_runner import ModelRunner
from dsv41_stream.runtime.models.registry import open_model
from dsv41_stream.runtime.network import Sizes
from dsv41_stream.runtime.weight_store import Progress, WeightStore
from dsv41_stream.speculative.controller import Proposer
from dsv41_stream.tokenizer import end_tokens

from . import recording
from .turns import Turns
from .warm_start import WarmStart


class EngineCore:
    def __init__(
        self,
        path: str | os.PathLike[str],
        options: EngineConfig,
        progress: Progress,
        on_record: OnRecord | None = None,
        announce: Announce | None = None,
    ) -> None:
        self.turns, self.closed = Turns(), False
        self.context_numbers = itertools.count()
        with ExitStack() as stack:
            self.model = model = open_model(path, options.draft_file)
            stack.callback(model.close)
            self.end_tokens = end_tokens(model)
            spec = choose_backend(options.backend, options.thread_count, announce)
            self.plan = plan = make_plan(
                model, options, spec, host.probe(gpu=spec.name == "triton")
            )
            self._in_host_memory = spec.name != "triton"
            self.network = model.network(Sizes(plan.kv, plan.context_length, plan.wave))
            self.recorder = Recorder(options.telemetry, on_record)
            stack.callback(self.recorder.close)
            if self.recorder.recording:
                self.recorder.begin(recording.header(model, options, spec, plan))
            self.reader = FileReader(options.io)
            work, state, dense = self.network.work, self.network.state, model.weights.dense_bytes
            spaces = Spaces(work.size, dense, state.size, plan._layout, model.experts)
            if not self._in_host_memory and spec.device_bytes is None:
                host.check_still_free(dense + plan._layout.bytes)  # an APU pins it all at once
            self.backend = spec.open(spaces, self.reader)
            stack.callback(self.backend.close)
            stack.callback(self.reader.close)  # first: reads write to the backend's memory
            self.store = WeightStore(
                model,
                self.backend,
                self.reader,
                plan._layout,
                options.policy,
                ROW_ROOM,
                self.recorder.note,
            )
            self.runner = ModelRunner(self.network, self.backend, self.store, self.recorder)
            self.drafting = Proposer(self.runner) if options.draft is not None else None
            self.store.load_dense(self.guarded(progress))
            if self._in_host_memory:
                self.reader.watch(plan._layout.bytes, host.check_still_free)
            self._warm: WarmStart | None = None
            if options.warm_start:
                self._warm = WarmStart(
                    model.experts, self.store.experts, self.turns, self._check_room
                )
                stack.callback(self._warm.remember)
            self._stack = stack.pop_all()

    def _check_room(self, size: int) -> None:
        if self._in_host_memory:
            host.check_still_free(size)

    def guarded(self, progress: Progress) -> Progress:
        """Progress of a load, which stops if another program takes the memory that it needs."""

        def report(done: int, total: int) -> None:
            self._check_room(total - done)
            progress(done, total)

        return report

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.model)

    def close(self) -> None:
        """Drops every part, so that a caller who keeps the engine keeps none of its memory."""
        was_closed, self.closed = self.closed, True
        if not was_closed:
            if self._warm:
                self._warm.stop()
            with self.turns.take():
                self._stack.close()
                self._warm = None
                del self.runner, self.store, self.backend, self.network, self.model, self.drafting
