# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Norms, hyper-connections and the Engram gate: everything that touches the residual streams.

A barrier comes before each store in place, where a thread may write what another has read.
Given `int8`, a norm also quantizes its result for the decode matmul that follows.
"""

import triton
import triton.language as tl

from .activations import store_units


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
        values = tl.load(x + column, column < COUNT, 0.0)
        squares = tl.fma(values, values, squares)
    return from_squares(squares, COUNT, C)


@triton.jit
def sigmoid(x):
    return 1.0 / (1.0 + tl.exp(tl.minimum(-x, 80.0)))


@triton.jit
def norm(out, x, weight, int8, C: tl.constexpr):
    out = row_of(out, C.out)
    x = row_of(x, C.x)
    inverse = inverse_rms(x, C.x.cols, C)
    tl.debug_barrier()
    for first in range(0, C.x.cols, C.k):
        column = first + tl.arange(0, C.k)
        real = column < C.x.cols
        normed = tl.load(x + column, real, 0.0) * inverse * tl.load(weight + column, real, 0.0)
        tl.store(out + column, normed, real)
        if C.int8.cols:
            store_units(row_of(int8, C.int8), first, normed, C.x.cols)


@triton.jit
def add_parts(out, parts, weights, column, real, C: tl.constexpr):
    """Does `Accumulate` on some columns of this program's row, and returns them."""
    COUNT: tl.constexpr = C.weights.cols if C.weights.cols else 1
    parts += tl.program_id(0).to(tl.int64) * (COUNT * C.parts.stride)
    total = tl.load(out + column, real, 0.0)
    for number in range(COUNT):
        part = tl.load(parts + number * C.parts.stride + column, real, 0.0)
        if C.weights.cols:
            total += part * (C.scale * tl.load(row_of(weights, C.weights) + number))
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
def sinkhorn(logits, real, EPS: tl.constexpr, ITERATIONS: tl.constexpr):
    """Sinkhorn on a padded tile. The padding stays zero."""
    logits = tl.where(real, logits, -1e30)
    matrix = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
    matrix = tl.where(real, matrix / tl.sum(matrix, 1, keep_dims=True) + EPS, 0.0)
    if ITERATIONS > 0:
        matrix /= tl.where(real, tl.sum(matrix, 0, keep_dims=True) + EPS, 1.0)
    for _ in range(1, ITERATIONS):
        matrix /= tl.where(real, tl.sum(matrix, 1, keep_dims=True) + EPS, 1.0)
        matrix /= tl.where(real, tl.sum(matrix, 0, keep_dims=True) + EPS, 1.0)
    return matrix


@triton.jit
def weighted_streams(streams, mixing, column, C: tl.constexpr):
    """The streams' sum, weighted by `mixing`, and the sum of their squares."""
    total = tl.full((C.k,), 0.0, tl.float32)
    squares = tl.full((C.k,), 0.0, tl.float32)
    for stream in tl.static_range(C.count):
        values = tl.load(streams + stream * C.out.cols + column, column < C.out.cols, 0.0)
        total += values * tl.load(mixing + stream)
        squares = tl.fma(values, values, squares)
    return total, squares


@triton.jit
def mixing_logits(logits, inverse, scale, base, index, real):
    scaled = tl.load(logits + index, real, 0.0) * inverse * tl.load(scale)
    return scaled + tl.load(base + index, real, 0.0)


@triton.jit
def update_mixing(mixing, logits, scale, base, inverse, C: tl.constexpr):
    """`inverse` is that of the streams' RMS. With only `C.count` logits, only pre changes."""
    stream = tl.arange(0, C.n)
    cell = (2 + stream[:, None]) * C.count + stream[None, :]
    real = stream < C.count
    real_cell = (stream[:, None] < C.count) & (stream[None, :] < C.count)
    pre = sigmoid(mixing_logits(logits, inverse, scale, base, stream, real)) + C.mixing_eps
    if C.logits.cols > C.count:
        post = 2 * sigmoid(mixing_logits(logits, inverse, scale + 1, base, C.count + stream, real))
        matrix = mixing_logits(logits, inverse, scale + 2, base, cell, real_cell)
        matrix = sinkhorn(matrix, real_cell, C.mixing_eps, C.iterations)
    tl.debug_barrier()
    tl.store(mixing + stream, pre, real)
    if C.logits.cols > C.count:
        tl.store(mixing + C.count + stream, post, real)
        tl.store(mixing + cell, matrix, real_cell)


