"""Small inputs for every kernel. Sizes are ragged, so that tiles end partly filled."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from dsv41_stream.runtime.backends.gpu.selfcheck.trial import (
    EXPERTS,
    FLOAT,
    HALF,
    INT8,
    Trial,
    matmul_tolerance,
)
from dsv41_stream.runtime.backends.reference_formats import pack
from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.graph.views import (
    NOTHING,
    WEIGHT_DTYPES,
    DType,
    Space,
    View,
    cache_row_bytes,
)

EPS = 1e-20
CACHE_DTYPES = (DType.F32, DType.F16, DType.Q8_0, DType.FP8, DType.FP4_16, DType.FP4_32)
PUBLISHED_EXPERTS = (DType.IQ2_XXS, DType.IQ2_XXS, DType.Q2_K)


def matmul(
    dtype: DType, decoding: bool, rows: int = 5, height: int = 21, cols: int = 768, groups: int = 2
) -> Trial:
    trial = Trial(decoding=decoding)
    out = trial.result(trial.normal(rows, groups * height), matmul_tolerance(decoding, dtype))
    sizes = 10.0 ** trial.rng.integers(-12, 12, (rows, 1))  # far outside float16, both ways
    x = trial.given(trial.rng.normal(size=(rows, groups * cols)) * sizes)
    trial.ops = [ops.Matmul(out, x, trial.matrix(dtype, groups * height, cols), groups)]
    return trial


def padded_matmul(dtype: DType, decoding: bool) -> Trial:
    """As the loader leaves a matrix whose pitch would alias."""
    trial = matmul(dtype, decoding, height=40, cols=128, groups=1)
    [op] = trial.ops
    trial.ops = [op._replace(x=op.x.columns(0, 96), weight=op.weight.columns(0, 96))]
    return trial


def tall_float_matmul(rows: int = 11) -> Trial:
    """With enough bands to fill the device, floats too are shared between rows."""
    return matmul(DType.F16, True, rows=rows, height=1030, cols=70, groups=1)


def fused_matmuls(rows: int = 2, second: DType = DType.Q8_0, decoding: bool = True) -> Trial:
    trial = Trial(decoding=decoding, position=3)
    x = trial.normal(rows, 96)
    kv = trial.result(trial.normal(rows, 32), INT8)
    query = trial.result(trial.normal(rows, 45), INT8)
    cache = trial.result(trial.normal(9, 32, Space.STATE), INT8)
    trial.ops = [
        ops.Matmul(kv, x, trial.matrix(DType.Q8_0, 32, 96)),
        ops.WriteCache(cache, kv, NOTHING, NOTHING, 0, 32, EPS),
        ops.Matmul(query, x, trial.matrix(second, 45, 96)),
    ]
    return trial


def normed_matmuls(rows: int = 3, width: int = 1120) -> Trial:
    """Each norm quantizes its result for the matmul after it."""
    trial = Trial(decoding=True)
    x = trial.result(trial.normal(rows, width), FLOAT)
    normed = trial.result(trial.normal(rows, 256), FLOAT)
    streams, mixing = trial.normal(rows, 2 * width), trial.normal(rows, 8)
    first, second = (trial.result(trial.normal(rows, 45), INT8) for _ in range(2))
    weight = trial.normal(1, width)
    trial.ops = [
        ops.ReadStreams(x, mixing, streams, weight, NOTHING, NOTHING, NOTHING, 20, EPS, 1e-6),
        ops.Matmul(first, x, trial.matrix(DType.Q8_0, 45, width)),
        ops.Norm(normed, trial.normal(rows, 256), trial.normal(1, 256), EPS),
        ops.Matmul(second, normed, trial.matrix(DType.Q2_K, 45, 256)),  # which uses the sums too
    ]
    return trial


def ffn(decoding: bool, dtype: DType = DType.Q8_0, rows: int = 5) -> Trial:
    trial = Trial(decoding=decoding)
    out = trial.result(trial.normal(rows, 64), 2 * matmul_tolerance(decoding, dtype))
    gate = trial.matrix(dtype, 96, 64)
    up = trial.matrix(dtype, 96, 64)
    down = trial.matrix(dtype, 64, 96)
    trial.ops = [ops.Ffn(out, trial.normal(rows, 64), gate, up, down, 1.0)]
    return trial


def routed_ffn(
    decoding: bool, dtypes: tuple[DType, ...] = PUBLISHED_EXPERTS, rows: int = 2, width: int = 256
) -> Trial:
    trial = Trial(decoding=decoding)
    out = trial.result(trial.normal(3 * rows, width), 2 * matmul_tolerance(decoding, DType.Q8_0))
    chosen = trial.given(np.sort(np.arange(3 * rows).reshape(rows, 3) % EXPERTS))
    slot_of = trial.given(np.zeros((1, EXPERTS), int))
    trial.result(slot_of, np.inf)  # each backend's own layout
    gate, up, down = trial.experts(dtypes, width, width)
    x = trial.normal(rows, width)
    trial.ops = [ops.RoutedFfn(out, x, chosen, slot_of, gate, up, down, 2.0)]
    return trial


def streams(count: int = 4, width: int = 1100, rows: int = 2) -> Trial:
    trial = Trial()
    residual = trial.result(trial.normal(rows, count * width), FLOAT)
    y = trial.result(trial.normal(rows, width), FLOAT)
    x = trial.result(trial.normal(rows, width), FLOAT)
    mixing = trial.result(trial.normal(rows, count * (count + 2)), FLOAT)
    final = trial.result(trial.normal(rows, width), FLOAT)
    norm = trial.normal(1, width)
    gate = trial.normal(1, count * width)
    logits = trial.normal(rows, mixing.cols)
    scale = trial.normal(1, 3)
    base = trial.normal(1, mixing.cols)
    keys = trial.normal(rows, (count + 1) * width)
    only_pre = trial.normal(rows, count), trial.normal(1, 1), trial.normal(1, count)
    trial.ops = [
        ops.EngramGate(residual, keys, gate, trial.normal(1, count * width), EPS),
        ops.EngramGate(residual, keys, gate, NOTHING, EPS),
        ops.ReadStreams(x, mixing, residual, norm, logits, scale, base, 20, EPS, 1e-6),
        ops.WriteStreams(residual, x, mixing),
        ops.Accumulate(y, trial.normal(3 * rows, width), trial.normal(rows, 3), 0.5),
        ops.WriteStreams(residual, y, mixing),
        ops.ReadStreams(final, mixing, residual, norm, NOTHING, NOTHING, NOTHING, 20, EPS, 1e-6),
        ops.ReadStreams(x, mixing, residual, norm, logits, scale, base, 20, EPS, 1e-6, True),
        ops.ReadStreams(y, mixing, residual, norm, *only_pre, 20, EPS, 1e-6, True),
        ops.Accumulate(final, x, scale=0.25),
        ops.Norm(final, final, norm, EPS),
    ]
    return trial


def _angles(trial: Trial, rows: int, pairs: int) -> View:
    angles = trial.rng.uniform(0, 7, (rows, pairs))
    return trial.given(np.concatenate([np.cos(angles), np.sin(angles)], 1))


def _cache(trial: Trial, dtype: DType, rows: int, cols: int, ratio: int = 1) -> View:
    size = cache_row_bytes(dtype, cols, rope_channels=cols % 64 or 64)
    view = trial.layouts[Space.STATE].add(rows, cols, dtype, stride=size)._replace(ratio=ratio)
    values = torch.from_numpy(trial.rng.normal(size=(rows, cols)).astype(np.float32))
    trial.inputs.append((view, pack(dtype, values, size).numpy()))
    return view


def _awkward(trial: Trial, rows: int, cols: int) -> View:
    """Rows of ties between codes, of zeros, and of magnitudes from tiny to huge."""
    x = trial.rng.normal(size=(rows, cols)) * 10.0 ** trial.rng.integers(-6, 7, (rows, 1))
    x[0] = trial.rng.integers(-24, 25, cols) / 4
    x[0, ::16] = 6
    x[1] = trial.rng.integers(-254, 255, cols) / 2
    x[1, ::32] = 127
    x[2, :32] = 0
    return trial.given(x)


def packing(dtype: DType, rows: int = 8) -> Trial:
    trial = Trial(position=5)
    cache = _cache(trial, dtype, 9, 192)
    x = _awkward(trial, rows, 192)
    head_dim = 192 if dtype is DType.FP8_ROPE else 96
    trial.ops = [ops.WriteCache(cache, x, NOTHING, NOTHING, 1, head_dim, EPS)]
    return trial


def compressor(head_dim: int = 40, rows: int = 4) -> Trial:
    trial = Trial(position=4)
    pooled = trial.result(trial.normal(rows, 2 * head_dim), FLOAT)
    pending = _cache(trial, DType.F32, 7, 4 * head_dim)
    cache = trial.result(_cache(trial, DType.F32, 6, 2 * head_dim, ratio=2), FLOAT)
    norm = trial.normal(1, pooled.cols)
    trial.ops = [
        ops.CompressGroup(pooled, pending, 1, 2),
        ops.WriteCache(cache, pooled, norm, _angles(trial, rows, 6), 1, head_dim, EPS),
    ]
    return trial


def overlapping_compressor(width: int = 64) -> Trial:
    """The first group has none before it. Its row is rotated."""
    trial = Trial(position=1)
    pooled = trial.result(trial.normal(7, width), FLOAT)
    pending = _cache(trial, DType.F32, 15, 4 * width)
    cache = trial.result(_cache(trial, DType.F32, 3, width, ratio=4), FLOAT)
    trial.ops = [
        ops.CompressGroup(pooled, pending, 1, 4, gate_bias=trial.normal(4, 2 * width)),
        ops.WriteCache(cache, pooled, NOTHING, _angles(trial, 7, 6), 1, width, EPS, hadamard=True),
    ]
    return trial


def attend(
    window_dtype: DType,
    extra_dtype: DType,
    head_dim: int = 96,
    position: int = 75,
    rows: int = 2,
    decoding: bool = False,
) -> Trial:
    trial = Trial(decoding=decoding, position=position)
    q = trial.result(trial.normal(rows, 20 * head_dim), HALF)
    window_cache = _cache(trial, window_dtype, 73, head_dim)
    selected = np.sort([trial.rng.permutation(99)[:70] for _ in range(rows)])
    selected[0, 9:] = -1
    op = ops.Attend(
        q,
        keys=window_cache,
        values=window_cache,
        extra=_cache(trial, extra_dtype, 99, head_dim),
        selected=trial.given(selected),
        angles=_angles(trial, rows, 8),
        sinks=trial.normal(1, 20),
        at=1,
        head_dim=head_dim,
        window=70,
        inverse_rope=True,
        scale=head_dim**-0.5,
    )
    trial.ops = [op]
    return trial


def attend_to_all(dtype: DType, head_dim: int = 96, decoding: bool = False) -> Trial:
    """No selection, and normed queries. The second token sees the first row of a new tile."""
    trial = attend(dtype, dtype, head_dim, position=3 * 65 - 3, decoding=decoding)
    [op] = trial.ops
    trial.ops = [op._replace(extra=op.extra._replace(ratio=3), selected=NOTHING, q_eps=0.5)]
    return trial


def attend_and_project(head_dim: int = 96) -> Trial:
    """Prefill attention converts its result for the matmul after it."""
    trial = attend(DType.F16, DType.F16, head_dim)
    [op] = trial.ops
    out = trial.result(trial.normal(op.q.rows, 40), 2 * HALF)
    trial.ops.append(ops.Matmul(out, op.q, trial.matrix(DType.F16, 40, op.q.cols // 2), 2))
    return trial


def bounded_attend() -> Trial:
    """The window's rows before `oldest` hold NaN, and row 0 of the ring is among them."""
    trial = attend(DType.F16, DType.F16, position=90)
    [op] = trial.ops
    oldest = 85
    ring = dict(trial.inputs)[op.keys].view(np.float16)
    ring[np.arange(oldest - 60, oldest) % len(ring)] = np.nan
    trial.ops = [op._replace(oldest=oldest)]
    return trial


