"""What layers read and write, found by looking at the operations of a forward pass."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.graph.views import Space, View
from dsv41_stream.runtime.graph.wave import Tile
from dsv41_stream.runtime.models.base import Model, Network, Sizes, Steps

# An operation writes its first view. These do so without reading it; the rest work in place.
_OVERWRITING = (
    ops.Matmul,
    ops.Norm,
    ops.ReadStreams,
    ops.WriteCache,
    ops.CompressGroup,
    ops.IndexScores,
    ops.TopGroups,
    ops.TopBlocks,
    ops.Route,
    ops.Ffn,
    ops.RoutedFfn,
)


class Cut(NamedTuple):
    """What is written before a layer, and read in it or later."""

    layer: int
    buffers: tuple[str, ...] = ()  # of the workspace, by their names in the network
    mirrors: tuple[int, ...] = ()  # append-only caches, by their place in `network.caches`


Place = str | int  # a buffer's name, or a cache's place


class Dataflow:
    """It looks at a tiny network: who reads what does not depend on the sizes."""

    def __init__(self, model: Model, kv: str) -> None:
        self.model = model
        network = model.network(Sizes(kv, context_length=64, wave=2))
        self.tails = network.tails()
        self.num_layers = len(self.tails)
        self._places: dict[View, Place] = {}
        for name, view in vars(network).items():
            if isinstance(view, View) and view.rows and view.space is Space.WORK:
                self._places[view] = name
        for number, cache in enumerate(network.caches):
            self._places[cache.view] = number
        wave = network.whole_wave(2)
        if model.takes_images:
            wave = wave._replace(images=(Tile(1, 1),))  # they have a router bias of their own
        self._steps = [
            list(_flattened(network.forward(wave, range(layer, layer + 1))))
            for layer in range(self.num_layers)
        ]
        self._place_of = functools.cache(self._find_place)
        self.cut = functools.cache(self._cut_before)
        self.caches_of = functools.cache(self._caches_of)

    def _steps_of(self, layers: Iterable[int]) -> Iterator[Any]:
        for layer in layers:
            yield from self._steps[layer]

    def _views(self, layers: Iterable[int], space: Space) -> set[View]:
        views = (view for step in self._steps_of(layers) for view in _views_in(step))
        return {view for view in views if view.space is space}

    def weights_of(self, layers: Iterable[int]) -> list[int]:
        """The offsets of their dense tensors, in ascending order."""
        return sorted({view.offset for view in self._views(layers, Space.DENSE)})

    def weight_bytes(self, layers: Iterable[int]) -> int:
        return sum(view.rows * view.stride for view in self._views(layers, Space.DENSE))

    def tables_of(self, layers: Iterable[int]) -> list[int]:
        steps = self._steps_of(layers)
        return sorted({step.table for step in steps if isinstance(step, ops.NeedRows)})

    def _caches_of(self, layers: range) -> set[int]:
        places = map(self._place_of, self._views(layers, Space.STATE))
        return {place for place in places if isinstance(place, int)}

    def _find_place(self, view: View) -> Place | None:
        for whole, place in self._places.items():
            within = 0 <= view.offset - whole.offset < whole.rows * whole.stride
            if within and view.space is whole.space:
                return place
        return None

    def _cut_before(self, layer: int) -> Cut:
        written: set[Place | None] = set()
        # Before layer 0 there is only the embedding, which lies in buffers that layer 0 updates.
        for step in self._steps_of(range(max(layer, 1))):
            written.update(map(self._place_of, _accesses(step)[1]))
        crossing: set[Place | None] = set()
        for step in self._steps_of(range(layer, self.num_layers)):
            reads, writes = _accesses(step)
            crossing.update(written.intersection(map(self._place_of, reads)))
            written.difference_update(map(self._place_of, writes))
        buffers = sorted(place for place in crossing if isinstance(place, str))
        mirrors = sorted(place for place in crossing if isinstance(place, int))
        return Cut(layer, tuple(buffers), tuple(mirrors))

    def id_limits(self, network: Network, cut: Cut) -> dict[str, int]:
        """A bound for each buffer of ids that crosses: the rows or blocks that they index."""
        limits: dict[str, int] = {}
        for step in self._steps_of(range(cut.layer, self.num_layers)):
            if isinstance(step, ops.Attend) and step.selected.rows:
                name = self._place_of(step.selected)
                cache = self._place_of(step.extra)
                block = 1
            elif isinstance(step, ops.IndexScores) and step.candidates.rows:
                name = self._place_of(step.candidates)
                cache = self._place_of(step.keys)
                block = step.block
            else:
                continue
            if name in cut.buffers and isinstance(cache, int):
                limits.setdefault(str(name), math.ceil(network.caches[cache].view.rows / block))
        return limits


def _flattened(steps: Steps) -> Iterator[Any]:
    for step in steps:
        if isinstance(step, ops.NeedExperts):
            yield from step.ffns
        else:
            yield step


def _views_in(fields: Iterable[object]) -> list[View]:
    return [field for field in fields if isinstance(field, View) and field.rows]


def _accesses(step: Any) -> tuple[list[View], list[View]]:
    """The views that a step reads, and those that it writes."""
    if isinstance(step, ops.NeedRows):
        return [], [step.out]
    if isinstance(step, ops.HostOp):
        return _views_in(step), []
    if isinstance(step, ops.Route):
        return _views_in(step[2:]), [step.experts, step.weights]
    written = [step.out, step.mixing] if isinstance(step, ops.ReadStreams) else [step[0]]
    return _views_in(step[1:] if isinstance(step, _OVERWRITING) else step), written
