# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Decoders of the types that index a codebook: the I-quants and MXFP4.

`codebook` points at the type's table, from `codebooks.py`. `blocks.py` says what a decoder returns.
"""

import triton
import triton.language as tl

from .words import ONES, fields, half, u8, u16, u32


@triton.jit
def nibble_values(nibbles, codebook):
    """A word of four nibbles, looked up. The codebook has the values of each pair of them."""
    pairs = nibbles | nibbles >> 4
    return tl.load(codebook + (pairs & 255)) | tl.load(codebook + (pairs >> 16 & 255)) << 16


@triton.jit
def nibble_codes(address, part, codebook, W: tl.constexpr):
    nibbles = fields(address, (part & 1) * 4, 4, W)
    return (
        nibble_values(nibbles[0], codebook),
        nibble_values(nibbles[1], codebook),
        nibble_values(nibbles[2], codebook),
        nibble_values(nibbles[3], codebook),
    )


@triton.jit
def iq4_nl(block, part, codebook, W: tl.constexpr):
    return nibble_codes(block + 2, part, codebook, W), half(block), 0.0


@triton.jit
def iq4_xs(block, part, codebook, W: tl.constexpr):
    scale_code = u32(block + 4, W) >> (part >> 1) * 4 & 15
    scale_code |= (u16(block + 2) >> (part & 14) & 3) << 4
    scale = half(block) * (scale_code.to(tl.int32) - 32)
    return nibble_codes(block + (8 + (part >> 1) * 16), part, codebook, W), scale, 0.0


@triton.jit
def mxfp4(block, part, codebook, W: tl.constexpr):
    power = u8(block)  # the scale is half of 2^(power - 127), which is subnormal below 2
    scale_bits = tl.where(power < 2, (power + 1) << 21, (power - 1) << 23)
    return nibble_codes(block + 1, part, codebook, W), scale_bits.to(tl.float32, bitcast=True), 0.0


@triton.jit
def eights(codebook, first_index, second_index):
    """Two codebook entries of 8 bytes."""
    entries = codebook.to(tl.pointer_type(tl.uint64))
    first = tl.load(entries + first_index)
    second = tl.load(entries + second_index)
    return (
        first.to(tl.uint32),
        (first >> 32).to(tl.uint32),
        second.to(tl.uint32),
        (second >> 32).to(tl.uint32),
    )


@triton.jit
def fours(codebook, indices, ninth_bits):
    """Four codebook entries of 4 bytes."""
    return (
        tl.load(codebook + (indices & 255 | ninth_bits << 8 & 256)),
        tl.load(codebook + (indices >> 8 & 255 | ninth_bits << 7 & 256)),
        tl.load(codebook + (indices >> 16 & 255 | ninth_bits << 6 & 256)),
        tl.load(codebook + (indices >> 24 | ninth_bits << 5 & 256)),
    )


@triton.jit
def negated(word, signs):
    """Negate the bytes that four sign bits name. No byte is zero, so nothing carries."""
    ones = (signs & 15) * 0x204081 & ONES
    return (word ^ (0x80808080 - ones) ^ 0x80808080) + ones


@triton.jit
def signed(codes, signs):
    return (
        negated(codes[0], signs),
        negated(codes[1], signs >> 4),
        negated(codes[2], signs >> 8),
        negated(codes[3], signs >> 12),
    )


@triton.jit
def even_signs(first, second):
    """16 signs from two fields of 7: each eighth sign makes the minus signs even."""
    signs = first & 0x7F | second << 8 & 0x7F00
    parity = signs ^ signs << 4
    parity ^= parity << 2
    return signs | (parity ^ parity << 1) & 0x8080


@triton.jit
def odd_multiple(scale_code, UNIT: tl.constexpr):
    """`(2 * scale_code + 1) * UNIT`."""
    return tl.fma(scale_code.to(tl.float32), 2.0 * UNIT, UNIT)


@triton.jit
def iq2_xxs(block, part, codebook, W: tl.constexpr):
    run = block + (2 + (part >> 1) * 8)
    indices = u32(run, W) >> (part & 1) * 16
    signs_and_scale = u32(run + 4, W)
    signs = signs_and_scale >> (part & 1) * 14
    codes = signed(
        eights(codebook, indices & 255, indices >> 8 & 255), even_signs(signs, signs >> 7)
    )
    return codes, half(block) * odd_multiple(signs_and_scale >> 28, 0.125), 0.0


@triton.jit
def iq2_xs(block, part, codebook, W: tl.constexpr):
    packed = u32(block + (2 + part * 4), W)  # twice: an index of 9 bits, then 7 signs
    sizes = eights(codebook, packed & 511, packed >> 16 & 511)
    codes = signed(sizes, even_signs(packed >> 9, packed >> 25))
    scale_code = u8(block + (66 + (part >> 1))) >> (part & 1) * 4 & 15
    return codes, half(block) * odd_multiple(scale_code, 0.125), 0.0


@triton.jit
def iq2_s(block, part, codebook):
    indices = u16(block + (2 + part * 2))
    high = u8(block + (66 + (part >> 1))) >> (part & 1) * 4
    sizes = eights(codebook, indices & 255 | high << 8 & 0x300, indices >> 8 | high << 6 & 0x300)
    scale_code = u8(block + (74 + (part >> 1))) >> (part & 1) * 4 & 15
    scale = half(block) * odd_multiple(scale_code, 0.125)
    return signed(sizes, u16(block + (34 + part * 2))), scale, 0.0


@triton.jit
def iq3_xxs(block, part, codebook, W: tl.constexpr):
    signs_and_scale = u32(block + (66 + (part >> 1) * 4), W)
    signs = signs_and_scale >> (part & 1) * 14
    sizes = fours(codebook, u32(block + (2 + part * 4), W), 0)
    codes = signed(sizes, even_signs(signs, signs >> 7))
    return codes, half(block) * odd_multiple(signs_and_scale >> 28, 0.25), 0.0


@triton.jit
def iq3_s(block, part, codebook, W: tl.constexpr):
    indices = u32(block + (2 + part * 4), W)
    sizes = fours(codebook, indices, u8(block + (66 + (part >> 1))) >> (part & 1) * 4)
    scale_code = u32(block + 106, W) >> (part >> 1) * 4 & 15
    scale = half(block) * odd_multiple(scale_code, 1.0)
    return signed(sizes, u16(block + (74 + part * 2))), scale, 0.0


@triton.jit
def iq1_s(block, part, codebook):
    indices = u16(block + (2 + part * 2))
    packed = u16(block + (34 + (part & 14)))  # 3 high bits of four indices, a scale and a sign
    high = packed >> (part & 1) * 6
    scale = half(block) * odd_multiple(packed >> 12 & 7, 1.0)
    codes = eights(codebook, indices & 255 | high << 8 & 0x700, indices >> 8 | high << 5 & 0x700)
    return codes, scale, tl.where(packed >> 15 == 0, 0.125, -0.125) * scale


@triton.jit
def iq1_m(block, part, codebook, W: tl.constexpr):
    """Each 8 weights have their own offset of 1/8. Its sign is bit 11 of the codebook's index."""
    indices = u16(block + part * 2)
    high = u8(block + (32 + part))
    codes = eights(codebook, indices & 255 | high << 8 & 0xF00, indices >> 8 | high << 4 & 0xF00)
    # Four fields of 16 bits: four 3-bit scales, then a nibble of the block's float16 scale.
    front = u32(block + 48, W)
    back = u32(block + 52, W)
    half_bits = front >> 12 & 0xF | front >> 24 & 0xF0 | back >> 4 & 0xF00 | back >> 16 & 0xF000
    block_scale = half_bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    scale_code = tl.where(part < 8, front, back) >> ((part & 4) * 4 + (part & 3) * 3) & 7
    return codes, block_scale * odd_multiple(scale_code, 0.125), 0.0
