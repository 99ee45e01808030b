# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Quantizes and dequantizes KV cache rows. `DType` gives the layouts; `S` is a cache's `Shape`."""

import triton
import triton.language as tl


@triton.jit
def from_half_bits(bits):
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def from_e4m3(codes, scale=1.0):
    return from_half_bits((codes & 0x80) << 8 | (codes & 0x7F) << 7) * (256.0 * scale)


@triton.jit
def from_e2m1(codes, scale=1.0):
    return from_half_bits((codes & 8) << 12 | (codes & 7) << 9) * (16384.0 * scale)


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
def block_scale(blocks, FLOOR: tl.constexpr, LARGEST: tl.constexpr):
    """The scale that maps each block's largest magnitude to `LARGEST`, as `[blocks, 1]`."""
    largest = tl.maximum(tl.max(tl.abs(blocks), 1, keep_dims=True), FLOOR)
    return tl.div_rn(largest, LARGEST)


@triton.jit
def to_fp8(blocks):
    power = power_above(block_scale(blocks, 1e-4, 448.0))
    return to_e4m3(tl.div_rn(blocks, from_power(power))), power


@triton.jit
def to_fp4_32(blocks):
    power = power_above(block_scale(blocks, 6 * 2.0**-126, 6.0))
    return to_e2m1(tl.div_rn(blocks, from_power(power))), power


@triton.jit
def rounded(x, DTYPE: tl.constexpr):
    """Quantizes `[rows, columns]` to that type and dequantizes them again."""
    if DTYPE == "F32":
        return x
    else:
        blocks = tl.reshape(x, (x.shape[0] * x.shape[1] // 32, 32))
        if DTYPE == "FP8":
            codes, power = to_fp8(blocks)
            values = from_e4m3(codes)
        else:
            tl.static_assert(DTYPE == "FP4_32")
            codes, power = to_fp4_32(blocks)
            values = from_e2m1(codes)
        # Rounding would hide a NaN, which must reach the logits for the step to fail.
        return tl.reshape(tl.where(blocks == blocks, values * from_power(power), blocks), x.shape)


@triton.jit
def saturated_half(x):
    return tl.minimum(tl.maximum(x, -65504.0), 65504.0).to(tl.float16)


@triton.jit
def pack_blocks(row, first, x, WIDTH: tl.constexpr, S: tl.constexpr):
    """Stores the first `WIDTH` values of `x` as columns `first ..` of a quantized row."""
    BLOCKS: tl.constexpr = x.shape[1] // 32
    blocks = tl.reshape(x, (BLOCKS, 32))
    lane = tl.arange(0, 32)[None, :]
    block = first // 32 + tl.arange(0, BLOCKS)[:, None]
    real = tl.arange(0, BLOCKS)[:, None] < WIDTH // 32
    if S.dtype == "Q8_0":
        scale = block_scale(blocks, 0.0, 127.0)
        scaled = blocks * tl.div_rn(1.0, tl.where(scale > 0, scale, 1.0))
        size = tl.minimum(tl.abs(scaled), 127.0)
        whole = size.to(tl.int32)
        whole += (size - whole >= 0.5).to(tl.int32)  # halves go away from zero
        tl.store(
            row + 34 * block + 2 + lane, tl.where(scaled < 0, -whole, whole).to(tl.uint8), real
        )
        tl.store(row.to(tl.pointer_type(tl.float16)) + 17 * block, scale.to(tl.float16), real)
    elif S.dtype == "FP8":
        codes, power = to_fp8(blocks)
        tl.store(row + 32 * block + lane, codes.to(tl.uint8), real)
        tl.store(row + S.cols + block, power.to(tl.uint8), real)
    else:
        if S.dtype == "FP4_32":
            codes, power = to_fp4_32(blocks)
            tl.store(row + S.cols // 2 + block, power.to(tl.uint8), real)
        else:
            short_blocks = tl.reshape(x, (2 * BLOCKS, 16))
            short_block = tl.arange(0, 2 * BLOCKS)[:, None]
            scales = to_e4m3(block_scale(short_blocks, 6 * 2.0**-9, 6.0))
            codes = to_e2m1(tl.div_rn(short_blocks, from_e4m3(scales)))
            scales_at = row + S.cols // 2 + first // 16
            tl.store(scales_at + short_block, scales.to(tl.uint8), short_block < WIDTH // 16)
        nibbles = tl.reshape(codes, (BLOCKS, 2, 16)) << 4 * tl.arange(0, 2)[None, :, None]
        tl.store(
            row + 16 * block + tl.arange(0, 16)[None, :], tl.sum(nibbles, 1).to(tl.uint8), real
        )


@triton.jit
def pack_fp8_rope(row, x, S: tl.constexpr):
    """Stores `x`, which is `[1, at least S.cols]`, as a whole FP8_ROPE row."""
    if S.fp8_cols:
        RUNS: tl.constexpr = x.shape[1] // 64
        run = tl.arange(0, RUNS)[:, None]
        real = run < S.fp8_cols // 64
        codes, power = to_fp8(tl.reshape(x, (RUNS, 64)))
        tl.store(row + 64 * run + tl.arange(0, 64)[None, :], codes.to(tl.uint8), real)
        tl.store(row + (2 * S.cols - S.fp8_cols) + run, power.to(tl.uint8), real)
    column = tl.arange(0, x.shape[1])[None, :]
    bits = x.to(tl.int32, bitcast=True)
    nearest_even = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
    halves = row.to(tl.pointer_type(tl.int16)) + (column - S.fp8_cols // 2)
    tl.store(halves, nearest_even.to(tl.int16), (column >= S.fp8_cols) & (column < S.cols))


@triton.jit
def byte_at(address):
    return tl.load(address).to(tl.int32)


@triton.jit
def fp8_part(row, column, run, S: tl.constexpr):
    scale = from_power(byte_at(row + (2 * S.cols - S.fp8_cols + run)))
    return from_e4m3(byte_at(row + column), scale).to(tl.float16)


@triton.jit
def rope_part(cache, start, column, S: tl.constexpr):
    halves = cache.to(tl.pointer_type(tl.uint16)) + ((start >> 1) - S.fp8_cols // 2)
    bits = tl.load(halves + column).to(tl.uint32) << 16
    return bits.to(tl.float32, bitcast=True).to(tl.float16)


@triton.jit
def unpack(cache, index, first, column, S: tl.constexpr):
    """Loads the columns from `first` on of some cache rows, as float16 `[rows, columns]`."""
    start = index.to(tl.int64)[:, None] * S.stride
    column = column.to(tl.uint32)[None, :]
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
        return from_e4m3(byte_at(row + column), scale).to(tl.float16)
    elif S.dtype == "FP8_ROPE":
        if column.shape[1] > 64:  # the tile may have columns of both parts
            inside = tl.minimum(column.to(tl.int32), S.fp8_cols - 1)
            fp8 = fp8_part(row, column, inside >> 6, S)
            rope = rope_part(cache, start, tl.maximum(column, S.fp8_cols), S)
            values = tl.where(column < S.fp8_cols, fp8, rope)
        elif first < S.fp8_cols:
            values = fp8_part(row, column, first // 64, S)
        else:
            values = rope_part(cache, start, column, S)
        return values
    else:
        codes = byte_at(row + (column // 32 * 16 + column % 16)) >> (column // 16 % 2 * 4)
        if S.dtype == "FP4_32":
            scale = from_power(byte_at(row + (S.cols // 2 + column // 32)))
        else:
            scale = from_e4m3(byte_at(row + (S.cols // 2 + column // 16)))
        return from_e2m1(codes, scale).to(tl.float16)
