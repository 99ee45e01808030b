# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Decode attention and the indexer's scores, read directly from the quantized KV cache.

In decoding, attention is two kernels with the scores between them: the first spreads over keys and
the second over channels, so that one token fills the device.
A tile has `C.heads` heads, `C.n` keys and `C.k` channels.
"""

import triton
import triton.language as tl

from .batch import cache_at, position_of
from .cache_formats import rounded, saturated_half, unpack
from .gemm import operand
from .rope import apply_rope, channels
from .selection import group_of, scored_count


@triton.jit
def head_rows(cache, index, key_head, first, channel, S: tl.constexpr, C: tl.constexpr):
    """Loads `[keys, channels(first)]` of one head. An index of -1 reads row 0."""
    if C.head_dim % C.k != 0:
        channel = tl.minimum(tl.maximum(channel, 0), C.head_dim - 1)
    if S.cols > C.head_dim:
        channel += key_head * C.head_dim
    return unpack(cache, tl.maximum(index, 0), first, channel, S)


@triton.jit
def key_dots(heads, angles, cache, index, key_head, S: tl.constexpr, C: tl.constexpr):
    """Q times K as `[heads, keys]`. `heads` points at each query head, `index` has key rows."""
    dots = tl.full((C.heads, C.n), 0.0, tl.float32)
    for first in range(0, C.head_dim, C.k):
        channel, real = channels(first, C.k, C)
        q = tl.load(heads[:, None] + channel[None, :], real[None, :], 0.0)  # [heads, channels]
        q = apply_rope(q, first, angles, 1.0, C)
        keys = head_rows(cache, index, key_head, first, channel, S, C)
        dots = tl.dot(operand(saturated_half(q), C), tl.trans(operand(keys, C)), dots)
    return dots


@triton.jit
def score_scale(heads, C: tl.constexpr):
    """What multiplies Q times K. A norm of each query head is folded in, as `[heads, 1]`."""
    if C.q_eps > 0:
        squares = tl.full((C.heads, C.k), 0.0, tl.float32)
        for first in range(0, C.head_dim + C.head_dim % 2, C.k):
            channel, real = channels(first, C.k, C)
            q = tl.load(heads[:, None] + channel[None, :], real[None, :], 0.0)
            squares = tl.fma(q, q, squares)
        return (C.scale / tl.sqrt_rn(tl.sum(squares, 1) / C.head_dim + C.q_eps))[:, None]
    else:
        return C.scale


@triton.jit
def program_heads(C: tl.constexpr):
    """This program's key head, its query heads, and which of those are not padding."""
    BLOCKS: tl.constexpr = (C.group + C.heads - 1) // C.heads
    key_head = tl.program_id(1) // BLOCKS
    within = tl.program_id(1) % BLOCKS * C.heads + tl.arange(0, C.heads)
    return key_head, key_head * C.group + tl.minimum(within, C.group - 1), within < C.group


@triton.jit
def window_rows(first, position, seen, ring_rows, C: tl.constexpr):
    """Ring rows of window keys `first ..`, or -1. Key 0 is the oldest that the token sees."""
    row = (position + 1 - seen + first) % ring_rows + tl.arange(0, C.n)
    row = tl.where(row < ring_rows, row, row - ring_rows)
    return tl.where(first + tl.arange(0, C.n) < seen, row, -1)


@triton.jit
def selected_rows(selected, first, C: tl.constexpr):
    key = first + tl.arange(0, C.n)
    return tl.load(selected + key, key < C.selected.cols, -1)


