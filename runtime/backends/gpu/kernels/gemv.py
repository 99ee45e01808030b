# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Matrix products for decoding: integer dot products on the quantized blocks, in place.

A program multiplies a band of `C.n` weight rows with `C.m` rows of `x`, and decodes each block once
for them all. Every row gets the same arithmetic, so its bits do not depend on its company.

Dense quantized matrices get their `x` as int8, from `quantize_rows`. Routes share no weights, so
for experts `C.m` is 1 and the kernel quantizes as it goes, which saves that launch.

`offsets` holds, for each expert, where its gate, up and down lie in the arena; -1 skips it.
"""

import triton
import triton.language as tl

from .blocks import activate, band_of, decode, floats, rows_at
from .words import ONES


@triton.jit
def dot4(left, right, total, ASM: tl.constexpr):
    """`total` plus the products of four pairs of signed bytes."""
    if ASM.text != "":
        operands = [left, right, total]
        return tl.inline_asm_elementwise(ASM.text, ASM.operands, operands, tl.int32, True, 1)
    else:
        for up in tl.static_range(0, 32, 8):
            total += ((left << up).to(tl.int32) >> 24) * ((right << up).to(tl.int32) >> 24)
        return total


@triton.jit
def dot16(left, right, ASM: tl.constexpr):
    total = tl.full(left[0].shape, 0, tl.int32)
    for word in tl.static_range(4):
        total = dot4(left[word], right[word], total, ASM)
    return total.to(tl.float32)


@triton.jit
def rounded_bytes(four, inverse):
    """Adding 1.5 * 2^23 leaves the nearest integer in the low bits."""
    low = tl.fma(four, inverse[:, None], 12582912.0).to(tl.uint32, bitcast=True) & 255
    return tl.sum(low << (8 * tl.arange(0, 4)).to(tl.uint32)[None, :], 1)


@triton.jit
def quantize(x, unit):
    """Activations `16 * unit ..` as four words of int8 and a scale, each `[lanes]`."""
    address = x + (unit * 16)[:, None] + tl.arange(0, 4)[None, :]  # [lanes, 4]
    four0 = tl.load(address)
    four1 = tl.load(address + 4)
    four2 = tl.load(address + 8)
    four3 = tl.load(address + 12)
    sizes = tl.maximum(tl.abs(four0), tl.abs(four1))
    sizes = tl.maximum(sizes, tl.abs(four2))
    sizes = tl.maximum(sizes, tl.abs(four3))
    largest = tl.max(sizes, 1)
    inverse = 127.0 / tl.maximum(largest, 1e-30)
    codes = (
        rounded_bytes(four0, inverse),
        rounded_bytes(four1, inverse),
        rounded_bytes(four2, inverse),
        rounded_bytes(four3, inverse),
    )
    return codes, largest * (1.0 / 127.0)


@triton.jit
def quantize_rows(out, x, C: tl.constexpr):
    """Each 16 activations become five words: four of codes, then the scale.

    With the scales apart and adjacent, Triton would give each thread four of them, and then pass
    the weights between threads to match.
    """
    UNITS: tl.constexpr = C.x.cols // 16
    out += tl.program_id(0) * C.out.stride
    x += tl.program_id(0) * C.x.stride
    unit = tl.program_id(1) * C.lanes + tl.arange(0, C.lanes)
    codes, scale = quantize(x, tl.minimum(unit, UNITS - 1))
    for word in tl.static_range(4):
        tl.store(out + 5 * unit + word, codes[word].to(tl.int32, bitcast=True), unit < UNITS)
    tl.store(out + 5 * unit + 4, scale.to(tl.int32, bitcast=True), unit < UNITS)


@triton.jit
def activations(x, last_token, unit, C: tl.constexpr):
    """The codes and the scale of each lane's unit, as `[C.m, 1, lanes]`."""
    if C.x_quantized:
        start = tl.minimum(tl.arange(0, C.m), last_token)[:, None, None] * C.x.stride
        words = x.to(tl.pointer_type(tl.uint32)) + (start + 5 * unit[None, None, :])
        codes = tl.load(words), tl.load(words + 1), tl.load(words + 2), tl.load(words + 3)
        return codes, tl.load(words + 4).to(tl.float32, bitcast=True)
    else:
        flat, scale = quantize(x, unit)
        codes = (
            flat[0][None, None, :],
            flat[1][None, None, :],
            flat[2][None, None, :],
            flat[3][None, None, :],
        )
        return codes, scale[None, None, :]


