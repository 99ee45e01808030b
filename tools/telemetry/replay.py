"""Runs a recording through the engine's own cache, visits and policies, with no reads."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import cast

import numpy as np

from dsv41_stream.common.sizes import format_size
from dsv41_stream.errors import BudgetError, InputError
from dsv41_stream.expert_store.arena import ExpertId, SlotLayout
from dsv41_stream.expert_store.cache import PRELOAD, ExpertCache
from dsv41_stream.expert_store.fetch import ExpertFetch
from dsv41_stream.expert_store.policies import POLICIES, FirstFrequency, Policy, SecondFrequency
from dsv41_stream.expert_store.prefetch import Prefetcher
from dsv41_stream.expert_store.telemetry import Record

from .reading import Recording, Tally

BELADY = "belady"
REPLAY_POLICIES = (*POLICIES, BELADY)
OLD_FREQUENCY = {1: FirstFrequency, 2: SecondFrequency}  # by a recording's version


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
        self._clock = 0
        self._later, self._heat_array[:] = never - later, never - first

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
    """Count the hits and misses of the first `visits`, or of all, with these slots and policy."""
    if policy == BELADY:
        ranking: Policy = Belady(recording)
    elif policy == "frequency" and recording.version in OLD_FREQUENCY:
        ranking = OLD_FREQUENCY[recording.version](len(recording.misses), recording.width)
    else:
        ranking = POLICIES[policy](len(recording.misses), recording.width)
    cache = ExpertCache(layout, recording.width, ranking, lambda layer, expert, slot: ())
    prefetcher = Prefetcher(cache)
    tally = Tally()
    for n, layer in enumerate(itertools.islice(recording.layers, visits)):
        for note in recording.notes.get(n, ()):
            _apply(note, recording, cache, prefetcher)
        visit = slice(recording.starts[n], recording.starts[n + 1])
        experts = cast(list[ExpertId], recording.experts[visit].tolist())
        counts = recording.counts[visit]
        decoding = bool(recording.decoding[n])
        fetch = ExpertFetch(
            cache, layer, experts, counts, recording.batches[n], decoding, prefetcher
        )
        for note in recording.notes.get(n, ()):
            if note["type"] == "guess" and note["layer"] == layer + 1 and policy != BELADY:
                fetch.guess_next(note["experts"], 2 if note.get("when_idle") == 2 else 1)
        served = recording.served.get(n)
        for taken, _ in enumerate(fetch):
            if taken == served:
                break
        fetch.close()
        if served is None:
            tally.add(decoding, sum(counts), len(fetch.missed), recording.expert_bytes[layer])
    return tally


def _apply(note: Record, recording: Recording, cache: ExpertCache, prefetcher: Prefetcher) -> None:
    all_fit = cache.layout.slots == sum(recording.per_layer)
    knows_future = isinstance(cache.policy, Belady)
    match note["type"]:
        case "load" if all_fit or note["reason"] != PRELOAD:
            cache.load(note["layer"], note["experts"], note["reason"])
        case "drop":
            for expert in note["experts"]:
                cache.forget(note["layer"], expert)
        case "hint" if not knows_future:
            cache.policy.hint(note["layer"] * cache.per_layer, note["experts"], note["shares"])
        case "foretell" if not knows_future:
            prefetcher.predict(note["layer"], note["experts"], note.get("known"))
        case "abandon" if "known" in note:
            prefetcher.end_step()
        case "abandon":
            prefetcher.close()
        case "lend" if not all_fit:
            prefetcher.close()  # nothing is left of it, unless the recording is damaged
            cache.lend(min(note["size"], cache.layout.lendable_bytes(recording.per_token)))
        case "share" if cache.layout.givable:  # other budgets keep the draft's share fixed
            cache.share(note["size"] // cache.layout.sizes[cache.layout.draft_class])
        case "reclaim" if not all_fit:
            cache.reclaim()


def layout_of(recording: Recording, slots: int) -> SlotLayout:
    per_token = recording.per_token
    if slots < per_token:
        raise InputError(
            f"Each token uses {per_token} experts of a layer. Give at least that many slots."
        )
    if slots == recording.layout.slots:
        return recording.layout
    return SlotLayout.of(recording.slot_bytes, recording.per_layer, per_token, slots)


def layout_within(recording: Recording, budget: int) -> SlotLayout:
    """What the planner would choose, with the recorded run's other options."""
    steps = [step for step in recording.budgets if step.least <= budget]
    if not steps:
        least = recording.budgets[0].least
        raise BudgetError(
            f"A budget of {format_size(budget)} is too small for {recording.name}. The least that "
            f"would do is {format_size(least)}: --mem-budget {least >> 20}M"
        )
    ratio = recording.page_table_ratio
    room = budget * ratio // (ratio + 1) - steps[-1].fixed_bytes
    layout = SlotLayout.within(recording.slot_bytes, recording.per_layer, recording.per_token, room)
    return layout_of(recording, min(layout.slots, max(steps[-1].most_slots, recording.per_token)))


def budget_for(recording: Recording, layout: SlotLayout) -> int:
    """The budget that gives these slots: the run's own if it does, or else the least."""
    limited = layout.slots < sum(recording.per_layer)
    could_be_own = limited and recording.budget >= recording.budgets[0].least
    if could_be_own and layout == recording.layout == layout_within(recording, recording.budget):
        return recording.budget
    for step, above in itertools.zip_longest(recording.budgets, recording.budgets[1:]):
        mapped = step.fixed_bytes + layout.bytes
        budget: int = max(step.least, mapped + math.ceil(mapped / recording.page_table_ratio))
        if above is None or (budget < above.least and layout.slots <= step.most_slots):
            break
    return budget
