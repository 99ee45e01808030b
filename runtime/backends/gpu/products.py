"""The launches of matrix products and FFNs."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from dsv41_stream.runtime import ops
from dsv41_stream.runtime.views import BLOCKS, NOTHING, DType, Space, View

from .arguments import Binder, divide_up, power_of_two
from .kernels import gemm as gemm_kernels
from .kernels import gemv as gemv_kernels
from .launch import Launch
from .targets import INTERPRETER

_NO_MATMUL = ops.Matmul(NOTHING, NOTHING, NOTHING)


class GemvTile(NamedTuple):
    """A program of `lanes` threads takes `m` rows of `x` and `n` weight rows.

    In each step it takes `units` runs of 16 quantized weights from each row, or `k` floats.
    """

    m: int
    n: int
    k: int
    units: int
    lanes: int
    x_quantized: bool


def _is_quantized(weight: View) -> bool:
    return BLOCKS[weight.dtype][0] > 1


def _takes_int8(*weights: View) -> bool:
    """Whether `x` is quantized ahead of a product with these, whose rows then share each block."""
    return all(
        _is_quantized(weight) and weight.space is not Space.SLOTS
        for weight in weights
        if weight.rows
    )


def _int8_words(cols: int) -> int:
    """Four words of codes and a scale for each 16 activations."""
    return cols // 16 * 5


def _quantize(binder: Binder, scratch: View, x: View) -> tuple[Launch, View]:
    """The launch that quantizes `x`, and the part of `scratch` that it fills."""
    out = scratch.first(x.rows).columns(0, _int8_words(x.cols))
    units = x.cols // 16
    lanes = max(min(binder.tiles.gemv_lanes, power_of_two(units)), binder.target.warp_size)
    grid = (x.rows, divide_up(units, lanes))
    warps = _gemv_warps(binder, lanes)
    return binder.launch(gemv_kernels.quantize_rows, grid, warps, out=out, x=x, lanes=lanes), out


def _gemv_tile(binder: Binder, height: int, *weights: View) -> GemvTile:
    tiles = binder.tiles
    lanes = tiles.gemv_lanes
    cols = weights[0].cols
    if any(map(_is_quantized, weights)):
        units = math.gcd(cols // 16, lanes)
        lanes = max(min(lanes, power_of_two(height) * units), binder.target.warp_size)
        n = max(min(tiles.gemv_depth * lanes // units, power_of_two(height)), lanes // units)
    else:
        units = 0
        n = min(power_of_two(divide_up(height, tiles.programs)), lanes // 16)
        if height < tiles.programs:
            lanes = max(lanes, 256)
    k = min(power_of_two(cols), 16 * lanes // n)
    x_quantized = _takes_int8(*weights)
    return GemvTile(tiles.gemv_m if x_quantized else 1, n, k, units, lanes, x_quantized)


def _gemv_warps(binder: Binder, lanes: int) -> int:
    return max(lanes // binder.target.warp_size, 1)


def _gemv(
    binder: Binder, op: ops.Matmul, other: ops.Matmul, scratch: View, experts: View = NOTHING
) -> Iterator[Launch]:
    x = op.x
    height = op.weight.rows // op.groups
    tile = _gemv_tile(binder, height, op.weight, other.weight)
    if tile.x_quantized:
        quantize, x = _quantize(binder, scratch, x)
        yield quantize
    bands = op.groups * divide_up(height, tile.n) + divide_up(other.weight.rows, tile.n)
    yield binder.launch(
        gemv_kernels.gemv,
        (bands * divide_up(op.out.rows, tile.m),),
        _gemv_warps(binder, tile.lanes),
        out=op.out,
        x=x,
        weight=binder.matrix(op.weight),
        other_out=other.out,
        other=binder.matrix(other.weight),
        experts=experts,
        offsets=binder.reserved.offsets if experts.rows else NOTHING,
        rows=op.out.rows,
        groups=op.groups,
        dot4=binder.target.dot4,
        **tile._asdict(),
    )


def _gated_gemv(
    binder: Binder, op: ops.Ffn | ops.RoutedFfn, hidden: View, x: View, scratch: View, experts: View
) -> Iterator[Launch]:
    tile = _gemv_tile(binder, op.gate.rows, op.gate, op.up)
    if tile.x_quantized:
        quantize, x = _quantize(binder, scratch, x)
        yield quantize
    yield binder.launch(
        gemv_kernels.gated_gemv,
        (divide_up(op.gate.rows, tile.n) * divide_up(hidden.rows, tile.m),),
        _gemv_warps(binder, tile.lanes),
        out=hidden,
        x=x,
        gate=binder.matrix(op.gate),
        up=binder.matrix(op.up),
        experts=experts,
        offsets=binder.reserved.offsets if experts.rows else NOTHING,
        rows=hidden.rows,
        limit=float(op.limit),
        dot4=binder.target.dot4,
        **tile._asdict(),
    )


def decode_matmul(
    binder: Binder, op: ops.Matmul, other: ops.Matmul = _NO_MATMUL
) -> Iterator[Launch]:
    """`other` has the same `x`, and neither then has groups."""
    [scratch] = binder.reserved.carve((_int8_words(op.x.cols), DType.I32))
    assert op.x.rows <= scratch.rows
    return _gemv(binder, op, other, scratch)


def decode_ffn(binder: Binder, op: ops.Ffn | ops.RoutedFfn) -> Iterator[Launch]:
    """A `RoutedFfn` is two launches, for all the routes whose experts have offsets."""
    experts = op.experts if isinstance(op, ops.RoutedFfn) else NOTHING
    routes = experts.cols or 1  # of a token
    hidden_rows, scratch = binder.reserved.carve(
        (op.gate.rows, DType.F32),
        (_int8_words(max(op.x.cols, op.gate.rows)), DType.I32),  # either product's input
        multiple=routes,
    )
    for first in range(0, op.out.rows, scratch.rows):
        rows = min(scratch.rows, op.out.rows - first)
        x = op.x.span(first // routes, rows // routes)  # [tokens, width]
        chosen = experts.span(first // routes, experts.rows)  # [tokens, routes]
        hidden = hidden_rows.first(rows)  # [tokens * routes, ffn width]
        yield from _gated_gemv(binder, op, hidden, x, scratch, chosen)
        down = ops.Matmul(op.out.span(first, rows), hidden, op.down)
        yield from _gemv(binder, down, _NO_MATMUL, scratch, chosen)


def _narrow(
    binder: Binder, halves: View, scales: View, x: View, routes: View = NOTHING, per_token: int = 1
) -> Launch:
    k = min(power_of_two(x.cols), binder.tiles.columns)
    return binder.launch(
        gemm_kernels.narrow,
        (halves.rows,),
        binder.warps(k),
        halves=halves,
        scales=scales,
        x=x,
        routes=routes,
        per_token=per_token,
        k=k,
    )


def _gemm_tile(binder: Binder, op: ops.Matmul, up: View) -> tuple[int, int, int]:
    """A program takes `m` tokens and `n` weight rows, `k` columns at a time."""
    tiles = binder.tiles
    gated = up.rows > 0
    # Matrices with few rows get smaller tiles, or a few programs would do all the work.
    spread = max(32 * power_of_two(op.weight.rows) // tiles.programs, 16)
    m = tiles.routed_m if gated or op.weight.space is Space.SLOTS else min(tiles.gemm_m, spread)
    n = tiles.gemm_n // 2 if gated or spread <= tiles.gemm_n else tiles.gemm_n
    n = max(min(n, power_of_two(op.weight.rows // op.groups)), 16)
    k = tiles.gemm_k
    if m * n <= 512:
        k *= 2
    elif m * n > 8192:  # to stay in registers
        k //= 2
    k = max(min(k, power_of_two(op.weight.cols)), 16)
    if _is_quantized(op.weight) or _is_quantized(up):
        k = math.gcd(k, op.weight.cols)
    return m, n, k


def _gemm(
    binder: Binder,
    op: ops.Matmul,
    scales: View,
    up: View = NOTHING,
    limit: float = 0.0,
    routes: View = NOTHING,
) -> Launch:
    m, n, k = _gemm_tile(binder, op, up)
    bands = op.groups * divide_up(op.weight.rows // op.groups, n)
    return binder.launch(
        gemm_kernels.gemm,
        (divide_up(op.x.rows, m) * bands,),
        min(binder.tiles.gemm_warps, max(m * n // 512, 2)),
        out=op.out,
        halves=op.x,
        scales=scales,
        weight=binder.matrix(op.weight),
        up=binder.matrix(up),
        offsets=binder.reserved.offsets if op.weight.space is Space.SLOTS else NOTHING,
        routes=routes,
        rows=op.x.rows,
        groups=op.groups,
        limit=float(limit),
        interpreted=binder.target.arch == INTERPRETER.arch,
        m=m,
        n=n,
        k=k,
        **binder.fence(),
    )


def prompt_matmul(binder: Binder, op: ops.Matmul) -> Iterator[Launch]:
    scratch, scales = binder.reserved.carve((op.x.cols, DType.F16), (1, DType.F32), multiple=4)
    for first in range(0, op.x.rows, scratch.rows):
        rows = min(scratch.rows, op.x.rows - first)
        halves = scratch.first(rows)  # [tokens, cols]
        yield _narrow(binder, halves, scales, op.x.span(first, rows))
        yield _gemm(binder, op._replace(out=op.out.span(first, rows), x=halves), scales)


def ffn_scratch(binder: Binder, op: ops.Ffn | ops.RoutedFfn) -> list[View]:
    """It holds whole tiles."""
    return binder.reserved.carve(
        (op.x.cols, DType.F16),  # the input
        (op.gate.rows, DType.F32),  # the hidden rows
        (op.gate.rows, DType.F16),  # those, narrowed
        (1, DType.F32),  # row scales
        multiple=binder.tiles.routed_m,
    )


def ffn_batch(binder: Binder, op: ops.Ffn | ops.RoutedFfn, rows: int) -> Iterator[Launch]:
    """The first `rows` rows of an `Ffn`, or as many of the routes in `Reserved.routes`."""
    x, hidden, narrowed, scales = (view.first(rows) for view in ffn_scratch(binder, op))
    routes = binder.reserved.routes if isinstance(op, ops.RoutedFfn) else NOTHING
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
