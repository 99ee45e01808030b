"""The expert cache: which expert is in which slot, which are pinned, and which is evicted next."""

from __future__ import annotations

import itertools
import threading
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import ceil, inf
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .arena import ExpertId, SlotId, SlotLayout
from .policies import Policy, zeros
from .read_pool import Poll, Read, ReadTimeout, timeouts_of, wait_all

Reads = Sequence[Read]
Fill = Callable[[int, ExpertId, SlotId], Reads]
Note = Callable[..., object]  # writes a telemetry record, given its type and fields

PRELOAD = "preload"
WARM_START = "warm_start"
EMPTY = -1
FULL_TRUST = 1 << 16  # of guesses that are always right
MAX_MISSES = 15  # of one visit in C: MOST_MISSES of csrc/visits.c


@dataclass(slots=True)
class Lease:
    """Pins its slots until `release`. Their experts may be used once `wait` has returned."""

    cache: ExpertCache
    experts: list[ExpertId]
    slots: list[SlotId]
    missed: list[ExpertId]
    reads: list[Read]
    layer: int = 0
    is_read: bool = False

    def wait(self) -> None:
        # One expert's reads run side by side. Waiting for the last first mostly makes one wait.
        for read in self.reads[::-1] if len(self.experts) == 1 else self.reads:
            wait_all([read], self.cache.poll)
            read.result()
        self.is_read = True

    def release(self) -> None:
        slots = self.slots
        self.slots = []
        self.cache.unpin(self.layer, slots, self.is_read)


class SharedArrays(NamedTuple):
    """The cache's state, as csrc/visits.c reads and changes it."""

    slot_of: array[int]  # [experts]
    number_in: array[int]  # [slots]
    barred: array[float]  # [experts]
    class_of_layer: array[int]  # [layers]
    free_slots: array[int]  # the top of each size class's stack, end to end
    size_classes: array[int]  # [classes, (usable slots, start in `free_slots`, count there)]
    guess: array[int]


