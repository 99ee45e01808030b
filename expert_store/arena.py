"""Where slots lie in memory, and the reads that fill them."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NewType

import numpy as np
from numpy.typing import NDArray

from dsv41_stream.common.types import Bytes

from .files import Extent
from .memory import PAGE, round_up
from .read_pool import Read
from .readers import FileReader

ExpertId = NewType("ExpertId", int)  # as the router names it, within a layer
SlotId = NewType("SlotId", int)  # for GEMMs only

PerLayer = int | Sequence[int]
SlotTable = NDArray[np.int64]  # [slots, 3]: arena offsets of gate, up and down

SWEEP_SLOTS = 12  # a long prefill's experts pass through this many slots


@dataclass
class ExpertFiles:
    """Where the experts are on disk: for each layer, its gate, up and down tensors.

    Each tensor holds one equal part of every expert of the layer.
    """

    layers: Sequence[Sequence[Extent]]
    per_layer: int  # at most
    per_token: int  # at most
    counts: Sequence[int] = ()  # of each layer, where they differ

    def __post_init__(self) -> None:
        self.counts = self.counts or [self.per_layer] * len(self.layers)

    def __add__(self, later: ExpertFiles) -> ExpertFiles:
        layers = [*self.layers, *later.layers]
        counts = [*self.counts, *later.counts]
        return ExpertFiles(layers, max(counts), max(self.per_token, later.per_token), counts)

    @property
    def count(self) -> int:
        return sum(self.counts)

    def parts(self, layer: int, expert: ExpertId) -> list[Extent]:
        """An expert's gate, up and down matrices."""
        count = self.counts[layer]
        parts = []
        for file, offset, tensor_size in self.layers[layer]:
            size = tensor_size // count
            parts.append(Extent(file, offset + expert * size, size))
        return parts

    def slot_bytes(self, layer: int) -> int:
        """Room for any expert of the layer, wherever in a page its parts begin."""
        total = 0
        for part in self.parts(layer, ExpertId(0)):
            step = math.gcd(part.size, PAGE)
            longest_lead = part.offset % step + PAGE - step
            total += round_up(longest_lead + part.size, PAGE)
        return total


@dataclass(frozen=True)
class SlotLayout:
    """Slots in size classes, so that layers with small experts do not pay for large ones.

    The classes lie end to end in the arena. A prefill borrows its workspace from the first.
    That class also has spare slots, numbered last, which lie over the end of a draft's class.
    `ExpertCache.share` decides which of the two may use that memory.
    """

    class_of_layer: tuple[int, ...]
    sizes: tuple[int, ...]  # of a slot, in each class
    counts: tuple[int, ...]  # slots, in each class
    draft_class: int = 0  # the class that only a draft's layers use; 0 if there is none

    @classmethod
    def of(
        cls, layer_bytes: Sequence[int], experts: PerLayer, least: int, slots: int
    ) -> SlotLayout:
        """Each class gets `least` slots and its share of the rest. Too few make a single class."""
        members = _experts_by_size(layer_bytes, experts)
        slots = min(slots, sum(members.values()))
        counts = {size: min(count, least) for size, count in members.items()}
        to_share = slots - sum(counts.values())
        if to_share < 0:
            return cls((0,) * len(layer_bytes), (max(layer_bytes),), (slots,))

        without_slot = sum(members.values()) - sum(counts.values())
        passed = 0
        shared = 0
        for size in counts:
            passed += members[size] - counts[size]
            share = passed * to_share // max(without_slot, 1) - shared
            counts[size] += share
            shared += share
        # The largest class comes first, since it is the one that a prefill borrows from.
        sizes = sorted(members, key=lambda size: -size * members[size])
        classes = tuple(sizes.index(size) for size in layer_bytes)
        return cls(classes, tuple(sizes), tuple(counts[size] for size in sizes))

    @classmethod
    def within(
        cls, layer_bytes: Sequence[int], experts: PerLayer, least: int, room: int
    ) -> SlotLayout:
        """As many slots as fit in `room` bytes, and never fewer than `least`."""

        def size_of(slots: int) -> int:
            return cls.of(layer_bytes, experts, least, slots).bytes

        members = _experts_by_size(layer_bytes, experts).values()
        first_in_classes = sum(min(count, least) for count in members)
        if size_of(first_in_classes) <= room:
            counts = range(first_in_classes, sum(members) + 1)
        else:
            counts = range(least, first_in_classes)
        most = counts.start + bisect.bisect_right(counts, room, key=size_of) - 1
        return cls.of(layer_bytes, experts, least, max(most, least))

    @property
    def slots(self) -> int:
        return sum(self.counts)

    @property
    def bytes(self) -> int:
        return sum(size * count for size, count in zip(self.sizes, self.counts, strict=True))

    def with_draft(self, num_layers: int) -> SlotLayout:
        """This layout, where the last `num_layers` are a draft's, which may give up slots."""
        own = self.class_of_layer[-num_layers]
        is_alone = own not in self.class_of_layer[:-num_layers]
        return replace(self, draft_class=own) if is_alone else self

    @property
    def givable(self) -> int:
        """How many slots the draft may give up. It keeps an eighth, and one at least."""
        return self.counts[self.draft_class] * 7 // 8 if self.draft_class else 0

    def spares(self, given: int) -> int:
        """How many spare slots fit in the last `given` of the draft's."""
        return given * self.sizes[self.draft_class] // self.sizes[0] if given else 0

    def starts(self) -> list[int]:
        """Each slot's offset in the arena, and then each spare slot's."""
        sizes = np.repeat(self.sizes, self.counts).tolist()
        bounds = list(itertools.accumulate(sizes, initial=0))
        end = bounds[sum(self.counts[: self.draft_class + 1])]
        spares = range(1, self.spares(self.givable) + 1)
        return bounds[:-1] + [end - number * self.sizes[0] for number in spares]

    def lendable_bytes(self, per_token: int) -> int:
        """The most that a prefill may borrow: it leaves a token's experts and a sweep's slots."""
        return max(self.counts[0] - per_token - SWEEP_SLOTS, 0) * self.sizes[0]


def _experts_by_size(layer_bytes: Sequence[int], experts: PerLayer) -> dict[int, int]:
    """How many experts need a slot of each size, from the smallest up."""
    counts = [experts] * len(layer_bytes) if isinstance(experts, int) else experts
    members = dict.fromkeys(sorted(layer_bytes), 0)
    for size, count in zip(layer_bytes, counts, strict=True):
        members[size] += count
    return members


class SlotArena:
    """Slots in host memory, which reads fill in place."""

    def __init__(
        self,
        files: ExpertFiles,
        layout: SlotLayout,
        memory: Bytes,
        table: SlotTable,
        reader: FileReader,
    ) -> None:
        self.files = files
        self.memory = memory
        self.table = table
        self.starts = layout.starts()
        self._reader = reader

    def rooms(self, layer: int, expert: ExpertId, slot: SlotId) -> list[tuple[Extent, Bytes]]:
        """Gate, up and down, each with its memory in the slot. Also enters them in the table."""
        rooms = []
        start = self.starts[slot]
        for column, part in enumerate(self.files.parts(layer, expert)):
            end = start + part.room
            self.table[slot, column] = start + part.lead
            rooms.append((part, self.memory[start:end]))
            start = end
        return rooms

    def fill(self, layer: int, expert: ExpertId, slot: SlotId) -> list[Read]:
        """Start reading an expert into a slot."""
        rooms = self.rooms(layer, expert, slot)
        return [read for pair in rooms for read in self._reader.submit_split(*pair)]
