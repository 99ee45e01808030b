# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""The cache formats, rope, and the operations that write cache rows.

`step` holds the bound context's address and its position, so one graph serves every context and
step. A cache argument is an offset from that address.
"""

import triton
import triton.language as tl

from .streams import inverse_rms


@triton.jit
def position_of(step, at):
    return tl.load(step + 2) + at


@triton.jit
def cache_at(step, offset, S: tl.constexpr):
    offset = offset.to(tl.int64)
    if S.in_state:
        offset += tl.load(step.to(tl.pointer_type(tl.int64)))
    return tl.multiple_of(offset.to(tl.pointer_type(tl.uint8)), S.alignment)


@triton.jit
def from_half_bits(bits):
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def from_e4m3(codes):
    return from_half_bits((codes & 0x80) << 8 | (codes & 0x7F) << 7) * 256.0


@triton.jit
def from_e2m1(codes):
    return from_half_bits((codes & 8) << 12 | (codes & 7) << 9) * 16384.0


@triton.jit
def from_power(power):
    return (power << 23).to(tl.float32, bitcast=True)


@triton.jit
def power_above(value):
    """The biased exponent of the least power of two that is not below `value`."""
    return (value.to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23


@triton.jit
def to_small_float(value, MANTISSA: tl.constexpr, LOWEST: tl.constexpr, LARGEST: tl.constexpr):
    """The code of the nearest magnitude, ties to even. Subnormals lie below 2^LOWEST."""
    size = tl.minimum(tl.abs(value), LARGEST)
    bits = size.to(tl.int32, bitcast=True) - ((126 + LOWEST) << 23)
    CUT: tl.constexpr = 23 - MANTISSA
    normal = (bits + ((1 << (CUT - 1)) - 1) + (bits >> CUT & 1)) >> CUT
    subnormal = (size * (1 << (MANTISSA - LOWEST)) + 8388608.0).to(tl.int32, bitcast=True) & 255
    return tl.where(bits < 1 << 23, subnormal, normal)


@triton.jit
def to_e4m3(value):
    return to_small_float(value, 3, -6, 448.0) | value.to(tl.int32, bitcast=True) >> 24 & 0x80


@triton.jit
def to_e2m1(value):
    return to_small_float(value, 1, 0, 6.0) | value.to(tl.int32, bitcast=True) >> 28 & 8


@triton.jit
def run_scale(runs, FLOOR: tl.constexpr, LARGEST: tl.constexpr):
    top = tl.maximum(tl.max(tl.abs(runs), 1, keep_dims=True), FLOOR)
    return tl.div_rn(top, LARGEST)


@triton.jit
def to_fp4_32(runs):
    power = power_above(run_scale(runs, 6 * 2.0**-126, 6.0))
    return to_e2m1(tl.div_rn(runs, from_power(power))), power


@triton.jit
def saturated_half(x):
    return tl.minimum(tl.maximum(x, -65504.0), 65504.0).to(tl.float16)


@triton.jit
def pack_runs(row, first, x, WIDTH: tl.constexpr, S: tl.constexpr):
    """Write the first `WIDTH` values of `x` as columns `first ..` of a packed row."""
    RUNS: tl.constexpr = x.shape[1] // 32
    runs, lane = tl.reshape(x, (RUNS, 32)), tl.arange(0, 32)[None, :]
    run, real = first // 32 + tl.arange(0, RUNS)[:, None], tl.arange(0, RUNS)[:, None] < WIDTH // 32
    if S.dtype == "Q8_0":
        scale = run_scale(runs, 0.0, 127.0)
        scaled = runs * tl.div_rn(1.0, tl.where(scale > 0, scale, 1.0))
        size = tl.minimum(tl.abs(scaled), 127.0)
        whole = size.to(tl.int32)
        whole += (size - whole >= 0.5).to(tl.int32)  # halves go away from zero
        tl.store(row + 34 * run + 2 + lane, tl.where(scaled < 0, -whole, whole).to(tl.uint8), real)
        tl.store(row.to(tl.pointer_type(tl.float16)) + 17 * run, scale.to(tl.float16), real)
    elif S.dtype == "FP8":
        power = power_above(run_scale(runs, 1e-4, 448.0))
        codes = to_e4m3(tl.div_rn(runs, from_power(power)))
        tl.store(row + 32 * run + lane, codes.to(tl.uint8), real)
        tl.store(row + S.cols + run, power.to(tl.uint8), real)
    else:
        if S.dtype == "FP4_32":
            codes, power = to_fp4_32(runs)
            tl.store(row + S.cols // 2 + run, power.to(tl.uint8), real)
        else:
            halves, own = tl.reshape(x, (2 * RUNS, 16)), tl.arange(0, 2 * RUNS)[:, None]
            scales = to_e4m3(run_scale(halves, 6 * 2.0**-9, 6.0))
            codes = to_e2m1(tl.div_rn(halves, from_e4m3(scales)))
            tl.store(row + S.cols // 2 + first // 16 + own, scales.to(tl.uint8), own < WIDTH // 16)
        both = tl.sum(tl.reshape(codes, (RUNS, 2, 16)) << 4 * tl.arange(0, 2)[None, :, None], 1)
        tl.store(row + 16 * run + tl.arange(0, 16)[None, :], both.to(tl.uint8), real)


@triton.jit
def byte_at(at):
    return tl.load(at).to(tl.int32)


@triton.jit
def unpack(cache, index, column, S: tl.constexpr):
    """Some columns of some rows, as float16 `[rows, columns]`."""
    start, column = index.to(tl.int64)[:, None] * S.stride, column[None, :]
    row = cache + start
    if S.dtype == "F32":
        values = tl.load(cache.to(tl.pointer_type(tl.float32)) + (start >> 2) + column)
        return saturated_half(values)
    elif S.dtype == "F16":
        return tl.load(cache.to(tl.pointer_type(tl.float16)) + (start >> 1) + column)
    elif S.dtype == "Q8_0":
        scale = tl.load(cache.to(tl.pointer_type(tl.float16)) + (start >> 1) + column // 32 * 17)
        codes = tl.load(row + (column // 32 * 34 + 2 + column % 32)).to(tl.int8, bitcast=True)
        return (codes.to(tl.float32) * scale.to(tl.float32)).to(tl.float16)
    elif S.dtype == "FP8":
        scale = from_power(byte_at(row + (S.cols + column // 32)))
        return (from_e4m3(byte_at(row + column)) * scale).to(tl.float16)
    else:
        codes = byte_at(row + (column // 32 * 16 + column % 16)) >> (column // 16 % 2 * 4)
        if S.dtype == "FP4_32":
            scale = from_power(byte_at(row + (S.cols // 2 + column // 32)))
        else:
            scale = from_e4m3(byte_at(row + (S.cols // 2 + column // 16)))
        return (from_e2m1(codes) * scale).to(tl.float16)


@triton.jit
def channels(first, COUNT: tl.constexpr, C: tl.constexpr):
    """Channels of a head, and which exist. An odd head starts at -1, to keep its pairs whole."""
    channel = first - C.head_dim % 2 + tl.arange(0, COUNT)
    return channel, (channel >= 0) & (channel < C.head_dim)


@triton.jit
def turn(heads, first, angles, DIRECTION: tl.constexpr, C: tl.constexpr):
    """Rope on the `channels(first)` of some heads."""
    if C.angles.cols:
        PAIRS: tl.constexpr = C.angles.cols // 2
        COUNT: tl.constexpr = heads.shape[1] // 2
        pair = first // 2 - ((C.head_dim + 1) // 2 - PAIRS) + tl.arange(0, COUNT)[None, :]
        turned = (pair >= 0) & (pair < PAIRS)
        cosine = tl.load(angles + pair, turned, 1.0)
        sine = tl.load(angles + PAIRS + pair, turned, 0.0) * DIRECTION
        a, b = tl.split(tl.reshape(heads, (heads.shape[0], COUNT, 2)))
        heads = tl.reshape(tl.join(a * cosine - b * sine, a * sine + b * cosine), heads.shape)
    return heads


@triton.jit
def store(cache, cache_rows, x, norm, angles, step, at, C: tl.constexpr):
    row, first = tl.program_id(0), tl.program_id(1) * C.head_dim
    position = position_of(step, at + row)
    if (position + 1) % C.cache.ratio == 0:
        x += row * C.x.stride
        channel, real = channels(0, C.k, C)
        column, real = first + channel[None, :], real[None, :]
        head = tl.load(x + column, real, 0.0)
        if C.norm.cols:
            head = head * inverse_rms(x, C.x.cols, C) * tl.load(norm + column, real, 0.0)
        head = turn(head, 0, angles + row * C.angles.stride, 1.0, C)
        index = position // C.cache.ratio % cache_rows
        target = cache_at(step, cache, C.cache) + index.to(tl.int64) * C.cache.stride
        if C.cache.dtype == "F32":
            tl.store(target.to(tl.pointer_type(tl.float32)) + column, head, real)
        elif C.cache.dtype == "F16":
            tl.store(target.to(tl.pointer_type(tl.float16)) + column, saturated_half(head), real)
        else:
            pack_runs(target, first, head, C.head_dim, C.cache)


@triton.jit
def pool(out, inputs, inputs_rows, step, at, C: tl.constexpr):
    row, column = tl.program_id(0), tl.program_id(1) * C.k + tl.arange(0, C.k)
    end, real = position_of(step, at + row) + 1, column < C.out.cols
    pooled = tl.full((C.k,), 0.0, tl.float32)
    if end % C.ratio == 0:
        ring = cache_at(step, inputs, C.inputs).to(tl.pointer_type(tl.float32)) + column
        top, total = tl.full((C.k,), -1e30, tl.float32), tl.full((C.k,), 0.0, tl.float32)
        for position in range(end - C.ratio, end):
            values = ring + position % inputs_rows * (C.inputs.stride // 4)
            gate = tl.load(values + C.out.cols, real, 0.0)
            higher = tl.maximum(top, gate)
            shrink, weight = tl.exp(top - higher), tl.exp(gate - higher)
            pooled = pooled * shrink + weight * tl.load(values, real, 0.0)
            top, total = higher, total * shrink + weight
        pooled /= total
    tl.store(out + row * C.out.stride + column, pooled, real)


@triton.jit
def index_query(q, angles, C: tl.constexpr):
    row, head = tl.program_id(0), tl.program_id(1) * C.heads + tl.arange(0, C.heads)[:, None]
    channel, real = channels(0, C.k, C)
    at = q + row * C.q.stride + head * C.head_dim + channel[None, :]
    real = real[None, :] & (head < C.q.cols // C.head_dim)
    heads = turn(tl.load(at, real, 0.0), 0, angles + row * C.angles.stride, 1.0, C)
    if C.rounding == "FP4_32":
        codes, power = to_fp4_32(tl.reshape(heads, (C.heads * C.k // 32, 32)))
        heads = tl.reshape(from_e2m1(codes) * from_power(power), (C.heads, C.k))
    tl.debug_barrier()  # in place, and a thread may write what another has read
    tl.store(at, heads, real)
