"""The launches of matrix products and FFNs."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ... import ops
from ...views import BLOCKS, NOTHING, Kind, Space, View
from .arguments import Binder, divide_up, power_of_two
from .kernels import products as kernels
from .launch import Launch
from .targets import INTERPRETER


def _is_quantized(weight: View) -> bool:
    return BLOCKS[weight.kind][0] > 1


def _gemv_tile(b: Binder, height: int, *weights: View) -> dict[str, int]:
    """A program takes `n` rows: `units` runs of 16 of each at a time, or `k` floats."""
    lanes, depth, cols = b.tiles.gemv_lanes, b.tiles.gemv_depth, weights[0].cols
    if any(map(_is_quantized, weights)):
        units = math.gcd(cols // 16, lanes)
        lanes = max(min(lanes, power_of_two(height) * units), b.target.warp_size)
        n = max(min(depth * lanes // units, power_of_two(height)), lanes // units)
    else:
        units, n = 0, min(power_of_two(divide_up(height, b.tiles.programs)), lanes // 16)
        lanes = lanes if height >= b.tiles.programs else max(lanes, 256)
    return {"n": n, "k": min(power_of_two(cols), 16 * lanes // n), "units": units, "lanes": lanes}


def _gemv_warps(b: Binder, tile: dict[str, int]) -> int:
    return max(tile["lanes"] // b.target.warp_size, 1)


def gemv(
    b: Binder, op: ops.Matmul, other: ops.Matmul | None = None, experts: View = NOTHING
) -> Launch:
    """`other` has the same `x`, and neither then has groups."""
    other_out, second = (other.out, other.weight) if other else (NOTHING, NOTHING)
    height = op.weight.rows // op.groups
    tile = _gemv_tile(b, height, op.weight, second)
    blocks = op.groups * divide_up(height, tile["n"]) + divide_up(second.rows, tile["n"])
    return b.launch(
        kernels.gemv,
        (blocks * op.out.rows,),
        _gemv_warps(b, tile),
        out=op.out,
        x=op.x,
        weight=b.matrix(op.weight),
        other_out=other_out,
        other=b.matrix(second),
        experts=experts,
        offsets=b.own.offsets if experts.rows else NOTHING,
        rows=op.out.rows,
        groups=op.groups,
        dot4=b.target.dot4,
        **tile,
    )


def decode_ffn(b: Binder, op: ops.Ffn | ops.RoutedFfn) -> Iterator[Launch]:
    """Two launches, for all the routes of a layer whose experts have offsets."""
    experts = op.experts if isinstance(op, ops.RoutedFfn) else NOTHING
    routes = experts.cols or 1
    [scratch] = b.own.carve((op.gate.rows, Kind.F32), multiple=routes)
    tile = _gemv_tile(b, op.gate.rows, op.gate, op.up)
    for first in range(0, op.out.rows, scratch.rows):
        rows = min(scratch.rows, op.out.rows - first)
        hidden, chosen = scratch.first(rows), experts.span(first // routes, experts.rows)
        yield b.launch(
            kernels.gated_gemv,
            (divide_up(op.gate.rows, tile["n"]) * rows,),
            _gemv_warps(b, tile),
            out=hidden,
            x=op.x.span(first // routes, rows // routes),
            gate=b.matrix(op.gate),
            up=b.matrix(op.up),
            experts=chosen,
            offsets=b.own.offsets if experts.rows else NOTHING,
            rows=rows,
            limit=float(op.limit),
            dot4=b.target.dot4,
            **tile,
        )
        yield gemv(b, ops.Matmul(op.out.span(first, rows), hidden, op.down), experts=chosen)


def _narrow(
    b: Binder, halves: View, scales: View, x: View, routes: View = NOTHING, per_token: int = 1
) -> Launch:
    k = min(power_of_two(x.cols), b.tiles.columns)
    values = {"halves": halves, "scales": scales, "x": x, "routes": routes}
    return b.launch(kernels.narrow, (halves.rows,), b.warps(k), **values, per_token=per_token, k=k)


def _gemm(
    b: Binder,
    op: ops.Matmul,
    scales: View,
    up: View = NOTHING,
    limit: float = 0.0,
    routes: View = NOTHING,
) -> Launch:
    routed = op.weight.space is Space.SLOTS
    height, cols = op.weight.rows // op.groups, op.weight.cols
    # Matrices with few rows get smaller tiles, or a few programs would do all the work.
    spread = max(32 * power_of_two(op.weight.rows) // b.tiles.programs, 16)
    m = b.tiles.routed_m if routed or up.rows else min(b.tiles.gemm_m, spread)
    n = b.tiles.gemm_n // 2 if up.rows or spread <= b.tiles.gemm_n else b.tiles.gemm_n
    n = max(min(n, power_of_two(height)), 16)
    # The largest tiles go half as deep, to stay in registers, and the smallest twice as deep.
    k = b.tiles.gemm_k * (4 if m * n <= 512 else 1 if m * n > 8192 else 2) // 2
    k = max(min(k, power_of_two(cols)), 16)
    if _is_quantized(op.weight) or _is_quantized(up):
        k = math.gcd(k, cols)
    return b.launch(
        kernels.gemm,
        (divide_up(op.x.rows, m) * op.groups * divide_up(height, n),),
        min(b.tiles.gemm_warps, max(m * n // 512, 2)),
        out=op.out,
        halves=op.x,
        scales=scales,
        weight=b.matrix(op.weight),
        up=b.matrix(up),
        offsets=b.own.offsets if routed else NOTHING,
        routes=routes,
        rows=op.x.rows,
        groups=op.groups,
        limit=float(limit),
        fence=b.target.amd_intrinsics,
        interpreted=b.target.arch == INTERPRETER.arch,
        m=m,
        n=n,
        k=k,
    )


def prompt_matmul(b: Binder, op: ops.Matmul) -> Iterator[Launch]:
    halves, scales = b.own.carve((op.x.cols, Kind.F16), (1, Kind.F32), multiple=4)
    for first in range(0, op.x.rows, halves.rows):
        rows = min(halves.rows, op.x.rows - first)
        yield _narrow(b, halves.first(rows), scales, op.x.span(first, rows))
        yield _gemm(b, op._replace(out=op.out.span(first, rows), x=halves.first(rows)), scales)


def ffn_scratch(b: Binder, op: ops.Ffn | ops.RoutedFfn) -> list[View]:
    """The input, the hidden rows, those narrowed, and row scales. It holds whole tiles."""
    shapes = (op.x.cols, Kind.F16), (op.gate.rows, Kind.F32), (op.gate.rows, Kind.F16)
    return b.own.carve(*shapes, (1, Kind.F32), multiple=b.tiles.routed_m)


def ffn_batch(b: Binder, op: ops.Ffn | ops.RoutedFfn, rows: int) -> Iterator[Launch]:
    """The first `rows` rows of an `Ffn`, or as many of the routes in `b.own.routes`."""
    x, hidden, narrowed, scales = (view.first(rows) for view in ffn_scratch(b, op))
    routed = isinstance(op, ops.RoutedFfn)
    routes = b.own.routes if routed else NOTHING
    yield _narrow(b, x, scales, op.x, routes, op.out.rows // op.x.rows)
    yield _gemm(b, ops.Matmul(hidden, x, op.gate), scales, op.up, op.limit)
    yield _narrow(b, narrowed, scales, hidden)
    yield _gemm(b, ops.Matmul(op.out, narrowed, op.down), scales, routes=routes)


def prompt_ffn(b: Binder, op: ops.Ffn) -> Iterator[Launch]:
    room = ffn_scratch(b, op)[0].rows
    for first in range(0, op.x.rows, room):
        rows = min(room, op.x.rows - first)
        part = op._replace(out=op.out.span(first, rows), x=op.x.span(first, rows))
        yield from ffn_batch(b, part, rows)
