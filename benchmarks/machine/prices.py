"""What each launch does, counted on the emulator and priced by the package's `cost_model`."""

import ctypes
import json
import math
from functools import cache

import numpy as np
from emulator import counting
from triton.runtime.cache import get_cache_manager

from dsv41_stream.runtime.backends.gpu.launch import compile_for
from dsv41_stream.runtime.backends.gpu.profiling import cost_model
from dsv41_stream.runtime.backends.gpu.profiling.inspection import inspect
from dsv41_stream.runtime.graph.batch import MAX_DECODE_ROWS

LANES = 32
FLOPS_PER_WMMA = 2 * 16**3
ROUTES_STEP = 16  # at which a tile of routes is counted anew
LENGTHS_PER_OCTAVE = 3  # at which a kernel that depends on its position is counted anew


def memory_at(address, dtype, count):
    return np.frombuffer((ctypes.c_char * (count * dtype().itemsize)).from_address(address), dtype)


def argument(launch, name):
    return launch.arguments[launch.variant.kernel.arg_names.index(name)]


def describing(bind):
    def launch(binder, kernel, grid, warps, **values):
        described = cost_model.DescribedLaunch(*bind(binder, kernel, grid, warps, **values))
        described.values = values
        return described

    return launch


class Prices:
    """`launch_now(launch)` puts a launch on the emulator."""

    def __init__(self, target, reserved, launch_now):
        self._target = target
        self._reserved = reserved
        self._launch_now = launch_now
        self._counts = {}

    def of(self, launch, conditions, routes):
        """A launch for experts serves `conditions.experts` of them, with `routes` routes in all."""
        values = launch.values
        if cost_model.is_routed(launch) and launch.variant.kernel.__name__ == "gemv":
            work = cost_model.traffic(launch, self._reserved, conditions)
            instructions = _routed_gemv(self._target, launch, conditions.experts, routes)
            waves = work.waves * conditions.experts // values["rows"]  # the others end at once
            return cost_model.price(work._replace(lane_instructions=instructions, waves=waves))
        if "routes" in values and values["routes"].rows:
            conditions, (vector, matrix) = self._of_tiles(launch, conditions)
        else:
            vector, matrix = self._counted(launch, conditions.position)
        work = cost_model.traffic(launch, self._reserved, conditions)
        groups = math.prod(launch.grid)
        return cost_model.price(
            work._replace(
                lane_instructions=groups * vector * LANES,
                matrix_flops=groups * matrix * FLOPS_PER_WMMA,
            )
        )

    def _of_tiles(self, launch, conditions):
        """A prompt's routes: their conditions, and a workgroup's mean counts.

        A workgroup's work depends on how full its tile is. So each height is counted once, with
        the launch's table of routes rewritten for the while.
        """
        height = launch.values.get("m", 1)
        count = launch.values.get("rows", launch.grid[0])
        table = memory_at(argument(launch, "routes"), np.int32, count).reshape(-1, height)
        fills = (table >= 0).sum(1)
        steps = np.bincount(-(-fills // ROUTES_STEP)).tolist()  # tiles, by their fill
        total = np.zeros(2)
        for step, tiles in enumerate(steps):
            if tiles and step:
                total += tiles * np.array(self._counted_at_fill(launch, table, step * ROUTES_STEP))
        experts = min(conditions.experts, len(table))  # a long lease takes several launches
        return conditions._replace(experts=experts, routes=int(fills.sum())), total / len(table)

    def _counted_at_fill(self, launch, table, fill):
        key = (launch.variant, fill)
        if key not in self._counts:
            routes = table.copy()
            table[:] = np.where(np.arange(table.shape[1]) < fill, 0, -1)
            self._counts[key] = self._count(launch, f"counts-fill-{fill}.json", 1)[:2]
            table[:] = routes
        return self._counts[key]

    def _counted(self, launch, position):
        """A workgroup's vector and matrix instructions, as the emulator runs a few."""
        rows = launch.values.get("rows", 0)
        length = _keys_walked(launch, position)
        key = (
            launch.variant,
            rows if rows <= MAX_DECODE_ROWS else 0,  # a decode matmul skips its spare rows
            round(LENGTHS_PER_OCTAVE * math.log2(length)),
        )
        if key not in self._counts:
            self._counts[key] = self._count(launch, "counts-{}-{}.json".format(*key[1:]), length)
        vector, matrix, counted_length = self._counts[key]
        return vector * length / counted_length, matrix * length / counted_length

    def _count(self, launch, name, length):
        """Counting is slow, so the result is kept beside the binary in Triton's cache."""
        store = get_cache_manager(compile_for(self._target, launch.variant).hash)
        if not store.has_file(name):
            least_groups = 8 if "step" in launch.variant.kernel.arg_names else 2
            counts = counting.count(lambda: self._launch_now(launch), least_groups)
            store.put(json.dumps([*counts, length]), name, binary=False)
        with open(store.get_file(name)) as file:
            return json.load(file)


def _keys_walked(launch, position):
    """What a kernel's instructions grow with as its context does; 1 if they do not."""
    if cost_model.is_indexer(launch):
        return max(cost_model.scored_keys(launch, position), 1)
    if "window" in launch.values:
        return sum(cost_model.attended_keys(launch, position))
    return 1


_inspect = cache(inspect)


def _routed_gemv(target, launch, experts, routes):
    """Its workgroups take their work from an earlier launch, so its loop is read, not run."""
    loop = _inspect(target, launch.variant)
    weights = sum(shape.rows * shape.cols for shape in cost_model.matrices(launch))
    return weights * (experts * loop["per_weight"] + (routes - experts) * loop["per_further_row"])
