"""One rank's part of a model.

Forward passes keep the whole model's addresses. The rank packs what it holds, and a
`MappedBackend` translates between the two, as virtual memory would.
"""

from __future__ import annotations

import bisect
import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from numpy.typing import NDArray

from dsv41_stream.common.types import Bytes
from dsv41_stream.expert_store.arena import ExpertFiles, ExpertId
from dsv41_stream.expert_store.files import Extent
from dsv41_stream.runtime.backends.base import Backend, Program
from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.graph.views import Layout, Space, View
from dsv41_stream.runtime.graph.wave import Wave
from dsv41_stream.runtime.models.base import Model, Network, Sizes, Steps

from .crossing import link_bytes, max_payload, row_bytes
from .cuts import Stages, stages_of
from .dataflow import Dataflow

Moves = Sequence[tuple[int, int, int]]  # start, end and new start, in ascending order


class MappedBackend:
    """A backend that is given the whole model's views. One that the rank lacks is a fault."""

    def __init__(self, backend: Backend, dense: Moves, state: Moves = ()) -> None:
        self._backend = backend
        self._moves = {Space.DENSE: dense, Space.STATE: state}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def _mapped(self, view: View) -> View:
        moves = self._moves.get(view.space)
        if moves is None:
            return view
        start, end, new_start = moves[bisect.bisect_left(moves, (view.offset + 1,)) - 1]
        assert start <= view.offset < end, f"this rank does not hold {view}"
        return view._replace(offset=view.offset - start + new_start)

    def _mapped_op(self, op: ops.Op) -> ops.Op:
        fields: list[Any] = [self._mapped(each) if isinstance(each, View) else each for each in op]
        return type(op)(*fields)

    def compile(self, steps: Sequence[ops.Op], *, decoding: bool) -> Program:
        return self._backend.compile([self._mapped_op(op) for op in steps], decoding=decoding)

    def read(self, view: View) -> Bytes:
        return self._backend.read(self._mapped(view))

    def start_read(self, view: View) -> Callable[[], Bytes]:
        return self._backend.start_read(self._mapped(view))

    def write(self, view: View, rows: NDArray[Any]) -> None:
        self._backend.write(self._mapped(view), rows)


@dataclass
class _OwnExperts(ExpertFiles):
    """Layers keep their numbers, for telemetry. Those of other ranks count no experts."""

    whole: ExpertFiles | None = None

    def parts(self, layer: int, expert: ExpertId) -> list[Extent]:
        assert self.whole
        return self.whole.parts(layer, expert)


