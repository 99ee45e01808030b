"""What to buy: the recorded work with twice the memory, and with a drive twice as fast."""

from __future__ import annotations

from dsv41_stream.common.sizes import format_size

from .reading import Recording
from .replay import budget_for, layout_of, layout_within, replay
from .report import CURVE_VISITS, Outcome, predicted
from .speed import Prices, load_speed

WORTH_BUYING = 1.1  # a smaller gain is within the error of the prediction


class Choices:
    """Replays of the run with its own memory, and with more unless it held every expert."""

    def __init__(self, r: Recording, prices: Prices, policy: str) -> None:
        self._r = r
        self._prices = prices
        self._policy = policy
        own = budget_for(r, r.layout)
        layouts = {own: r.layout}
        if r.layout.slots < sum(r.per_layer):
            for_all = budget_for(r, layout_of(r, sum(r.per_layer)))
            more = max(min(2 * own, for_all), r.budgets[0][0])
            layouts[more] = layout_within(r, more)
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

    def advice(self) -> str:
        own = self.budgets[0]
        more = self.budgets[-1]
        seconds = self._seconds(self.outcome(own))
        if not (seconds and self._prices.read_speed):
            return "The recording holds too little to say what to buy."
        by_memory = seconds / self._seconds(self.outcome(more))
        by_drive = seconds / self._seconds(self.outcome(own, 2 * self._prices.read_speed))
        memory = f"{format_size(more)} in place of {format_size(own)}"
        drive = "a drive twice as fast (or a second one, with --mirror)"
        if len(self.budgets) == 1:
            return "Buy neither memory nor a drive: every expert fits, and is read only once."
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