@triton.jit
def visible_count(position, C: tl.constexpr):
    """How many extra rows a token sees where none are selected. The cache has `C.all_rows`."""
    return tl.minimum((position + 1) // C.extra.ratio, C.all_rows)


@triton.jit
def rows_before(count, first, C: tl.constexpr):
    """Rows `first ..`, or -1 from `count` on."""
    key = first + tl.arange(0, C.n)
    return tl.where(key < count, key, -1)


@triton.jit
def scores_of(scores, row, head, C: tl.constexpr):
    """Pointers to each head's scores: the window's, then from `C.selected_at` the extra."""
    PITCH: tl.constexpr = C.scores.cols // (C.q.cols // C.head_dim)
    return scores + row * C.scores.stride + head[:, None] * PITCH + tl.arange(0, C.n)[None, :]


@triton.jit
def attention_scores(
    scores, q, keys, keys_rows, angles, extra, selected, step, at, C: tl.constexpr
):
    split = tl.program_id(0)
    row = tl.program_id(2)
    key_head, head, real = program_heads(C)
    heads = q + row * C.q.stride + head * C.head_dim
    out = scores_of(scores, row, head, C)  # [heads, keys]
    angles += row * C.angles.stride
    position = position_of(step, at + row, C)
    seen = tl.minimum(position + 1, C.window)
    scale = score_scale(heads, C)
    window_cache = cache_at(step, at + row, keys, C.keys, C)
    for first in range(split * C.n, seen, C.splits * C.n):
        index = window_rows(first, position, seen, keys_rows, C)
        dots = key_dots(heads, angles, window_cache, index, key_head, C.keys, C)
        tl.store(out + first, dots * scale, real[:, None])
    if C.selected.cols:
        selected += row * C.selected.stride
        full_cache = cache_at(step, at + row, extra, C.extra, C)
        for first in range((C.splits - 1 - split) * C.n, C.selected.cols, C.splits * C.n):
            if tl.load(selected + first) >= 0:
                chosen = selected_rows(selected, first, C)
                extra_dots = key_dots(heads, angles, full_cache, chosen, key_head, C.extra, C)
                tl.store(out + C.selected_at + first, extra_dots * scale, real[:, None])
    elif C.all_rows:
        full_cache = cache_at(step, at + row, extra, C.extra, C)
        count = visible_count(position, C)
        for first in range((C.splits - 1 - split) * C.n, count, C.splits * C.n):
            visible = rows_before(count, first, C)
            extra_dots = key_dots(heads, angles, full_cache, visible, key_head, C.extra, C)
            tl.store(out + C.selected_at + first, extra_dots * scale, real[:, None])


@triton.jit
def sink_state(sinks, head, C: tl.constexpr):
    """The online softmax's starting maximum and denominator, from the attention sinks."""
    if C.sinks.cols:
        return tl.load(sinks + head), tl.full((C.heads,), 1.0, tl.float32)
    else:
        return tl.full((C.heads,), -1e30, tl.float32), tl.full((C.heads,), 0.0, tl.float32)


@triton.jit
def softmax_step(highest, total, scores, index):
    """One online softmax step: new maximum and denominator, rescale factor, key weights."""
    logits = tl.where(index[None, :] >= 0, scores, -float("inf"))
    higher = tl.maximum(highest, tl.max(logits, 1))
    rescale = tl.exp(highest - higher)
    weights = tl.exp(logits - higher[:, None])
    return higher, total * rescale + tl.sum(weights, 1), rescale, weights


@triton.jit
def store_heads(heads, real, tile, first, C: tl.constexpr):
    """Stores channels `first ..`, from a pointer to each head. Returns which of them exist."""
    channel, real_channel = channels(first, C.k, C)
    exists = real[:, None] & real_channel[None, :]
    tl.store(heads[:, None] + channel[None, :], tile, exists)
    return exists


@triton.jit
def finish_heads(heads, real, sums, total, first, angles, C: tl.constexpr):
    """Stores the output's channels `first ..`, and returns them with zeros for padding."""
    sums *= (1.0 / total)[:, None]
    if C.inverse_rope:
        sums = apply_rope(sums, first, angles, -1.0, C)
    sums = rounded(sums, C.rounding)
    return tl.where(store_heads(heads, real, sums, first, C), sums, 0.0)


@triton.jit
def add_values(highest, total, sums, scores, index, values, C: tl.constexpr):
    """Adds one tile of `values` `[keys, channels]` to the online softmax's sums."""
    highest, total, rescale, weights = softmax_step(highest, total, tl.load(scores), index)
    values = operand(tl.where(index[:, None] >= 0, values, 0.0), C)
    sums = tl.dot(operand(weights.to(tl.float16), C), values, sums * rescale[:, None])
    return highest, total, sums


@triton.jit
def attention_values(
    q, scores, values, values_rows, angles, sinks, extra, selected, step, at, C: tl.constexpr
):
    start = tl.program_id(0) * C.k
    row = tl.program_id(2)
    key_head, head, real = program_heads(C)
    channel, _ = channels(start, C.k, C)
    scores = scores_of(scores, row, head, C)
    highest, total = sink_state(sinks, head, C)
    sums = tl.full((C.heads, C.k), 0.0, tl.float32)
    position = position_of(step, at + row, C)
    seen = tl.minimum(position + 1, C.window)
    window_cache = cache_at(step, at + row, values, C.values, C)
    for first in range(0, seen, C.n):
        index = window_rows(first, position, seen, values_rows, C)
        tile = head_rows(window_cache, index, key_head, start, channel, C.values, C)
        highest, total, sums = add_values(highest, total, sums, scores + first, index, tile, C)
    if C.selected.cols:
        selected += row * C.selected.stride
        full_cache = cache_at(step, at + row, extra, C.extra, C)
        extra_scores = scores + C.selected_at
        for first in range(0, C.selected.cols, C.n):
            if tl.load(selected + first) >= 0:
                chosen = selected_rows(selected, first, C)
                extra_tile = head_rows(full_cache, chosen, key_head, start, channel, C.extra, C)
                highest, total, sums = add_values(
                    highest, total, sums, extra_scores + first, chosen, extra_tile, C
                )
    elif C.all_rows:
        full_cache = cache_at(step, at + row, extra, C.extra, C)
        count = visible_count(position, C)
        for first in range(0, count, C.n):
            visible = rows_before(count, first, C)
            extra_tile = head_rows(full_cache, visible, key_head, start, channel, C.extra, C)
            highest, total, sums = add_values(
                highest, total, sums, scores + C.selected_at + first, visible, extra_tile, C
            )
    heads = q + row * C.q.stride + head * C.head_dim
    finish_heads(heads, real, sums, total, start, angles + row * C.angles.stride, C)


@triton.jit
def index_scores(scores, q, weights, keys, keys_rows, candidates, step, at, C: tl.constexpr):
    split = tl.program_id(0)
    row = tl.program_id(1)
    count = scored_count((position_of(step, at + row, C) + 1) // C.keys.ratio, C)
    full_cache = cache_at(step, at + row, keys, C.keys, C)
    for first in range(split * C.n, count, C.splits * C.n):
        place = first + tl.arange(0, C.n)
        index = tl.minimum(group_of(place, place < count, candidates, row, C), keys_rows - 1)
        total = tl.full((C.n,), 0.0, tl.float32)
        for first_head in range(0, C.weights.cols, C.heads):
            head = first_head + tl.arange(0, C.heads)
            weight = tl.load(weights + row * C.weights.stride + head, head < C.weights.cols, 0.0)
            heads = q + row * C.q.stride + tl.minimum(head, C.weights.cols - 1) * C.head_dim
            dots = key_dots(heads, q, full_cache, index, 0, C.keys, C)
            total += tl.sum(tl.maximum(dots, 0.0) * (weight * C.scale)[:, None], 0)
        tl.store(scores + row * C.scores.stride + place, total, place < count)
