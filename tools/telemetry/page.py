"""Lays out the page's charts. page.html draws them as SVG, with no script and nothing to fetch."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from importlib import resources
from typing import Any

import jinja2

from dsv41_stream.common.sizes import format_size

from . import report
from .advice import Choices, describe_drive
from .reading import Recording
from .report import Outcome
from .speed import Prices

PLOT = {"left": 48, "right": 500, "top": 12, "bottom": 202}  # in a view of 520 x 246
MAP_WIDTH = 1020
MAP_ROW = 11
DRIVE_FACTORS = (0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4)  # of this drive's speed

Chart = dict[str, Any]
Measure = Callable[[Outcome], float | None]
Point = tuple[float, Outcome]  # bytes of memory, or bytes a second


def render(
    r: Recording,
    prices: Prices,
    rows: Sequence[tuple[str, Outcome]],
    curves: Mapping[str, Sequence[Outcome]],
    choices: Choices,
    notes: Sequence[str],
) -> str:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["size"] = format_size
    source = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    return environment.from_string(source).render(
        r=r,
        report=report,
        advice=choices.advice(),
        drive=describe_drive(r, prices),
        rows=rows,
        points=[("replayed", outcome) for curve in curves.values() for outcome in curve],
        notes=notes,
        charts=_charts(rows[0][1], curves, choices, prices.read_speed),
        plot=PLOT,
        heat=_heat_map(r),
    )


def _charts(
    run: Outcome,
    curves: Mapping[str, Sequence[Outcome]],
    choices: Choices,
    read_speed: float | None,
) -> list[Chart]:
    by_budget = {policy: [(o.budget_bytes, o) for o in curves[policy]] for policy in curves}
    speeds = [factor * read_speed for factor in DRIVE_FACTORS] if read_speed else []
    by_drive = {
        f"in {format_size(budget)}": [(speed, choices.outcome(budget, speed)) for speed in speeds]
        for budget in choices.budgets
    }
    measures: dict[str, Measure] = {
        "Decoding": lambda o: o.decode_tok_s,
        "Prefill": lambda o: o.prefill_tok_s,
    }
    here = (run.budget_bytes, run)
    charts = []
    for phase, measure in measures.items():
        if not measure(run):
            continue
        title = f"{phase}: predicted tokens/s by"
        charts.append(_chart(f"{title} memory", "memory budget, {}", by_budget, here, measure))
        if read_speed:
            chart = _chart(f"{title} drive", "drive, {}/s", by_drive, (read_speed, run), measure)
            charts.append(chart | {"first_colour": 3})
    if run.decode_hit_rate is not None:
        title = "Hit rate while decoding, %"
        charts.append(_chart(title, "memory budget, {}", by_budget, here, _percent_of_hits))
    return charts


def _percent_of_hits(outcome: Outcome) -> float:
    return 100 * (outcome.decode_hit_rate or 0)


def _ticks(high: float) -> list[float]:
    """Round numbers from zero to `high` or just past it."""
    power = 10.0 ** math.floor(math.log10((high or 1) / 6))
    step = next(power * n for n in (1, 2, 5, 10) if power * n * 6 >= (high or 1))
    return [step * n for n in range(max(math.ceil(high / step - 1e-9), 1) + 1)]


def _chart(
    title: str, axis: str, lines: Mapping[str, Sequence[Point]], run: Point, measure: Measure
) -> Chart:
    every = [run, *(point for line in lines.values() for point in line)]
    most = max(x for x, _ in every)
    unit = "GiB" if most >= 4 << 30 else "MiB"
    size = 1 << 30 if unit == "GiB" else 1 << 20
    low = min(x for x, _ in every) / size * 0.95
    high = most / size * 1.02
    step = _ticks(high - low)[1]
    xs = [step * n for n in range(math.ceil(low / step), math.floor(high / step) + 1)]
    ys = _ticks(max(measure(outcome) or 0 for _, outcome in every))

    def across(x: float) -> float:
        return round(PLOT["left"] + (PLOT["right"] - PLOT["left"]) * (x - low) / (high - low), 1)

    def up(y: float) -> float:
        return round(PLOT["bottom"] - (PLOT["bottom"] - PLOT["top"]) * y / ys[-1], 1)

    def place(x: float, outcome: Outcome) -> tuple[float, float, str]:
        value = measure(outcome) or 0
        where = axis.format(format_size(round(x)))
        return across(x / size), up(value), f"{where}, {outcome.slots:,} slots: {value:,.1f}"

    return {
        "title": title,
        "axis": axis.format(unit),
        "xs": [(across(x), f"{x:,g}") for x in xs],
        "ys": [(up(y), f"{y:,g}") for y in ys],
        "lines": {name: [place(*point) for point in line] for name, line in lines.items()},
        "run": place(*run),
        "first_colour": 0,
    }


def _heat_map(r: Recording) -> dict[str, Any]:
    decoding = any(r.uses[True])
    uses = r.uses[decoding]
    most = max(*uses, 1)
    cells = [
        (*divmod(number, r.width), count, round(math.sqrt(count / most), 2))
        for number, count in enumerate(uses)
        if count
    ]
    return {
        "phase": "decoding" if decoding else "prefilling",
        "cells": cells,
        "most": most,
        "width": MAP_WIDTH,
        "column": MAP_WIDTH / r.width,
        "row": MAP_ROW,
        "experts": range(0, r.width, max(int(_ticks(r.width / 2)[1]), 1)),
    }
