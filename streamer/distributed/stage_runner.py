"""A `ModelRunner` for some of the layers: rows come in from one cut, and go out at the next."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from dsv41_stream.common.types import Bytes, Floats
from dsv41_stream.expert_store.telemetry import Recorder, StepRecord
from dsv41_stream.kv_cache.cache import KVCache
from dsv41_stream.runtime.backends.base import Backend, BoundSegment
from dsv41_stream.runtime.graph.batch import Phase
from dsv41_stream.runtime.graph.views import DType, View
from dsv41_stream.runtime.models.base import Network, Sizes
from dsv41_stream.runtime.runner.decode_loop import DecodeLoop
from dsv41_stream.runtime.runner.model_runner import ModelRunner, Pauses, Step
from dsv41_stream.runtime.runner.stages import Stage
from dsv41_stream.runtime.weights.store import WeightStore

from .crossing import buffer_spans, mirror_spans, size_of, split_by
from .dataflow import Cut
from .messages import NO_PAYLOAD, require
from .shard import MappedBackend, Shard, whole_of


@dataclass
class StageStep(Step):
    """`payload` is what came in, and after the run what goes out."""

    payload: Bytes = field(default_factory=lambda: NO_PAYLOAD)
    caches: Mapping[int, KVCache] = field(default_factory=dict)  # by kv_id
    network: Network | None = None  # whose workspace it runs in


class _StageRecorder:
    """Keeps back a stage's steps: the rank records one for all of its stages, at the commit."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._recorder, name)

    def step(self, record: StepRecord) -> None:
        if record.phase == Phase.DRAFT:
            self._recorder.step(record)


class StageRunner(ModelRunner):
    def __init__(
        self,
        shard: Shard,
        stage: int,
        sizes: Sizes,
        backend: Backend,
        store: WeightStore,
        recorder: Recorder,
    ) -> None:
        networks = shard.stage_model(stage).networks(sizes)
        whole = whole_of(networks.prefill)
        layers = shard.stages[stage]
        is_last = stage == len(shard.stages) - 1
        self._entry = shard.flow.cut(layers.start) if stage else None
        self._exit = None if is_last else shard.flow.cut(layers.stop)
        self._id_limits = shard.flow.id_limits(whole, self._entry) if self._entry else {}

        _, state_moves = shard.lay_out_state(whole)
        mapped = MappedBackend(backend, shard.dense_moves, state_moves[stage])
        own_store = copy.copy(store)
        own_store.rows = [store.rows[shard.tables.index(t)] for t in shard.flow.tables_of(layers)]
        if stage == 0 or (is_last and getattr(networks.decode, "block", None)):
            own_store.rows += store.rows[len(shard.tables) :]  # the embedding's, if it is streamed
        super().__init__(
            networks, cast(Backend, mapped), own_store, cast(Recorder, _StageRecorder(recorder))
        )

    def _embed(self, step: Step, tokens: Sequence[int]) -> Floats:
        if self._entry and isinstance(step, StageStep):  # what came in is written over these
            return np.zeros((len(tokens), self._model.width), np.float32)
        return super()._embed(step, tokens)

    def write_inputs(self, step: Step, network: Network) -> None:
        super().write_inputs(step, network)
        if not isinstance(step, StageStep):  # the draft's own pass
            return
        step.network = network
        if not self._entry:
            return
        spans = self._spans(step, self._entry)
        views = [view for _, view in spans]
        require(len(step.payload) == size_of(views), "sizes")
        for (owner, view), rows in zip(spans, split_by(step.payload, views), strict=True):
            if isinstance(owner, str) and view.dtype is DType.I32:
                ids = rows.view(np.int32)
                require(ids.min() >= -1 and ids.max() < self._id_limits[owner], f"ids of {owner}")
            self._bind_owner(step, owner)
            self.backend.write(view, rows)
        step.payload = NO_PAYLOAD
        self.backend.bind(step.bound)

    def run_stages(self, step: Step, stages: Iterable[Stage | DecodeLoop]) -> Pauses:
        yield from super().run_stages(step, stages)
        if not (self._exit and isinstance(step, StageStep)):
            return
        spans = self._spans(step, self._exit)
        views = [view for _, view in spans]
        step.payload = np.empty(size_of(views), np.uint8)
        for (owner, view), rows in zip(spans, split_by(step.payload, views), strict=True):
            self._bind_owner(step, owner)
            rows[...] = self.backend.read(view)

    def _spans(self, step: StageStep, cut: Cut) -> list[tuple[str | int, View]]:
        """What crosses, each with its buffer's name or its context's `kv_id`."""
        assert step.network
        whole = whole_of(step.network)
        wave = self.wave_of(step.batch)
        return [*buffer_spans(whole, cut, wave), *mirror_spans(whole, cut, step.batch)]

    def _bind_owner(self, step: StageStep, owner: str | int) -> None:
        if isinstance(owner, int):
            self.backend.bind([BoundSegment(step.caches[owner].memory)])
