"""Where slots lie in memory, and the reads that fill them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NewType

import numpy as np
from numpy.typing import NDArray

from .files import Extent
from .memory import PAGE, Bytes, round_up
from .readers import Reader

ExpertId = NewType("ExpertId", int)  # as the router names it, within a layer
SlotId = NewType("SlotId", int)  # for GEMMs only

SlotTable = NDArray[np.int64]  # [slots, 3]: arena offsets of gate, up and down


@dataclass(frozen=True)
class ExpertFiles:
    """For each layer, three tensors that each hold one equal part of every expert."""

    layers: Sequence[Sequence[Extent]]
    per_layer: int
    per_token: int

    @property
    def count(self) -> int:
        return len(self.layers) * self.per_layer

    def parts(self, layer: int, expert: ExpertId) -> list[Extent]:
        sized = [(tensor, tensor.size // self.per_layer) for tensor in self.layers[layer]]
        return [tensor.part(expert * size, size) for tensor, size in sized]

    def slot_bytes(self, layer: int) -> int:
        """Room for any expert of the layer, wherever in a page its parts begin."""
        total = 0
        for part in self.parts(layer, ExpertId(0)):
            step = math.gcd(part.size, PAGE)
            total += round_up(part.offset % step + PAGE - step + part.size, PAGE)
        return total


@dataclass(frozen=True)
class SlotLayout:
    """Slots in size classes, so that layers with small experts do not pay for large ones."""

    class_of_layer: tuple[int, ...]
    sizes: tuple[int, ...]
    counts: tuple[int, ...]

    @classmethod
    def of(cls, layer_bytes: Sequence[int], per_layer: int, least: int, slots: int) -> SlotLayout:
        """`slots` shared out by layer; one class if that left a class under `least` slots."""
        slots = min(slots, len(layer_bytes) * per_layer)
        sizes = sorted(set(layer_bytes))
        layers = np.cumsum([0] + [layer_bytes.count(size) for size in sizes])
        counts = np.diff(layers * slots // len(layer_bytes))
        if counts.min() < least:
            return cls((0,) * len(layer_bytes), (sizes[-1],), (slots,))
        return cls(tuple(map(sizes.index, layer_bytes)), tuple(sizes), tuple(counts.tolist()))

    @classmethod
    def within(
        cls, layer_bytes: Sequence[int], per_layer: int, least: int, room: int
    ) -> SlotLayout:
        """The most slots that fit in `room` bytes, and never fewer than `least`."""
        slots = min(room * len(layer_bytes) // sum(layer_bytes) + 1, len(layer_bytes) * per_layer)
        while slots > least and cls.of(layer_bytes, per_layer, least, slots).bytes > room:
            slots -= 1
        return cls.of(layer_bytes, per_layer, least, max(slots, least))

    @property
    def slots(self) -> int:
        return sum(self.counts)

    @property
    def bytes(self) -> int:
        return sum(size * count for size, count in zip(self.sizes, self.counts, strict=True))


class SlotArena:
    def __init__(
        self,
        files: ExpertFiles,
        layout: SlotLayout,
        memory: Bytes,
        table: SlotTable,
        reader: Reader,
    ) -> None:
        self._files, self._memory, self._table, self._reader = files, memory, table, reader
        sizes = np.repeat(layout.sizes, layout.counts)
        self._starts: list[int] = (np.cumsum(sizes) - sizes).tolist()

    def fill(self, layer: int, expert: ExpertId, slot: SlotId) -> list[Future[None]]:
        reads, at = [], self._starts[slot]
        for column, part in enumerate(self._files.parts(layer, expert)):
            self._table[slot, column] = at + part.lead
            reads.append(self._reader.submit(part, self._memory[at : at + part.room]))
            at += part.room
        return reads
