"""The launches of a decode step's matmuls and FFNs."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from dsv41_stream.runtime.backends.gpu.kernels import activations
from dsv41_stream.runtime.backends.gpu.kernels.gemv import gemv, group_routes
from dsv41_stream.runtime.backends.gpu.launch import Launch, Shape
from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.graph.batch import MAX_DECODE_ROWS
from dsv41_stream.runtime.graph.views import BLOCKS, NOTHING, DType, View

from .arguments import Binder, divide_up, power_of_two

THIN_ROWS = 32
_NO_MATMUL = ops.Matmul(NOTHING, NOTHING, NOTHING)


class GemvTile(NamedTuple):
    """A program of `lanes` threads takes up to `m` rows of `x` and `n` weight rows.

    In each step it takes `k` floats from each weight row, or `k` runs of quantized weights.
    """

    m: int
    n: int
    k: int
    lanes: int


class Routes(NamedTuple):
    """Which expert each row of a matmul goes to. A dense matmul has neither view."""

    experts: View = NOTHING  # [tokens, top_k]
    order: View = NOTHING  # [tokens * top_k, 2], from `group_routes`


_DENSE = Routes()


def is_quantized(weight: View) -> bool:
    return BLOCKS[weight.dtype][0] > 1


def can_share_launch(binder: Binder, weight: View, other: View) -> bool:
    """Whether one loop can read both matrices."""
    return binder.shape_of(weight)._replace(rows=other.rows) == binder.shape_of(other)


def _int8_words(cols: int) -> int:
    return cols // 16 * int(activations.UNIT_WORDS.value)


def _warps(binder: Binder, lanes: int) -> int:
    return max(lanes // binder.target.warp_size, 1)


def _row_lanes(binder: Binder, size: int) -> int:
    return max(min(binder.tiles.gemv_lanes, power_of_two(size)), binder.target.warp_size)


def _quantize(binder: Binder, out: View, x: View, up: View = NOTHING, limit: float = 0.0) -> Launch:
    units = x.cols // 16
    lanes = _row_lanes(binder, units)
    return binder.launch(
        activations.quantize_rows,
        (x.rows, divide_up(units, lanes)),
        _warps(binder, lanes),
        out=out,
        x=x,
        up=up,
        limit=float(limit),
        dot4=binder.target.dot4,
        lanes=lanes,
    )


def _activate(binder: Binder, gate: View, up: View, limit: float) -> Launch:
    lanes = _row_lanes(binder, gate.cols)
    return binder.launch(
        activations.activate_rows,
        (gate.rows, divide_up(gate.cols, lanes)),
        _warps(binder, lanes),
        x=gate,
        up=up,
        limit=float(limit),
        lanes=lanes,
    )


def _quantized_tile(binder: Binder, height: int, weight: View) -> GemvTile:
    tiles = binder.tiles
    shape = binder.shape_of(weight)
    # With the usual tiles a row stays in one warp, which sums it without a barrier.
    k = math.gcd(weight.cols // 16 // shape.run, tiles.gemv_lanes // 2)
    lanes = _row_lanes(binder, power_of_two(height) * k)
    depth = tiles.gemv_depth if shape.run == 1 else divide_up(tiles.gemv_depth, 2)
    side_by_side = lanes // k  # rows
    n = max(min(depth * side_by_side, power_of_two(height)), side_by_side)
    return GemvTile(tiles.gemv_m, n, k, lanes)


def _float_tile(binder: Binder, height: int, weight: View, routes: Routes) -> GemvTile:
    tiles = binder.tiles
    lanes = tiles.gemv_lanes
    n = min(power_of_two(divide_up(height, tiles.programs)), lanes // 16)
    m = tiles.gemv_m
    if height < tiles.programs:  # too few bands to fill the device
        lanes = max(lanes, 256)
        m = m if routes.order.rows else 1
    per_lane = 16 if m == 1 else 8  # each is a register, for each of the `m` rows
    return GemvTile(m, n, min(power_of_two(weight.cols), per_lane * lanes // n), lanes)


def _gemv(
    binder: Binder,
    op: ops.Matmul,
    other: ops.Matmul = _NO_MATMUL,
    routes: Routes = _DENSE,
    matrix: int = 0,
    tile: GemvTile | None = None,
) -> Launch:
    """`op.x` is int8 already if the weight is quantized. `matrix`: gate 0, up 1, down 2."""
    height = op.weight.rows // op.groups
    if is_quantized(op.weight):
        tile = _quantized_tile(binder, height, op.weight)
    elif tile is None:
        tile = _float_tile(binder, height, op.weight, routes)
    bands = op.groups * divide_up(height, tile.n) + divide_up(other.weight.rows, tile.n)
    row_tiles = routes.order.rows or divide_up(op.out.rows, tile.m)
    return binder.launch(
        gemv,
        (bands * row_tiles,),
        _warps(binder, tile.lanes),
        out=op.out,
        x=op.x,
        weight=binder.matrix(op.weight),
        other_out=other.out,
        other=binder.matrix(other.weight),
        experts=routes.experts,
        order=routes.order,
        offsets=binder.reserved.offsets if routes.order.rows else NOTHING,
        rows=op.out.rows,
        per_token=op.out.rows // op.x.rows,
        matrix=matrix if routes.order.rows else 0,
        groups=op.groups,
        dot4=binder.target.dot4,
        **tile._asdict(),
    )


def _group(binder: Binder, routes: Routes, x_int8: View, x: View) -> Launch:
    """Sorts the routes by expert. It also quantizes `x`, unless that is NOTHING."""
    units = x.cols // 16
    lanes = _row_lanes(binder, units)
    n = max(power_of_two(MAX_DECODE_ROWS * routes.experts.cols), lanes)
    assert routes.order.rows <= n
    return binder.launch(
        group_routes,
        (routes.order.rows, 1 + divide_up(units, lanes)),
        _warps(binder, lanes),
        order=routes.order,
        experts=routes.experts,
        rows=routes.order.rows,
        out=x_int8,
        x=x,
        up=Shape(0, 0),
        dot4=binder.target.dot4,
        lanes=lanes,
        m=binder.tiles.gemv_m,
        n=n,
    )


def is_thin(op: ops.Matmul) -> bool:
    """Whether converting `x` for the matrix units would cost more than the whole matmul."""
    return op.groups == 1 and op.weight.rows <= THIN_ROWS and not is_quantized(op.weight)


def thin_matmul(binder: Binder, op: ops.Matmul) -> Launch:
    """A prefill matmul with a matrix of few rows. It reads `x` once, as float32."""
    lanes = max(binder.tiles.gemv_lanes, 256)
    n = min(power_of_two(op.weight.rows), 8)
    k = min(power_of_two(op.weight.cols), 8 * lanes // n)  # 8 sums in a lane, for each row
    lanes = max(min(lanes, n * k), binder.target.warp_size)
    return _gemv(binder, op, tile=GemvTile(binder.tiles.gemv_m, n, k, lanes))


def int8_rows(binder: Binder, x: View) -> View:
    """Where `matmul` expects `x` as int8."""
    [scratch] = binder.reserved.scratch_views((_int8_words(x.cols), DType.I32), multiple=x.rows)
    return scratch.first(x.rows)


def matmul(
    binder: Binder, op: ops.Matmul, other: ops.Matmul = _NO_MATMUL, *, is_prepared: bool = False
) -> Iterator[Launch]:
    """The launches of `op`, and of an `other` that has the same `x` and no groups.

    With `is_prepared`, the launch before this one has filled `int8_rows`.
    """
    if is_quantized(op.weight):
        x_int8 = int8_rows(binder, op.x)
        if not is_prepared:
            yield _quantize(binder, x_int8, op.x)
        op = op._replace(x=x_int8)
    yield _gemv(binder, op, other)


def ffn(binder: Binder, op: ops.Ffn | ops.RoutedFfn) -> Iterator[Launch]:
    """An FFN's launches. They do not depend on the routes, so a graph can replay them."""
    scratch = binder.reserved.scratch_views(
        (2, DType.I32),
        (_int8_words(op.x.cols), DType.I32),
        (op.gate.rows, DType.F32),
        (op.gate.rows, DType.F32),
        (_int8_words(op.gate.rows), DType.I32),
        multiple=op.out.rows,
    )
    order, x_int8, gates, ups, hidden_int8 = (view.first(op.out.rows) for view in scratch)
    x_int8 = x_int8.first(op.x.rows)
    routes = _DENSE
    needs_int8 = is_quantized(op.gate) or is_quantized(op.up)
    if isinstance(op, ops.RoutedFfn):
        routes = Routes(op.experts, order)
        yield _group(binder, routes, x_int8, op.x if needs_int8 else NOTHING)
    elif needs_int8:
        yield _quantize(binder, x_int8, op.x)

    gate = ops.Matmul(gates, x_int8 if is_quantized(op.gate) else op.x, op.gate)
    up = ops.Matmul(ups, x_int8 if is_quantized(op.up) else op.x, op.up)
    if can_share_launch(binder, op.gate, op.up):
        yield _gemv(binder, gate, up, routes)
    else:
        yield _gemv(binder, gate, routes=routes)
        yield _gemv(binder, up, routes=routes, matrix=1)

    if is_quantized(op.down):
        yield _quantize(binder, hidden_int8, gates, ups, op.limit)
        hidden = hidden_int8
    else:
        yield _activate(binder, gates, ups, op.limit)
        hidden = gates
    yield _gemv(binder, ops.Matmul(op.out, hidden, op.down), routes=routes, matrix=2)
