# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""The image encoder's activations, and its attention over all of an image's patches."""

import triton
import triton.language as tl

from .streams import row_of, sigmoid


@triton.jit
def activate_rows(x, factor, C: tl.constexpr):
    column = tl.program_id(1) * C.k + tl.arange(0, C.k)
    real = column < C.x.cols
    x = row_of(x, C.x) + column
    values = tl.load(x, real, 0.0)
    if C.factor.cols:
        values *= sigmoid(values) * tl.load(row_of(factor, C.factor) + column, real, 0.0)
    else:
        values *= 0.5 + 0.5 * tl.erf(values * 0.7071067811865476)
    tl.debug_barrier()
    tl.store(x, values, real)


@triton.jit
def head_rows(x, row, rows, S: tl.constexpr, C: tl.constexpr):
    """`[rows, C.k]` as float16. Rows past the last repeat it, and channels past it are zeros."""
    channel = tl.arange(0, C.k)[None, :]
    x += tl.minimum(row, rows - 1)[:, None] * S.stride + channel
    return tl.load(x, channel < S.cols, 0.0).to(tl.float16)


@triton.jit
def attend_all(q, keys, values, queries, key_count, C: tl.constexpr):
    """Flash attention: a program takes `C.m` queries through the keys, `C.n` at a time."""
    token = tl.program_id(0) * C.m + tl.arange(0, C.m)  # [m]
    query = head_rows(q, token, queries, C.q, C)  # [m, k]
    highest = tl.full((C.m,), -float("inf"), tl.float32)
    total = tl.full((C.m,), 0.0, tl.float32)
    sums = tl.full((C.m, C.k), 0.0, tl.float32)
    for first in range(0, key_count, C.n):
        key = first + tl.arange(0, C.n)  # [n]
        scores = tl.dot(query, tl.trans(head_rows(keys, key, key_count, C.keys, C)))  # [m, n]
        scores = tl.where(key[None, :] < key_count, scores * C.scale, -float("inf"))
        top = tl.maximum(highest, tl.max(scores, 1))
        kept = tl.exp(highest - top)
        weights = tl.exp(scores - top[:, None])
        highest = top
        total = total * kept + tl.sum(weights, 1)
        block = head_rows(values, key, key_count, C.values, C)  # [n, k]
        sums = tl.dot(weights.to(tl.float16), block, sums * kept[:, None])
    channel = tl.arange(0, C.k)[None, :]
    real = (token[:, None] < queries) & (channel < C.q.cols)
    tl.debug_barrier()
    tl.store(q + token[:, None] * C.q.stride + channel, sums / total[:, None], real)
