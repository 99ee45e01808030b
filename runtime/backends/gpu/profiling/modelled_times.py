"""The cost model's time for each kernel of a workload, for `doctor` to print beside its own.

`benchmarks/machine` counts a kernel's instructions by running it on the emulator, which an install
does not have. Here they are read from the assembly, with each loop's rounds worked out from the
shapes. The bytes and the rule are the same.
"""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple

from dsv41_stream.runtime.backends.gpu.launch import Variant, compile_for
from dsv41_stream.runtime.backends.gpu.lowering.arguments import Reserved, divide_up
from dsv41_stream.runtime.backends.gpu.targets import Target
from dsv41_stream.runtime.backends.gpu.workload import Workload
from dsv41_stream.runtime.graph.views import Space, View

from . import cost_model
from .cost_model import Conditions, DescribedLaunch, DescribingBinder, Work
from .inspection import basic_blocks, inspect, instructions_per_weight

FLOPS_PER_WMMA = 2 * 16**3


class Instructions(NamedTuple):
    """Static counts of a binary's instructions."""

    straight: int  # vector instructions outside any loop
    looped: int
    matrix: int  # in loops


def modelled_seconds(target: Target, load: Workload, position: int) -> dict[Variant, float]:
    """The modelled time of each binary's first launch, in a graph. Empty unless on RDNA.

    Each route, or each tile of routes, has an expert of its own, as when `timing` measures them.
    """
    if not target.arch.startswith(("gfx11", "gfx12")):
        return {}
    reserved = Reserved(load.work)
    binder = DescribingBinder(target, reserved, dict.fromkeys(Space, 0), 16)
    seconds: dict[Variant, float] = {}
    for launch in load.launches(binder):
        assert isinstance(launch, DescribedLaunch)
        if launch.variant not in seconds:
            work = _work(target, launch, reserved, position)
            taken = cost_model.price(work).seconds
            seconds[launch.variant] = cost_model.LAUNCH_IN_GRAPH_SECONDS + taken
    return seconds


def _work(target: Target, launch: DescribedLaunch, reserved: Reserved, position: int) -> Work:
    values = launch.values
    is_gemv = launch.variant.kernel.__name__ == "gemv"
    experts = 1
    if cost_model.is_routed(launch):
        experts = values["rows"] // (1 if is_gemv else values["m"])
    work = cost_model.traffic(launch, reserved, Conditions(position, experts=experts))
    shapes = cost_model.matrices(launch)
    weights = sum(shape.rows * shape.cols for shape in shapes)

    if is_gemv and "per_weight" in (entry := inspect(target, launch.variant)):
        per_weight = instructions_per_weight(entry, values["rows"] // experts)
        return work._replace(lane_instructions=experts * weights * per_weight)

    assembly = compile_for(target, launch.variant).asm["amdgcn"]
    text = _instructions(assembly, has_choices=cost_model.is_routed(launch))
    flops = _matrix_flops(launch, weights, position) if text.matrix else 0
    rounds: float
    if flops:  # the loops run until the matrix unit has done its work
        rounds = flops / FLOPS_PER_WMMA / text.matrix / work.waves
    else:
        rounds = _rounds(launch, position)
    each_wave = text.straight + rounds * text.looped
    lane_instructions = work.waves * each_wave * target.warp_size
    return work._replace(matrix_flops=flops, lane_instructions=lane_instructions)


def _instructions(assembly: str, has_choices: bool) -> Instructions:
    """With `has_choices` a workgroup runs one of the loops, and that of a full tile is counted."""
    straight = 0
    vector: Counter[str] = Counter()  # by the loop's first block
    matrix: Counter[str] = Counter()
    for loop, block in basic_blocks(assembly):
        count = len(re.findall(r"^\s*v_(?!wmma)", block, re.M))
        if not loop:
            straight += count
            continue
        vector[loop] += count
        matrix[loop] += len(re.findall(r"^\s*v_wmma", block, re.M))
    if has_choices and matrix.total():
        [(fullest, _)] = matrix.most_common(1)
        return Instructions(straight // len(matrix), vector[fullest], matrix[fullest])
    return Instructions(straight, vector.total(), matrix.total())


def _matrix_flops(launch: DescribedLaunch, weights: int, position: int) -> int:
    values = launch.values
    if weights:
        return int(2 * weights * divide_up(values["rows"], values["m"]) * values["m"])
    if "window" in values:
        matmuls = sum(name in values for name in ("keys", "values"))
        keys = sum(cost_model.attended_keys(launch, position))
    elif "block" in values:
        matmuls = 1
        keys = cost_model.scored_keys(launch, position)
    else:
        return 0
    return int(2 * matmuls * keys * values["q"].rows * values["q"].cols)


def _rounds(launch: DescribedLaunch, position: int) -> int:
    """The loop iterations of a kernel that walks along a row, a tile at a time."""
    values = launch.values
    if "block" in values:
        return divide_up(cost_model.scored_keys(launch, position), values.get("n", 1))
    row = values.get("x", values.get("out"))
    if isinstance(row, View) and "k" in values and launch.grid[1] == 1:
        return divide_up(row.cols, values["k"])
    return 1
