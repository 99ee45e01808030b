"""Lays out the page's charts. page.html draws them as SVG, with no script and nothing to fetch."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from importlib import resources
from typing import Any

import jinja2

from dsv41_stream.memory.sizes import format_size

from . import report
from .reading import Recording
from .report import Outcome

LEFT, RIGHT, TOP, BOTTOM = 48, 500, 12, 252  # of a chart's plot, in a view of 520 x 296
MAP_WIDTH, MAP_ROW = 1020, 11


def render(
    r: Recording,
    rows: Sequence[tuple[str, Outcome]],
    curves: Mapping[str, Sequence[Outcome]],
    notes: Sequence[str],
) -> str:
    run, charts = rows[0][1], []
    if run.decode_hit_rate is not None:
        rate = _chart(curves, run, lambda o: 100 * (o.decode_hit_rate or 0), "%")
        speed = _chart(curves, run, lambda o: o.decode_tok_s or 0, "")
        charts = [("Hit rate while decoding", rate), ("Predicted tokens/s", speed)]
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["size"] = format_size
    source = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    return environment.from_string(source).render(
        r=r,
        report=report,
        rows=rows,
        curves=curves,
        points=[("replayed", outcome) for curve in curves.values() for outcome in curve],
        notes=notes,
        charts=charts,
        plot={"left": LEFT, "right": RIGHT, "top": TOP, "bottom": BOTTOM},
        heat=_heat_map(r),
    )


def _ticks(high: float) -> list[float]:
    """Round numbers from zero to `high` or just past it."""
    power = 10.0 ** math.floor(math.log10((high or 1) / 6))
    step = next(power * n for n in (1, 2, 5, 10) if power * n * 6 >= (high or 1))
    return [step * n for n in range(max(math.ceil(high / step - 1e-9), 1) + 1)]


def _chart(
    curves: Mapping[str, Sequence[Outcome]],
    run: Outcome,
    value: Callable[[Outcome], float],
    suffix: str,
) -> dict[str, Any]:
    every = [run, *(outcome for curve in curves.values() for outcome in curve)]
    least, most = (pick(outcome.budget_bytes for outcome in every) for pick in (min, max))
    unit, size = ("GiB", 1 << 30) if most >= 4 << 30 else ("MiB", 1 << 20)
    low, high = least / size * 0.95, most / size * 1.02
    step, ys = _ticks(high - low)[1], _ticks(max(map(value, every)))
    xs = [step * n for n in range(math.ceil(low / step), math.floor(high / step) + 1)]

    def across(x: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (x - low) / (high - low), 1)

    def up(y: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * y / ys[-1], 1)

    def point(o: Outcome) -> tuple[float, float, str]:
        label = f"{o.policy}, {format_size(o.budget_bytes)}, {o.slots:,} slots: {value(o):.1f}"
        return across(o.budget_bytes / size), up(value(o)), label + suffix

    return {
        "unit": unit,
        "xs": [(across(x), f"{x:,g}") for x in xs],
        "ys": [(up(y), f"{y:,g}{suffix}") for y in ys],
        "lines": {policy: list(map(point, curve)) for policy, curve in curves.items()},
        "run": point(run),
    }


def _heat_map(r: Recording) -> dict[str, Any]:
    decoding = any(r.uses[True])
    uses, width = r.uses[decoding], MAP_WIDTH / r.width
    most = max(*uses, 1)
    cells = [
        (*divmod(number, r.width), count, round(math.sqrt(count / most), 2))
        for number, count in enumerate(uses)
        if count
    ]
    return {
        "phase": "decoding" if decoding else "reading prompts",
        "cells": cells,
        "most": most,
        "width": MAP_WIDTH,
        "column": width,
        "row": MAP_ROW,
        "experts": range(0, r.width, max(int(_ticks(r.width / 2)[1]), 1)),
    }