class ExpertCache:
    """Maps experts to a fixed number of slots, and evicts by a `Policy`.

    Evictions depend on the order of requests alone, never on when a read ends, so a replay gives
    the same ones. An expert's `number` is `layer * per_layer + id`. A slot whose read hangs is out
    of use until that read returns, since the kernel may still write to it.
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
        self.lent = 0  # how many of the first slots are a prefill's workspace for now
        self.given = 0  # how many of a draft's last slots the model has for now
        self.pins_ahead = 0  # pins of the prefetcher, which last beyond one visit
        # For guesses.py: the guessed expert's number, whether it was read, and the trust in guesses
        self.guess = array("q", [EMPTY, False, FULL_TRUST * 5 // 8])
        self.further_guesses: list[ExpertId] = []  # read beside that one, which C never does
        self.poll: Poll | None = None  # called while a read is slow; it may raise
        self._borrowers = 0
        self._fill = fill

        experts = len(layout.class_of_layer) * per_layer
        self._slot_of: Any = array("i", [EMPTY]) * experts
        self._barred, self._barred_array = zeros(experts)  # 0 if it may be evicted, else infinite
        self._barred_array[:] = inf

        slots_and_spares = layout.slots + layout.spares(layout.givable)
        self._number_in = array("i", [EMPTY]) * slots_and_spares
        self._pins = [0] * slots_and_spares
        self._all_pins = 0
        self._reads: dict[SlotId, Reads] = {}  # those not yet seen to have succeeded
        self._hung: dict[SlotId, list[ReadTimeout]] = {}  # out of use until their reads return

        # By size class. The last free slot is taken first, so those that get lent fill last.
        bounds = itertools.pairwise(itertools.accumulate(layout.counts, initial=0))
        self._slots = [range(start, end) for start, end in bounds]
        self._free = [[SlotId(slot) for slot in slots] for slots in self._slots]
        self._class_of_layer = array("q", layout.class_of_layer)

        self._lock = threading.Lock()
        self._slots_unpinned = threading.Condition(self._lock)
        self._waiters = 0

    def capacity(self, layer: int) -> int:
        """How many slots this layer's experts can use."""
        return self._usable(self.layout.class_of_layer[layer])

    def _usable(self, size_class: int) -> int:
        slots = self._slots[size_class]
        return len(slots) - sum(slot in slots for slot in self._hung) if self._hung else len(slots)

    def slot_of(self, layer: int, expert: ExpertId) -> SlotId:
        return SlotId(self._slot_of[layer * self.per_layer + expert])

    def resident(self, layer: int, experts: Sequence[ExpertId]) -> list[ExpertId]:
        base = layer * self.per_layer
        return [expert for expert in experts if self._slot_of[base + expert] != EMPTY]

    def heat_map(self) -> NDArray[np.uint8]:
        """[layers, experts]: 0 without a slot, else 1 to 9 by the rank of the expert's heat.

        Any thread may call it. It takes no lock, so a step may show half done.
        """
        resident = np.frombuffer(self._slot_of, np.int32) != EMPTY
        levels: NDArray[np.uint8] = resident.astype(np.uint8)
        if len(heat := self.policy.heat()[resident]):
            bounds = np.sort(heat)[np.arange(1, 9) * len(heat) // 9]
            levels[resident] += (heat > bounds[:, None]).sum(0, np.uint8)
        return levels.reshape(-1, self.per_layer)

    def use_if_resident(self, layer: int, experts: list[ExpertId]) -> Lease | None:
        """The fast path of a decode step: a lease if all of `experts` are loaded, or else None.

        Nothing is pinned, so the lease holds only until the next call to this cache.
        """
        base = layer * self.per_layer
        slot_of = self._slot_of
        slots = [slot_of[base + expert] for expert in experts]
        if self._reads or EMPTY in slots or self.guess[0] != EMPTY:
            return None
        self.policy.use(base, experts)
        return Lease(self, experts, slots, [], [], layer)

    @property
    def is_quiet(self) -> bool:
        """Whether no slot is pinned and no read is under way."""
        return not (self._all_pins or self._reads)

    @contextmanager
    def arrays_for_c(self) -> Iterator[SharedArrays]:
        """Hand the cache's state to the decode loop in C. The cache must be `is_quiet`."""
        with self._lock:
            self._free_recovered_slots()
            free_slots = array("i")
            size_classes = array("q")
            offered = []
            for size_class, free in enumerate(self._free):
                top = free[-len(self._slot_of) // self.per_layer * (MAX_MISSES + 1) :]
                size_classes.extend((self._usable(size_class), len(free_slots), len(top)))
                free_slots.extend(top)
                offered.append(len(top))
            try:
                yield SharedArrays(
                    self._slot_of,
                    self._number_in,
                    self._barred,
                    self._class_of_layer,
                    free_slots,
                    size_classes,
                    self.guess,
                )
            finally:
                for free, count, left in zip(self._free, offered, size_classes[2::3], strict=True):
                    del free[len(free) - (count - left) :]

    def adopt(self, layer: int, expert: ExpertId, reads: list[Read]) -> None:
        """Inside `arrays_for_c`: take over the `reads` of an expert, which began in C."""
        self._reads[self.slot_of(layer, expert)] = reads

    def lease_adopted(self, layer: int, expert: ExpertId) -> Lease:
        """Inside `arrays_for_c`: pin an expert."""
        return self._pin_resident(layer, [expert])

    def lease_resident(self, layer: int, experts: Sequence[ExpertId]) -> Lease:
        """Pin those of `experts` that have a slot."""
        with self._lock:
            if self._reads or self._hung:
                self._settle_idle()
            return self._pin_resident(layer, experts)

    def lease(self, layer: int, experts: Sequence[ExpertId], *, wait: bool = True) -> Lease | None:
        """Pin all of `experts` or none, and start the reads of the misses.

        Only a caller that holds no other lease may wait for slots: that rules out deadlock.
        """
        capacity = self.capacity(layer)
        if len(experts) > capacity and self._hung:
            raise ReadTimeout(None)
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
            absent = [expert for expert in asked if self._slot_of[base + expert] == EMPTY]
            lease = self._pin_all(layer, absent[: len(free)])
            if lease.missed:
                self.note("load", layer=layer, experts=asked, read=lease.missed, reason=reason)
            self._unpin(layer, lease.slots)
        return lease.reads

    def prefetch(self, layer: int, experts: Sequence[ExpertId]) -> bool:
        """Start reading these experts, and hold no lease. False if too many slots are pinned."""
        with self._lock:
            is_tight = self._all_pins + len(experts) > self.capacity(layer)
            if is_tight and not self._can_pin(layer, experts):
                return False
            self._unpin(layer, self._pin_all(layer, experts).slots)
        return True

    def forget(self, layer: int, expert: ExpertId) -> None:
        """Free an expert's slot, as a failed read does, unless a lease holds it."""
        with self._lock:
            slot = self._slot_of[layer * self.per_layer + expert]
            if slot != EMPTY and not self._pins[slot]:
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
        """Evict experts that were prefetched in vain, and cancel their reads."""
        with self._lock:
            self._unpin(lease.layer, lease.slots)
            for slot in lease.slots:
                self._discard(slot)
                for read in self._reads.get(slot, ()):
                    read.cancel()
            lease.slots = []

    def lend(self, size: int) -> None:
        """Evict the first `size` bytes of the arena, for use as a workspace until `reclaim`."""
        count = max(ceil(size / self.layout.sizes[0]), self.lent)
        with self._lock:
            self._free_recovered_slots()
            borrowed = [SlotId(slot) for slot in range(self.lent, count)]
            for slot in borrowed:  # first, since a wait may be cancelled
                wait_all(self._reads.get(slot, ()), self.poll)
            self._settle([slot for slot in borrowed if timeouts_of(self._reads.get(slot, ()))])
            if errors := [self._hung[slot][0] for slot in borrowed if slot in self._hung]:
                raise errors[0]
            for slot in borrowed:
                assert not self._pins[slot]
                if self._number_in[slot] != EMPTY:
                    self._discard(slot)
                    self.evictions += 1
                self._reads.pop(slot, None)
            self._free[0] = [slot for slot in self._free[0] if slot >= count]
            self._slots[0] = range(count, self.layout.counts[0])
            self.lent = count
            self._borrowers += 1
        self.note("lend", size=size)

    def lendable_bytes(self) -> float:
        """How much of the arena comes before the first slot whose read hangs."""
        with self._lock:
            self._free_recovered_slots()
            return min(self._hung, default=inf) * self.layout.sizes[0]

    def reclaim(self) -> None:
        """Undo one `lend`. The borrower must have stopped writing."""
        with self._lock:
            self._borrowers -= 1
            if not self._borrowers:
                self._free[0][:0] = map(SlotId, range(self.lent))
                self._slots[0] = range(self.layout.counts[0])
                self.lent = 0
        self.note("reclaim")

    def share(self, given: int) -> None:
        """Give the model the memory of the draft's last `given` slots, and the draft the rest.

        No program may be using a slot. Nothing moves while a slot that would close is busy.
        """
        layout = self.layout
        given = min(max(given, 0), layout.givable)
        if given == self.given:
            return
        end = sum(layout.counts[: layout.draft_class + 1])
        fewer, more = sorted((given, self.given))
        drafts = (layout.draft_class, range(end - more, end - fewer))
        spares = (0, range(layout.slots + layout.spares(fewer), layout.slots + layout.spares(more)))
        (loser, closing), (winner, opening) = (
            (drafts, spares) if given > self.given else (spares, drafts)
        )
        with self._lock:
            self._settle_idle()
            if any(self._pins[s] or s in self._reads or s in self._hung for s in closing):
                return
            for slot in closing:
                if self._number_in[slot] != EMPTY:
                    self._discard(SlotId(slot))
            self._free[loser] = [slot for slot in self._free[loser] if slot not in closing]
            self._free[winner] += map(SlotId, opening)
            own = self._slots[layout.draft_class]
            self._slots[layout.draft_class] = range(own.start, end - given)
            self.given = given
        self.note("share", size=given * layout.sizes[layout.draft_class])

    def _pin_resident(self, layer: int, experts: Sequence[ExpertId]) -> Lease:
        base = layer * self.per_layer
        slot_of = self._slot_of
        pins = self._pins
        barred = self._barred
        found = []
        slots = []
        for expert in experts:
            slot = slot_of[base + expert]
            if slot != EMPTY:
                found.append(expert)
                slots.append(slot)
                pins[slot] += 1
                barred[base + expert] = inf
        reads: list[Read] = []
        if slots:
            self._all_pins += len(slots)
            self.policy.changed[layer] = True
            if self._reads:
                reads = [read for slot in slots for read in self._reads.get(slot, ())]
        return Lease(self, found, slots, [], reads, layer)

    def _pin_all(self, layer: int, experts: Sequence[ExpertId]) -> Lease:
        lease = self._pin_resident(layer, experts)
        base = layer * self.per_layer
        try:
            for place, expert in enumerate(experts):
                if self._slot_of[base + expert] == EMPTY:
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
        needed = sum(slot == EMPTY or not self._pins[slot] for slot in found)
        slots = self._slots[self.layout.class_of_layer[layer]]
        pinned = len(slots) - self._pins[slots.start : slots.stop].count(0)
        return needed <= self.capacity(layer) - pinned

    def _admit(self, layer: int, expert: ExpertId) -> SlotId:
        """Pin a free slot or a victim's, and start filling it."""
        free = self._free[self.layout.class_of_layer[layer]]
        while not free or free[-1] in self._reads:
            if not free:
                self._evict_for(layer)
            if free[-1] in self._reads:  # a read that nobody wants may still write there
                wait_all(self._reads[free[-1]], self.poll)
                self._settle([free[-1]])
        slot = free[-1]
        if reads := self._fill(layer, expert, slot):
            self._reads[slot] = reads
        number = layer * self.per_layer + expert
        self._slot_of[number] = free.pop()
        self._number_in[slot] = number
        self._pins[slot] = 1
        self._all_pins += 1
        return slot

    def _evict_for(self, layer: int) -> None:
        if self._hung and not self._can_evict(layer):
            raise ReadTimeout(None)
        victim = self._slot_of[self.policy.victim(self._barred_array, self._class_of_layer, layer)]
        assert victim != EMPTY and not self._pins[victim]
        self._discard(victim)
        self.evictions += 1

    def _can_evict(self, layer: int) -> bool:
        slots = self._slots[self.layout.class_of_layer[layer]]
        return any(self._number_in[slot] != EMPTY and not self._pins[slot] for slot in slots)

    def _discard(self, slot: SlotId) -> None:
        number = self._number_in[slot]
        layer = number // self.per_layer
        self._number_in[slot] = EMPTY
        self._slot_of[number] = EMPTY
        self._barred[number] = inf
        self.policy.changed[layer] = True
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
        self.policy.changed[layer] = True
        if self._waiters:
            self._slots_unpinned.notify_all()

    def _settle_idle(self) -> None:
        """`_settle` every slot, but only between visits: a replay must fail at the same point."""
        if self._all_pins == self.pins_ahead:
            self._settle(list(self._reads))
            self._free_recovered_slots()

    def _settle(self, slots: Sequence[SlotId]) -> None:
        """Forget the reads that have ended, and free the slots of those that failed."""
        for slot in slots:
            if slot not in self._reads or self._pins[slot]:
                continue
            ended = [read for read in self._reads[slot] if read.done()]
            number = self._number_in[slot]
            if number != EMPTY and any(read.cancelled() or read.exception() for read in ended):
                self._discard(slot)
                self.note("drop", layer=number // self.per_layer, experts=[number % self.per_layer])
            if len(ended) < len(self._reads[slot]):
                continue
            del self._reads[slot]
            if timeouts := [error for error in timeouts_of(ended) if not error.is_over()]:
                self._hung[slot] = timeouts
                self._free[self._class_of_slot(slot)].remove(slot)

    def _free_recovered_slots(self) -> None:
        for slot, timeouts in list(self._hung.items()):
            if all(error.is_over() for error in timeouts):
                del self._hung[slot]
                self._free[self._class_of_slot(slot)].append(slot)

    def _class_of_slot(self, slot: SlotId) -> int:
        return next((i for i, slots in enumerate(self._slots) if slot in slots), 0)  # or a spare

    @property
    def pinned(self) -> int:
        return sum(map(bool, self._pins))

    def check_invariants(self) -> None:
        with self._lock:
            assert sum(self._pins) == self._all_pins >= self.pins_ahead
            empty = [slot for slot, number in enumerate(self._number_in) if number == EMPTY]
            layout = self.layout
            end = sum(layout.counts[: layout.draft_class + 1])
            closed = [*range(self.lent), *range(end - self.given, end)]
            closed += range(layout.slots + layout.spares(self.given), len(self._pins))
            assert empty == sorted(itertools.chain(closed, *self._free, self._hung))
            for slot, number in enumerate(self._number_in):
                assert self._pins[slot] >= 0
                assert not self._pins[slot] if number == EMPTY else self._slot_of[number] == slot
            for number, found in enumerate(self._slot_of):
                assert found == EMPTY or self._number_in[found] == number
                assert (self._barred[number] == 0) == (found != EMPTY and not self._pins[found])