class Shard:
    """`model` is what the rank plans for and loads. `stage_model` is what a stage runs."""

    def __init__(self, flow: Dataflow, stages: Stages, rank: int) -> None:
        self.flow = flow
        self.whole = whole = flow.model
        self.stages = stages
        self.rank = rank
        self.num_ranks = (len(stages) + 1) // 2
        self.own_stages = stages_of(rank, self.num_ranks)
        self.layers = [layer for stage in self.own_stages for layer in stages[stage]]
        self.tables = flow.tables_of(self.layers)

        self.model = model = copy.copy(whole)
        model.weights, self.dense_moves = whole.weights.subset(self._holds_tensor())
        model.experts = self._own_experts()
        model.engrams = [whole.engrams[table] for table in self.tables]
        model.network = self._rank_network  # type: ignore[method-assign]
        if rank and whole.encoder:  # in a plan on paper, every rank starts from rank 0's model
            model.encoder = None

    def _holds_tensor(self) -> Callable[[int, int], bool]:
        """Rank 0 also has what no layer reads: the embedding, the draft and the image encoder."""
        own = self.flow.weights_of(self.layers)
        anyones = self.flow.weights_of(range(self.flow.num_layers))

        def any_within(offsets: list[int], start: int, end: int) -> bool:
            return bisect.bisect_left(offsets, start) < bisect.bisect_left(offsets, end)

        def holds(start: int, end: int) -> bool:
            spare = self.rank == 0 and not any_within(anyones, start, end)
            return spare or any_within(own, start, end)

        return holds

    def _own_experts(self) -> ExpertFiles:
        files = self.whole.experts
        held = set(self.layers)
        if self.rank == 0:
            held.update(range(self.flow.num_layers, len(files.layers)))  # the draft's
        counts = [count if layer in held else 0 for layer, count in enumerate(files.counts)]
        return _OwnExperts(files.layers, files.per_layer, files.per_token, counts, whole=files)

    def caches_of(self, stage: int) -> list[int]:
        """Its layers' caches and the mirrors that pass through, as places among the model's."""
        layers = self.stages[stage]
        mirrors = [*self.flow.cut(layers.start).mirrors, *self.flow.cut(layers.stop).mirrors]
        return sorted({*self.flow.caches_of(layers), *mirrors})

    def lay_out_state(self, whole: Network) -> tuple[Layout, dict[int, Moves]]:
        """Each stage has mirrors of its own, because one may be several steps ahead of another."""
        layout = Layout(Space.STATE)
        moves: dict[int, Moves] = {}
        for stage in self.own_stages:
            listed = []
            for number in self.caches_of(stage):
                view = whole.caches[number].view
                packed = layout.add(view.rows, view.cols, view.dtype, "attention cache")
                listed.append((view.offset, view.offset + view.rows * view.stride, packed.offset))
            moves[stage] = sorted(listed)
        return layout, moves

    def _part_of_network(
        self, model: Model, stages: Sequence[int], sizes: Sizes, beside: Network | None
    ) -> Network:
        whole = self.whole.network(sizes, beside and whole_of(beside))
        part = copy.copy(whole)
        vars(part)["whole"] = whole
        part.model = model
        part.caches = [whole.caches[cache] for stage in stages for cache in self.caches_of(stage)]
        return part

    def _rank_network(self, sizes: Sizes, beside: Network | None = None) -> Network:
        network = self._part_of_network(self.model, self.own_stages, sizes, beside)
        whole = whole_of(network)
        network.state, _ = self.lay_out_state(whole)
        network.host_parts = {"link": link_bytes(whole, self.max_payload(whole), self.num_ranks)}
        return network

    def max_payload(self, whole: Network) -> int:
        return max_payload(whole, [self.flow.cut(layers.start) for layers in self.stages[1:]])

    def bytes_sent(self, sizes: Sizes) -> int:
        """By this rank, for each row of a decode step. A mirror counts its mean."""
        whole = self.whole.network(sizes)
        exits = [self.stages[stage].stop for stage in self.own_stages]
        if self.rank == 0:
            exits.pop()  # its last stage ends in logits
        cuts = list(map(self.flow.cut, exits))
        mirrors = [whole.caches[number].view for cut in cuts for number in cut.mirrors]
        buffers = sum(row_bytes(whole, cut)[0] for cut in cuts)
        return buffers + sum(view.stride // view.ratio for view in mirrors)

    def stage_model(self, stage: int) -> Model:
        model = copy.copy(self.model)
        model.engrams = [self.whole.engrams[t] for t in self.flow.tables_of(self.stages[stage])]
        model.network = partial(self._stage_network, model, stage)  # type: ignore[method-assign]
        return model

    def _stage_network(
        self, model: Model, stage: int, sizes: Sizes, beside: Network | None = None
    ) -> Network:
        network = self._part_of_network(model, [stage], sizes, beside)
        own_layers = self.stages[stage]
        tables = self.flow.tables_of(own_layers)

        def forward(wave: Wave, layers: range | None = None) -> Steps:
            if not own_layers:  # the stage only embeds, or passes rows on
                return
            for step in whole_of(network).forward(wave, own_layers):
                if isinstance(step, ops.NeedRows):
                    step = step._replace(table=tables.index(step.table))
                yield step

        network.forward = forward  # type: ignore[method-assign]
        return network


def whole_of(network: Network) -> Network:
    """The whole model's network, given a rank's or a stage's part of it."""
    whole: Network = vars(network).get("whole", network)
    return whole