@triton.jit
def band_dots(x, last_token, group, weight, last, books, W: tl.constexpr, C: tl.constexpr):
    """`[C.m, C.n]`. Rows of `x` past `last_token`, and of `weight` past `last`, repeat those."""
    if W.parts == 0:
        x += group * W.cols
        row = tl.minimum(tl.arange(0, C.n), last)[:, None]
        sums = tl.full((C.n, C.k), 0.0, tl.float32)
        for first in range(0, W.cols, C.k):
            column = first + tl.arange(0, C.k)[None, :]
            x_values = tl.load(x + column, column < W.cols, 0.0)
            sums = tl.fma(floats(weight, row, column, W), x_values, sums)
        return tl.sum(sums, 1)[None, :]
    else:
        # A lane is a thread. It takes 16 columns of `DEPTH` rows, and `C.units` lanes share a row.
        DEPTH: tl.constexpr = C.n * C.units // C.lanes
        lane = tl.arange(0, C.lanes)
        row = tl.arange(0, DEPTH)[None, :, None] * (C.lanes // C.units)
        row += (lane // C.units)[None, None, :]
        row = tl.minimum(row, last).to(tl.uint32)  # [1, DEPTH, lanes]
        sums = tl.full((C.m, DEPTH, C.lanes), 0.0, tl.float32)
        for step in range(W.cols // 16 // C.units):
            unit = step * C.units + lane % C.units
            codes, scale, low = decode(weight, row, unit.to(tl.uint32)[None, None, :], books, W)
            x_codes, x_scale = activations(x, last_token, group * (W.cols // 16) + unit, C)
            part = dot16(codes, x_codes, C.dot4) * scale
            if W.has_low:
                ones = tl.full((1, 1, C.lanes), ONES, tl.uint32)
                part = tl.fma(dot16(x_codes, (ones, ones, ones, ones), C.dot4), low, part)
            sums = tl.fma(part, x_scale, sums)
        return tl.sum(tl.reshape(sums, (C.m, C.n, C.units)), 2)


@triton.jit
def store_band(out, values, last_token, last, S: tl.constexpr, C: tl.constexpr):
    token = tl.arange(0, C.m)[:, None]
    column = tl.arange(0, C.n)[None, :]
    tl.store(out + token * S.stride + column, values, (token <= last_token) & (column <= last))


@triton.jit
def project(
    out,
    x,
    last_token,
    weight,
    offset,
    band,
    books,
    S: tl.constexpr,
    W: tl.constexpr,
    C: tl.constexpr,
):
    group, first, last = band_of(band, W.rows // C.groups, C.n)
    weight = rows_at(weight, offset, first, W)
    sums = band_dots(x, last_token, group, weight, last, books, W, C)
    store_band(out + first, sums, last_token, last, S, C)


@triton.jit
def program_tile(rows, C: tl.constexpr):
    """This program's first row of `x`, how many rows follow that one, and its band.

    Neighbouring programs take the same band, which then comes from memory once.
    """
    tiles = tl.cdiv(rows, C.m)
    row = tl.program_id(0) % tiles * C.m
    last_token = 0 if C.m == 1 else rows - 1 - row
    return row, last_token, tl.program_id(0) // tiles


@triton.jit
def expert_offsets(experts, offsets, route, C: tl.constexpr):
    expert = tl.load(experts + route // C.experts.cols * C.experts.stride + route % C.experts.cols)
    return offsets.to(tl.pointer_type(tl.int64)) + 3 * expert


@triton.jit
def gemv(out, x, weight, other_out, other, experts, offsets, books, rows, C: tl.constexpr):
    """`other` is a second matrix for the same `x`. Given `experts`, `weight` is a route's down."""
    row, last_token, band = program_tile(rows, C)
    x += row * C.x.stride
    out += row * C.out.stride
    if C.experts.cols:
        offset = tl.load(expert_offsets(experts, offsets, row, C) + 2)
        if offset >= 0:
            project(out, x, last_token, weight, offset, band, books, C.out, C.weight, C)
    elif C.other.cols:
        BANDS: tl.constexpr = (C.weight.rows + C.n - 1) // C.n
        if band < BANDS:
            project(out, x, last_token, weight, 0, band, books, C.out, C.weight, C)
        else:
            other_out += row * C.other_out.stride
            band -= BANDS
            project(other_out, x, last_token, other, 0, band, books, C.other_out, C.other, C)
    else:
        project(out, x, last_token, weight, 0, band, books, C.out, C.weight, C)


@triton.jit
def gated_gemv(out, x, gate, up, experts, offsets, books, rows, C: tl.constexpr):
    """The first half of an FFN. Given `experts`, a row of `out` is a route."""
    row, last_token, band = program_tile(rows, C)
    gate_offset = tl.full((), 0, tl.int64)
    up_offset = tl.full((), 0, tl.int64)
    if C.experts.cols:
        entry = expert_offsets(experts, offsets, row, C)
        gate_offset = tl.load(entry)
        up_offset = tl.load(entry + 1)
        x += row // C.experts.cols * C.x.stride
    else:
        x += row * C.x.stride
    if gate_offset >= 0:
        _, first, last = band_of(band, C.gate.rows, C.n)
        gate_rows = rows_at(gate, gate_offset, first, C.gate)
        gates = band_dots(x, last_token, 0, gate_rows, last, books, C.gate, C)
        up_rows = rows_at(up, up_offset, first, C.up)
        ups = band_dots(x, last_token, 0, up_rows, last, books, C.up, C)
        hidden = activate(gates, ups, C.limit)
        store_band(out + row * C.out.stride + first, hidden, last_token, last, C.out, C)
