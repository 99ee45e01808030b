"""The bounded slot cache: who is resident, who is pinned, and who goes next."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf

import numpy as np

from .arena import ExpertId, SlotId, SlotLayout
from .policies import Policy, zeros
from .readers import Read, wait_all

Reads = Sequence[Read]
Fill = Callable[[int, ExpertId, SlotId], Reads]
Note = Callable[..., object]  # a record's type and fields, for what its routes do not tell a replay

PRELOAD, WARM_START = "preload", "warm_start"


@dataclass(slots=True)
class Lease:
    """Pins its slots until released. They may be computed on once `wait` has returned."""

    cache: ExpertCache
    experts: list[ExpertId]
    slots: list[SlotId]
    missed: list[ExpertId]
    reads: list[Read]

    def wait(self) -> None:
        for read in self.reads:
            read.result()

    def release(self) -> None:
        slots, self.slots = self.slots, []
        self.cache.unpin(slots)


class ExpertCache:
    """Victims depend on the order of requests alone, never on when a read ends."""

    def __init__(
        self,
        layout: SlotLayout,
        per_layer: int,
        policy: Policy,
        fill: Fill,
        note: Note = lambda kind, **fields: None,
    ) -> None:
        self.layout, self.per_layer, self.policy, self.note = layout, per_layer, policy, note
        self.evictions, self._evicted_class, self._fill = 0, 0, fill
        self._slot_of: list[SlotId | None] = [None] * (len(layout.class_of_layer) * per_layer)
        self._held = [-1] * layout.slots
        self._pins, self._all_pins = [0] * layout.slots, 0
        self._reads: dict[SlotId, Reads] = {}  # those not yet seen to have succeeded
        self._barred, self._barreds = zeros(len(self._slot_of))  # 0: may be evicted
        self._barreds[:] = inf
        bounds = itertools.pairwise(itertools.accumulate(layout.counts, initial=0))
        self._slots = [range(low, high) for low, high in bounds]  # these three by size class
        self._free = [[SlotId(slot) for slot in reversed(slots)] for slots in self._slots]
        classes = np.repeat(layout.class_of_layer, per_layer)
        self._outsiders = [np.where(classes == own, 0, inf) for own in range(len(self._slots))]
        self._lock, self._waiters = threading.Lock(), 0
        self._changed = threading.Condition(self._lock)

    def capacity(self, layer: int) -> int:
        return self.layout.counts[self.layout.class_of_layer[layer]]

    def resident(self, layer: int, experts: Sequence[ExpertId]) -> list[ExpertId]:
        base = layer * self.per_layer
        return [expert for expert in experts if self._slot_of[base + expert] is not None]

    def lease_resident(self, layer: int, experts: Sequence[ExpertId]) -> Lease:
        """Pin those of `experts` that have a slot. It runs for every layer of every token."""
        with self._lock:
            if self._reads:
                self._settle_idle()
            return self._pin_resident(layer, experts)

    def lease(self, layer: int, experts: Sequence[ExpertId], *, wait: bool = True) -> Lease | None:
        """Pin all of `experts` or none, and start the reads of the misses.

        Only a caller that holds no other lease may wait for slots: that rules out deadlock.
        """
        if len(experts) > self.capacity(layer):
            raise ValueError(f"{len(experts)} experts cannot share {self.capacity(layer)} slots")
        with self._lock:
            while not self._can_pin(layer, experts):
                if not wait:
                    return None
                self._waiters += 1
                try:
                    self._changed.wait()
                finally:
                    self._waiters -= 1
            if self._reads:
                self._settle([self._slot_of[layer * self.per_layer + e] for e in experts])
            return self._pin_all(layer, experts)

    def load(self, layer: int, experts: Sequence[ExpertId], reason: str) -> Reads:
        """Start reading as many of `experts` as there are free slots for, and hold no lease.

        Call it between visits.
        """
        asked = list(dict.fromkeys(experts))
        with self._lock:
            self._settle_idle()
            base, free = layer * self.per_layer, self._free[self.layout.class_of_layer[layer]]
            absent = [expert for expert in asked if self._slot_of[base + expert] is None]
            lease = self._pin_all(layer, absent[: len(free)])
            if lease.missed:
                self.note("load", layer=layer, experts=asked, read=lease.missed, reason=reason)
            self._unpin(lease.slots)
        return lease.reads

    def forget(self, layer: int, expert: ExpertId) -> None:
        """Free an expert's slot, as a failed read does. No lease may hold it."""
        with self._lock:
            if (slot := self._slot_of[layer * self.per_layer + expert]) is not None:
                self._discard(slot)

    def unpin(self, slots: Sequence[SlotId]) -> None:
        with self._lock:
            self._unpin(slots)
            if self._reads:
                self._settle(slots)

    def _pin_resident(self, layer: int, experts: Sequence[ExpertId]) -> Lease:
        base, slot_of, pins, barred = (
            layer * self.per_layer,
            self._slot_of,
            self._pins,
            self._barred,
        )
        found, slots = [], []
        for expert in experts:
            if (slot := slot_of[base + expert]) is not None:
                found.append(expert)
                slots.append(slot)
                pins[slot] += 1
                barred[base + expert] = inf
        self._all_pins += len(slots)
        if slots:
            self.policy.changed.add(layer)
        reads = [r for slot in slots for r in self._reads.get(slot, ())] if self._reads else []
        return Lease(self, found, slots, [], reads)

    def _pin_all(self, layer: int, experts: Sequence[ExpertId]) -> Lease:
        lease, base = self._pin_resident(layer, experts), layer * self.per_layer
        try:
            for at, expert in enumerate(experts):
                if self._slot_of[base + expert] is None:
                    slot, reads = self._admit(layer, expert)
                    lease.experts.insert(at, expert)
                    lease.slots.insert(at, slot)
                    lease.missed.append(expert)
                    lease.reads += reads
        except BaseException:
            self._unpin(lease.slots)
            raise
        return lease

    def _can_pin(self, layer: int, experts: Sequence[ExpertId]) -> bool:
        if self._all_pins + len(experts) <= self.capacity(layer):
            return True
        found = [self._slot_of[layer * self.per_layer + expert] for expert in experts]
        return sum(slot is None or not self._pins[slot] for slot in found) <= self._unpinned(layer)

    def _unpinned(self, layer: int) -> int:
        slots = self._slots[self.layout.class_of_layer[layer]]
        return self._pins[slots.start : slots.stop].count(0)

    def _admit(self, layer: int, expert: ExpertId) -> tuple[SlotId, Reads]:
        """Pin a free slot or a victim's, and start filling it."""
        own = self.layout.class_of_layer[layer]
        if not (free := self._free[own]):
            barred = self._barreds + self._outsiders[own] if len(self._free) > 1 else self._barreds
            if own != self._evicted_class:
                self._evicted_class = own
                self.policy.changed.update(range(len(self.layout.class_of_layer)))
            victim = self._slot_of[self.policy.victim(barred, layer)]
            assert victim is not None and not self._pins[victim]
            self._discard(victim)
            self.evictions += 1
        slot, number = free[-1], layer * self.per_layer + expert
        if slot in self._reads:
            wait_all(self._reads[slot])  # an abandoned read may still write here
        if reads := self._fill(layer, expert, slot):
            self._reads[slot] = reads
        self._held[slot], self._slot_of[number], self._pins[slot] = number, free.pop(), 1
        self._all_pins += 1
        return slot, reads

    def _discard(self, slot: SlotId) -> None:
        number, self._held[slot] = self._held[slot], -1
        self._slot_of[number], self._barred[number] = None, inf
        self.policy.changed.add(layer := number // self.per_layer)
        self._free[self.layout.class_of_layer[layer]].append(slot)

    def _unpin(self, slots: Sequence[SlotId]) -> None:
        pins, held, barred = self._pins, self._held, self._barred
        for slot in slots:
            pins[slot] -= 1
            if not pins[slot]:
                barred[held[slot]] = 0.0
                self.policy.changed.add(held[slot] // self.per_layer)
        self._all_pins -= len(slots)
        if self._waiters:
            self._changed.notify_all()

    def _settle_idle(self) -> None:
        """Only while nothing is leased, so that a replay sees a failure at the same point."""
        if not self._all_pins:
            self._settle(list(self._reads))

    def _settle(self, slots: Sequence[SlotId | None]) -> None:
        """Let go of the reads that have ended, and free the slots of those that failed."""
        for slot in slots:
            if slot is None or slot not in self._reads or self._pins[slot]:
                continue
            ended = [read for read in self._reads[slot] if read.done()]
            if self._held[slot] >= 0 and any(r.cancelled() or r.exception() for r in ended):
                layer, expert = divmod(self._held[slot], self.per_layer)
                self._discard(slot)
                self.note("drop", layer=layer, experts=[expert])
            if len(ended) == len(self._reads[slot]):
                del self._reads[slot]

    @property
    def pinned(self) -> int:
        return sum(map(bool, self._pins))

    def check_invariants(self) -> None:
        with self._lock:
            assert sum(self._pins) == self._all_pins
            free = sorted(slot for slots in self._free for slot in slots)
            assert free == [slot for slot, expert in enumerate(self._held) if expert < 0]
            for slot, expert in enumerate(self._held):
                assert self._pins[slot] >= 0
                assert self._slot_of[expert] == slot if expert >= 0 else not self._pins[slot]
            for expert, found in enumerate(self._slot_of):
                assert found is None or self._held[found] == expert
                assert (self._barred[expert] == 0) == (found is not None and not self._pins[found])
