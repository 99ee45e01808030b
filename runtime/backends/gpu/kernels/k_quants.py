# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Decoders of the K-quants, whose codes are small integers. `blocks.py` says what they return."""

import triton
import triton.language as tl

from .words import fields, half, stacked, u8, words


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
