# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""The kernels that fill the KV cache, and the one that prepares the indexer's query."""

import triton
import triton.language as tl

from .batch import cache_at, position_of
from .cache_formats import pack_blocks, pack_fp8_rope, rounded, saturated_half
from .rope import apply_hadamard, apply_rope, channels
from .streams import inverse_rms


@triton.jit
def write_cache(cache, cache_rows, x, norm, angles, step, at, C: tl.constexpr):
    """Normalizes, rotates, quantizes and stores a key or value. A program takes one head."""
    row = tl.program_id(0)
    first = tl.program_id(1) * C.head_dim
    position = position_of(step, at + row, C)
    if (position + 1) % C.cache.ratio == 0:
        x += row * C.x.stride
        channel, real = channels(0, C.k, C)
        column = first + channel[None, :]
        real = real[None, :]
        head = tl.load(x + column, real, 0.0)  # [1, k]
        if C.norm.cols:
            head = head * inverse_rms(x, C.x.cols, C) * tl.load(norm + column, real, 0.0)
        head = apply_rope(head, 0, angles + row * C.angles.stride, 1.0, C)
        head = apply_hadamard(head, C)
        index = position // C.cache.ratio % cache_rows
        target = cache_at(step, at + row, cache, C.cache, C) + index.to(tl.int64) * C.cache.stride
        if C.cache.dtype == "F32":
            tl.store(target.to(tl.pointer_type(tl.float32)) + column, head, real)
        elif C.cache.dtype == "F16":
            tl.store(target.to(tl.pointer_type(tl.float16)) + column, saturated_half(head), real)
        elif C.cache.dtype == "FP8_ROPE":
            pack_fp8_rope(target, head, C.cache)
        else:
            pack_blocks(target, first, head, C.head_dim, C.cache)


@triton.jit
def compress_group(out, inputs, inputs_rows, gate_bias, step, at, C: tl.constexpr):
    """Pools a group's rows in the ring `inputs` by an online softmax, column by column."""
    row = tl.program_id(0)
    column = tl.program_id(1) * C.k + tl.arange(0, C.k)
    end = position_of(step, at + row, C) + 1
    real = column < C.out.cols
    pooled = tl.full((C.k,), 0.0, tl.float32)
    if end % C.ratio == 0:
        ring = cache_at(step, at + row, inputs, C.inputs, C).to(tl.pointer_type(tl.float32))
        ring += column
        highest = tl.full((C.k,), -1e30, tl.float32)
        total = tl.full((C.k,), 0.0, tl.float32)
        OVERLAPS: tl.constexpr = C.inputs.cols > 2 * C.out.cols
        start = tl.maximum(end - 2 * C.ratio, 0) if OVERLAPS else end - C.ratio
        for position in range(start, end):
            values = ring + position % inputs_rows * (C.inputs.stride // 4)
            half = tl.where(position < end - C.ratio, 0, C.out.cols) if OVERLAPS else 0
            values += half
            gate = tl.load(values + C.inputs.cols // 2, real, 0.0)
            if C.gate_bias.cols:
                bias = gate_bias + position % C.ratio * C.gate_bias.stride + half
                gate += tl.load(bias + column, real, 0.0)
            higher = tl.maximum(highest, gate)
            rescale = tl.exp(highest - higher)
            weight = tl.exp(gate - higher)
            pooled = pooled * rescale + weight * tl.load(values, real, 0.0)
            total = total * rescale + weight
            highest = higher
        pooled /= total
    tl.store(out + row * C.out.stride + column, pooled, real)


@triton.jit
def index_query(q, angles, C: tl.constexpr):
    row = tl.program_id(0)
    head = tl.program_id(1) * C.heads + tl.arange(0, C.heads)[:, None]
    channel, real = channels(0, C.k, C)
    address = q + row * C.q.stride + head * C.head_dim + channel[None, :]  # [heads, k]
    real = real[None, :] & (head < C.q.cols // C.head_dim)
    heads = apply_rope(tl.load(address, real, 0.0), 0, angles + row * C.angles.stride, 1.0, C)
    heads = rounded(apply_hadamard(heads, C), C.rounding)
    tl.debug_barrier()  # in place, and a thread may write what another has read
    tl.store(address, heads, real)
