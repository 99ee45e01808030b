# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Matrix products: integer dot products for decoding, float16 matrix units for prompts.

`offsets` holds the arena offsets of gate, up and down: of each expert when decoding (-1 skips
it), and of each tile of routes in a prompt.
"""

import triton
import triton.language as tl

from .blocks import ONES, decode, floats


@triton.jit
def dot4(a, b, total, ASM: tl.constexpr):
    """`total` plus the products of four pairs of signed bytes."""
    if ASM.text != "":
        return tl.inline_asm_elementwise(ASM.text, ASM.operands, [a, b, total], tl.int32, True, 1)
    else:
        for up in tl.static_range(0, 32, 8):
            total += ((a << up).to(tl.int32) >> 24) * ((b << up).to(tl.int32) >> 24)
        return total


@triton.jit
def dot16(a, b, ASM: tl.constexpr):
    total = tl.full(a[0].shape, 0, tl.int32)
    for i in tl.static_range(4):
        total = dot4(a[i], b[i], total, ASM)
    return total.to(tl.float32)


@triton.jit
def rounded_bytes(four, inverse):
    """Adding 1.5 * 2^23 leaves the nearest integer in the low bits."""
    low = tl.fma(four, inverse[:, None], 12582912.0).to(tl.uint32, bitcast=True) & 255
    return tl.sum(low << (8 * tl.arange(0, 4)).to(tl.uint32)[None, :], 1)[None, :]


@triton.jit
def quantize(x, unit):
    """16 activations in each lane as int8. Doing it here saves a launch for every product."""
    at = x + (unit * 16)[:, None] + tl.arange(0, 4)[None, :]
    a, b, c, d = tl.load(at), tl.load(at + 4), tl.load(at + 8), tl.load(at + 12)
    top = tl.max(tl.maximum(tl.maximum(tl.maximum(tl.abs(a), tl.abs(b)), tl.abs(c)), tl.abs(d)), 1)
    inverse = 127.0 / tl.maximum(top, 1e-30)
    codes = (
        rounded_bytes(a, inverse),
        rounded_bytes(b, inverse),
        rounded_bytes(c, inverse),
        rounded_bytes(d, inverse),
    )
    return codes, (top * (1.0 / 127.0))[None, :]


@triton.jit
def row_dots(x, weight, last, books, W: tl.constexpr, C: tl.constexpr):
    """`x` times the first `C.n` rows of `weight`. Rows past `last` repeat it."""
    if W.parts == 0:
        row = tl.minimum(tl.arange(0, C.n), last)[:, None]
        sums = tl.full((C.n, C.k), 0.0, tl.float32)
        for first in range(0, W.cols, C.k):
            column = first + tl.arange(0, C.k)[None, :]
            own = tl.load(x + column, column < W.cols, 0.0)
            sums = tl.fma(floats(weight, row, column, W), own, sums)
        return tl.sum(sums, 1)
    else:
        # A lane is a thread. It takes 16 columns of `DEPTH` rows, and `C.units` lanes share a row.
        DEPTH: tl.constexpr = C.n * C.units // C.lanes
        lane = tl.arange(0, C.lanes)
        row = tl.arange(0, DEPTH)[:, None] * (C.lanes // C.units) + (lane // C.units)[None, :]
        row = tl.minimum(row, last).to(tl.uint32)
        sums = tl.full((DEPTH, C.lanes), 0.0, tl.float32)
        for step in range(W.cols // 16 // C.units):
            unit = step * C.units + lane % C.units
            codes, scale, low = decode(weight, row, unit.to(tl.uint32)[None, :], books, W)
            own, own_scale = quantize(x, unit)
            part = dot16(codes, own, C.dot4) * scale
            if W.has_low:
                ones = tl.full((1, C.lanes), ONES, tl.uint32)
                part = tl.fma(dot16(own, (ones, ones, ones, ones), C.dot4), low, part)
            sums = tl.fma(part, own_scale, sums)
        return tl.sum(tl.reshape(sums, (C.n, C.units)), 1)


@triton.jit
def activate(gate, up, LIMIT: tl.constexpr):
    gate = tl.where(gate > LIMIT, LIMIT, gate)
    up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    return gate / (1.0 + tl.exp(tl.minimum(-gate, 80.0))) * up


@triton.jit
def rows_at(weight, offset, first, W: tl.constexpr):
    at = weight + (offset + first.to(tl.int64) * W.stride)
    return tl.multiple_of(at, W.alignment)


@triton.jit
def block_of(number, HEIGHT: tl.constexpr, N: tl.constexpr):
    """Blocks of `N` rows within groups of `HEIGHT`: the group, its first row, and rows after it."""
    BLOCKS: tl.constexpr = (HEIGHT + N - 1) // N
    group, within = number // BLOCKS, number % BLOCKS * N
    return group, group * HEIGHT + within, N - 1 if HEIGHT % N == 0 else HEIGHT - 1 - within


@triton.jit
def project(out, x, weight, offset, number, books, W: tl.constexpr, C: tl.constexpr):
    group, first, last = block_of(number, W.rows // C.groups, C.n)
    sums = row_dots(x + group * W.cols, rows_at(weight, offset, first, W), last, books, W, C)
    tl.store(out + first + tl.arange(0, C.n), sums, tl.arange(0, C.n) <= last)


@triton.jit
def expert_offsets(experts, offsets, route, C: tl.constexpr):
    expert = tl.load(experts + route // C.experts.cols * C.experts.stride + route % C.experts.cols)
    return offsets.to(tl.pointer_type(tl.int64)) + 3 * expert


@triton.jit
def gemv(out, x, weight, other_out, other, experts, offsets, books, rows, C: tl.constexpr):
    """One row of `x` in each program, so rows cannot affect each other.

    Neighbouring programs take the same weights, which then come from memory once. `other` is a
    second matrix for the same `x`. Given `experts`, `weight` is each route's down matrix.
    """
    row, number = tl.program_id(0) % rows, tl.program_id(0) // rows
    x += row * C.x.stride
    out += row * C.out.stride
    if C.experts.cols:
        offset = tl.load(expert_offsets(experts, offsets, row, C) + 2)
        if offset >= 0:
            project(out, x, weight, offset, number, books, C.weight, C)
    elif C.other.cols:
        BLOCKS: tl.constexpr = (C.weight.rows + C.n - 1) // C.n
        if number < BLOCKS:
            project(out, x, weight, 0, number, books, C.weight, C)
        else:
            other_out += row * C.other_out.stride
            project(other_out, x, other, 0, number - BLOCKS, books, C.other, C)
    else:
        project(out, x, weight, 0, number, books, C.weight, C)


@triton.jit
def gated_gemv(out, x, gate, up, experts, offsets, books, rows, C: tl.constexpr):
    row, number = tl.program_id(0) % rows, tl.program_id(0) // rows
    gate_offset, up_offset = tl.full((), 0, tl.int64), tl.full((), 0, tl.int64)
    if C.experts.cols:
        own = expert_offsets(experts, offsets, row, C)
        gate_offset, up_offset = tl.load(own), tl.load(own + 1)
        x += row // C.experts.cols * C.x.stride
    else:
        x += row * C.x.stride
    if gate_offset >= 0:
        _, first, last = block_of(number, C.gate.rows, C.n)
        gates = row_dots(x, rows_at(gate, gate_offset, first, C.gate), last, books, C.gate, C)
        ups = row_dots(x, rows_at(up, up_offset, first, C.up), last, books, C.up, C)
        n = tl.arange(0, C.n)
        tl.store(out + row * C.out.stride + first + n, activate(gates, ups, C.limit), n <= last)


@triton.jit
def narrow(halves, scales, x, routes, C: tl.constexpr):
    """Rows as float16, each scaled by a power of two so that no stream can overflow it."""
    row = tl.program_id(0).to(tl.int64)
    source = row
    if C.routes.cols:
        source = (tl.maximum(tl.load(routes + row), 0) // C.per_token).to(tl.int64)
    x += source * C.x.stride
    top = tl.full((C.k,), 1e-30, tl.float32)
    for first in range(0, C.x.cols, C.k):
        column = first + tl.arange(0, C.k)
        top = tl.maximum(top, tl.abs(tl.load(x + column, column < C.x.cols, 0.0)))
    power = (tl.max(top, 0).to(tl.int32, bitcast=True) >> 23) - 13
    tl.store(scales + row, (power << 23).to(tl.float32, bitcast=True))
    inverse = ((254 - power) << 23).to(tl.float32, bitcast=True)
    for first in range(0, C.x.cols, C.k):
        column = first + tl.arange(0, C.k)
        scaled = tl.load(x + column, column < C.x.cols, 0.0) * inverse
        tl.store(halves + row * C.halves.stride + column, scaled.to(tl.float16), column < C.x.cols)


@triton.jit
def operand(tile, C: tl.constexpr):
    """The float16 tile itself, behind an empty instruction that Triton may not repeat.

    For RDNA it otherwise computes the tile in the matrix unit's layout, where up to eight threads
    hold each element and each would decode it.
    """
    if C.fence:
        tile = tl.inline_asm_elementwise("", "=v,0", [tile], tl.float16, False, 2)
    return tile


@triton.jit
def zipped(a, b):
    return tl.reshape(tl.join(a, b), (a.shape[0], a.shape[1], 2 * a.shape[2]))


@triton.jit
def widened(codes, scale, low, UP: tl.constexpr, W: tl.constexpr):
    """One byte of every word, as a weight."""
    byte = ((codes << UP).to(tl.int32) >> 24).to(tl.float32)
    if W.has_low:
        return tl.fma(byte, scale[:, :, None], low[:, :, None])
    else:
        return byte * scale[:, :, None]


@triton.jit
def weight_tile(weight, row, first, books, W: tl.constexpr, C: tl.constexpr):
    """Columns `first ..` of the rows, as float16 `[C.k, C.n]`."""
    if W.parts == 0:
        column = first + tl.arange(0, C.k)[None, :]
        return tl.trans(operand(floats(weight, row, column, W).to(tl.float16), C))
    else:
        unit = (first // 16 + tl.arange(0, C.k // 16)).to(tl.uint32)[None, :]
        codes, scale, low = decode(weight, row.to(tl.uint32), unit, books, W)
        four = zipped(tl.join(codes[0], codes[2]), tl.join(codes[1], codes[3]))
        even = zipped(widened(four, scale, low, 24, W), widened(four, scale, low, 8, W))
        odd = zipped(widened(four, scale, low, 16, W), widened(four, scale, low, 0, W))
        # Narrowed last: Triton 3.6 fails on a reshape that feeds Hopper's matrix unit directly.
        return tl.trans(operand(tl.reshape(zipped(even, odd), (C.n, C.k)).to(tl.float16), C))


@triton.jit
def add_product(sums, x, weights, C: tl.constexpr):
    if C.interpreted:  # numpy's float32 sums would depend on where in the tile a row stands
        return sums + tl.dot(x.to(tl.float64), weights.to(tl.float64), out_dtype=tl.float64).to(
            tl.float32
        )
    else:
        return tl.dot(x, weights, sums)


@triton.jit
def gemm(out, halves, scales, weight, up, offsets, routes, books, rows, C: tl.constexpr):
    """Given `up`, `weight` is the gate and the result is activated. `routes` scatters the rows."""
    tiles = tl.cdiv(rows, C.m)
    tile, number = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    group, first, last = block_of(number, C.weight.rows // C.groups, C.n)
    offset, up_offset = tl.full((), 0, tl.int64), tl.full((), 0, tl.int64)
    if C.offsets.cols:
        own = offsets.to(tl.pointer_type(tl.int64)) + 3 * tile
        offset, up_offset = tl.load(own + (0 if C.up.cols else 2)), tl.load(own + 1)
    weight = rows_at(weight, offset, first, C.weight)
    if C.up.cols:
        up = rows_at(up, up_offset, first, C.up)
    m, n = tile * C.m + tl.arange(0, C.m), tl.arange(0, C.n)
    source, row = tl.minimum(m, rows - 1), tl.minimum(n, last)[:, None]
    halves += group * C.weight.cols + source[:, None] * C.halves.stride
    sums, ups = tl.full((C.m, C.n), 0.0, tl.float32), tl.full((C.m, C.n), 0.0, tl.float32)
    for start in range(0, C.weight.cols, C.k):
        column = start + tl.arange(0, C.k)[None, :]
        if C.weight.cols % C.k == 0:
            x = tl.load(halves + column)
        else:
            x = tl.load(halves + column, column < C.weight.cols, 0.0)
        sums = add_product(sums, x, weight_tile(weight, row, start, books, C.weight, C), C)
        if C.up.cols:
            ups = add_product(ups, x, weight_tile(up, row, start, books, C.up, C), C)
    scale = tl.load(scales + source)[:, None]
    sums *= scale
    if C.up.cols:
        sums = activate(sums, ups * scale, C.limit)
    target = tl.load(routes + m) if C.routes.cols else tl.where(m < rows, m, -1)
    out += target.to(tl.int64)[:, None] * C.out.stride + first + n[None, :]
    tl.store(out, sums, (target >= 0)[:, None] & (n <= last)[None, :])
