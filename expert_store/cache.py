"""The bounded slot cache: who is resident, who is pinned, and who goes next."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil, inf
from typing import Any

import numpy as np

from .arena import ExpertId, SlotId, SlotLayout
from .policies import Policy, zeros
from .readers import Read, wait_all

Reads = Sequence[Read]
Fill = Callable[[int, ExpertId, SlotId], Reads]
Note = Callable[..., object]  # a record's type and fields, for what its routes do not tell a replay

PRELOAD = "preload"
WARM_START = "warm_start"
EMPTY = -1


@dataclass(slots=True)
class Lease:
    """Pins its slots until released. They may be computed on once `wait` has returned."""

    cache: ExpertCache
    experts: list[ExpertId]
    slots: list[SlotId]
    missed: list[ExpertId]
    reads: list[Read]
    layer: int = 0
    is_read: bool = False

    def wait(self) -> None:
        for read in self.reads:
            read.result()
        self.is_read = True

    def release(self) -> None:
        slots = self.slots
        self.slots = []
        self.cache.unpin(self.layer, slots, self.is_read)


class ExpertCache:
    """Victims depend on the order of requests alone, never on when a read ends.

    An expert's `number` is `layer * per_layer + id`.
    """

    def __init__(
        self,
        layout: SlotLayout,
        per_layer: int,
        policy: Policy,
        fill: Fill,
        note: Note = lambda kind, **fields: None,
    ) -> None:
        self.layout = layout
        self.per_layer = per_layer
        self.policy = policy
        self.note = note
        self.evictions = 0
        self.lent = 0  # the first slots, which are a prompt's workspace for now
        self.pins_ahead = 0  # those of the pins that outlast a visit to a layer
        self._borrowers = 0
        self._fill = fill

        experts = len(layout.class_of_layer) * per_layer
        self._slot_of: list[SlotId | None] = [None] * experts
        self._barred, self._barreds = zeros(experts)  # 0: may be evicted
        self._barreds[:] = inf

        self._number_in = [EMPTY] * layout.slots
        self._pins = [0] * layout.slots
        self._all_pins = 0
        self._reads: dict[SlotId, Reads] = {}  # those not yet seen to have succeeded

        # By size class. The last free slot is taken first, so those that get lent fill last.
        bounds = itertools.pairwise(itertools.accumulate(layout.counts, initial=0))
        self._slots = [range(start, end) for start, end in bounds]
        self._free = [[SlotId(slot) for slot in slots] for slots in self._slots]
        classes = np.repeat(layout.class_of_layer, per_layer)
        self._outsiders = [np.where(classes == i, 0, inf) for i in range(len(layout.counts))]
        self._last_victim_class = 0

        self._lock = threading.Lock()
        self._slots_unpinned = threading.Condition(self._lock)
        self._waiters = 0

    def capacity(self, layer: int) -> int:
        return len(self._slots[self.layout.class_of_layer[layer]])

    def resident(self, layer: int, experts: Sequence[ExpertId]) -> list[ExpertId]:
        base = layer * self.per_layer
        return [expert for expert in experts if self._slot_of[base + expert] is not None]

    def use_if_resident(self, layer: int, experts: list[ExpertId]) -> Lease | None:
        """The short way for a decode step that misses nothing, as most of its layers do.

        Nothing is pinned, so the lease holds only until the next call to this cache.
        """
        base = layer * self.per_layer
        slot_of = self._slot_of
        slots: list[Any] = [slot_of[base + expert] for expert in experts]
        if self._reads or None in slots:
            return None
        self.policy.use(base, experts)
        return Lease(self, experts, slots, [], [], layer)

    def lease_resident(self, layer: int, experts: Sequence[ExpertId]) -> Lease:
        """Pin those of `experts` that have a slot."""
        with self._lock:
            if self._reads:
                self._settle_idle()
            return self._pin_resident(layer, experts)

    def lease(self, layer: int, experts: Sequence[ExpertId], *, wait: bool = True) -> Lease | None:
        """Pin all of `experts` or none, and start the reads of the misses.

        Only a caller that holds no other lease may wait for slots: that rules out deadlock.
        """
        capacity = self.capacity(layer)
        if len(experts) > capacity:
            raise ValueError(f"{len(experts)} experts cannot share {capacity} slots")
        with self._lock:
            while self._all_pins + len(experts) > capacity and not self._can_pin(layer, experts):
                if not wait:
                    return None
                self._waiters += 1
                try:
                    self._slots_unpinned.wait()
                finally:
                    self._waiters -= 1
            for expert in experts:
                if (slot := self._slot_of[layer * self.per_layer + expert]) in self._reads:
                    self._settle([slot])
            return self._pin_all(layer, experts)

    def load(self, layer: int, experts: Sequence[ExpertId], reason: str) -> Reads:
        """Start reading as many of `experts` as there are free slots for, and hold no lease.

        Call it between visits.
        """
        asked = list(dict.fromkeys(experts))
        base = layer * self.per_layer
        with self._lock:
            self._settle_idle()
            free = self._free[self.layout.class_of_layer[layer]]
            absent = [expert for expert in asked if self._slot_of[base + expert] is None]
            lease = self._pin_all(layer, absent[: len(free)])
            if lease.missed:
                self.note("load", layer=layer, experts=asked, read=lease.missed, reason=reason)
            self._unpin(layer, lease.slots)
        return lease.reads

    def forget(self, layer: int, expert: ExpertId) -> None:
        """Free an expert's slot, as a failed read does, unless a lease holds it."""
        with self._lock:
            slot = self._slot_of[layer * self.per_layer + expert]
            if slot is not None and not self._pins[slot]:
                self._discard(slot)

    def settle(self) -> None:
        """Free the slots of reads that failed after their lease was given up."""
        with self._lock:
            self._settle_idle()

    def unpin(self, layer: int, slots: Sequence[SlotId], is_read: bool = False) -> None:
        with self._lock:
            self._unpin(layer, slots)
            if is_read:
                for slot in slots:
                    self._reads.pop(slot, None)
            elif self._reads:
                self._settle(slots)

    def abandon(self, lease: Lease) -> None:
        """Give up experts that were read for nothing. Their reads need not even start."""
        with self._lock:
            self._unpin(lease.layer, lease.slots)
            for slot in lease.slots:
                self._discard(slot)
                for read in self._reads.get(slot, ()):
                    read.cancel()
            lease.slots = []

    def lend(self, size: int) -> None:
        """Empty the first `size` bytes of the arena, and keep them so until `reclaim`."""
        count = max(ceil(size / self.layout.sizes[0]), self.lent)
        with self._lock:
            for slot in map(SlotId, range(self.lent, count)):
                assert not self._pins[slot]
                if self._number_in[slot] != EMPTY:
                    self._discard(slot)
                    self.evictions += 1
                self._outwait_reads(slot)
            self._free[0] = [slot for slot in self._free[0] if slot >= count]
            self._slots[0] = range(count, self.layout.counts[0])
            self.lent = count
            self._borrowers += 1
        self.note("lend", size=size)

    def reclaim(self) -> None:
        """Ends one `lend`. Its borrower must have stopped writing."""
        with self._lock:
            self._borrowers -= 1
            if not self._borrowers:
                self._free[0][:0] = map(SlotId, range(self.lent))
                self._slots[0] = range(self.layout.counts[0])
                self.lent = 0
        self.note("reclaim")

    def _pin_resident(self, layer: int, experts: Sequence[ExpertId]) -> Lease:
        base = layer * self.per_layer
        slot_of = self._slot_of
        pins = self._pins
        barred = self._barred
        found = []
        slots = []
        for expert in experts:
            slot = slot_of[base + expert]
            if slot is not None:
                found.append(expert)
                slots.append(slot)
                pins[slot] += 1
                barred[base + expert] = inf
        reads: list[Read] = []
        if slots:
            self._all_pins += len(slots)
            self.policy.changed.add(layer)
            if self._reads:
                reads = [read for slot in slots for read in self._reads.get(slot, ())]
        return Lease(self, found, slots, [], reads, layer)

    def _pin_all(self, layer: int, experts: Sequence[ExpertId]) -> Lease:
        lease = self._pin_resident(layer, experts)
        base = layer * self.per_layer
        try:
            for place, expert in enumerate(experts):
                if self._slot_of[base + expert] is None:
                    slot = self._admit(layer, expert)
                    lease.experts.insert(place, expert)
                    lease.slots.insert(place, slot)
                    lease.missed.append(expert)
                    lease.reads += self._reads.get(slot, ())
        except BaseException:
            self._unpin(layer, lease.slots)
            raise
        return lease

    def _can_pin(self, layer: int, experts: Sequence[ExpertId]) -> bool:
        found = [self._slot_of[layer * self.per_layer + expert] for expert in experts]
        needed = sum(slot is None or not self._pins[slot] for slot in found)
        slots = self._slots[self.layout.class_of_layer[layer]]
        return needed <= self._pins[slots.start : slots.stop].count(0)

    def _admit(self, layer: int, expert: ExpertId) -> SlotId:
        """Pin a free slot or a victim's, and start filling it."""
        free = self._free[self.layout.class_of_layer[layer]]
        if not free:
            self._evict_for(layer)
        slot = free[-1]
        if slot in self._reads:
            self._outwait_reads(slot)
        if reads := self._fill(layer, expert, slot):
            self._reads[slot] = reads
        number = layer * self.per_layer + expert
        self._slot_of[number] = free.pop()
        self._number_in[slot] = number
        self._pins[slot] = 1
        self._all_pins += 1
        return slot

    def _evict_for(self, layer: int) -> None:
        barred = self._barreds
        if len(self._free) > 1:
            size_class = self.layout.class_of_layer[layer]
            barred = barred + self._outsiders[size_class]
            if size_class != self._last_victim_class:
                self._last_victim_class = size_class
                self.policy.changed.update(range(len(self.layout.class_of_layer)))
        victim = self._slot_of[self.policy.victim(barred, layer)]
        assert victim is not None and not self._pins[victim]
        self._discard(victim)
        self.evictions += 1

    def _outwait_reads(self, slot: SlotId) -> None:
        """A read that nobody wants any more may still write to its slot."""
        wait_all([read for read in self._reads.pop(slot, ()) if not read.cancelled()])

    def _discard(self, slot: SlotId) -> None:
        number = self._number_in[slot]
        layer = number // self.per_layer
        self._number_in[slot] = EMPTY
        self._slot_of[number] = None
        self._barred[number] = inf
        self.policy.changed.add(layer)
        self._free[self.layout.class_of_layer[layer]].append(slot)

    def _unpin(self, layer: int, slots: Sequence[SlotId]) -> None:
        pins = self._pins
        number_in = self._number_in
        barred = self._barred
        for slot in slots:
            pins[slot] -= 1
            if not pins[slot]:
                barred[number_in[slot]] = 0.0
        self._all_pins -= len(slots)
        self.policy.changed.add(layer)
        if self._waiters:
            self._slots_unpinned.notify_all()

    def _settle_idle(self) -> None:
        """Only between visits, so that a replay sees a failure at the same point."""
        if self._all_pins == self.pins_ahead:
            self._settle(list(self._reads))

    def _settle(self, slots: Sequence[SlotId | None]) -> None:
        """Let go of the reads that have ended, and free the slots of those that failed."""
        for slot in slots:
            if slot is None or slot not in self._reads or self._pins[slot]:
                continue
            ended = [read for read in self._reads[slot] if read.done()]
            number = self._number_in[slot]
            if number != EMPTY and any(read.cancelled() or read.exception() for read in ended):
                self._discard(slot)
                self.note("drop", layer=number // self.per_layer, experts=[number % self.per_layer])
            if len(ended) == len(self._reads[slot]):
                del self._reads[slot]

    @property
    def pinned(self) -> int:
        return sum(map(bool, self._pins))

    def check_invariants(self) -> None:
        with self._lock:
            assert sum(self._pins) == self._all_pins >= self.pins_ahead
            empty = [slot for slot, number in enumerate(self._number_in) if number == EMPTY]
            assert empty == [*range(self.lent), *sorted(itertools.chain(*self._free))]
            for slot, number in enumerate(self._number_in):
                assert self._pins[slot] >= 0
                assert not self._pins[slot] if number == EMPTY else self._slot_of[number] == slot
            for number, found in enumerate(self._slot_of):
                assert found is None or self._number_in[found] == number
                assert (self._barred[number] == 0) == (found is not None and not self._pins[found])
