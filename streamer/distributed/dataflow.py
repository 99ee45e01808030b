"""What layers read and write, found by looking at the operations of a forward pass."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.graph.views import Space, View
from dsv41_stream.runtime.graph.wave import Tile
from dsv41_stream.runtime.models.base import Model, Sizes, Steps

from .boundary import Boundary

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


Place = str | int  # a buffer's name, or a cache's index


class Dataflow:
    """Which weights, tables and buffers each layer uses.

    It traces a tiny network, since that does not depend on the sizes.
    """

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
            wave = wave._replace(images=(Tile(1, 1),))  # an image has its own router bias
        self._steps = [
            list(_flattened(network.forward(wave, range(layer, layer + 1))))
            for layer in range(self.num_layers)
        ]
        self._place_of = functools.cache(self._find_place)
        self.boundary = functools.cache(self._boundary_before)
        self.caches_of = functools.cache(self._caches_of)

    def _steps_of(self, layers: Iterable[int]) -> Iterator[Any]:
        for layer in layers:
            yield from self._steps[layer]

    def _views(self, layers: Iterable[int], space: Space) -> set[View]:
        views = (view for step in self._steps_of(layers) for view in _views_in(step))
        return {view for view in views if view.space is space}

    def weights_of(self, layers: Iterable[int]) -> list[int]:
        """The offsets of these layers' dense tensors, in ascending order."""
        return sorted({view.offset for view in self._views(layers, Space.DENSE)})

    def weight_bytes(self, layers: Iterable[int]) -> int:
        return sum(view.rows * view.stride for view in self._views(layers, Space.DENSE))

    def tables_of(self, layers: Iterable[int]) -> list[int]:
        """The indexes of the Engram tables that they read."""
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

    def _boundary_before(self, layer: int) -> Boundary:
        written: set[Place | None] = set()
        # Before layer 0 there is only the embedding, which lies in buffers that layer 0 updates.
        for step in self._steps_of(range(max(layer, 1))):
            written.update(map(self._place_of, _accesses(step)[1]))
        live: set[Place | None] = set()
        for step in self._steps_of(range(layer, self.num_layers)):
            reads, writes = _accesses(step)
            live.update(written.intersection(map(self._place_of, reads)))
            written.difference_update(map(self._place_of, writes))
        buffers = sorted(place for place in live if isinstance(place, str))
        caches = sorted(place for place in live if isinstance(place, int))
        return Boundary(layer, tuple(buffers), tuple(caches), self._id_buffers(layer))

    def _id_buffers(self, layer: int) -> dict[str, tuple[int, int]]:
        """`Boundary.indexed`, from each buffer's first use in `layer` or later."""
        indexed: dict[str, tuple[int, int]] = {}
        for step in self._steps_of(range(layer, self.num_layers)):
            if isinstance(step, ops.Attend) and step.selected.rows:
                ids, cache, block = step.selected, step.extra, 1
            elif isinstance(step, ops.IndexScores) and step.candidates.rows:
                ids, cache, block = step.candidates, step.keys, step.block
            else:
                continue
            if isinstance(index := self._place_of(cache), int):
                indexed.setdefault(str(self._place_of(ids)), (index, block))
        return indexed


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
