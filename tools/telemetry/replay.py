"""Runs a recording through the engine's own cache, visits and policies, with no reads."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import cast

import numpy as np

from dsv41_stream.errors import BudgetError, InputError
from dsv41_stream.expert_store.arena import ExpertId, SlotLayout
from dsv41_stream.expert_store.cache import PRELOAD, ExpertCache
from dsv41_stream.expert_store.fetch import ExpertFetch
from dsv41_stream.expert_store.policies import POLICIES, Policy
from dsv41_stream.expert_store.telemetry import Record
from dsv41_stream.memory.sizes import format_size

from .reading import Recording, Tally

BELADY = "belady"
REPLAY_POLICIES = (*POLICIES, BELADY)


class Belady(Policy):
    """Evicts the expert whose next use is furthest away, which only a replay can know."""

    def __init__(self, recording: Recording) -> None:
        super().__init__(len(recording.misses), recording.width)
        bases = np.repeat(np.array(recording.layers) * recording.width, np.diff(recording.starts))
        numbers = bases + np.array(recording.experts)
        order, never = np.argsort(numbers, kind="stable"), len(numbers)
        again = numbers[order[1:]] == numbers[order[:-1]]
        later, first = np.full(never, never), np.full(len(self._heat), never)
        later[order[:-1][again]] = order[1:][again]
        np.minimum.at(first, numbers, np.arange(never))
        self._later, self._heats[:] = never - later, never - first

    def use(self, base: int, experts: Sequence[int]) -> None:
        heats = self._later[self._clock : self._clock + len(experts)].tolist()
        for expert, heat in zip(experts, heats, strict=True):
            self._heat[base + expert] = heat
        self._clock += len(experts)

    def hint(self, base: int, experts: Sequence[int], shares: Sequence[float]) -> None:
        self.use(base, experts)


def replay(
    recording: Recording, layout: SlotLayout, policy: str, visits: int | None = None
) -> Tally:
    """Of the first `visits`, or of all."""
    r, tally = recording, Tally()
    if policy == BELADY:
        ranking: Policy = Belady(r)
    else:
        ranking = POLICIES[policy](len(r.misses), r.width)
    cache = ExpertCache(layout, r.width, ranking, lambda layer, expert, slot: ())
    all_fit = layout.slots == sum(r.per_layer)
    for n, layer in enumerate(itertools.islice(r.layers, visits)):
        for note in r.notes.get(n, ()):
            _apply(note, cache, all_fit)
        own = slice(r.starts[n], r.starts[n + 1])
        experts, counts = cast(list[ExpertId], r.experts[own].tolist()), r.counts[own]
        visit = ExpertFetch(cache, layer, experts, counts, r.batches[n], bool(r.decoding[n]))
        served = r.served.get(n)
        for taken, _ in enumerate(visit):
            if taken == served:
                break
        visit.close()
        if served is None:
            tally.add(bool(r.decoding[n]), sum(counts), len(visit.missed), r.expert_bytes[layer])
    return tally


def _apply(note: Record, cache: ExpertCache, all_fit: bool) -> None:
    layer, experts = note["layer"], note["experts"]
    if note["type"] == "load":
        if all_fit or note["reason"] != PRELOAD:
            cache.load(layer, experts, note["reason"])
    elif note["type"] == "drop":
        for expert in experts:
            cache.forget(layer, expert)
    elif not isinstance(cache.policy, Belady):
        cache.policy.hint(layer * cache.per_layer, experts, note["shares"])


def layout_of(recording: Recording, slots: int) -> SlotLayout:
    r = recording
    if slots < r.per_token:
        raise InputError(
            f"Each token uses {r.per_token} experts of a layer. Give at least that many slots."
        )
    if slots == r.layout.slots:
        return r.layout
    return SlotLayout.of(r.slot_bytes, r.per_layer, r.per_token, slots)


def layout_within(recording: Recording, budget: int) -> SlotLayout:
    """What the planner would choose, with the recorded run's other options."""
    r = recording
    others = [other for low, other in r.budgets if low <= budget]
    if not others:
        least = r.budgets[0][0]
        raise BudgetError(
            f"A budget of {format_size(budget)} is too small for {r.name}. The least that would "
            f"do is {format_size(least)}: --mem-budget {least >> 20}M"
        )
    room = budget * r.page_table_ratio // (r.page_table_ratio + 1) - others[-1]
    return SlotLayout.within(r.slot_bytes, r.per_layer, r.per_token, room)


def budget_for(recording: Recording, layout: SlotLayout) -> int:
    """The run's own, if that decided its slots. Otherwise the least that gives this many."""
    r = recording
    limited = layout.slots < sum(r.per_layer) and r.budget >= r.budgets[0][0]
    if limited and layout == r.layout == layout_within(r, r.budget):
        return r.budget
    ends = [low for low, _ in r.budgets[1:]]
    for (low, other), end in itertools.zip_longest(r.budgets, ends):
        mapped = other + layout.bytes
        budget = max(low, mapped - (-mapped // r.page_table_ratio))
        if end is None or budget < end:
            break
    return budget
