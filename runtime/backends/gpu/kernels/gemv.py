# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator, assignment"
# mypy: disable-error-code="var-annotated"
"""Decode matmuls: integer dot products on the quantized blocks, in place.

A program multiplies a band of `C.n` weight rows with up to `C.m` rows of `x`. It decodes each block
once, and skips the rows that the batch lacks. Every row gets the same arithmetic, so its bits do
not depend on the rest of the batch. Quantized matrices get their `x` from `quantize_rows`.
For experts a row of `out` is a route, a (token, expert) pair, and a program's routes all go to one
expert. `offsets` holds, for each expert, where its gate, up and down lie in the arena; -1 skips it.
"""

import triton
import triton.language as tl

from .activations import UNIT_WORDS, dot16, load_unit, quantize_part
from .blocks import decode_run, floats, rows_at, unit_of


@triton.jit
def expert_of(experts, route, C: tl.constexpr):
    return tl.load(experts + route // C.experts.cols * C.experts.stride + route % C.experts.cols)


@triton.jit
def place_route(order, experts, rows, C: tl.constexpr):
    """Sorts the routes by expert, into rows of (route, how many routes a program takes from here).

    Only every `C.m`th route of an expert has a program to itself; the others' count is 0.
    """
    route = tl.program_id(0)
    own = expert_of(experts, route, C)
    every_route = tl.arange(0, C.n)
    every_expert = expert_of(experts, tl.minimum(every_route, rows - 1), C)
    is_real = every_route < rows
    is_alike = is_real & (every_expert == own)
    lower = tl.sum((is_real & (every_expert < own)).to(tl.int32), 0)
    rank = tl.sum((is_alike & (every_route < route)).to(tl.int32), 0)
    left = tl.sum(is_alike.to(tl.int32), 0) - rank
    order += (lower + rank) * C.order.stride
    tl.store(order, route)
    tl.store(order + 1, tl.where(rank % C.m == 0, tl.minimum(left, C.m), 0))


@triton.jit
def group_routes(order, experts, rows, out, x, C: tl.constexpr):
    """Sorts the routes by expert. Given `x`, other programs quantize its rows into `out`."""
    if tl.program_id(1) == 0:
        place_route(order, experts, rows, C)
    elif C.x.cols:
        token = tl.program_id(0)
        if token < rows // C.experts.cols:
            quantize_part(out, x, x, token, tl.program_id(1) - 1, C)


@triton.jit
def row_at(order, place, C: tl.constexpr):
    return tl.load(order + place * C.order.stride) if C.order.cols else place


@triton.jit
def float_sums(x_rows, count, weight, last, W: tl.constexpr, C: tl.constexpr):
    """Partial sums `[C.n, C.k]` for each row of `x`."""
    row = tl.minimum(tl.arange(0, C.n), last)[:, None]
    sums = (tl.full((C.n, C.k), 0.0, tl.float32),) * C.m
    for first in range(0, W.cols, C.k):
        column = first + tl.arange(0, C.k)[None, :]
        weights = floats(weight, row, column, W)
        updated = ()
        for token in tl.static_range(C.m):
            own = sums[token]
            if token == 0 or token < count:
                own = tl.fma(weights, tl.load(x_rows[token] + column, column < W.cols, 0.0), own)
            updated += (own,)
        sums = updated
    return sums


@triton.jit
def add_run(sums, units, x, run, W: tl.constexpr, C: tl.constexpr):
    x_units = ()
    for number in tl.static_range(W.run):  # all at once, or each load would wait for the last
        x_units += (load_unit(x, unit_of(run, number, W)),)
    for number in tl.static_range(W.run):
        codes, scale, low = units[number]
        x_codes, x_scale, x_sum = x_units[number]
        sums = tl.fma(dot16(codes, x_codes, C.dot4) * scale, x_scale, sums)
        if W.has_low and W.dtype != "Q6_K":  # whose runs have none
            sums = tl.fma(low, x_sum, sums)
    return sums


@triton.jit
def quantized_sums(x_rows, count, weight, last, codebooks, W: tl.constexpr, C: tl.constexpr):
    """Partial sums `[DEPTH, C.lanes]` for each row of `x`.

    A lane is a thread. It takes one run from each of `DEPTH` rows, and `C.k` lanes share a row.
    """
    DEPTH: tl.constexpr = C.n * C.k // C.lanes
    lane = tl.arange(0, C.lanes)[None, :]
    row = tl.arange(0, DEPTH)[:, None] * (C.lanes // C.k) + lane // C.k
    row = tl.minimum(row, last).to(tl.uint32)
    sums = (tl.full((DEPTH, C.lanes), 0.0, tl.float32),) * C.m
    for first in range(0, W.cols // 16 // W.run, C.k):
        run = (first + lane % C.k).to(tl.uint32)
        units = decode_run(weight, row, run, codebooks, W)
        updated = ()
        for token in tl.static_range(C.m):
            own = sums[token]
            if token == 0 or token < count:
                own = add_run(own, units, x_rows[token], run, W, C)
            updated += (own,)
        sums = updated
    return sums


@triton.jit
def multiply_band(out, stride, x, weight, last, order, place, count, codebooks, C: tl.constexpr):
    """Multiplies `count` rows of `x` by one band. Weight rows past `last` are not stored."""
    x_rows = ()
    for token in tl.static_range(C.m):
        row = row_at(order, place + tl.minimum(token, count - 1), C)
        x_rows += (x + row // C.per_token * C.x.stride,)
    if C.weight.parts == 0:
        sums = float_sums(x_rows, count, weight, last, C.weight, C)
    else:
        sums = quantized_sums(x_rows, count, weight, last, codebooks, C.weight, C)
    column = tl.arange(0, C.n)
    for done in range(count):
        totals = tl.sum(tl.reshape(sums[0], (C.n, C.k)), 1)
        tl.store(out + row_at(order, place + done, C) * stride + column, totals, column <= last)
        sums = sums[1:] + sums[:1]  # registers cannot be indexed


@triton.jit
def either(condition, first, second):
    """One of two pointers."""
    return tl.where(condition, first.to(tl.int64), second.to(tl.int64)).to(first.dtype)


@triton.jit
def gemv(
    out, x, weight, other_out, other, experts, order, offsets, codebooks, rows, C: tl.constexpr
):
    """`out = x @ weight.T`, and likewise `other_out` for a matrix that differs only in height.

    Of an expert, `weight` is matrix number `C.matrix`, and `other` the next.
    """
    HEIGHT: tl.constexpr = C.weight.rows // C.groups
    BANDS: tl.constexpr = (HEIGHT + C.n - 1) // C.n
    # Neighbouring programs take the same band, which then comes from memory once.
    tiles = rows if C.order.cols else tl.cdiv(rows, C.m)
    tile = tl.program_id(0) % tiles
    band = tl.program_id(0) // tiles

    group = band // BANDS
    first = band % BANDS * C.n  # within the group
    last = HEIGHT - 1 - first
    stride = C.out.stride
    matrix = C.matrix
    if C.other.cols:
        is_other = band >= BANDS
        group = 0
        first = tl.where(is_other, band - BANDS, band) * C.n
        last = tl.where(is_other, C.other.rows, HEIGHT) - 1 - first
        stride = tl.where(is_other, C.other_out.stride, C.out.stride)
        matrix += is_other.to(tl.int32)
        weight = either(is_other, other, weight)
        out = either(is_other, other_out, out)
    if HEIGHT % C.n == 0 and C.other.rows % C.n == 0:
        last = C.n - 1
    first += group * HEIGHT
    x += group * (C.weight.cols // 16 * UNIT_WORDS if C.weight.parts else C.weight.cols)

    if C.order.cols:
        place = tile
        count = tl.load(order + place * C.order.stride + 1)
        expert = expert_of(experts, row_at(order, place, C), C)
        offset = tl.load(offsets.to(tl.pointer_type(tl.int64)) + 3 * expert + matrix)
    else:
        place = tile * C.m
        count = tl.minimum(rows - place, C.m)
        offset = 0
    if (count > 0) & (offset >= 0):
        band_rows = rows_at(weight, offset, first, C.weight)
        multiply_band(out + first, stride, x, band_rows, last, order, place, count, codebooks, C)
