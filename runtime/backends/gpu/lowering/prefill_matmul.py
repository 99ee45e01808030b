"""The launches of prefill's matmuls and FFNs."""

from __future__ import annotations

import math
from collections.abc import Iterator

from dsv41_stream.runtime.backends.gpu.kernels.gemm import gemm, scale_to_fp16
from dsv41_stream.runtime.backends.gpu.launch import Launch
from dsv41_stream.runtime.backends.gpu.targets import INTERPRETER
from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.graph.views import NOTHING, DType, Space, View

from .arguments import Binder, divide_up, power_of_two
from .decode_matmul import is_quantized

WMMA_SIZE = 16  # the rows, and the columns, of one matrix instruction's result


def _to_fp16(
    binder: Binder, x_fp16: View, scales: View, x: View, routes: View = NOTHING, per_token: int = 0
) -> Launch:
    k = min(power_of_two(x.cols), binder.tiles.columns)
    return binder.launch(
        scale_to_fp16,
        (x_fp16.rows,),
        binder.warps(k),
        x_fp16=x_fp16,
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
    if is_quantized(op.weight) or is_quantized(up):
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
    warps = min(binder.tiles.gemm_warps, max(m * n // 512, 2))
    least_m = m
    # NVIDIA has other matrix instructions for short tiles, which could round otherwise.
    if routes.rows and binder.target.arch.startswith(("gfx11", "gfx12")):
        least_m = min(m, WMMA_SIZE)
        warps = min(warps, max(n // WMMA_SIZE, 2))  # more would repeat the shortest tile's work
    return binder.launch(
        gemm,
        (divide_up(op.x.rows, m) * bands,),
        warps,
        out=op.out,
        x_fp16=op.x,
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
        least_m=least_m,
        n=n,
        k=k,
        **binder.fence(),
    )


def fp16_scratch(binder: Binder, x: View) -> list[View]:
    """Where `matmul` keeps rows of `x` as float16, and their scales."""
    return binder.reserved.scratch_views((x.cols, DType.F16), (1, DType.F32), multiple=4)


def matmul(
    binder: Binder, op: ops.Matmul, *others: ops.Matmul, is_prepared: bool = False
) -> Iterator[Launch]:
    """Converts `x` to float16 once, and multiplies it for `op` and all `others`.

    With `is_prepared`, the launch before this one has filled `fp16_scratch`.
    """
    scratch, scales = fp16_scratch(binder, op.x)
    for first in range(0, op.x.rows, scratch.rows):
        rows = min(scratch.rows, op.x.rows - first)
        x_fp16 = scratch.first(rows)  # [tokens, cols]
        if not is_prepared:
            yield _to_fp16(binder, x_fp16, scales, op.x.span(first, rows))
        for each in (op, *others):
            yield _gemm(binder, each._replace(out=each.out.span(first, rows), x=x_fp16), scales)


def ffn_scratch(binder: Binder, op: ops.Ffn | ops.RoutedFfn) -> list[View]:
    """The scratch buffers of an FFN, with rows for a whole number of tiles."""
    return binder.reserved.scratch_views(
        (op.x.cols, DType.F16),  # the input
        (op.gate.rows, DType.F32),  # the hidden rows
        (op.gate.rows, DType.F16),  # the same as float16
        (1, DType.F32),  # row scales
        multiple=binder.tiles.routed_m,
    )


def ffn_batch(binder: Binder, op: ops.Ffn | ops.RoutedFfn, rows: int) -> Iterator[Launch]:
    """The launches for the first `rows` rows of an `Ffn`, or routes of `Reserved.routes`."""
    x, hidden, hidden_fp16, scales = (view.first(rows) for view in ffn_scratch(binder, op))
    routes = binder.reserved.routes if isinstance(op, ops.RoutedFfn) else NOTHING
    per_token = op.out.rows // op.x.rows if routes.rows else 0
    yield _to_fp16(binder, x, scales, op.x, routes, per_token)
    yield _gemm(binder, ops.Matmul(hidden, x, op.gate), scales, op.up, op.limit, routes)
    yield _to_fp16(binder, hidden_fp16, scales, hidden, routes)
    yield _gemm(binder, ops.Matmul(op.out, hidden_fp16, op.down), scales, routes=routes)


def ffn(binder: Binder, op: ops.Ffn) -> Iterator[Launch]:
    room = ffn_scratch(binder, op)[0].rows
    for first in range(0, op.x.rows, room):
        rows = min(room, op.x.rows - first)
        part = op._replace(out=op.out.span(first, rows), x=op.x.span(first, rows))
        yield from ffn_batch(binder, part, rows)
