"""Small inputs for every kernel. Sizes are ragged, so that tiles end partly filled."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from dsv41_stream.runtime import ops
from dsv41_stream.runtime.backends.reference_formats import pack
from dsv41_stream.runtime.views import BLOCKS, NOTHING, WEIGHT_DTYPES, DType, Space, View

from .trial import EXPERTS, Trial

FLOAT, HALF, INT8 = 1e-5, 3e-3, 2e-2  # relative errors, by what a kernel narrows its inputs to
EPS = 1e-20
CACHE_DTYPES = (DType.F32, DType.F16, DType.Q8_0, DType.FP8, DType.FP4_16, DType.FP4_32)
PUBLISHED_EXPERTS = (DType.IQ2_XXS, DType.IQ2_XXS, DType.Q2_K)


def _tolerance(decoding: bool, dtype: DType) -> float:
    return HALF if not decoding else INT8 if BLOCKS[dtype][0] > 1 else FLOAT


def matmul(
    dtype: DType, decoding: bool, rows: int = 3, height: int = 21, cols: int = 768, groups: int = 2
) -> Trial:
    t = Trial(decoding=decoding)
    out = t.result(t.normal(rows, groups * height), _tolerance(decoding, dtype))
    sizes = 10.0 ** t.rng.integers(-12, 12, (rows, 1))  # far outside float16, both ways
    x = t.given(t.rng.normal(size=(rows, groups * cols)) * sizes)
    t.ops = [ops.Matmul(out, x, t.matrix(dtype, groups * height, cols), groups)]
    return t


def joined_matmuls() -> Trial:
    t = Trial(decoding=True, position=3)
    x, row, r = t.normal(2, 96), t.result(t.normal(2, 32), INT8), t.result(t.normal(2, 45), INT8)
    cache = t.result(t.normal(7, 32, Space.STATE), INT8)
    t.ops = [
        ops.Matmul(row, x, t.matrix(DType.Q8_0, 32, 96)),
        ops.WriteCache(cache, row, NOTHING, NOTHING, 0, 32, EPS),
        ops.Matmul(r, x, t.matrix(DType.Q8_0, 45, 96)),
    ]
    return t


def ffn(decoding: bool, dtype: DType = DType.Q8_0, rows: int = 3) -> Trial:
    t = Trial(decoding=decoding)
    out = t.result(t.normal(rows, 64), 2 * _tolerance(decoding, dtype))
    weights = t.matrix(dtype, 96, 64), t.matrix(dtype, 96, 64), t.matrix(dtype, 64, 96)
    t.ops = [ops.Ffn(out, t.normal(rows, 64), *weights, 1.0)]
    return t


def routed_ffn(
    decoding: bool, dtypes: tuple[DType, ...] = PUBLISHED_EXPERTS, rows: int = 2, width: int = 256
) -> Trial:
    t = Trial(decoding=decoding)
    out = t.result(t.normal(3 * rows, width), 2 * _tolerance(decoding, DType.Q8_0))
    chosen = t.given(np.sort(np.arange(3 * rows).reshape(rows, 3) % EXPERTS))
    slot_of = t.result(t.given(np.zeros((1, EXPERTS), int)), np.inf)  # each backend's own affair
    weights = t.experts(dtypes, width, width)
    t.ops = [ops.RoutedFfn(out, t.normal(rows, width), chosen, slot_of, *weights, 2.0)]
    return t


def streams(count: int = 4, width: int = 1100) -> Trial:
    t = Trial()
    h, y, x, mixing, other = (
        t.result(t.normal(2, cols), FLOAT)
        for cols in (count * width, width, width, count * (count + 2), width)
    )
    norm, gate = t.normal(1, width), t.normal(1, count * width)
    logits, scale, base = t.normal(2, mixing.cols), t.normal(1, 3), t.normal(1, mixing.cols)
    keys = t.normal(2, (count + 1) * width)
    t.ops = [
        ops.EngramGate(h, keys, gate, t.normal(1, count * width), EPS),
        ops.EngramGate(h, keys, gate, NOTHING, EPS),
        ops.ReadStreams(x, mixing, h, norm, logits, scale, base, 20, EPS, 1e-6),
        ops.WriteStreams(h, x, mixing),
        ops.Accumulate(y, t.normal(6, width), t.normal(2, 3), 0.5),
        ops.WriteStreams(h, y, mixing),
        ops.ReadStreams(other, mixing, h, norm, NOTHING, NOTHING, NOTHING, 20, EPS, 1e-6),
        ops.Accumulate(other, x, scale=0.25),
        ops.Norm(other, other, norm, EPS),
        ops.Sinkhorn(t.result(t.normal(2, 15), FLOAT), 3, 4, 1e-6),
    ]
    return t


def _angles(t: Trial, rows: int, pairs: int) -> View:
    turns = t.rng.uniform(0, 7, (rows, pairs))
    return t.given(np.concatenate([np.cos(turns), np.sin(turns)], 1))


def _cache(t: Trial, dtype: DType, rows: int, cols: int, ratio: int = 1) -> View:
    view = t.layouts[Space.STATE].add(rows, cols, dtype)._replace(ratio=ratio)
    values = torch.from_numpy(t.rng.normal(size=(rows, cols)).astype(np.float32))
    t.inputs.append((view, pack(dtype, values).numpy()))
    return view


def _awkward(t: Trial, rows: int, cols: int) -> View:
    """Rows of ties between codes, of zeros, and of magnitudes from tiny to huge."""
    x = t.rng.normal(size=(rows, cols)) * 10.0 ** t.rng.integers(-6, 7, (rows, 1))
    x[0] = t.rng.integers(-24, 25, cols) / 4
    x[1] = t.rng.integers(-254, 255, cols) / 2
    x[0, ::16], x[1, ::32], x[2, :32] = 6, 127, 0
    return t.given(x)


def packing(dtype: DType) -> Trial:
    t = Trial(position=5)
    t.ops = [
        ops.WriteCache(_cache(t, dtype, 9, 192), _awkward(t, 8, 192), NOTHING, NOTHING, 1, 96, EPS)
    ]
    return t


def compressor(head_dim: int = 40) -> Trial:
    t = Trial(position=4)
    row, pending = t.result(t.normal(4, 2 * head_dim), FLOAT), _cache(t, DType.F32, 7, 4 * head_dim)
    cache = t.result(_cache(t, DType.F32, 6, 2 * head_dim, ratio=2), FLOAT)
    t.ops = [
        ops.CompressGroup(row, pending, 1, 2),
        ops.WriteCache(cache, row, t.normal(1, row.cols), _angles(t, 4, 6), 1, head_dim, EPS),
    ]
    return t


def attend(window_dtype: DType, extra_kind: DType, head_dim: int = 96, position: int = 75) -> Trial:
    t = Trial(position=position)
    q, ring = t.result(t.normal(2, 20 * head_dim), HALF), _cache(t, window_dtype, 73, head_dim)
    selected = np.sort([t.rng.permutation(99)[:70] for _ in range(2)])
    selected[0, 9:] = -1
    extra = _cache(t, extra_kind, 99, head_dim), t.given(selected)
    turns, sinks, scale = _angles(t, 2, 8), t.normal(1, 20), head_dim**-0.5
    t.ops = [ops.Attend(q, ring, ring, turns, sinks, *extra, 1, head_dim, 70, True, scale)]
    return t


def grouped_attend(dtype: DType = DType.F16, head_dim: int = 64) -> Trial:
    t = Trial(position=63)
    q, turns = t.result(t.normal(2, 6 * head_dim), HALF), _angles(t, 2, head_dim // 2)
    keys, values = (_cache(t, dtype, 80, 2 * head_dim) for _ in range(2))
    absent = NOTHING, NOTHING, NOTHING
    t.ops = [ops.Attend(q, keys, values, turns, *absent, 0, head_dim, 80, False, 0.1)]
    return t


def index_query() -> Trial:
    t = Trial()
    quarter_turns = t.given(np.tile([[0.0, -1, 0, 1, 0, -1]], (4, 1)))  # exact, however it rounds
    t.ops = [
        ops.IndexQuery(_awkward(t, 4, 3 * 96), quarter_turns, 96, DType.FP4_32),
        ops.IndexQuery(t.result(t.normal(2, 3 * 40), FLOAT), _angles(t, 2, 8), 40, DType.F32),
    ]
    return t


def index_scores(dtype: DType = DType.FP4_32, heads: int = 5, position: int = 170) -> Trial:
    t = Trial(position=position)
    q, weights, keys = t.normal(2, heads * 96), t.normal(2, heads), _cache(t, dtype, 90, 96, 2)
    visible = (position + 2) // 2
    blocks = t.given(np.array([[1, 4, 5, (visible - 1) // 4]] * 2))
    for among in (NOTHING, blocks):
        scores = t.result(t.given(np.zeros((2, 90))), HALF)
        t.ops.append(ops.IndexScores(scores, q, weights, keys, among, 1, 4, 0.1))
    return t


def top(position: int = 1500, wanted: int = 40) -> Trial:
    t = Trial(position=position)
    scores = t.rng.integers(-9, 9, (3, position + 40)) * t.rng.choice([-0.5, 0.5], position + 40)
    scores[2] = 1 + t.rng.integers(0, 70000, position + 40) * 2.0**-23  # decided by the last bytes
    selected, narrowed, blocks = (t.given(np.zeros((3, n), int)) for n in (wanted, wanted, 20))
    t.ops = [
        ops.TopGroups(selected, t.given(scores), NOTHING, 0, 1, 3),
        ops.TopBlocks(blocks, t.given(scores), 0, 1, 3),
        ops.TopGroups(narrowed, t.given(scores), blocks, 0, 1, 3),
    ]
    return t


def route(experts: int = 70, routes: int = 6) -> Trial:
    t = Trial()
    sizes = np.array([[4.0], [0.25], [0], [1]])
    logits = t.rng.integers(-9, 9, (4, experts)) * sizes - [[0], [0], [0], [30]]
    for bias in (t.given(t.rng.integers(0, 3, (1, experts)) * 0.3), NOTHING):
        chosen, weights = t.given(np.zeros((4, routes), int)), t.normal(4, routes)
        t.ops.append(ops.Route(chosen, t.result(weights, FLOAT), t.given(logits), bias, 1.5))
    return t


CASES: dict[str, Callable[[], Trial]] = {
    **{f"gemv {dtype.name}": partial(matmul, dtype, True) for dtype in WEIGHT_DTYPES},
    **{f"gemm {dtype.name}": partial(matmul, dtype, False) for dtype in WEIGHT_DTYPES},
    "gemv of two matrices": joined_matmuls,
    "gated_gemv": partial(ffn, True),
    "gated_gemv routed": partial(routed_ffn, True),
    "gemm gated": partial(ffn, False),
    "gemm routed": partial(routed_ffn, False),
    "streams": streams,
    **{f"store {dtype.name}": partial(packing, dtype) for dtype in CACHE_DTYPES},
    "pool": compressor,
    "attention native": partial(attend, DType.FP8, DType.FP4_16),
    "attention Q8_0 F32": partial(attend, DType.Q8_0, DType.F32),
    "attention grouped F16": grouped_attend,
    "index_query": index_query,
    "index_scores": index_scores,
    "top": top,
    "route": route,
}
