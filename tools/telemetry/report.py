"""The figures of a recording and its replays, and their forms as text and as CSV."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from dsv41_stream.common.sizes import format_size
from dsv41_stream.common.types import Progress
from dsv41_stream.expert_store.arena import SlotLayout

from .reading import Recording, Tally
from .replay import budget_for, layout_of, layout_within, replay
from .speed import Prices

CURVE_VISITS = 60_000  # a curve replays no more than these, many times over
ROUGH = (
    "The speeds are rough: too few of this run's layers missed, or too few did not. For better "
    "ones, record a few hundred tokens with about half of the experts in memory."
)


@dataclass(frozen=True)
class Outcome:
    """The figures of a run or a replay. Its fields are the keys of `--json`."""

    policy: str
    slots: int
    budget_bytes: int
    expert_hits: int
    expert_misses: int
    decode_expert_hits: int
    decode_expert_misses: int
    decode_hit_rate: float | None
    decode_tok_s: float | None  # of all the conversations in a batch together
    prefill_tok_s: float | None


def _outcome(policy: str, slots: int, budget: int, t: Tally) -> Outcome:
    counts = (t.hits, t.misses, t.decode_hits, t.decode_misses)
    return Outcome(policy, slots, budget, *counts, t.decode_hit_rate, None, None)


def _speed(sums: Mapping[str, float]) -> float | None:
    return sums["tokens"] / sums["seconds"] if sums["seconds"] else None


def recorded(r: Recording) -> Outcome:
    outcome = _outcome(r.policy, r.layout.slots, budget_for(r, r.layout), r.tally)
    return replace(outcome, decode_tok_s=_speed(r.decode), prefill_tok_s=_speed(r.prefill))


def predicted(prices: Prices, tally: Tally, policy: str, slots: int, budget: int) -> Outcome:
    return replace(
        _outcome(policy, slots, budget, tally),
        decode_tok_s=prices.decode.tokens_per_second(tally) if prices.decode else None,
        prefill_tok_s=prices.prefill.tokens_per_second(tally) if prices.prefill else None,
    )


def replayed(
    r: Recording, prices: Prices, layout: SlotLayout, policy: str, visits: int | None = None
) -> Outcome:
    tally = replay(r, layout, policy, visits)
    return predicted(prices, tally, policy, layout.slots, budget_for(r, layout))


def mean_batch(r: Recording) -> float | None:
    """The conversations in a decode step."""
    return r.decode_segments / r.decode_steps if r.decode_steps else None


def describe_batches(r: Recording) -> str | None:
    if r.decode_segments == r.decode_steps:
        return None
    return f"{mean_batch(r):.1f} conversations a step on average; tokens/s is their total"


def curves(
    r: Recording, prices: Prices, policies: Sequence[str], points: int, progress: Progress
) -> dict[str, list[Outcome]]:
    """For each policy, `points` budgets up to the one that holds every expert."""
    least = r.budgets[0][0]
    most = budget_for(r, layout_of(r, sum(r.per_layer)))
    budgets = sorted({least + (most - least) * n // points for n in range(1, points + 1)})
    found: dict[str, list[Outcome]] = {policy: [] for policy in policies}
    for policy, budget in itertools.product(policies, budgets):
        outcome = replayed(r, prices, layout_within(r, budget), policy, CURVE_VISITS)
        found[policy].append(replace(outcome, budget_bytes=budget))
        progress(sum(map(len, found.values())), len(policies) * len(budgets))
    return found


def caveats(r: Recording, prices: Prices) -> list[str]:
    notes = []
    if r.cut_short:
        notes.append("The recording ends in the middle of a line, which is left out.")
    if not prices.decode:
        notes.append("No token was decoded, so there is no decode hit rate or speed to predict.")
    elif not prices.decode.fitted:
        notes.append(ROUGH)
    if len(r.layers) > CURVE_VISITS:
        share = CURVE_VISITS / len(r.layers)
        notes.append(f"The range of budgets is replayed on the first {share:.0%} of the run.")
    return notes


def cells(o: Outcome) -> list[str]:
    """A row of the table, in the order of HEADINGS."""
    rate = "-" if o.decode_hit_rate is None else f"{o.decode_hit_rate:.1%}"
    speeds = ["-" if s is None else f"{s:,.1f}" for s in (o.decode_tok_s, o.prefill_tok_s)]
    counts = f"{o.expert_hits:,}", f"{o.expert_misses:,}"
    return [o.policy, format_size(o.budget_bytes), f"{o.slots:,}", *counts, rate, *speeds]


HEADINGS = [
    *("policy", "budget", "slots", "hits", "misses"),
    *("decode hit rate", "tokens/s", "prompt tokens/s"),
]
TIME_PARTS = {
    "compute_seconds": "computing",
    "expert_wait_seconds": "waiting for experts",
    "row_wait_seconds": "waiting for rows",
}


def text(r: Recording, rows: Sequence[tuple[str, Outcome]]) -> Iterator[str]:
    name = "".join(letter if letter.isprintable() else "?" for letter in f"{r.name} on {r.backend}")
    yield f"{name}: {sum(r.per_layer):,} experts in {len(r.per_layer)} layers\n"
    for phase, totals in (("prefill", r.prefill), ("decode", r.decode)):
        if seconds := totals["seconds"]:
            parts = ", ".join(f"{totals[k] / seconds:.0%} {part}" for k, part in TIME_PARTS.items())
            yield f"{phase:<9}{totals['tokens']:,} tokens in {seconds:.2f} s: {parts}"
            size = format_size(totals["bytes_read"])
            yield f"{'':<9}{size} read, {totals['evictions']:,} evictions"
    if batches := describe_batches(r):
        yield f"{'':<9}{batches}"
    for reason, count in r.loaded.items():
        yield f"{'loaded':<9}{count:,} experts by {reason.replace('_', ' ')}"
    table = [["", *HEADINGS], *([label, *cells(outcome)] for label, outcome in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    yield ""
    for label, *row in table:
        yield "  ".join([label.ljust(widths[0]), *map(str.rjust, row, widths[1:])])


def csv_lines(r: Recording) -> Iterator[str]:
    yield "layer,expert,uses,prefill_uses,decode_uses,misses"
    for layer, count in enumerate(r.per_layer):
        for expert in range(count):
            number = layer * r.width + expert
            prefill = r.uses[False][number]
            decode = r.uses[True][number]
            yield f"{layer},{expert},{prefill + decode},{prefill},{decode},{r.misses[number]}"
