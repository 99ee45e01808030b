"""Chooses the context length, the number of contexts and the wave for a budget.

A tier is one choice of those sizes, with the least budget that gets it. The `Ladder` lists the
tiers from the smallest up. Within a tier, more budget means more slots. Just below the next tier
the slots stop growing, so that it starts with as many: more memory never holds fewer experts.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from typing import Any, NamedTuple

from dsv41_stream.config import EngineConfig
from dsv41_stream.expert_store.arena import SlotLayout
from dsv41_stream.runtime.backends.base import BackendSpec
from dsv41_stream.runtime.graph.batch import CHECKPOINT_SPACING
from dsv41_stream.runtime.models.base import MAX_TILE, Model

from .image_limits import LEAST_TOTAL_BYTES, MOST_TOTAL_BYTES
from .parts import Parts, Shape

PAGE_TABLE_RATIO = 512  # Linux keeps 8 bytes for every 4 KiB, under huge pages too

CONTEXTS = 4
SERVER_CONTEXTS = 8
SHORTEST_CONTEXT = 2048
ORDINARY_CONTEXT = 8192
LONGEST_CONTEXT = 131072
SMALLEST_WAVE = 32
LARGEST_WAVE = CHECKPOINT_SPACING
LARGEST_RESIDENT_WAVE = 4096  # with every expert in memory, a longer one saves no reads

# An upgrade is made once the budget exceeds the least possible by this many times its cost.
MULTIPLE = 8
ORDINARY_MULTIPLE = 3  # room for one ordinary conversation comes before more slots
GRAMMARS_MULTIPLE = 2  # only a budget near the least goes without constrained decoding
IDLE_MULTIPLE = 2  # for memory that is left once every expert has a slot
LENDING_MULTIPLE = 3  # a wave borrows at most a third of the slots


class Tier(NamedTuple):
    shape: Shape
    fixed_bytes: int  # beside the slots and the page tables
    least_bytes: int  # with its fewest slots
    fewest_slots: int
    most_slots: int

    @property
    def least_budget(self) -> int:
        return with_page_tables(self.least_bytes)


class _Upgrade(NamedTuple):
    spare_bytes: int  # the budget above the lowest tier from which it is made
    changes: dict[str, Any]  # to the shape
    fewest_slots: int = 0


def with_page_tables(size: int) -> int:
    return size + -(-size // PAGE_TABLE_RATIO)


def _doublings(least: int, most: int) -> list[int]:
    """The powers of two from `least` that are below `most`, and then `most`."""
    values = []
    while least < most:
        values.append(least)
        least *= 2
    return [*values, most]


class Ladder:
    """The tiers for one model and its options, the smallest first."""

    def __init__(self, model: Model, config: EngineConfig, spec: BackendSpec) -> None:
        self.parts = Parts(model, config, spec)
        self._config = config
        self._takes_images = model.encoder is not None
        self._files = files = model.experts
        self._slot_bytes = [files.slot_bytes(layer) for layer in range(len(files.layers))]
        self._fewest = self._layout(config.cache_slots or files.per_token)
        self._wanted = self._layout(config.cache_slots or files.count)

        self._lengths = _doublings(SHORTEST_CONTEXT, min(model.max_context, LONGEST_CONTEXT))
        if config.context_length:
            self._lengths = [config.context_length]
        smallest = Shape(self._lengths[0], config.contexts or 1, config.wave or SMALLEST_WAVE)
        self._smallest = smallest._replace(grammars=config.serving)
        self._smallest_bytes = self.parts.of(self._smallest).total()
        self.tiers = self._build_tiers()

    def choose(self, budget: int) -> tuple[Tier, SlotLayout]:
        """Return the highest tier within `budget`, which the lowest must fit, and its slots."""
        tier = [tier for tier in self.tiers if tier.least_budget <= budget][-1]
        room = budget * PAGE_TABLE_RATIO // (PAGE_TABLE_RATIO + 1) - tier.fixed_bytes
        return tier, self._layout(min(self._slots_within(room), tier.most_slots))

    def _layout(self, slots: int) -> SlotLayout:
        return SlotLayout.of(self._slot_bytes, self._files.counts, self._files.per_token, slots)

    def _slots_within(self, room: int) -> int:
        if self._config.cache_slots:
            return self._fewest.slots
        files = self._files
        return SlotLayout.within(self._slot_bytes, files.counts, files.per_token, room).slots

    def _build_tiers(self) -> list[Tier]:
        lowest_bytes = self._smallest_bytes + self._fewest.bytes
        wanted = self._wanted.slots
        tiers = [
            Tier(self._smallest, self._smallest_bytes, lowest_bytes, self._fewest.slots, wanted)
        ]
        upgrades = [*self._wave_upgrades(), *self._context_upgrades(), *self._image_upgrades()]
        for upgrade in sorted(upgrades, key=lambda upgrade: upgrade.spare_bytes):
            below = tiers[-1]
            shape = below.shape._replace(**upgrade.changes)
            if shape == below.shape or (shape.borrowed and below.fewest_slots == wanted):
                continue
            fixed = self.parts.of(shape).total()
            slots = self._layout(max(below.fewest_slots, upgrade.fewest_slots))
            least = max(below.least_bytes, lowest_bytes + upgrade.spare_bytes, fixed + slots.bytes)
            # A cache that holds every expert lends no slots, or each prompt would evict some.
            most_slots = wanted - 1 if shape.borrowed else wanted
            fewest_slots = min(max(self._slots_within(least - fixed), slots.slots), most_slots)
            tiers[-1] = below._replace(most_slots=min(below.most_slots, fewest_slots))
            tiers.append(Tier(shape, fixed, least, fewest_slots, most_slots))
        return tiers

    def _cost(self, changes: dict[str, Any]) -> int:
        return self.parts.of(self._smallest._replace(**changes)).total() - self._smallest_bytes

    def _upgrade(self, multiple: int = MULTIPLE, **changes: Any) -> _Upgrade:
        """An upgrade that is made once the spare budget is `multiple` times its cost."""
        cost = self._cost(changes)
        to_fill_slots = self._wanted.bytes - self._fewest.bytes
        return _Upgrade(min(multiple * cost, to_fill_slots + IDLE_MULTIPLE * cost), changes)

    def _with_slots(self, slots: int, multiple: int = 1, **changes: Any) -> _Upgrade:
        """An upgrade that also needs that many slots."""
        to_fill_slots = self._layout(slots).bytes - self._fewest.bytes
        return _Upgrade(to_fill_slots + multiple * self._cost(changes), changes, slots)

    def _context_upgrades(self) -> Iterator[_Upgrade]:
        """Grammars and one ordinary context, then several, longer ones, and more for a server."""
        config = self._config
        length = self._lengths[0]
        contexts = self._smallest.contexts
        yield self._upgrade(GRAMMARS_MULTIPLE, grammars=True)
        for length in (n for n in self._lengths[1:] if n <= ORDINARY_CONTEXT):
            yield self._upgrade(ORDINARY_MULTIPLE, context_length=length, contexts=contexts)
        while not config.contexts and contexts < CONTEXTS:
            contexts += 1
            yield self._upgrade(context_length=length, contexts=contexts, grammars=True)
        for length in (n for n in self._lengths[1:] if n > ORDINARY_CONTEXT):
            yield self._upgrade(context_length=length, contexts=contexts, grammars=True)
        while not config.contexts and config.serving and contexts < SERVER_CONTEXTS:
            contexts += 1
            yield self._upgrade(context_length=length, contexts=contexts, grammars=True)

    def _image_upgrades(self) -> Iterator[_Upgrade]:
        if self._takes_images:
            for room in _doublings(2, MOST_TOTAL_BYTES // LEAST_TOTAL_BYTES):
                yield self._upgrade(image_room=room)

    def _waves(self, least: int, most: int) -> list[int]:
        if self._config.wave:
            return [self._config.wave]
        return _doublings(least, min(most, max(self._lengths[-1], SMALLEST_WAVE)))

    def _wave_upgrades(self) -> list[_Upgrade]:
        wanted = self._wanted.slots
        upgrades = [] if self._config.cache_slots else list(self._borrowed_waves())
        if not upgrades:
            largest = LARGEST_RESIDENT_WAVE if wanted == self._files.count else LARGEST_WAVE
            return [self._upgrade(wave=wave) for wave in self._waves(SMALLEST_WAVE, largest)]
        first, *longer = self._waves(MAX_TILE, LARGEST_RESIDENT_WAVE)
        upgrades.append(self._with_slots(wanted, wave=first, borrowed=False))
        for wave in longer:
            upgrades.append(self._with_slots(wanted, IDLE_MULTIPLE, wave=wave, borrowed=False))
        return upgrades

    def _borrowed_waves(self) -> Iterator[_Upgrade]:
        for wave in self._waves(SMALLEST_WAVE, LARGEST_WAVE):
            longest = Shape(self._lengths[-1], 1, wave, borrowed=True)
            workspace = self.parts.networks(longest).prefill.work.size
            # The smallest wave runs in any case, so it is borrowed as soon as it can be.
            multiple = 1 if wave == self._smallest.wave else LENDING_MULTIPLE
            slots = self._slots_to_lend(workspace, multiple)
            if slots < self._wanted.slots:
                yield self._with_slots(slots, wave=wave, borrowed=True)

    def _slots_to_lend(self, workspace: int, multiple: int) -> int:
        """The fewest slots that can lend `workspace` bytes, and hold `multiple` times as many."""
        classes = len(self._wanted.counts)

        def can_lend(slots: int) -> bool:
            layout = self._layout(slots)
            lendable = layout.lendable_bytes(self._files.per_token)
            if classes > 1:  # rounding can take a slot from a class as the total grows
                lendable -= layout.sizes[0]
            in_classes = len(layout.counts) == classes
            return in_classes and lendable >= workspace and layout.bytes >= multiple * workspace

        counts = range(self._fewest.slots, self._wanted.slots)
        return counts.start + bisect.bisect_left(counts, True, key=can_lend)
