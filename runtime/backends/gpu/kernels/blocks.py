# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Decodes weights of any type from their GGUF blocks.

A block is cut into parts of 16 weights. A decoder returns one `part` of the `block` as `codes`
(four 32-bit words of signed bytes), a `scale` and an offset `low`: a weight is
`scale * byte + low`. `W` is the matrix's `Shape`.
"""

import triton
import triton.language as tl

from .i_quants import iq1_m, iq1_s, iq2_s, iq2_xs, iq2_xxs, iq3_s, iq3_xxs, iq4_nl, iq4_xs, mxfp4
from .k_quants import q2_k, q3_k, q4_0, q4_k, q4_k_quarter, q6_k, q6_k_quarter
from .words import half, words


@triton.jit
def decode(weight, row, unit, codebooks, W: tl.constexpr):
    """Decodes weights `16 * unit ..` of each row. Both indices are unsigned."""
    block = weight + (row * W.stride + unit // W.parts * W.block_bytes)
    part = unit % W.parts
    codebook = codebooks.to(tl.pointer_type(tl.uint32)) + W.codebook
    if W.dtype == "Q8_0":
        return words(block + (2 + part * 16), W), half(block), 0.0
    elif W.dtype == "Q4_0" or W.dtype == "Q5_0":
        return q4_0(block, part, W)
    elif W.dtype == "Q2_K":
        return q2_k(block, part, W)
    elif W.dtype == "Q3_K":
        return q3_k(block, part, W)
    elif W.dtype == "Q4_K" or W.dtype == "Q5_K":
        return q4_k(block, part, W)
    elif W.dtype == "Q6_K":
        return q6_k(block, part, W)
    elif W.dtype == "IQ4_NL":
        return iq4_nl(block, part, codebook, W)
    elif W.dtype == "IQ4_XS":
        return iq4_xs(block, part, codebook, W)
    elif W.dtype == "MXFP4":
        return mxfp4(block, part, codebook, W)
    elif W.dtype == "IQ2_XXS":
        return iq2_xxs(block, part, codebook, W)
    elif W.dtype == "IQ2_XS":
        return iq2_xs(block, part, codebook, W)
    elif W.dtype == "IQ2_S":
        return iq2_s(block, part, codebook)
    elif W.dtype == "IQ3_XXS":
        return iq3_xxs(block, part, codebook, W)
    elif W.dtype == "IQ3_S":
        return iq3_s(block, part, codebook, W)
    elif W.dtype == "IQ1_M":
        return iq1_m(block, part, codebook, W)
    else:
        tl.static_assert(W.dtype == "IQ1_S")
        return iq1_s(block, part, codebook)


@triton.jit
def decode_run(weight, row, run, codebooks, W: tl.constexpr):
    """Decodes a run: the `W.run` parts that one thread of `gemv` takes at once."""
    if W.run == 1:
        return (decode(weight, row, run, codebooks, W),)
    else:
        block = weight + (row * W.stride + (run >> 2) * W.block_bytes)
        if W.dtype == "Q6_K":
            return q6_k_quarter(block, run >> 1 & 1, run & 1, W)
        else:
            return q4_k_quarter(block, run >> 1 & 1, run & 1, W)


@triton.jit
def unit_of(run, NUMBER: tl.constexpr, W: tl.constexpr):
    return run if W.run == 1 else (run >> 1) * 8 + (run & 1) + 2 * NUMBER


@triton.jit
def floats(weight, row, column, W: tl.constexpr):
    """A tile of an F32, F16 or BF16 matrix, with zeros past its last column."""
    index = row * (W.stride // (4 if W.dtype == "F32" else 2)) + column
    inside = column < W.cols
    if W.dtype == "F32":
        return tl.load(weight.to(tl.pointer_type(tl.float32)) + index, inside, 0.0)
    elif W.dtype == "F16":
        return tl.load(weight.to(tl.pointer_type(tl.float16)) + index, inside, 0.0).to(tl.float32)
    else:  # by its bits, since the interpreter has no bfloat16 arithmetic
        bits = tl.load(weight.to(tl.pointer_type(tl.uint16)) + index, inside, 0)
        return (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def rows_at(weight, offset, first, W: tl.constexpr):
    """A pointer to row `first` of the matrix that starts `offset` bytes after `weight`."""
    address = weight + (offset + first.to(tl.int64) * W.stride)
    return tl.multiple_of(address, W.alignment)


@triton.jit
def band_of(number, HEIGHT: tl.constexpr, N: tl.constexpr):
    """A program takes a band of `N` weight rows, within a group of `HEIGHT`.

    Returns the band's group, its first row, and how many of its rows follow that one.
    """
    BANDS: tl.constexpr = (HEIGHT + N - 1) // N
    group = number // BANDS
    within = number % BANDS * N
    last = N - 1 if HEIGHT % N == 0 else HEIGHT - 1 - within
    return group, group * HEIGHT + within, last


@triton.jit
def activate(gate, up, LIMIT: tl.constexpr):
    """SwiGLU, with both inputs clamped."""
    gate = tl.where(gate > LIMIT, LIMIT, gate)
    up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    return gate / (1.0 + tl.exp(tl.minimum(-gate, 80.0))) * up
