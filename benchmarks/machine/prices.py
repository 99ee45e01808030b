"""How long a launch takes: the largest of its bytes, its matrix work and its vector work."""

import math
from functools import cache
from typing import NamedTuple

import constants
from emulator import counting

from dsv41_stream.runtime.backends.gpu.inspection import inspect
from dsv41_stream.runtime.backends.gpu.launch import Launch, Shape
from dsv41_stream.runtime.batch import MAX_DECODE_ROWS
from dsv41_stream.runtime.views import Space, View, row_bytes

LANES = 32
FLOPS_PER_WMMA = 2 * 16**3
POSITIONS_PER_OCTAVE = 6  # at which a kernel that depends on its position is counted anew


class Price(NamedTuple):
    seconds: float
    limit: str


class Described(Launch):
    """With the `values` that `Binder.launch` was given."""


def describing(bind):
    def launch(binder, kernel, grid, warps, **values):
        described = Described(*bind(binder, kernel, grid, warps, **values))
        described.values = values
        return described

    return launch


def is_for_experts(launch):
    offsets = launch.values.get("offsets")
    return bool(offsets and offsets.rows)


class Prices:
    """`launch_now(launch)` puts a launch on the emulator."""

    def __init__(self, target, reserved, launch_now):
        self._target = target
        self._reserved = reserved  # where the backend's own tables and scratch begin
        self._launch_now = launch_now
        self._counts = {}

    def of(self, launch, position, experts, routes):
        """A launch for experts serves that many of them, with that many routes in all."""
        values = launch.values
        kernel = launch.variant.kernel.__name__
        if is_for_experts(launch) and kernel == "gemv":
            lane_instructions = _routed_gemv(self._target, launch.variant, experts, routes)
            flops = 0
            matrices = experts
        else:
            counts = self._counted(launch, position + values.get("at", 0))
            groups = math.prod(launch.grid)
            lane_instructions = groups * counts.vector * LANES
            flops = groups * counts.matrix * FLOPS_PER_WMMA
            # A tile of routes has one expert, and a long lease takes several launches.
            matrices = min(experts, values["rows"] // values["m"]) if is_for_experts(launch) else 1
        weight_bytes = sum(shape.rows * shape.stride for shape in _matrices(launch.variant))
        size = matrices * weight_bytes + self._activation_bytes(launch)
        return max(
            Price(size / constants.MEMORY_BYTES_PER_SECOND, "bytes"),
            Price(flops / constants.MATRIX_FLOPS, "matrix"),
            Price(lane_instructions / constants.LANE_INSTRUCTIONS_PER_SECOND, "vector"),
        )

    def _counted(self, launch, position):
        """The binary's own instructions, as the emulator runs some of its workgroups."""
        is_positional = "step" in launch.variant.kernel.arg_names
        rows = launch.values.get("rows", 0)
        key = (
            launch.variant,
            rows if rows <= MAX_DECODE_ROWS else None,  # a decode product skips its spare rows
            is_positional and round(POSITIONS_PER_OCTAVE * math.log2(position + 256)),
        )
        if key not in self._counts:
            least_groups = 8 if is_positional else 2
            self._counts[key] = counting.count(lambda: self._launch_now(launch), least_groups)
        return self._counts[key]

    def _activation_bytes(self, launch):
        """Each buffer once. Scratch, and a wave that routes pick from, count the launch's rows."""
        views = {view for view in launch.values.values() if isinstance(view, View) and view.rows}
        routes = launch.values.get("routes")
        picks_rows = bool(routes and routes.rows)
        rows = launch.values.get("rows") or max(launch.grid)
        size = 0
        for view in views:
            is_scratch = view.space is Space.WORK and view.offset >= self._reserved
            used = min(view.rows, rows) if is_scratch or picks_rows else view.rows
            size += used * row_bytes(view.dtype, view.cols)
        return size


@cache
def _matrices(variant):
    return [shape for _, shape in variant.constants if isinstance(shape, Shape) and shape.rows]


_inspect = cache(inspect)


def _routed_gemv(target, variant, experts, routes):
    """Its workgroups take their work from an earlier launch, so its loop is read, not run."""
    loop = _inspect(target, variant)
    weights = sum(shape.rows * shape.cols for shape in _matrices(variant))
    further = loop.get("per_further_row", loop["per_weight"])
    return weights * (experts * loop["per_weight"] + (routes - experts) * further)
