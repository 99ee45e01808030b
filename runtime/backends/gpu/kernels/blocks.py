# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""One decoder for each weight type, straight from GGUF blocks.

A decoder gives part `p` of the block at `b`: 16 weights, as four words of signed bytes with a
`scale` and a `low`. A weight is `scale * byte + low`. `W` is the matrix's `Shape`.
"""

import triton
import triton.language as tl

ONES = tl.constexpr(0x01010101)


@triton.jit
def u8(at):
    return tl.load(at).to(tl.uint32)


@triton.jit
def u16(at):
    return tl.load(at.to(tl.pointer_type(tl.uint16))).to(tl.uint32)


@triton.jit
def half(at):
    return tl.load(at.to(tl.pointer_type(tl.float16))).to(tl.float32)


@triton.jit
def u32(at, W: tl.constexpr):
    if W.whole_words:
        return tl.load(at.to(tl.pointer_type(tl.uint32)))
    else:
        return u16(at) | u16(at + 2) << 16


@triton.jit
def straddling(first, second, shift):
    return ((second.to(tl.uint64) << 32 | first.to(tl.uint64)) >> shift).to(tl.uint32)


@triton.jit
def words(at, W: tl.constexpr):
    """16 bytes. Where words must be aligned, this reads up to 4 bytes past them."""
    if W.whole_words:
        p = at.to(tl.pointer_type(tl.uint32))
        return tl.load(p), tl.load(p + 1), tl.load(p + 2), tl.load(p + 3)
    else:
        lead = at.to(tl.int64).to(tl.int32) & 3
        p, shift = (at - lead).to(tl.pointer_type(tl.uint32)), (lead * 8).to(tl.uint64)
        a, b, c, d, e = tl.load(p), tl.load(p + 1), tl.load(p + 2), tl.load(p + 3), tl.load(p + 4)
        return (
            straddling(a, b, shift),
            straddling(b, c, shift),
            straddling(c, d, shift),
            straddling(d, e, shift),
        )


@triton.jit
def fields(at, shift, BITS: tl.constexpr, W: tl.constexpr):
    """`BITS` bits from each of 16 bytes."""
    MASK: tl.constexpr = ((1 << BITS) - 1) * ONES
    a, b, c, d = words(at, W)
    return a >> shift & MASK, b >> shift & MASK, c >> shift & MASK, d >> shift & MASK


@triton.jit
def stacked(low, high, BITS: tl.constexpr):
    return (
        low[0] | high[0] << BITS,
        low[1] | high[1] << BITS,
        low[2] | high[2] << BITS,
        low[3] | high[3] << BITS,
    )


@triton.jit
def q2_k(b, p, W: tl.constexpr):
    codes = fields(b + (16 + (p >> 3) * 32 + (p & 1) * 16), p & 6, 2, W)
    both = u8(b + p)
    return codes, half(b + 80) * (both & 15), -half(b + 82) * (both >> 4)


@triton.jit
def q3_k(b, p, W: tl.constexpr):
    low = fields(b + (32 + (p >> 3) * 32 + (p & 1) * 16), p & 6, 2, W)
    codes = stacked(low, fields(b + (p & 1) * 16, p >> 1, 1, W), 2)
    number = u8(b + (96 + (p & 7))) >> (p >> 3) * 4 & 15
    number |= (u8(b + (104 + (p & 3))) >> (p >> 2) * 2 & 3) << 4
    scale = half(b + 108) * (number.to(tl.int32) - 32)
    return codes, scale, -4 * scale


@triton.jit
def q4_k(b, p, W: tl.constexpr):
    """Also Q5_K, which has 32 bytes of fifth bits ahead of the nibbles."""
    NIBBLES: tl.constexpr = 48 if W.dtype == "Q5_K" else 16
    codes = fields(b + (NIBBLES + (p >> 2) * 32 + (p & 1) * 16), (p & 2) * 2, 4, W)
    if W.dtype == "Q5_K":
        codes = stacked(codes, fields(b + (16 + (p & 1) * 16), p >> 1, 1, W), 4)
    _, scales, mins, rest = words(b, W)
    scales, mins, rest = scales >> (p & 6) * 4, mins >> (p & 6) * 4, rest >> (p & 6) * 4
    scale = tl.where(p < 8, scales & 63, rest & 15 | scales >> 2 & 48)
    low = tl.where(p < 8, mins & 63, rest >> 4 & 15 | mins >> 2 & 48)
    return codes, half(b) * scale, -half(b + 2) * low


@triton.jit
def q6_k(b, p, W: tl.constexpr):
    low = fields(b + ((p >> 3) * 64 + (p & 3) * 16), p & 4, 4, W)
    high = fields(b + (128 + (p >> 3) * 32 + (p & 1) * 16), p & 6, 2, W)
    scale = half(b + 208) * tl.load(b + (192 + p)).to(tl.int8, bitcast=True)
    return stacked(low, high, 4), scale, -32 * scale


@triton.jit
def named(nibbles, book):
    """The codebook has the values of each pair of nibbles."""
    pairs = nibbles | nibbles >> 4
    return tl.load(book + (pairs & 255)) | tl.load(book + (pairs >> 16 & 255)) << 16


@triton.jit
def named_nibbles(at, p, book, W: tl.constexpr):
    a, b, c, d = fields(at, (p & 1) * 4, 4, W)
    return named(a, book), named(b, book), named(c, book), named(d, book)


@triton.jit
def iq4_xs(b, p, book, W: tl.constexpr):
    number = u32(b + 4, W) >> (p >> 1) * 4 & 15 | (u16(b + 2) >> (p & 14) & 3) << 4
    scale = half(b) * (number.to(tl.int32) - 32)
    return named_nibbles(b + (8 + (p >> 1) * 16), p, book, W), scale, 0.0


@triton.jit
def mxfp4(b, p, book, W: tl.constexpr):
    power = u8(b)  # the scale is half of 2^(power - 127), which is subnormal below 2
    bits = tl.where(power < 2, (power + 1) << 21, (power - 1) << 23)
    return named_nibbles(b + 1, p, book, W), bits.to(tl.float32, bitcast=True), 0.0


@triton.jit
def eights(book, first, second):
    """Two codebook entries of 8 bytes."""
    entries = book.to(tl.pointer_type(tl.uint64))
    a, b = tl.load(entries + first), tl.load(entries + second)
    return a.to(tl.uint32), (a >> 32).to(tl.uint32), b.to(tl.uint32), (b >> 32).to(tl.uint32)


@triton.jit
def fours(book, indices, ninth_bits):
    """Four codebook entries of 4 bytes."""
    return (
        tl.load(book + (indices & 255 | ninth_bits << 8 & 256)),
        tl.load(book + (indices >> 8 & 255 | ninth_bits << 7 & 256)),
        tl.load(book + (indices >> 16 & 255 | ninth_bits << 6 & 256)),
        tl.load(book + (indices >> 24 | ninth_bits << 5 & 256)),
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
def odd_scale(b, number, UNIT: tl.constexpr):
    return half(b) * tl.fma(number.to(tl.float32), 2.0 * UNIT, UNIT)


@triton.jit
def iq2_xxs(b, p, book, W: tl.constexpr):
    run = b + (2 + (p >> 1) * 8)
    indices, rest = u32(run, W) >> (p & 1) * 16, u32(run + 4, W)
    signs = rest >> (p & 1) * 14
    codes = signed(eights(book, indices & 255, indices >> 8 & 255), even_signs(signs, signs >> 7))
    return codes, odd_scale(b, rest >> 28, 0.125), 0.0


@triton.jit
def iq2_xs(b, p, book, W: tl.constexpr):
    both = u32(b + (2 + p * 4), W)
    codes = signed(eights(book, both & 511, both >> 16 & 511), even_signs(both >> 9, both >> 25))
    return codes, odd_scale(b, u8(b + (66 + (p >> 1))) >> (p & 1) * 4 & 15, 0.125), 0.0


@triton.jit
def iq2_s(b, p, book):
    low, high = u16(b + (2 + p * 2)), u8(b + (66 + (p >> 1))) >> (p & 1) * 4
    codes = eights(book, low & 255 | high << 8 & 0x300, low >> 8 | high << 6 & 0x300)
    scale = odd_scale(b, u8(b + (74 + (p >> 1))) >> (p & 1) * 4 & 15, 0.125)
    return signed(codes, u16(b + (34 + p * 2))), scale, 0.0


@triton.jit
def iq3_xxs(b, p, book, W: tl.constexpr):
    rest = u32(b + (66 + (p >> 1) * 4), W)
    signs = rest >> (p & 1) * 14
    codes = signed(fours(book, u32(b + (2 + p * 4), W), 0), even_signs(signs, signs >> 7))
    return codes, odd_scale(b, rest >> 28, 0.25), 0.0


@triton.jit
def iq3_s(b, p, book, W: tl.constexpr):
    codes = fours(book, u32(b + (2 + p * 4), W), u8(b + (66 + (p >> 1))) >> (p & 1) * 4)
    scale = odd_scale(b, u32(b + 106, W) >> (p >> 1) * 4 & 15, 1.0)
    return signed(codes, u16(b + (74 + p * 2))), scale, 0.0


@triton.jit
def iq1_s(b, p, book):
    low, rest = u16(b + (2 + p * 2)), u16(b + (34 + (p & 14)))
    high, scale = rest >> (p & 1) * 6, odd_scale(b, rest >> 12 & 7, 1.0)
    codes = eights(book, low & 255 | high << 8 & 0x700, low >> 8 | high << 5 & 0x700)
    return codes, scale, tl.where(rest >> 15 == 0, 0.125, -0.125) * scale


@triton.jit
def decode(weight, row, unit, books, W: tl.constexpr):
    """Weights `16 * unit ..` of each row. Both indices are unsigned."""
    b = weight + (row * W.stride + unit // W.parts * W.block_bytes)
    p, book = unit % W.parts, books.to(tl.pointer_type(tl.uint32)) + W.book
    if W.dtype == "Q8_0":
        return words(b + (2 + p * 16), W), half(b), 0.0
    elif W.dtype == "Q2_K":
        return q2_k(b, p, W)
    elif W.dtype == "Q3_K":
        return q3_k(b, p, W)
    elif W.dtype == "Q4_K" or W.dtype == "Q5_K":
        return q4_k(b, p, W)
    elif W.dtype == "Q6_K":
        return q6_k(b, p, W)
    elif W.dtype == "IQ4_NL":
        return named_nibbles(b + 2, p, book, W), half(b), 0.0
    elif W.dtype == "IQ4_XS":
        return iq4_xs(b, p, book, W)
    elif W.dtype == "MXFP4":
        return mxfp4(b, p, book, W)
    elif W.dtype == "IQ2_XXS":
        return iq2_xxs(b, p, book, W)
    elif W.dtype == "IQ2_XS":
        return iq2_xs(b, p, book, W)
    elif W.dtype == "IQ2_S":
        return iq2_s(b, p, book)
    elif W.dtype == "IQ3_XXS":
        return iq3_xxs(b, p, book, W)
    elif W.dtype == "IQ3_S":
        return iq3_s(b, p, book, W)
    else:
        tl.static_assert(W.dtype == "IQ1_S")
        return iq1_s(b, p, book)


@triton.jit
def floats(weight, row, column, W: tl.constexpr):
    """A tile of an F32, F16 or BF16 matrix, with zeros past its last column."""
    at, inside = row * W.cols + column, column < W.cols
    if W.dtype == "F32":
        return tl.load(weight.to(tl.pointer_type(tl.float32)) + at, inside, 0.0)
    elif W.dtype == "F16":
        return tl.load(weight.to(tl.pointer_type(tl.float16)) + at, inside, 0.0).to(tl.float32)
    else:  # by its bits, since the interpreter has no bfloat16 arithmetic
        bits = tl.load(weight.to(tl.pointer_type(tl.uint16)) + at, inside, 0)
        return (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