def grouped_attend(
    dtype: DType = DType.F16, head_dim: int = 64, rows: int = 2, decoding: bool = False
) -> Trial:
    trial = Trial(decoding=decoding, position=63)
    q = trial.result(trial.normal(rows, 6 * head_dim), HALF)
    angles = _angles(trial, rows, head_dim // 2)
    keys = _cache(trial, dtype, 80, 2 * head_dim)
    values = _cache(trial, dtype, 80, 2 * head_dim)
    trial.ops = [
        ops.Attend(q, keys, values, angles, NOTHING, NOTHING, NOTHING, 0, head_dim, 80, False, 0.1)
    ]
    return trial


def index_query() -> Trial:
    trial = Trial()
    # Quarter turns are exact, however the kernel rounds.
    quarter_turns = trial.given(np.tile([[0.0, -1, 0, 1, 0, -1]], (4, 1)))
    awkward = _awkward(trial, 4, 3 * 96)
    q = trial.result(trial.normal(2, 3 * 40), FLOAT)
    trial.ops = [
        ops.IndexQuery(awkward, quarter_turns, 96, DType.FP4_32),
        ops.IndexQuery(_awkward(trial, 4, 3 * 64), quarter_turns, 64, DType.FP4_32, hadamard=True),
        ops.IndexQuery(q, _angles(trial, 2, 8), 40, DType.F32),
    ]
    return trial


def index_scores(
    dtype: DType = DType.FP4_32, heads: int = 5, position: int = 170, rows: int = 2
) -> Trial:
    trial = Trial(position=position)
    q = trial.normal(rows, heads * 96)
    weights = trial.normal(rows, heads)
    keys = _cache(trial, dtype, 90, 96, ratio=2)
    visible = (position + 2) // 2
    blocks = trial.given(np.array([[1, 4, 5, (visible - 1) // 4]] * rows))
    for candidates in (NOTHING, blocks):
        scores = trial.result(trial.given(np.zeros((rows, 90))), HALF)
        trial.ops.append(ops.IndexScores(scores, q, weights, keys, candidates, 1, 4, 0.1))
    return trial


def top(position: int = 1500, wanted: int = 40, rows: int = 3) -> Trial:
    trial = Trial(position=position)
    cols = position + 40
    scores = trial.rng.integers(-9, 9, (rows, cols)) * trial.rng.choice([-0.5, 0.5], cols)
    scores[2] = 1 + trial.rng.integers(0, 70000, cols) * 2.0**-23  # decided by the last bytes
    selected = trial.given(np.zeros((rows, wanted), int))
    from_blocks = trial.given(np.zeros((rows, wanted), int))
    blocks = trial.given(np.zeros((rows, 20), int))
    trial.ops = [
        ops.TopGroups(selected, trial.given(scores), NOTHING, 0, 1, 3),
        ops.TopBlocks(blocks, trial.given(scores), 0, 1, 3),
        ops.TopGroups(from_blocks, trial.given(scores), blocks, 0, 1, 3),
    ]
    return trial


def route(experts: int = 70, routes: int = 6, rows: int = 4) -> Trial:
    trial = Trial()
    sizes = np.resize([4.0, 0.25, 0, 1], (rows, 1))
    logits = trial.rng.integers(-9, 9, (rows, experts)) * sizes
    logits[3] -= 30
    for bias in (trial.given(trial.rng.integers(0, 3, (1, experts)) * 0.3), NOTHING):
        chosen = trial.given(np.zeros((rows, routes), int))
        weights = trial.result(trial.normal(rows, routes), FLOAT)
        trial.ops.append(ops.Route(chosen, weights, trial.given(logits), bias, 1.5))
    given = trial.given(np.sort([trial.rng.permutation(experts)[:routes] for _ in range(rows)]))
    chosen = trial.given(np.zeros((rows, routes), int))
    weights = trial.result(trial.normal(rows, routes), FLOAT)
    trial.ops.append(ops.Route(chosen, weights, trial.given(logits), NOTHING, 1.5, given))
    return trial


CASES: dict[str, Callable[[], Trial]] = {
    **{f"gemv {dtype.name}": partial(matmul, dtype, True) for dtype in WEIGHT_DTYPES},
    **{f"gemm {dtype.name}": partial(matmul, dtype, False) for dtype in WEIGHT_DTYPES},
    "gemv padded F16": partial(padded_matmul, DType.F16, True),
    "gemm padded F32": partial(padded_matmul, DType.F32, False),
    "gemv thin F16 in a prompt": partial(matmul, DType.F16, False, rows=19, cols=700, groups=1),
    "gemv tall F16": tall_float_matmul,
    "gemv of two matrices": fused_matmuls,
    "gemv after a norm": normed_matmuls,
    "gemm of two matrices": partial(fused_matmuls, decoding=False),
    "gemv ffn": partial(ffn, True),
    "gemv ffn routed": partial(routed_ffn, True),
    "gemm gated": partial(ffn, False),
    "gemm routed": partial(routed_ffn, False),
    "streams": streams,
    **{f"write_cache {dtype.name}": partial(packing, dtype) for dtype in CACHE_DTYPES},
    "write_cache FP8_ROPE": partial(packing, DType.FP8_ROPE),
    "compress_group": compressor,
    "compress_group overlapping": overlapping_compressor,
    "attention to all FP8_ROPE": partial(attend_to_all, DType.FP8_ROPE),
    "decoded attention to all FP8_ROPE": partial(attend_to_all, DType.FP8_ROPE, decoding=True),
    "attention native": partial(attend, DType.FP8, DType.FP4_16),
    "attention Q8_0 F32": partial(attend, DType.Q8_0, DType.F32),
    "attention grouped F16": grouped_attend,
    "attention and its matmul": attend_and_project,
    "attention bounded": bounded_attend,
    "decoded attention native": partial(attend, DType.FP8, DType.FP4_16, decoding=True),
    "decoded attention Q8_0 F32": partial(attend, DType.Q8_0, DType.F32, decoding=True),
    "decoded attention grouped F16": partial(grouped_attend, decoding=True),
    "index_query": index_query,
    "index_scores": index_scores,
    "top_k": top,
    "route": route,
}
