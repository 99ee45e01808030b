# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Prefill attention in one kernel, with an online softmax as in FlashAttention.

Each token has keys of its own, so a program takes one token, and its heads are the rows of the
matmuls. No result depends on the other tokens, so none depends on how the prompt is cut up.
The output is a tuple of `[C.heads, C.k]` tiles, since a whole head of values would not fit in LDS.
"""

import triton
import triton.language as tl

from .attention import (
    finish_heads,
    head_rows,
    key_dots,
    program_heads,
    rows_before,
    score_scale,
    selected_rows,
    sink_state,
    softmax_step,
    store_heads,
    visible_count,
    window_rows,
)
from .batch import cache_at, position_of
from .gemm import operand, store_scale
from .rope import channels


@triton.jit
def value_tile(values, even, odd, key_head, first, S: tl.constexpr, C: tl.constexpr):
    """Loads `[keys, channels(first)]`, so that neighbouring keys share a thread and a word.

    It then lies in LDS with the keys adjacent, and RDNA's matrix unit is fed by 16-byte loads in
    place of 2-byte ones.
    """
    channel, _ = channels(first, C.k, C)
    even_rows = head_rows(values, even, key_head, first, channel, S, C)
    odd_rows = head_rows(values, odd, key_head, first, channel, S, C)
    pairs = tl.permute(tl.join(even_rows, odd_rows), (1, 0, 2))  # [channels, keys / 2, 2]
    return tl.trans(operand(tl.reshape(pairs, (C.k, C.n)), C))


@triton.jit
def attend_to(state, query, keys, values, index, key_head, S: tl.constexpr, C: tl.constexpr):
    """Adds one tile of keys to the online softmax's `state`. `S` describes both caches."""
    highest, total, sums = state
    heads, angles, scale = query
    dots = key_dots(heads, angles, keys, index, key_head, S, C)  # [heads, keys]
    highest, total, rescale, weights = softmax_step(highest, total, dots * scale, index)
    weights = weights.to(tl.float16)
    index = tl.where(index >= 0, index, tl.max(index, 0))  # any other row could hold a NaN
    even, odd = tl.split(tl.reshape(index, (C.n // 2, 2)))
    for first in range(0, len(sums) * C.k, C.k):
        tile = value_tile(values, even, odd, key_head, first, S, C)
        # Registers cannot be indexed, so the tuple goes round. Unrolled, this loop takes them all.
        finished = (tl.dot(weights, tile, sums[0] * rescale[:, None]),)
        sums = sums[1:] + finished
    return highest, total, sums


@triton.jit
def prefill_attention(
    q,
    keys,
    values,
    ring_rows,
    angles,
    sinks,
    extra,
    selected,
    out_fp16,
    scales,
    step,
    at,
    oldest,
    C: tl.constexpr,
):
    """Given `out_fp16`, a program has all of a token's heads, and also does `scale_to_fp16`."""
    PARTS: tl.constexpr = (C.head_dim + C.head_dim % 2 + C.k - 1) // C.k
    row = tl.program_id(0)
    key_head, head, real = program_heads(C)
    heads = q + row.to(tl.int64) * C.q.stride + head * C.head_dim
    angles += row * C.angles.stride
    query = heads, angles, score_scale(heads, C)
    highest, total = sink_state(sinks, head, C)
    state = highest, total, (tl.full((C.heads, C.k), 0.0, tl.float32),) * PARTS

    position = position_of(step, at + row, C)
    seen = tl.minimum(position + 1 - oldest, C.window)
    key_cache = cache_at(step, at + row, keys, C.keys, C)
    value_cache = cache_at(step, at + row, values, C.values, C)
    for first in range(0, seen, C.n):
        index = window_rows(first, position, seen, ring_rows, C)
        state = attend_to(state, query, key_cache, value_cache, index, key_head, C.keys, C)
    if C.selected.cols:
        selected += row * C.selected.stride
        rows = cache_at(step, at + row, extra, C.extra, C)
        for first in range(0, C.selected.cols, C.n):
            if tl.load(selected + first) >= 0:
                chosen = selected_rows(selected, first, C)
                state = attend_to(state, query, rows, rows, chosen, key_head, C.extra, C)
    elif C.all_rows:
        rows = cache_at(step, at + row, extra, C.extra, C)
        count = visible_count(position, C)
        for first in range(0, count, C.n):
            visible = rows_before(count, first, C)
            state = attend_to(state, query, rows, rows, visible, key_head, C.extra, C)

    _, total, sums = state
    tl.debug_barrier()  # the result replaces the query, which other warps have read
    largest = tl.full((C.heads, C.k), 1e-30, tl.float32)
    for first in range(0, PARTS * C.k, C.k):
        finished = finish_heads(heads, real, sums[0], total, first, angles, C)
        largest = tl.maximum(largest, tl.abs(finished))
        sums = sums[1:] + (finished,)  # noqa: RUF005 (Triton has no starred items)
    if C.out_fp16.cols:
        inverse = store_scale(scales + row, tl.max(tl.max(largest, 1), 0))
        fp16_heads = out_fp16 + row.to(tl.int64) * C.out_fp16.stride + head * C.head_dim
        for first in range(0, PARTS * C.k, C.k):
            store_heads(fp16_heads, real, (sums[0] * inverse).to(tl.float16), first, C)
            sums = sums[1:] + sums[:1]
