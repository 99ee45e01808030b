# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator, assignment"
"""Decoders of the K-quants, Q4_0 and Q5_0, whose codes are small integers. See `blocks.py`.

A quarter of a block is the four parts whose codes share bytes: those in its front or `back` half
that are even, or `odd`. Decoded together they load each byte once, and shift by constants.
"""

import triton
import triton.language as tl

from .words import ONES, fields, half, stacked, u8, u16, u32, words


@triton.jit
def q4_0(block, part, W: tl.constexpr):
    """A weight is `scale * (code - 8)`. Also Q5_0: 32 fifth bits ahead of the nibbles, and 16."""
    NIBBLES: tl.constexpr = 6 if W.dtype == "Q5_0" else 2
    CENTER: tl.constexpr = 16 if W.dtype == "Q5_0" else 8
    nibbles = fields(block + NIBBLES, part * 4, 4, W)
    if W.dtype == "Q5_0":
        fifth_bits = u16(block + (2 + part * 2))
    codes = ()
    for word in tl.static_range(4):
        code = nibbles[word]
        if W.dtype == "Q5_0":  # multiplying spreads four bits over four bytes
            code |= ((fifth_bits >> 4 * word & 15) * 0x204081 & ONES) << 4
        codes += ((code + (128 - CENTER) * ONES) ^ 0x80808080,)  # signed, with no carry
    return codes, half(block), 0.0


@triton.jit
def q2_k(block, part, W: tl.constexpr):
    codes = fields(block + (16 + (part >> 3) * 32 + (part & 1) * 16), part & 6, 2, W)
    scale_and_min = u8(block + part)
    scale = half(block + 80) * (scale_and_min & 15)
    low = -half(block + 82) * (scale_and_min >> 4)
    return codes, scale, low


@triton.jit
def q3_k(block, part, W: tl.constexpr):
    low_bits = fields(block + (32 + (part >> 3) * 32 + (part & 1) * 16), part & 6, 2, W)
    high_bits = fields(block + (part & 1) * 16, part >> 1, 1, W)
    codes = stacked(low_bits, high_bits, 2)
    scale_code = u8(block + (96 + (part & 7))) >> (part >> 3) * 4 & 15
    scale_code |= (u8(block + (104 + (part & 3))) >> (part >> 2) * 2 & 3) << 4
    scale = half(block + 108) * (scale_code.to(tl.int32) - 32)
    return codes, scale, -4 * scale


@triton.jit
def q4_k(block, part, W: tl.constexpr):
    """Also Q5_K, which has 32 bytes of fifth bits ahead of the nibbles."""
    NIBBLES: tl.constexpr = 48 if W.dtype == "Q5_K" else 16
    codes = fields(block + (NIBBLES + (part >> 2) * 32 + (part & 1) * 16), (part & 2) * 2, 4, W)
    if W.dtype == "Q5_K":
        codes = stacked(codes, fields(block + (16 + (part & 1) * 16), part >> 1, 1, W), 4)
    header = words(block, W)  # two halves, then eight 6-bit scales and eight mins in 12 bytes
    shift = (part & 6) * 4
    scales = header[1] >> shift
    mins = header[2] >> shift
    nibbles = header[3] >> shift
    scale_code = tl.where(part < 8, scales & 63, nibbles & 15 | scales >> 2 & 48)
    min_code = tl.where(part < 8, mins & 63, nibbles >> 4 & 15 | mins >> 2 & 48)
    return codes, half(block) * scale_code, -half(block + 2) * min_code


@triton.jit
def q6_k(block, part, W: tl.constexpr):
    low_bits = fields(block + ((part >> 3) * 64 + (part & 3) * 16), part & 4, 4, W)
    high_bits = fields(block + (128 + (part >> 3) * 32 + (part & 1) * 16), part & 6, 2, W)
    scale = half(block + 208) * tl.load(block + (192 + part)).to(tl.int8, bitcast=True)
    return stacked(low_bits, high_bits, 4), scale, -32 * scale


@triton.jit
def moved(word, SOURCE: tl.constexpr, TARGET: tl.constexpr, BITS: tl.constexpr):
    """In each byte, `BITS` bits from bit `SOURCE` on, now at bit `TARGET`."""
    shifted = word >> (SOURCE - TARGET) if SOURCE > TARGET else word << (TARGET - SOURCE)
    return shifted & ((((1 << BITS) - 1) << TARGET) * ONES)


@triton.jit
def q4_k_quarter(block, back, odd, W: tl.constexpr):
    """Also Q5_K."""
    NIBBLES: tl.constexpr = 48 if W.dtype == "Q5_K" else 16
    start = block + (NIBBLES + back * 64 + odd * 16)
    nibbles = words(start, W), words(start + 32, W)
    if W.dtype == "Q5_K":
        fifth_bits = fields(block + (16 + odd * 16), back * 4, 8, W)
    header = words(block, W)
    # The four 6-bit scales, a byte each, and likewise the mins.
    back_scales = moved(header[3], 0, 0, 4) | moved(header[1], 6, 4, 2)
    back_mins = moved(header[3], 4, 0, 4) | moved(header[2], 6, 4, 2)
    scales = tl.where(back == 0, moved(header[1], 0, 0, 6), back_scales)
    mins = tl.where(back == 0, moved(header[2], 0, 0, 6), back_mins)
    scale_unit = header[0].to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    min_unit = (header[0] >> 16).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    parts = ()
    for part in tl.static_range(4):
        codes = ()
        for word in tl.static_range(4):
            code = moved(nibbles[part // 2][word], part % 2 * 4, 0, 4)
            if W.dtype == "Q5_K":
                code |= moved(fifth_bits[word], part, 4, 1)
            codes += (code,)
        scale = scale_unit * (scales >> 8 * part & 255)
        low = -min_unit * (mins >> 8 * part & 255)
        parts += ((codes, scale, low),)
    return parts


@triton.jit
def q6_k_quarter(block, back, odd, W: tl.constexpr):
    """Six bits at the top of a byte, the highest flipped, are 4 * (code - 32): no `low` is left."""
    start = block + (back * 64 + odd * 16)
    nibbles = words(start, W), words(start + 32, W)
    high_bits = words(block + (128 + back * 32 + odd * 16), W)
    scales_at = block + (192 + back * 8)
    scales = u32(scales_at, W) >> odd * 8, u32(scales_at + 4, W) >> odd * 8
    scale_unit = 0.25 * half(block + 208)
    parts = ()
    for part in tl.static_range(4):
        codes = ()
        for word in tl.static_range(4):
            top = moved(high_bits[word] ^ 0xAAAAAAAA, 2 * part, 6, 2)
            codes += (top | moved(nibbles[part % 2][word], part // 2 * 4, 2, 4),)
        scale_code = (scales[part // 2] >> part % 2 * 16).to(tl.uint8).to(tl.int8, bitcast=True)
        parts += ((codes, scale_unit * scale_code, 0.0),)
    return parts
