"""The bounded slot cache: who is resident, who is pinned, and who goes next."""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import dataclass

import numpy as np

from .arena import ExpertId, SlotId, SlotLayout
from .policies import Policy

Reads = Sequence[futures.Future[None]]
Fill = Callable[[int, ExpertId, SlotId], Reads]


@dataclass(slots=True)
class Lease:
    """Pins its slots until released. They may be computed on once `wait` has returned."""

    cache: SlotCache
    experts: Sequence[ExpertId]
    slots: list[SlotId]
    missed: list[ExpertId]
    reads: list[futures.Future[None]]

    def wait(self) -> None:
        for read in self.reads:
            read.result()

    def release(self) -> None:
        slots, self.slots = self.slots, []
        self.cache.unpin(slots)


class SlotCache:
    """Victims depend on the order of `lease` and `release` alone, never on when a read ends."""

    def __init__(self, layout: SlotLayout, per_layer: int, policy: Policy, fill: Fill) -> None:
        self.layout, self.per_layer, self.policy, self._fill = layout, per_layer, policy, fill
        self.evictions = 0
        self._slot_of: list[SlotId | None] = [None] * (len(layout.class_of_layer) * per_layer)
        self._held: list[int | None] = [None] * layout.slots
        self._pins = [0] * layout.slots
        self._reads: dict[SlotId, Reads] = {}  # those not yet seen to have succeeded
        self._rank = np.full(layout.slots, -math.inf)  # -inf: free; +inf: pinned
        self._bounds = list(itertools.pairwise(itertools.accumulate(layout.counts, initial=0)))
        self._changed = threading.Condition(threading.Lock())

    def capacity(self, layer: int) -> int:
        return self.layout.counts[self.layout.class_of_layer[layer]]

    def resident(self, layer: int, experts: Sequence[ExpertId]) -> list[ExpertId]:
        base = layer * self.per_layer
        return [expert for expert in experts if self._slot_of[base + expert] is not None]

    def has_free_slot(self, layer: int) -> bool:
        low, high = self._bounds[self.layout.class_of_layer[layer]]
        return bool(self._rank[low:high].min() == -math.inf)

    def lease(self, layer: int, experts: Sequence[ExpertId], *, wait: bool = True) -> Lease | None:
        """Pin all of `experts` or none, and start the reads of the misses.

        Only a caller that holds no other lease may wait for slots: that rules out deadlock.
        """
        if len(experts) > self.capacity(layer):
            raise ValueError(f"{len(experts)} experts cannot share {self.capacity(layer)} slots")
        base = layer * self.per_layer
        low, high = self._bounds[self.layout.class_of_layer[layer]]
        with self._changed:
            while True:
                found = [self._slot_of[base + expert] for expert in experts]
                if None not in found or self._can_pin(found, low, high):
                    break
                if not wait:
                    return None
                self._changed.wait()
            for slot in found:
                if slot is not None:
                    self._pins[slot] += 1
                    self._rank[slot] = math.inf
            lease = Lease(self, experts, [], [], [])
            for expert, slot in zip(experts, found, strict=True):
                missing = slot is None or (slot in self._reads and _failed(self._reads[slot]))
                if slot is None:
                    slot = self._evict(low, high, base + expert)
                if missing:
                    futures.wait(
                        self._reads.get(slot, ())
                    )  # an abandoned read may still write here
                    self._reads[slot] = self._fill(layer, expert, slot)
                    lease.missed.append(expert)
                lease.slots.append(slot)
                lease.reads += self._reads.get(slot, ())
            return lease

    def _can_pin(self, found: list[SlotId | None], low: int, high: int) -> bool:
        wanted = sum(slot is None or not self._pins[slot] for slot in found)
        return wanted <= int(np.count_nonzero(self._rank[low:high] != math.inf))

    def _evict(self, low: int, high: int, newcomer: int) -> SlotId:
        slot = SlotId(low + int(self._rank[low:high].argmin()))
        if (victim := self._held[slot]) is not None:
            self._slot_of[victim] = None
            self.evictions += 1
        self._held[slot], self._slot_of[newcomer] = newcomer, slot
        self._pins[slot], self._rank[slot] = 1, math.inf
        return slot

    def unpin(self, slots: Sequence[SlotId]) -> None:
        with self._changed:
            for slot in slots:
                self._pins[slot] -= 1
                expert = self._held[slot]
                if self._pins[slot] or expert is None:
                    continue
                self._rank[slot] = self.policy.rank[expert]
                if (reads := self._reads.get(slot)) is None:
                    continue
                if _failed(reads):
                    self._slot_of[expert] = self._held[slot] = None
                    self._rank[slot] = -math.inf
                elif all(read.done() for read in reads):
                    del self._reads[slot]
            self._changed.notify_all()

    @property
    def pinned(self) -> int:
        return sum(map(bool, self._pins))

    def check_invariants(self) -> None:
        with self._changed:
            for slot, expert in enumerate(self._held):
                assert self._pins[slot] >= 0
                assert (self._rank[slot] == math.inf) == (self._pins[slot] > 0)
                assert (self._rank[slot] == -math.inf) == (expert is None)
                assert expert is None or self._slot_of[expert] == slot
            for expert, found in enumerate(self._slot_of):
                assert found is None or self._held[found] == expert


def _failed(reads: Reads) -> bool:
    return any(read.done() and (read.cancelled() or read.exception()) for read in reads)
