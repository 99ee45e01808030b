# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Norms, hyper-connections and the Engram gate: everything that touches the residual streams.

A barrier comes before each store in place, where a thread may write what another has read.
"""

import triton
import triton.language as tl


@triton.jit
def row_of(x, S: tl.constexpr):
    return x + tl.program_id(0).to(tl.int64) * S.stride


@triton.jit
def from_squares(squares, COUNT: tl.constexpr, C: tl.constexpr):
    return 1.0 / tl.sqrt_rn(tl.sum(squares, 0) / COUNT + C.eps)


@triton.jit
def inverse_rms(x, COUNT: tl.constexpr, C: tl.constexpr):
    squares = tl.full((C.k,), 0.0, tl.float32)
    for first in range(0, COUNT, C.k):
        column = first + tl.arange(0, C.k)
        own = tl.load(x + column, column < COUNT, 0.0)
        squares = tl.fma(own, own, squares)
    return from_squares(squares, COUNT, C)


@triton.jit
def sigmoid(x):
    return 1.0 / (1.0 + tl.exp(tl.minimum(-x, 80.0)))


@triton.jit
def norm(out, x, weight, C: tl.constexpr):
    out, x = row_of(out, C.out), row_of(x, C.x)
    inverse = inverse_rms(x, C.x.cols, C)
    tl.debug_barrier()
    for first in range(0, C.x.cols, C.k):
        column = first + tl.arange(0, C.k)
        real = column < C.x.cols
        normed = tl.load(x + column, real, 0.0) * inverse * tl.load(weight + column, real, 0.0)
        tl.store(out + column, normed, real)


@triton.jit
def add_parts(out, parts, weights, column, real, C: tl.constexpr):
    """`Accumulate` on some columns of this program's row, which it also returns."""
    COUNT: tl.constexpr = C.weights.cols if C.weights.cols else 1
    parts += tl.program_id(0).to(tl.int64) * (COUNT * C.parts.stride)
    total = tl.load(out + column, real, 0.0)
    for k in range(COUNT):
        part = tl.load(parts + k * C.parts.stride + column, real, 0.0)
        if C.weights.cols:
            total += part * (C.scale * tl.load(row_of(weights, C.weights) + k))
        else:
            total += part * C.scale
    tl.debug_barrier()
    tl.store(out + column, total, real)
    return total


@triton.jit
def accumulate(out, parts, weights, C: tl.constexpr):
    column = tl.program_id(1) * C.k + tl.arange(0, C.k)
    add_parts(row_of(out, C.out), parts, weights, column, column < C.out.cols, C)


@triton.jit
def balance(logits, real, EPS: tl.constexpr, ITERATIONS: tl.constexpr):
    """Sinkhorn on a padded tile. The padding stays zero."""
    logits = tl.where(real, logits, -1e30)
    m = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
    m = tl.where(real, m / tl.sum(m, 1, keep_dims=True) + EPS, 0.0)
    if ITERATIONS > 0:
        m /= tl.where(real, tl.sum(m, 0, keep_dims=True) + EPS, 1.0)
    for _ in range(1, ITERATIONS):
        m /= tl.where(real, tl.sum(m, 1, keep_dims=True) + EPS, 1.0)
        m /= tl.where(real, tl.sum(m, 0, keep_dims=True) + EPS, 1.0)
    return m


@triton.jit
def sinkhorn(x, C: tl.constexpr):
    WIDTH: tl.constexpr = C.x.cols // C.height
    i, j = tl.arange(0, C.m)[:, None], tl.arange(0, C.n)[None, :]
    at, real = row_of(x, C.x) + i * WIDTH + j, (i < C.height) & (j < WIDTH)
    balanced = balance(tl.load(at, real, 0.0), real, C.eps, C.iterations)
    tl.debug_barrier()
    tl.store(at, balanced, real)


@triton.jit
def collapsed(streams, mixing, column, C: tl.constexpr):
    """The streams summed under the carry, and the sum of their squares."""
    total, squares = tl.full((C.k,), 0.0, tl.float32), tl.full((C.k,), 0.0, tl.float32)
    for s in tl.static_range(C.count):
        own = tl.load(streams + s * C.out.cols + column, column < C.out.cols, 0.0)
        total, squares = total + own * tl.load(mixing + s), tl.fma(own, own, squares)
    return total, squares


@triton.jit
def mixing_logits(logits, inverse, scale, base, at, real):
    return tl.load(logits + at, real, 0.0) * inverse * tl.load(scale) + tl.load(
        base + at, real, 0.0
    )


