"""What would help: all of the host's memory, twice that, or a drive twice as fast."""

from __future__ import annotations

import math

from dsv41_stream.common.sizes import budget_text, format_size
from dsv41_stream.memory.hardware import is_strix_halo

from .reading import Recording
from .replay import budget_for, layout_of, layout_within, replay
from .report import CURVE_VISITS, Outcome, predicted
from .speed import Prices, load_speed

WORTH_BUYING = 1.1  # a smaller gain is within the error of the prediction
WORTH_RAISING = 1.02  # a budget costs nothing


class Choices:
    """Replays of the run with its own memory, and with more unless it held every expert."""

    def __init__(self, r: Recording, prices: Prices, policy: str) -> None:
        self._r = r
        self._prices = prices
        self._policy = policy
        self._own = own = budget_for(r, r.layout)
        self._soldered = is_strix_halo(*r.hardware)
        self._for_all = budget_for(r, layout_of(r, sum(r.per_layer)))
        self._raised = self._bought = own  # the budgets that this host allows, and a larger one
        if r.layout.slots < sum(r.per_layer):
            self._raised = max(min(r.most_budget or own, self._for_all), own)
            self._bought = self._raised
            if not self._soldered:
                self._bought = max(min(2 * self._raised, self._for_all), r.budgets[0].least)
        layouts = {own: r.layout}
        for budget in (self._raised, self._bought):
            if budget != own:
                layouts[budget] = layout_within(r, budget)
        self._replays = {
            budget: (layout.slots, replay(r, layout, policy, CURVE_VISITS))
            for budget, layout in layouts.items()
        }
        self.budgets = list(layouts)

    def outcome(self, budget: int, read_speed: float | None = None) -> Outcome:
        slots, tally = self._replays[budget]
        prices = self._prices.with_drive(read_speed) if read_speed else self._prices
        return predicted(prices, tally, self._policy, slots, budget)

    def _seconds(self, outcome: Outcome) -> float:
        phases = [(self._r.prefill, outcome.prefill_tok_s), (self._r.decode, outcome.decode_tok_s)]
        return sum(sums["tokens"] / speed if speed else sums["seconds"] for sums, speed in phases)

    def _gain(self, base: int, budget: int, read_speed: float | None = None) -> float:
        """How many times as fast the run is with `budget` and that drive as with `base`."""
        return self._seconds(self.outcome(base)) / self._seconds(self.outcome(budget, read_speed))

    def advice(self) -> str:
        if not (self._seconds(self.outcome(self._own)) and self._prices.read_speed):
            return "The recording holds too little to say what to buy."
        sentences = [self._what_to_buy(2 * self._prices.read_speed)]
        if (gain := self._gain(self._own, self._raised)) >= WORTH_RAISING:
            rounding = math.ceil if self._raised == self._for_all else math.floor
            capped = "" if self._own == self._r.budget else " and no --cache-slots"
            sentences.insert(
                0,
                f"Raise the budget: the machine had room for --mem-budget "
                f"{budget_text(self._raised, rounding)}{capped}, which would make this run "
                f"{gain - 1:.0%} faster. What follows assumes that.",
            )
        elif self._r.most_budget is None and self._own < self._for_all:
            sentences.append(
                "This recording does not say how much memory the machine had to spare: "
                "`dsv41-stream plan` shows whether you can just raise the budget."
            )
        return " ".join(sentences)

    def _what_to_buy(self, faster_drive: float) -> str:
        """The advice for a machine whose budget has been raised as far as it goes."""
        base = self._raised
        if base >= self._for_all:
            return "Buy neither memory nor a drive: every expert fits, and is read only once."
        by_memory = self._gain(base, self._bought)
        by_drive = self._gain(base, base, faster_drive)
        memory = f"{format_size(self._bought)} in place of {format_size(base)}"
        drive = "a drive twice as fast (or a second one, with --mirror)"
        if self._soldered:
            verdict = "Buy a drive" if by_drive >= WORTH_BUYING else "Buy nothing"
            return (
                f"{verdict}: {drive} would make this run {by_drive:.1f} times as fast. A Strix "
                "Halo's memory is soldered, so none can be added."
            )
        if max(by_memory, by_drive) < WORTH_BUYING:
            return (
                f"Buy neither memory nor a drive: neither {memory} nor a drive twice as fast "
                f"would make this run {WORTH_BUYING - 1:.0%} faster."
            )
        if by_memory >= by_drive:
            return (
                f"Buy memory: {memory} would make this run {by_memory:.1f} times as fast, and "
                f"{drive} {by_drive:.1f} times."
            )
        return (
            f"Buy a drive: {drive} would make this run {by_drive:.1f} times as fast, and "
            f"{memory} of memory {by_memory:.1f} times."
        )


def describe_drive(r: Recording, prices: Prices) -> str | None:
    if not prices.read_speed:
        return None
    sentence = f"This drive serves misses at about {format_size(round(prices.read_speed))}/s"
    if loading := load_speed(r):
        sentence += f", and loaded the model at {format_size(round(loading))}/s"
    return f"{sentence}."
