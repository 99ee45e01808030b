# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Prefill matmuls: weight blocks are dequantized to float16 tiles for the matrix units.

A route is a (token, expert) pair, and a tile of routes has one expert.
`offsets` holds, for each such tile, where its expert's gate, up and down lie in the arena.
"""

import triton
import triton.language as tl

from .blocks import activate, band_of, decode, floats, rows_at


@triton.jit
def store_scale(scale, largest):
    """Stores the power of two for a row with this largest magnitude, and returns its inverse."""
    power = (largest.to(tl.int32, bitcast=True) >> 23) - 13
    tl.store(scale, (power << 23).to(tl.float32, bitcast=True))
    return ((254 - power) << 23).to(tl.float32, bitcast=True)


@triton.jit
def scale_row_to_fp16(x_fp16, scale, x, C: tl.constexpr):
    largest = tl.full((C.k,), 1e-30, tl.float32)
    for first in range(0, C.x.cols, C.k):
        column = first + tl.arange(0, C.k)
        largest = tl.maximum(largest, tl.abs(tl.load(x + column, column < C.x.cols, 0.0)))
    inverse = store_scale(scale, tl.max(largest, 0))
    for first in range(0, C.x.cols, C.k):
        column = first + tl.arange(0, C.k)
        scaled = tl.load(x + column, column < C.x.cols, 0.0) * inverse
        tl.store(x_fp16 + column, scaled.to(tl.float16), column < C.x.cols)


@triton.jit
def scale_to_fp16(x_fp16, scales, x, routes, C: tl.constexpr):
    """Converts rows to float16, each scaled by a power of two so that none overflows.

    Given `routes`, padding is skipped. With `C.per_token` too, `x` has a row for each token.
    """
    row = tl.program_id(0).to(tl.int64)
    route = tl.load(routes + row).to(tl.int64) if C.routes.cols else row
    if route >= 0:
        source = route // C.per_token if C.per_token else row
        scale_row_to_fp16(x_fp16 + row * C.x_fp16.stride, scales + row, x + source * C.x.stride, C)


@triton.jit
def operand(tile, C: tl.constexpr):
    """The float16 tile itself, behind a fence: an empty instruction that Triton may not repeat.

    For RDNA it otherwise computes the tile in the matrix unit's layout, where up to eight threads
    hold each element and each would decode it. The loop pipeliner can switch off a branch but not
    a bare fence, so with more stages than one the fence stands in a branch that is always taken.
    """
    if C.fence and (C.stages == 1 or tl.program_id(0) >= 0):
        tile = tl.inline_asm_elementwise("", "=v,0", [tile], tl.float16, False, 2)
    return tile


@triton.jit
def interleaved(even, odd):
    return tl.reshape(tl.join(even, odd), (even.shape[0], even.shape[1], 2 * even.shape[2]))


@triton.jit
def dequantize_byte(codes, scale, low, BYTE: tl.constexpr, W: tl.constexpr):
    """Dequantizes one byte of every word."""
    code = ((codes << (24 - 8 * BYTE)).to(tl.int32) >> 24).to(tl.float32)
    if W.has_low:
        return tl.fma(code, scale[:, :, None], low[:, :, None])
    else:
        return code * scale[:, :, None]


@triton.jit
def weight_tile(weight, row, first, codebooks, W: tl.constexpr, C: tl.constexpr):
    """Dequantizes columns `first ..` of the rows, as float16 `[C.k, C.n]`."""
    if W.parts == 0:
        column = first + tl.arange(0, C.k)[None, :]
        return tl.trans(operand(floats(weight, row, column, W).to(tl.float16), C))
    else:
        unit = (first // 16 + tl.arange(0, C.k // 16)).to(tl.uint32)[None, :]
        codes, scale, low = decode(weight, row.to(tl.uint32), unit, codebooks, W)
        words = interleaved(tl.join(codes[0], codes[2]), tl.join(codes[1], codes[3]))
        even = interleaved(
            dequantize_byte(words, scale, low, 0, W), dequantize_byte(words, scale, low, 2, W)
        )
        odd = interleaved(
            dequantize_byte(words, scale, low, 1, W), dequantize_byte(words, scale, low, 3, W)
        )
        tile = tl.reshape(interleaved(even, odd), (C.n, C.k))  # from [n, k / 16, 16]
        # Cast last: Triton 3.6 fails on a reshape that feeds Hopper's matrix unit directly.
        return tl.trans(operand(tile.to(tl.float16), C))


@triton.jit
def add_matmul(sums, x, weights, C: tl.constexpr):
    if C.interpreted:  # numpy's float32 sums would depend on where in the tile a row stands
        exact = tl.dot(x.to(tl.float64), weights.to(tl.float64), out_dtype=tl.float64)
        return sums + exact.to(tl.float32)
    else:
        return tl.dot(x, weights, sums)


@triton.jit
def multiply_tile(pointers, rows, start_row, last, M: tl.constexpr, C: tl.constexpr):
    """Multiplies `M` rows from `start_row` by a band. Weight rows past `last` are not stored."""
    out, x_fp16, scales, weight, up, routes, codebooks = pointers
    token = start_row + tl.arange(0, M)  # [M]
    feature = tl.arange(0, C.n)  # [n]
    source = tl.minimum(token, rows - 1)
    row = tl.minimum(feature, last)[:, None]
    x_fp16 += source[:, None] * C.x_fp16.stride
    sums = tl.full((M, C.n), 0.0, tl.float32)
    ups = tl.full((M, C.n), 0.0, tl.float32)
    for start in range(0, C.weight.cols, C.k):
        column = start + tl.arange(0, C.k)[None, :]
        if C.weight.cols % C.k == 0:
            x = tl.load(x_fp16 + column)  # [M, k]
        else:
            x = tl.load(x_fp16 + column, column < C.weight.cols, 0.0)
        sums = add_matmul(sums, x, weight_tile(weight, row, start, codebooks, C.weight, C), C)
        if C.up.cols:
            ups = add_matmul(ups, x, weight_tile(up, row, start, codebooks, C.up, C), C)
    scale = tl.load(scales + source)[:, None]
    sums *= scale
    if C.up.cols:
        sums = activate(sums, ups * scale, C.limit)
    target = tl.load(routes + token) if C.routes.cols else tl.where(token < rows, token, -1)
    if C.up.cols:  # hidden rows stay in the order of their tiles
        target = tl.where(target >= 0, token, -1)
    out += target.to(tl.int64)[:, None] * C.out.stride + feature[None, :]
    tl.store(out, sums, (target >= 0)[:, None] & (feature <= last)[None, :])


@triton.jit
def multiply_shortest(pointers, rows, start_row, last, M: tl.constexpr, C: tl.constexpr):
    """`multiply_tile`, at half the height while the second half is padding, down to `C.least_m`.

    Each row goes through the same matrix instructions in the same order, so its bits do not change.
    """
    routes = pointers[5]
    if C.least_m == M:  # noqa: SIM114 (settled when compiling, which ends the recursion)
        multiply_tile(pointers, rows, start_row, last, M, C)
    elif tl.load(routes + start_row + M // 2) >= 0:
        multiply_tile(pointers, rows, start_row, last, M, C)
    else:
        multiply_shortest(pointers, rows, start_row, last, M // 2, C)


@triton.jit
def gemm(out, x_fp16, scales, weight, up, offsets, routes, codebooks, rows, C: tl.constexpr):
    """`out = x @ weight.T`. Given `up`, `weight` is the gate and the result is their SwiGLU.

    `routes` has -1 for the padding that ends a tile. A down projection scatters its rows by it.
    """
    tiles = tl.cdiv(rows, C.m)
    tile = tl.program_id(0) % tiles
    band = tl.program_id(0) // tiles
    group, first, last = band_of(band, C.weight.rows // C.groups, C.n)
    offset = tl.full((), 0, tl.int64)
    up_offset = tl.full((), 0, tl.int64)
    if C.offsets.cols:
        entry = offsets.to(tl.pointer_type(tl.int64)) + 3 * tile
        offset = tl.load(entry + (0 if C.up.cols else 2))
        up_offset = tl.load(entry + 1)
    weight = rows_at(weight, offset, first, C.weight)
    if C.up.cols:
        up = rows_at(up, up_offset, first, C.up)
    pointers = out + first, x_fp16 + group * C.weight.cols, scales, weight, up, routes, codebooks
    multiply_shortest(pointers, rows, tile * C.m, last, C.m, C)
