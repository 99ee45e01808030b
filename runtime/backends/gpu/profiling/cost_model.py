"""What a kernel launch would cost on a Strix Halo. An estimate, from rates that others reported.

`benchmarks/machine` prices every launch by this rule, and `doctor` prints it beside each kernel's
measured time. The constants are fixed: change the kernels, never these.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from dsv41_stream.runtime.backends.gpu.launch import Launch, Shape
from dsv41_stream.runtime.backends.gpu.lowering.arguments import Binder, Reserved, divide_up
from dsv41_stream.runtime.graph.views import ALIASING_PITCH, Space, View, row_bytes

LAUNCH_SECONDS = 10e-6  # and of a copy
LAUNCH_IN_GRAPH_SECONDS = 1.75e-6
MEMORY_LATENCY_SECONDS = 2.5e-6
MEMORY_BYTES_PER_SECOND = 220e9
ALIASED_BYTES_PER_SECOND = 80e9  # of a matrix whose rows all fall on the same memory channels
MATRIX_FLOPS = 25e12
LANE_INSTRUCTIONS_PER_SECOND = 3.7e12
SIMDS = 80


class Work(NamedTuple):
    """What one launch does, over all its workgroups."""

    size: float = 0.0  # bytes read or written, apart from `aliased_size`
    aliased_size: float = 0.0
    matrix_flops: float = 0.0
    lane_instructions: float = 0.0  # vector instructions, times the lanes of a wave
    waves: int = SIMDS


class Price(NamedTuple):
    """A launch's time on the device, without the fixed cost of launching it."""

    seconds: float
    limit: str  # "bytes", "matrix" or "vector": the largest part


def price(work: Work) -> Price:
    """The rule. "Waves" are the GPU's wavefronts here, not the engine's prefill waves."""
    memory = (
        MEMORY_LATENCY_SECONDS
        + work.size / MEMORY_BYTES_PER_SECOND
        + work.aliased_size / ALIASED_BYTES_PER_SECOND
    )
    share = busy_share(work.waves)
    matrix = work.matrix_flops / MATRIX_FLOPS / share
    vector = work.lane_instructions / LANE_INSTRUCTIONS_PER_SECOND / share
    _, limit = max((memory, "bytes"), (matrix, "matrix"), (vector, "vector"))
    return Price((max(matrix, vector) ** 4 + memory**4) ** 0.25, limit)


def busy_share(waves: int) -> float:
    """The share of the SIMDs that equal waves keep busy. The last round may leave some idle."""
    waves = max(waves, 1)
    return waves / (SIMDS * divide_up(waves, SIMDS))


class DescribedLaunch(Launch):
    """A launch with the views and numbers that it was bound from."""

    values: Mapping[str, Any]


class DescribingBinder(Binder):
    def launch(
        self, kernel: Any, grid: tuple[int, ...], warps: int, **values: object
    ) -> DescribedLaunch:
        described = DescribedLaunch(*super().launch(kernel, grid, warps, **values))
        described.values = values
        return described


class Conditions(NamedTuple):
    """What a launch's cost depends on, and its arguments do not say."""

    position: int  # of the batch's first row
    contexts: int = 1  # whose KV caches the batch reads
    experts: int = 1  # whose matrices a routed launch reads
    routes: int | None = None  # in prefill's tiles, if they have padding


def is_routed(launch: DescribedLaunch) -> bool:
    offsets = launch.values.get("offsets")
    return bool(offsets and offsets.rows)


def matrices(launch: Launch) -> list[Shape]:
    constants = launch.variant.constants
    return [shape for _, shape in constants if isinstance(shape, Shape) and shape.rows]


def traffic(launch: DescribedLaunch, reserved: Reserved, conditions: Conditions) -> Work:
    """The bytes of a launch: its weights, its buffers and its part of the KV cache, each once."""
    size = _buffer_bytes(launch, reserved, conditions) + _cache_bytes(launch, conditions)
    aliased_size = 0
    for shape in matrices(launch):
        weight_bytes = shape.rows * shape.stride * (conditions.experts if is_routed(launch) else 1)
        if shape.rows > 1 and shape.stride % ALIASING_PITCH == 0:
            aliased_size += weight_bytes
        else:
            size += weight_bytes
    return Work(size, aliased_size, waves=math.prod(launch.grid) * launch.variant.warps)


def scored_keys(launch: DescribedLaunch, position: int) -> int:
    """How many index scores each row of an indexer's launch has."""
    values = launch.values
    ratio = values["keys"].shape.ratio if "keys" in values else values["ratio"]
    visible: int = (position + values["at"] + values["scores"].rows) // ratio
    candidates = values.get("candidates")
    if candidates and candidates.rows:
        visible = min(visible, candidates.cols * values["block"])
    return min(visible, int(values["scores"].cols))


def attended_keys(launch: DescribedLaunch, position: int) -> tuple[int, int]:
    """How many window rows and extra rows each token of an attention's launch has."""
    values = launch.values
    length = position + values["at"] + values["q"].rows
    selected = values["selected"]
    extra = min(length, selected.cols if selected.rows else 0)
    if values["all_rows"]:
        extra = length // values["extra"].shape.ratio
    return min(length, values["window"]), extra


def is_indexer(launch: DescribedLaunch) -> bool:
    return "scores" in launch.values and "block" in launch.values


def _buffer_bytes(launch: DescribedLaunch, reserved: Reserved, conditions: Conditions) -> int:
    """The bytes of a launch's buffers. Scratch and routed inputs count only the rows it uses."""
    values = launch.values
    views = {view for view in values.values() if isinstance(view, View) and view.rows}
    routes = values.get("routes")
    picks_rows = bool(routes and routes.rows)
    rows = values.get("rows") or (values["q"].rows if "q" in values else launch.grid[0])
    if picks_rows and conditions.routes is not None:
        rows = conditions.routes
    size = 0
    for view in views:
        is_scratch = view.space is Space.WORK and view.offset >= reserved.step.offset
        used = min(view.rows, rows) if is_scratch or picks_rows else view.rows
        cols = view.cols
        if is_indexer(launch) and view == values["scores"]:
            cols = scored_keys(launch, conditions.position)
        size += used * row_bytes(view.dtype, cols)
    return size


def _cache_bytes(launch: DescribedLaunch, conditions: Conditions) -> int:
    """A launch's KV cache bytes. A context's rows share all but their selected keys."""
    values = launch.values
    if "window" in values:
        rows = values["q"].rows
        window, selected = attended_keys(launch, conditions.position)
        rings = {values[name] for name in ("keys", "values") if name in values}
        in_window = (conditions.contexts * window + rows) * sum(ring.shape.stride for ring in rings)
        readers = min(conditions.contexts, rows) if values["all_rows"] else rows
        return int(in_window + readers * selected * values["extra"].shape.stride)
    if is_indexer(launch) and "keys" in values:
        keys = values["keys"].shape
        rows = values["scores"].rows
        scored = rows * scored_keys(launch, conditions.position)
        visible = (conditions.position + values["at"] + rows) // keys.ratio
        return int(min(scored, min(conditions.contexts, rows) * visible) * keys.stride)
    if "cache" in values:  # a row is written for each token
        return int(launch.grid[0] * values["cache"].shape.stride)
    if "inputs" in values:
        groups = divide_up(launch.grid[0], values["ratio"])  # only a group's last row pools it
        return int(groups * values["ratio"] * values["inputs"].shape.stride)
    return 0
