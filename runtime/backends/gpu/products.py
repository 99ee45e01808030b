"""The launches of matrix products and FFNs."""

from __future__ import annotations

import math
from collections.abc import Iterator

from dsv41_stream.runtime import ops
from dsv41_stream.runtime.views import BLOCKS, NOTHING, DType, Space, View

from .arguments import Binder, divide_up, power_of_two
from .kernels import products as kernels
from .launch import Launch
from .targets import INTERPRETER


def _is_quantized(weight: View) -> bool:
    return BLOCKS[weight.dtype][0] > 1


def _gemv_tile(binder: Binder, height: int, *weights: View) -> dict[str, int]:
    """A program takes `n` rows: `units` runs of 16 of each at a time, or `k` floats."""
    lanes, depth, cols = binder.tiles.gemv_lanes, binder.tiles.gemv_depth, weights[0].cols
    if any(map(_is_quantized, weights)):
        units = math.gcd(cols // 16, lanes)
        lanes = max(min(lanes, power_of_two(height) * units), binder.target.warp_size)
        n = max(min(depth * lanes // units, power_of_two(height)), lanes // units)
    else:
        units, n = 0, min(power_of_two(divide_up(height, binder.tiles.programs)), lanes // 16)
        lanes = lanes if height >= binder.tiles.programs else max(lanes, 256)
    return {"n": n, "k": min(power_of_two(cols), 16 * lanes // n), "units": units, "lanes": lanes}


def _gemv_warps(binder: Binder, tile: dict[str, int]) -> int:
    return max(tile["lanes"] // binder.target.warp_size, 1)


def gemv(
    binder: Binder, op: ops.Matmul, other: ops.Matmul | None = None, experts: View = NOTHING
) -> Launch:
    """`other` has the same `x`, and neither then has groups."""
    other_out, second = (other.out, other.weight) if other else (NOTHING, NOTHING)
    height = op.weight.rows // op.groups
    tile = _gemv_tile(binder, height, op.weight, second)
    blocks = op.groups * divide_up(height, tile["n"]) + divide_up(second.rows, tile["n"])
    return binder.launch(
        kernels.gemv,
        (blocks * op.out.rows,),
        _gemv_warps(binder, tile),
        out=op.out,
        x=op.x,
        weight=binder.matrix(op.weight),
        other_out=other_out,
        other=binder.matrix(second),
        experts=experts,
        offsets=binder.own.offsets if experts.rows else NOTHING,
        rows=op.out.rows,
        groups=op.groups,
        dot4=binder.target.dot4,
        **tile,
    )


def decode_ffn(binder: Binder, op: ops.Ffn | ops.RoutedFfn) -> Iterator[Launch]:
    """Two launches, for all the routes of a layer whose experts have offsets."""
    experts = op.experts if isinstance(op, ops.RoutedFfn) else NOTHING
    routes = experts.cols or 1
    [scratch] = binder.own.carve((op.gate.rows, DType.F32), multiple=routes)
    tile = _gemv_tile(binder, op.gate.rows, op.gate, op.up)
    for first in range(0, op.out.rows, scratch.rows):
        rows = min(scratch.rows, op.out.rows - first)
        hidden, chosen = scratch.first(rows), experts.span(first // routes, experts.rows)
        yield binder.launch(
            kernels.gated_gemv,
            (divide_up(op.gate.rows, tile["n"]) * rows,),
            _gemv_warps(binder, tile),
            out=hidden,
            x=op.x.span(first // routes, rows // routes),
            gate=binder.matrix(op.gate),
            up=binder.matrix(op.up),
            experts=chosen,
            offsets=binder.own.offsets if experts.rows else NOTHING,
            rows=rows,
            limit=float(op.limit),
            dot4=binder.target.dot4,
            **tile,
        )
        yield gemv(binder, ops.Matmul(op.out.span(first, rows), hidden, op.down), experts=chosen)


def _narrow(
    binder: Binder, halves: View, scales: View, x: View, routes: View = NOTHING, per_token: int = 1
) -> Launch:
    k = min(power_of_two(x.cols), binder.tiles.columns)
    values = {"halves": halves, "scales": scales, "x": x, "routes": routes}
    return binder.launch(
        kernels.narrow, (halves.rows,), binder.warps(k), **values, per_token=per_token, k=k
    )


def _gemm(
    binder: Binder,
    op: ops.Matmul,
    scales: View,
    up: View = NOTHING,
    limit: float = 0.0,
    routes: View = NOTHING,
) -> Launch:
    routed = op.weight.space is Space.SLOTS
    height, cols = op.weight.rows // op.groups, op.weight.cols
    # Matrices with few rows get smaller tiles, or a few programs would do all the work.
    spread = max(32 * power_of_two(op.weight.rows) // binder.tiles.programs, 16)
    m = binder.tiles.routed_m if routed or up.rows else min(binder.tiles.gemm_m, spread)
    n = (
        binder.tiles.gemm_n // 2
        if up.rows or spread <= binder.tiles.gemm_n
        else binder.tiles.gemm_n
    )
    n = max(min(n, power_of_two(height)), 16)
    # The largest tiles go half as deep, to stay in registers, and the smallest twice as deep.
    k = binder.tiles.gemm_k * (4 if m * n <= 512 else 1 if m * n > 8192 else 2) // 2
    k = max(min(k, power_of_two(cols)), 16)
    if _is_quantized(op.weight) or _is_quantized(up):
        k = math.gcd(k, cols)
    return binder.launch(
        kernels.gemm,
        (divide_up(op.x.rows, m) * op.groups * divide_up(height, n),),
        min(binder.tiles.gemm_warps, max(m * n // 512, 2)),
        out=op.out,
        halves=op.x,
        scales=scales,
        weight=binder.matrix(op.weight),
        up=binder.matrix(up),
        offsets=binder.own.offsets if routed else NOTHING,
        routes=routes,
        rows=op.x.rows,
        groups=op.groups,
        limit=float(limit),
        fence=binder.target.amd_intrinsics,
        interpreted=binder.target.arch == INTERPRETER.arch,
        m=m,
        n=n,
        k=k,
    )


def prompt_matmul(binder: Binder, op: ops.Matmul) -> Iterator[Launch]:
    halves, scales = binder.own.carve((op.x.cols, DType.F16), (1, DType.F32), multiple=4)
    for first in range(0, op.x.rows, halves.rows):
        rows = min(halves.rows, op.x.rows - first)
        yield _narrow(binder, halves.first(rows), scales, op.x.span(first, rows))
        yield _gemm(binder, op._replace(out=op.out.span(first, rows), x=halves.first(rows)), scales)


def ffn_scratch(binder: Binder, op: ops.Ffn | ops.RoutedFfn) -> list[View]:
    """The input, the hidden rows, those narrowed, and row scales. It holds whole tiles."""
    shapes = (op.x.cols, DType.F16), (op.gate.rows, DType.F32), (op.gate.rows, DType.F16)
    return binder.own.carve(*shapes, (1, DType.F32), multiple=binder.tiles.routed_m)


def ffn_batch(binder: Binder, op: ops.Ffn | ops.RoutedFfn, rows: int) -> Iterator[Launch]:
    """The first `rows` rows of an `Ffn`, or as many of the routes in `b.own.routes`."""
    x, hidden, narrowed, scales = (view.first(rows) for view in ffn_scratch(binder, op))
    routed = isinstance(op, ops.RoutedFfn)
    routes = binder.own.routes if routed else NOTHING
    yield _narrow(binder, x, scales, op.x, routes, op.out.rows // op.x.rows)
    yield _gemm(binder, ops.Matmul(hidden, x, op.gate), scales, op.up, op.limit)
    yield _narrow(binder, narrowed, scales, hidden)
    yield _gemm(binder, ops.Matmul(op.out, narrowed, op.down), scales, routes=routes)


def prompt_ffn(binder: Binder, op: ops.Ffn) -> Iterator[Launch]:
    room = ffn_scratch(binder, op)[0].rows
    for first in range(0, op.x.rows, room):
        rows = min(room, op.x.rows - first)
        part = op._replace(out=op.out.span(first, rows), x=op.x.span(first, rows))
        yield from ffn_batch(binder, part, rows)
