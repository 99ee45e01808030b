# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Loads and bit fields for the weight decoders. A word is 32 bits: four weights, a byte each.

`W` is the matrix's `Shape`.
"""

import triton
import triton.language as tl

ONES = tl.constexpr(0x01010101)


@triton.jit
def u8(address):
    return tl.load(address).to(tl.uint32)


@triton.jit
def u16(address):
    return tl.load(address.to(tl.pointer_type(tl.uint16))).to(tl.uint32)


@triton.jit
def half(address):
    return tl.load(address.to(tl.pointer_type(tl.float16))).to(tl.float32)


@triton.jit
def u32(address, W: tl.constexpr):
    if W.whole_words:
        return tl.load(address.to(tl.pointer_type(tl.uint32)))
    else:
        return u16(address) | u16(address + 2) << 16


@triton.jit
def straddling(first, second, shift):
    """The word that starts `shift` bits into `first`."""
    return ((second.to(tl.uint64) << 32 | first.to(tl.uint64)) >> shift).to(tl.uint32)


@triton.jit
def words(address, W: tl.constexpr):
    """16 bytes. Where words must be aligned, this reads up to 4 bytes past them."""
    if W.whole_words:
        start = address.to(tl.pointer_type(tl.uint32))
        return tl.load(start), tl.load(start + 1), tl.load(start + 2), tl.load(start + 3)
    else:
        lead = address.to(tl.int64).to(tl.int32) & 3
        start = (address - lead).to(tl.pointer_type(tl.uint32))
        shift = (lead * 8).to(tl.uint64)
        word0 = tl.load(start)
        word1 = tl.load(start + 1)
        word2 = tl.load(start + 2)
        word3 = tl.load(start + 3)
        word4 = tl.load(start + 4)
        return (
            straddling(word0, word1, shift),
            straddling(word1, word2, shift),
            straddling(word2, word3, shift),
            straddling(word3, word4, shift),
        )


@triton.jit
def fields(address, shift, BITS: tl.constexpr, W: tl.constexpr):
    """`BITS` bits from each of 16 bytes."""
    MASK: tl.constexpr = ((1 << BITS) - 1) * ONES
    packed = words(address, W)
    return (
        packed[0] >> shift & MASK,
        packed[1] >> shift & MASK,
        packed[2] >> shift & MASK,
        packed[3] >> shift & MASK,
    )


@triton.jit
def stacked(low, high, BITS: tl.constexpr):
    """Each byte of `high` on top of the `BITS` bits in that of `low`."""
    return (
        low[0] | high[0] << BITS,
        low[1] | high[1] << BITS,
        low[2] | high[2] << BITS,
        low[3] | high[3] << BITS,
    )
