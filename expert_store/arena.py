"""Where slots lie in memory, and the reads that fill them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NewType

import numpy as np
from numpy.typing import NDArray

from .files import Extent
from .memory import PAGE, Bytes, round_up
from .readers import FileReader, Read

ExpertId = NewType("ExpertId", int)  # as the router names it, within a layer
SlotId = NewType("SlotId", int)  # for GEMMs only

PerLayer = int | Sequence[int]
SlotTable = NDArray[np.int64]  # [slots, 3]: arena offsets of gate, up and down


@dataclass
class ExpertFiles:
    """For each layer, three tensors that each hold one equal part of every expert."""

    layers: Sequence[Sequence[Extent]]
    per_layer: int  # at most
    per_token: int  # at most
    counts: Sequence[int] = ()  # of each layer, where they differ

    def __post_init__(self) -> None:
        self.counts = self.counts or [self.per_layer] * len(self.layers)

    def __add__(self, later: ExpertFiles) -> ExpertFiles:
        layers, counts = [*self.layers, *later.layers], [*self.counts, *later.counts]
        return ExpertFiles(layers, max(counts), max(self.per_token, later.per_token), counts)

    @property
    def count(self) -> int:
        return sum(self.counts)

    def parts(self, layer: int, expert: ExpertId) -> list[Extent]:
        sized = [(tensor, tensor.size // self.counts[layer]) for tensor in self.layers[layer]]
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
    def of(
        cls, layer_bytes: Sequence[int], experts: PerLayer, least: int, slots: int
    ) -> SlotLayout:
        """Each class gets `least` slots and its share of the rest. Too few make a single class."""
        sizes = sorted(set(layer_bytes))
        classes = tuple(map(sizes.index, layer_bytes))
        members = np.bincount(classes, np.broadcast_to(experts, len(classes))).astype(np.int64)
        slots, base = min(slots, int(members.sum())), np.minimum(members, least)
        if slots < base.sum():
            return cls((0,) * len(classes), (sizes[-1],), (slots,))
        others = np.cumsum([0, *(members - base)])
        counts = base + np.diff(others * (slots - base.sum()) // max(others[-1], 1))
        return cls(classes, tuple(sizes), tuple(counts.tolist()))

    @classmethod
    def within(
        cls, layer_bytes: Sequence[int], experts: PerLayer, least: int, room: int
    ) -> SlotLayout:
        """As many slots as fit in `room` bytes, and never fewer than `least`."""
        fits, too_many = least, room // min(layer_bytes) + 1
        while fits + 1 < too_many:
            slots = (fits + too_many) // 2
            if cls.of(layer_bytes, experts, least, slots).bytes <= room:
                fits = slots
            else:
                too_many = slots
        return cls.of(layer_bytes, experts, least, fits)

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
        reader: FileReader,
    ) -> None:
        self._files, self._memory, self._table, self._reader = files, memory, table, reader
        sizes = np.repeat(layout.sizes, layout.counts)
        self._starts: list[int] = (np.cumsum(sizes) - sizes).tolist()

    def fill(self, layer: int, expert: ExpertId, slot: SlotId) -> list[Read]:
        reads, at = [], self._starts[slot]
        for column, part in enumerate(self._files.parts(layer, expert)):
            self._table[slot, column] = at + part.lead
            start, at = at, at + part.room
            reads.append(self._reader.submit(part, self._memory[start:at]))
        return reads
