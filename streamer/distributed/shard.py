"""One rank's part of a model.

The forward pass keeps the whole model's addresses. A rank packs the tensors and KV caches that it
holds, and a `MappedBackend` translates between the two, as virtual memory would.
"""

from __future__ import annotations

import bisect
import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from numpy.typing import NDArray

from dsv41_stream.common.types import Bytes
from dsv41_stream.expert_store.arena import ExpertFiles, ExpertId
from dsv41_stream.expert_store.files import Extent
from dsv41_stream.kv_cache.cache import COPY_BYTES
from dsv41_stream.kv_cache.checkpoints import MAX_CHECKPOINTS, checkpoint_bytes
from dsv41_stream.runtime.backends.base import Backend, Program
from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.graph.batch import MAX_DECODE_ROWS
from dsv41_stream.runtime.graph.views import Layout, Space, View
from dsv41_stream.runtime.models.base import Model, Network, Networks, Sizes

from .boundary import Boundary
from .dataflow import Dataflow
from .partition import Stages, stages_of

AddressMap = Sequence[tuple[int, int, int]]  # start, end and new start, in ascending order


class Shard(Model):
    """What one rank plans for and loads: the weights, experts and tables of its stages' layers.

    Rank 0 also has what no layer reads: the embedding, the draft and the image encoder.
    """

    def __init__(self, flow: Dataflow, stages: Stages, rank: int) -> None:
        self.whole = whole = flow.model
        vars(self).update(vars(whole))
        self.architecture = whole.architecture
        self.flow = flow
        self.stages = stages
        self.rank = rank
        self.num_ranks = (len(stages) + 1) // 2
        self.own_stages = stages_of(rank, self.num_ranks)
        self.own_layers = [layer for stage in self.own_stages for layer in stages[stage]]

        self.weights, self._dense_map = whole.weights.subset(self._holds_tensor())
        self.experts = self._own_experts()
        self.engrams = [whole.engrams[table] for table in flow.tables_of(self.own_layers)]
        if rank:
            self.encoder = None

    def network(self, sizes: Sizes, beside: Network | None = None) -> Network:
        return self.whole.network(sizes, beside)

    def networks(self, sizes: Sizes) -> Networks:
        """For the memory plan: the whole model's workspaces, with only this rank's KV caches."""
        whole = super().networks(sizes)
        state, _ = self._lay_out_state(whole.prefill)
        parts = Networks(*(self.with_caches_of(self.own_stages, each) for each in whole))
        for network in parts:
            network.state = state
            network.host_parts = {**network.host_parts, "link": self._link_bytes(whole.prefill)}
        return parts

    def boundaries(self, stage: int) -> tuple[Boundary | None, Boundary | None]:
        """What a stage receives and sends. The first starts from tokens, the last gives logits."""
        layers = self.stages[stage]
        received = self.flow.boundary(layers.start) if stage else None
        return received, self.flow.boundary(layers.stop) if stage < len(self.stages) - 1 else None

    def with_caches_of(self, stages: Iterable[int], whole: Network) -> Network:
        """Return a copy of `whole` that lists only the KV caches of these stages."""
        part = copy.copy(whole)
        part.caches = [whole.caches[index] for stage in stages for index in self._caches_of(stage)]
        return part

    def mapped(self, backend: Backend, stage: int, whole: Network) -> Backend:
        """Return `backend` as a stage uses it, with the whole model's addresses."""
        _, state_maps = self._lay_out_state(whole)
        return cast(Backend, MappedBackend(backend, self._dense_map, state_maps[stage]))

    def max_payload(self, whole: Network) -> int:
        """The size of the largest message: a wave's activations, or a piece of a saved context."""
        boundaries = [self.flow.boundary(layers.start) for layers in self.stages[1:]]
        row_bytes = max(sum(boundary.row_bytes(whole)) for boundary in boundaries)
        wave_bytes = max(whole.sizes.wave, MAX_DECODE_ROWS) * row_bytes
        widest_row = max(cache.view.stride for cache in whole.caches)
        return max(wave_bytes, checkpoint_bytes(whole), COPY_BYTES, widest_row)

    def bytes_sent_per_token(self, sizes: Sizes) -> int:
        """What this rank sends for each decoded token, on average."""
        whole = self.network(sizes)
        total = 0
        for _, sent in map(self.boundaries, self.own_stages):
            if sent:
                shared = [whole.caches[index].view for index in sent.shared_caches]
                total += sent.row_bytes(whole)[0] + sum(v.stride // v.ratio for v in shared)
        return total

    def describe_layers(self) -> str:
        """Return text such as "0-9 and 30-39"."""
        ranges = [self.stages[stage] for stage in self.own_stages if self.stages[stage]]
        return " and ".join(f"{r[0]}-{r[-1]}" if len(r) > 1 else str(r[0]) for r in ranges)

    def _holds_tensor(self) -> Callable[[int, int], bool]:
        own = self.flow.weights_of(self.own_layers)
        of_any_layer = self.flow.weights_of(range(self.flow.num_layers))

        def any_within(offsets: list[int], start: int, end: int) -> bool:
            return bisect.bisect_left(offsets, start) < bisect.bisect_left(offsets, end)

        def holds(start: int, end: int) -> bool:
            is_rank_0s = self.rank == 0 and not any_within(of_any_layer, start, end)
            return is_rank_0s or any_within(own, start, end)

        return holds

    def _own_experts(self) -> ExpertFiles:
        files = self.whole.experts
        held = set(self.own_layers)
        if self.rank == 0:
            held.update(range(self.flow.num_layers, len(files.layers)))  # the draft's
        counts = [count if layer in held else 0 for layer, count in enumerate(files.counts)]
        return _OwnExperts(files.layers, files.per_layer, files.per_token, counts, whole=files)

    def _caches_of(self, stage: int) -> list[int]:
        """The indexes of its layers' KV caches, and of the shared ones that pass through it."""
        layers = self.stages[stage]
        received = self.flow.boundary(layers.start).shared_caches
        sent = self.flow.boundary(layers.stop).shared_caches
        return sorted({*self.flow.caches_of(layers), *received, *sent})

    def _lay_out_state(self, whole: Network) -> tuple[Layout, dict[int, AddressMap]]:
        """Each stage has its own copy of a shared cache, as one may be steps ahead of another."""
        layout = Layout(Space.STATE)
        maps: dict[int, AddressMap] = {}
        for stage in self.own_stages:
            moved = []
            for index in self._caches_of(stage):
                view = whole.caches[index].view
                packed = layout.add(
                    view.rows, view.cols, view.dtype, "attention cache", view.stride
                )
                moved.append((view.offset, view.offset + view.rows * view.stride, packed.offset))
            maps[stage] = sorted(moved)
        return layout, maps

    def _link_bytes(self, whole: Network) -> int:
        """The most that messages hold on a rank at once.

        As many waves as ranks are in flight, and one more is being sent. A save gathers a context's
        checkpoints on rank 0. Each of two links has a frame coming in and one going out.
        """
        saving = (MAX_CHECKPOINTS + 2) * checkpoint_bytes(whole)
        return (self.num_ranks + 1) * self.max_payload(whole) + saving + 4 * COPY_BYTES


class MappedBackend:
    """Wraps a backend, and translates the addresses of dense weights and KV caches."""

    def __init__(self, backend: Backend, dense: AddressMap, state: AddressMap) -> None:
        self._backend = backend
        self._maps = {Space.DENSE: dense, Space.STATE: state}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def _mapped(self, view: View) -> View:
        ranges = self._maps.get(view.space)
        if ranges is None:
            return view
        start, end, new_start = ranges[bisect.bisect_left(ranges, (view.offset + 1,)) - 1]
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