@triton.jit
def read_streams(out, mixing, streams, norm, logits, scale, base, int8, C: tl.constexpr):
    out = row_of(out, C.out)  # [width]
    mixing = row_of(mixing, C.mixing)  # pre [count], post [count], matrix [count, count]
    streams = row_of(streams, C.streams)  # [count, width]
    if C.logits.cols and C.mix_first:
        inverse = inverse_rms(streams, C.streams.cols, C)
        update_mixing(mixing, row_of(logits, C.logits), scale, base, inverse, C)
        tl.debug_barrier()  # every thread reads what a few have written
    squares = tl.full((C.k,), 0.0, tl.float32)
    all_squares = tl.full((C.k,), 0.0, tl.float32)
    for first in range(0, C.out.cols, C.k):
        total, stream_squares = weighted_streams(streams, mixing, first + tl.arange(0, C.k), C)
        squares = tl.fma(total, total, squares)
        all_squares += stream_squares
    inverse = from_squares(squares, C.out.cols, C)
    for first in range(0, C.out.cols, C.k):
        column = first + tl.arange(0, C.k)
        total, stream_squares = weighted_streams(streams, mixing, column, C)
        weight = tl.load(norm + column, column < C.out.cols, 0.0)
        normed = total * inverse * weight
        tl.store(out + column, normed, column < C.out.cols)
        if C.int8.cols:
            store_units(row_of(int8, C.int8), first, normed, C.out.cols)
    if C.logits.cols and not C.mix_first:
        logits = row_of(logits, C.logits)
        update_mixing(mixing, logits, scale, base, from_squares(all_squares, C.streams.cols, C), C)


@triton.jit
def write_streams(streams, y, mixing, parts, weights, C: tl.constexpr):
    """Given `parts`, they are first accumulated into `y`."""
    streams = row_of(streams, C.streams)  # [count, width]
    y = row_of(y, C.y)  # [width]
    mixing = row_of(mixing, C.mixing)
    column = tl.program_id(1) * C.k + tl.arange(0, C.k)
    target = tl.arange(0, C.n)[:, None]  # the streams that are written
    real = column < C.y.cols
    if C.parts.cols:
        added = add_parts(y, parts, weights, column, real, C)
    else:
        added = tl.load(y + column, real, 0.0)
    real_target = target < C.count
    mixed = tl.load(mixing + C.count + target, real_target, 0.0) * added[None, :]  # [n, k]
    for source in tl.static_range(C.count):
        before = tl.load(streams + source * C.y.cols + column, real, 0.0)[None, :]
        mixed += before * tl.load(mixing + (2 + source) * C.count + target, real_target, 0.0)
    tl.debug_barrier()
    tl.store(streams + target * C.y.cols + column[None, :], mixed, real_target & real[None, :])


@triton.jit
def engram_gate(streams, keys, q_weight, k_weight, C: tl.constexpr):
    WIDTH: tl.constexpr = C.keys.cols - C.streams.cols
    start = tl.program_id(1) * WIDTH
    keys = row_of(keys, C.keys)  # [count + 1, width]: a key for each stream, then the value
    stream = row_of(streams, C.streams) + start
    key = keys + start
    dots = tl.full((C.k,), 0.0, tl.float32)
    for first in range(0, WIDTH, C.k):
        column = first + tl.arange(0, C.k)
        real = column < WIDTH
        weight = tl.load(q_weight + start + column, real, 0.0)
        if C.k_weight.cols:
            weight *= tl.load(k_weight + start + column, real, 0.0)
        dots += tl.load(stream + column, real, 0.0) * weight * tl.load(key + column, real, 0.0)
    match = tl.sum(dots, 0) * inverse_rms(stream, WIDTH, C) * inverse_rms(key, WIDTH, C)
    size = tl.sqrt_rn(tl.maximum(tl.abs(match) * C.match_scale, 1e-6))
    gate = sigmoid(tl.where(match.to(tl.int32, bitcast=True) < 0, -size, size))
    tl.debug_barrier()
    for first in range(0, WIDTH, C.k):
        column = first + tl.arange(0, C.k)
        real = column < WIDTH
        value = tl.load(keys + C.streams.cols + column, real, 0.0)
        tl.store(stream + column, tl.load(stream + column, real, 0.0) + gate * value, real)
