# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Rotations of a head: RoPE on adjacent pairs of its last channels, and Walsh-Hadamard."""

import triton
import triton.language as tl


@triton.jit
def channels(first, COUNT: tl.constexpr, C: tl.constexpr):
    """Channels of a head, and which exist. An odd head starts at -1, to keep its pairs whole."""
    channel = first - C.head_dim % 2 + tl.arange(0, COUNT)
    return channel, (channel >= 0) & (channel < C.head_dim)


@triton.jit
def apply_rope(heads, first, angles, DIRECTION: tl.constexpr, C: tl.constexpr):
    """Rotates `[heads, channels(first)]`. A `DIRECTION` of -1 undoes the rotation."""
    if C.angles.cols:
        PAIRS: tl.constexpr = C.angles.cols // 2
        COUNT: tl.constexpr = heads.shape[1] // 2
        pair = first // 2 - ((C.head_dim + 1) // 2 - PAIRS) + tl.arange(0, COUNT)[None, :]
        rotated = (pair >= 0) & (pair < PAIRS)
        cosine = tl.load(angles + pair, rotated, 1.0)
        sine = tl.load(angles + PAIRS + pair, rotated, 0.0) * DIRECTION
        even, odd = tl.split(tl.reshape(heads, (heads.shape[0], COUNT, 2)))
        pairs = tl.join(even * cosine - odd * sine, even * sine + odd * cosine)
        heads = tl.reshape(pairs, heads.shape)
    return heads


@triton.jit
def apply_hadamard(heads, C: tl.constexpr):
    """Rotates `[heads, head_dim]`, in `C.hadamard_stages` rounds of sums and differences."""
    for _ in tl.static_range(C.hadamard_stages):
        even, odd = tl.split(tl.reshape(heads, (heads.shape[0], heads.shape[1] // 2, 2)))
        halves = tl.permute(tl.join(even + odd, even - odd), (0, 2, 1))
        heads = tl.reshape(halves, heads.shape)
    if C.hadamard_stages:
        heads *= C.head_dim**-0.5
    return heads