@triton.jit
def read_streams(out, mixing, streams, norm, logits, scale, base, C: tl.constexpr):
    out, mixing, streams = row_of(out, C.out), row_of(mixing, C.mixing), row_of(streams, C.streams)
    squares, all_squares = tl.full((C.k,), 0.0, tl.float32), tl.full((C.k,), 0.0, tl.float32)
    for first in range(0, C.out.cols, C.k):
        total, more = collapsed(streams, mixing, first + tl.arange(0, C.k), C)
        squares, all_squares = tl.fma(total, total, squares), all_squares + more
    inverse = from_squares(squares, C.out.cols, C)
    for first in range(0, C.out.cols, C.k):
        column = first + tl.arange(0, C.k)
        total, more = collapsed(streams, mixing, column, C)
        weight = tl.load(norm + column, column < C.out.cols, 0.0)
        tl.store(out + column, total * inverse * weight, column < C.out.cols)
    if C.logits.cols:
        logits, inverse = row_of(logits, C.logits), from_squares(all_squares, C.streams.cols, C)
        s = tl.arange(0, C.n)
        cell = (2 + s[:, None]) * C.count + s[None, :]
        real, real_cell = s < C.count, (s[:, None] < C.count) & (s[None, :] < C.count)
        pre = sigmoid(mixing_logits(logits, inverse, scale, base, s, real)) + C.mixing_eps
        post = 2 * sigmoid(mixing_logits(logits, inverse, scale + 1, base, C.count + s, real))
        matrix = mixing_logits(logits, inverse, scale + 2, base, cell, real_cell)
        matrix = balance(matrix, real_cell, C.mixing_eps, C.iterations)
        tl.debug_barrier()
        tl.store(mixing + s, pre, real)
        tl.store(mixing + C.count + s, post, real)
        tl.store(mixing + cell, matrix, real_cell)


@triton.jit
def write_streams(streams, y, mixing, parts, weights, C: tl.constexpr):
    """Given `parts`, they are first accumulated into `y`."""
    streams, y, mixing = row_of(streams, C.streams), row_of(y, C.y), row_of(mixing, C.mixing)
    column, j = tl.program_id(1) * C.k + tl.arange(0, C.k), tl.arange(0, C.n)[:, None]
    real = column < C.y.cols
    if C.parts.cols:
        added = add_parts(y, parts, weights, column, real, C)
    else:
        added = tl.load(y + column, real, 0.0)
    mixed = tl.load(mixing + C.count + j, j < C.count, 0.0) * added[None, :]
    for i in tl.static_range(C.count):
        before = tl.load(streams + i * C.y.cols + column, real, 0.0)[None, :]
        mixed += before * tl.load(mixing + (2 + i) * C.count + j, j < C.count, 0.0)
    tl.debug_barrier()
    tl.store(streams + j * C.y.cols + column[None, :], mixed, (j < C.count) & real[None, :])


@triton.jit
def engram_gate(streams, keys, q_weight, k_weight, C: tl.constexpr):
    WIDTH: tl.constexpr = C.keys.cols - C.streams.cols
    start, keys = tl.program_id(1) * WIDTH, row_of(keys, C.keys)
    stream, key = row_of(streams, C.streams) + start, keys + start
    products = tl.full((C.k,), 0.0, tl.float32)
    for first in range(0, WIDTH, C.k):
        column = first + tl.arange(0, C.k)
        real = column < WIDTH
        weight = tl.load(q_weight + start + column, real, 0.0)
        if C.k_weight.cols:
            weight *= tl.load(k_weight + start + column, real, 0.0)
        products += tl.load(stream + column, real, 0.0) * weight * tl.load(key + column, real, 0.0)
    match = tl.sum(products, 0) * inverse_rms(stream, WIDTH, C) * inverse_rms(key, WIDTH, C)
    size = tl.sqrt_rn(tl.maximum(tl.abs(match) * C.match_scale, 1e-6))
    gate = sigmoid(tl.where(match.to(tl.int32, bitcast=True) < 0, -size, size))
    tl.debug_barrier()
    for first in range(0, WIDTH, C.k):
        column = first + tl.arange(0, C.k)
        real = column < WIDTH
        value = tl.load(keys + C.streams.cols + column, real, 0.0)
        tl.store(stream + column, tl.load(stream + column, real, 0.0) + gate * value, real)
