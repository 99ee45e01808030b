"""Each cpu operation against `reference`, and each vector path against the portable one."""

import ctypes
import math
import weakref
from functools import partial

import numpy as np
import pytest
from scene import Scene, random_weights

from dsv41_stream.engram.tables import dequantize
from dsv41_stream.runtime.backends import _kernels, base, choose_backend, cpu
from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.graph.views import NOTHING, WEIGHT_DTYPES, DType, Space

PATHS = [path for path in cpu.VECTOR_PATHS if _kernels.supports(path)]
FLOAT_KINDS = (DType.F32, DType.F16, DType.BF16)
CACHE_DTYPES = (DType.F32, DType.F16, DType.Q8_0, DType.FP8, DType.FP4_16, DType.FP4_32)
CACHE_DTYPES += (DType.FP8_ROPE,)
SHARP = 2e-6
each = partial(pytest.mark.parametrize, ids=lambda value: getattr(value, "name", None))


@pytest.fixture(autouse=True)
def buffers_from_malloc(monkeypatch):
    """AddressSanitizer guards the ends of these, and cannot guard those of a mapping."""
    libc, mapped = ctypes.CDLL(None), base.allocate

    def allocate(size, huge=True):
        if size > 1 << 30:
            return mapped(size)
        address = ctypes.c_void_p()
        assert libc.posix_memalign(ctypes.byref(address), 4096, ctypes.c_size_t(size)) == 0
        memory = (ctypes.c_uint8 * size).from_address(address.value)
        weakref.finalize(memory, libc.free, address)
        return np.frombuffer(memory, np.uint8)

    monkeypatch.setattr(base, "allocate", allocate)
    monkeypatch.setattr(cpu, "allocate", allocate)
    monkeypatch.setattr(base, "discard", lambda *_: None)  # which takes only mappings


def on_cpu(path=PATHS[0], threads=3):
    return cpu.backend_spec(threads)._replace(
        open=partial(cpu.CpuBackend, threads=threads, path=path)
    )


def assert_close(got, want, limit):
    if got.dtype != np.float32 or not limit:
        np.testing.assert_array_equal(got, want)
    else:
        assert np.isfinite(got).all()
        assert np.linalg.norm(got - want) <= limit * np.linalg.norm(want)


def check(scene, op, *outputs, position=0, limit=SHARP, between_paths=SHARP):
    """Returns what the fastest path gave for the first output."""
    program = op if isinstance(op, list) else [op]
    want = scene.run(choose_backend("reference", 1), program, outputs, position)
    results = [scene.run(on_cpu(path), program, outputs, position) for path in PATHS]
    for result in results:
        for got, oracle, portable in zip(result, want, results[-1], strict=True):
            assert_close(got, oracle, limit)
            assert_close(got, portable, between_paths)
    for got, alone in zip(
        results[0], scene.run(on_cpu(threads=1), program, outputs, position), strict=True
    ):
        np.testing.assert_array_equal(got, alone)
    return results[0][0]


def whole_steps(scene, rows, cols):
    """Activations that int8 holds exactly, so that a product has no excuse for an error."""
    codes = scene.rng.integers(-127, 128, (rows, cols))
    codes[:, ::32] = 127
    return scene.put((codes / 64).astype(np.float32))


@each("tokens", [1, 2, 15])
@each("dtype", WEIGHT_DTYPES)
def test_matmul_matches_ggufs_dequantization(dtype, tokens):
    s = Scene()
    cols = 203 if dtype in FLOAT_KINDS else 768
    out = s.floats(tokens, 37)
    check(s, ops.Matmul(out, whole_steps(s, tokens, cols), s.weight(dtype, 37, cols)), out)


@each("dtype", [DType.F16, DType.Q8_0, DType.IQ2_XXS])
def test_matmul_in_groups_and_many_rows(dtype):
    s = Scene()
    both, x = s.floats(301, 80), s.floats(301, 3 * 256)
    op = ops.Matmul(both.columns(5, 69), x, s.weight(dtype, 69, 256), groups=3)
    check(s, op, both, limit=SHARP if dtype is DType.F16 else 0.01)


@each("dtype", WEIGHT_DTYPES)
def test_a_row_has_the_same_bits_alone_and_among_others(dtype):
    s = Scene()
    groups = 3  # more than the threads, so that one of them meets two inputs
    x, weight = s.floats(19, groups * 1280), s.weight(dtype, 135, 1280)
    apart = s.floats(19, 135)
    together = [s.floats(rows, 135) for rows in (*range(2, 9), 16, 19)]  # each way to tile them
    program = [ops.Matmul(apart.span(i, 1), x.span(i, 1), weight, groups) for i in range(19)]
    program += [ops.Matmul(out, x.first(out.rows), weight, groups) for out in together]
    for path in PATHS:
        alone, *batches = s.run(on_cpu(path, threads=2), program, [apart, *together])
        for batch in batches:
            np.testing.assert_array_equal(batch, alone[: len(batch)])


@each("dtype", [dtype for dtype in WEIGHT_DTYPES if dtype not in FLOAT_KINDS])
def test_the_largest_products_do_not_overflow(dtype):
    """Each block repeats one byte, and meets activations of full size that have its signs."""
    s = Scene()
    raw = random_weights(s.rng, dtype, 256, 256, fill=np.arange(256))
    weight = s.put(raw, dtype, 256, Space.DENSE)
    weights = dequantize(raw, dtype.name).astype(np.float64)
    signs = np.where(weights < 0, -1, 1).astype(np.float32)
    for x in (signs, -signs):
        rows, out = s.put(x), s.floats(256, 256)
        for size in (1, 8, 256):
            spans = [(first, size) for first in range(0, 256, size)]
            program = [ops.Matmul(out.span(*span), rows.span(*span), weight) for span in spans]
            for path in PATHS:
                [got] = s.run(on_cpu(path), program, [out])
                assert (abs(got - x @ weights.T) <= 1e-3 * abs(weights).sum(1) + 1e-6).all()


def test_norm_and_accumulate():
    s = Scene()
    out, x = s.floats(5, 131), s.floats(5, 131, 1e-6)
    check(s, ops.Norm(out, x, s.vector(131), 1e-20), out)
    check(s, ops.Accumulate(out, s.floats(15, 131), s.floats(5, 3), 0.3), out)
    check(s, ops.Accumulate(out, s.floats(5, 131)), out)


@each("count", [1, 2, 3, 4, 7, 16])
def test_stream_mixing(count):
    s, mixes = Scene(), count * (count + 2)
    out, mixing, streams = s.floats(7, 75), s.floats(7, mixes), s.floats(7, count * 75)
    whole = s.floats(7, mixes), s.vector(3), s.vector(mixes)
    only_pre = s.floats(7, count), s.vector(1), s.vector(count)
    for site, first in ((whole, False), (whole, True), (only_pre, True), ((NOTHING,) * 3, False)):
        read = ops.ReadStreams(out, mixing, streams, s.vector(75), *site, 20, 1e-20, 1e-6, first)
        check(s, [read, ops.WriteStreams(streams, out, mixing)], out, mixing, streams)


@each("count", [1, 4, 7])
def test_the_stream_mix_is_doubly_stochastic(count):
    s, mixes = Scene(), count * (count + 2)
    out, mixing, streams = s.floats(6, 40), s.floats(6, mixes), s.floats(6, count * 40)
    site = s.floats(6, mixes, 0.3), s.vector(3), s.vector(mixes)
    read = ops.ReadStreams(out, mixing, streams, s.vector(40), *site, 200, 1e-20, 1e-6)
    matrices = check(s, read, mixing)[:, 2 * count :].reshape(6, count, count)
    for axis in (1, 2):
        np.testing.assert_allclose(matrices.sum(axis), 1, atol=1e-3)


def test_engram_gate():
    s = Scene()
    streams, keys = s.floats(5, 3 * 53), s.floats(5, 4 * 53)
    for k_weight in (s.vector(3 * 53), NOTHING):
        check(s, ops.EngramGate(streams, keys, s.vector(3 * 53), k_weight, 1e-20), streams)


def awkward_rows(scene):
    """Ties between codes, zeros of both signs, and sizes from tiny to past every format's range."""
    rows = (
        scene.normal(40, 96) * np.float32(10) ** np.linspace(-12, 6, 40, dtype=np.float32)[:, None]
    )
    ties = np.tile(np.arange(-48, 48, dtype=np.float32), (12, 1)) / 2 ** np.arange(12)[:, None]
    ties[:4, ::16], ties[4:8, ::16], ties[8:, ::16] = 127, 6, 448
    zeros = np.array([[0.0], [-0.0]]).repeat(96, 1)
    return np.concatenate([rows, ties, zeros]).astype(np.float32)


@each("dtype", CACHE_DTYPES)
def test_cache_formats_bit_for_bit(dtype):
    s = Scene()
    x = s.put(awkward_rows(s))
    cache = s.cache(dtype, x.rows + 3, 96)
    op = ops.WriteCache(cache, x, NOTHING, NOTHING, 2, 96, 1e-20)
    check(s, op, cache, position=1000, limit=0, between_paths=0)


def test_store_norms_turns_and_keeps_only_whole_groups():
    s = Scene()
    cache = s.cache(DType.F32, 9, 3 * 14, ratio=3)
    check(
        s,
        ops.WriteCache(cache, s.floats(11, 42), s.vector(42), s.angles(11, 6), 1, 14, 1e-6),
        cache,
        position=7,
    )


@each("ratio", [2, 3])
def test_pool(ratio):
    s = Scene()
    out = s.floats(7, 21)
    check(s, ops.CompressGroup(out, s.cache(DType.F32, 12, 42), 1, ratio), out, position=8)
    for position in (0, 8):  # groups overlap, but nothing comes before the first
        bias = s.floats(ratio, 42, space=Space.DENSE)
        overlapping = ops.CompressGroup(out, s.cache(DType.F32, 13, 84), 1, ratio, bias)
        check(s, overlapping, out, position=position)


@each("width", [32, 128])
def test_hadamard_rotation_follows_its_definition(width):
    s = Scene()
    rows = s.normal(3, 2 * width)
    signs = [[(-1) ** (a & b).bit_count() for b in range(width)] for a in range(width)]
    want = (rows.reshape(-1, width) @ signs / math.sqrt(width)).reshape(rows.shape)
    x, cache = s.put(rows), s.cache(DType.F32, 3, 2 * width)
    store = ops.WriteCache(cache, x, NOTHING, NOTHING, 0, width, 0, hadamard=True)
    query = ops.IndexQuery(x, NOTHING, width, DType.F32, hadamard=True)
    for op in (store, query):
        np.testing.assert_allclose(check(s, op, op[0]), want, atol=1e-5)


@each("position", [0, 93])
@each("dtype", CACHE_DTYPES)
def test_sparse_attention(dtype, position):
    s = Scene()
    q, window, extra = s.floats(5, 11 * 96), s.cache(dtype, 50, 96), s.cache(dtype, 70, 96)
    selected = np.sort([s.rng.permutation(70)[:41] for _ in range(5)])
    selected[0], selected[1, 3:] = -1, -1
    inputs = window, window, s.angles(5, 10), s.vector(11), extra, s.ints(selected)
    check(s, ops.Attend(q, *inputs, 2, 96, 37, True, 0.1), q, position=position)
    bounded = ops.Attend(q, *inputs, 2, 96, 37, True, 0.1, oldest=max(position - 7, 0))
    check(s, bounded, q, position=position)
    inputs = *inputs[:4], extra._replace(ratio=3), NOTHING  # at 93, the 33rd row comes into view
    check(s, ops.Attend(q, *inputs, 2, 96, 37, True, 0.1, q_eps=0.5), q, position=position)


@each("dtype, width", [(DType.F16, 22), (DType.F32, 50), (DType.Q8_0, 64)])
def test_grouped_attention(dtype, width):
    s = Scene()
    q, keys, values = (
        s.floats(45, 6 * width),
        s.cache(dtype, 140, 2 * width),
        s.cache(dtype, 140, 2 * width),
    )
    op = ops.Attend(
        q, keys, values, s.angles(45, width), NOTHING, NOTHING, NOTHING, 0, width, 140, False, 0.2
    )
    check(s, op, q, position=90)


def fp8_step(x):
    """DeepSeek's rounding from its definition: each run of 32 becomes `s * E4M3(v / s)`."""
    runs = x.reshape(-1, 32)
    least_scales = np.maximum(np.abs(runs).max(1, keepdims=True), np.float32(1e-4)) / 448
    scales = 2 ** np.ceil(np.log2(least_scales.astype(np.float64)))
    binades = np.floor(np.log2(np.maximum(np.abs(runs) / scales, 2.0**-6)))
    steps = scales * 2 ** (binades - 3)
    return (np.round(runs / steps) * steps).astype(np.float32).reshape(x.shape)


@each("path", ["reference", *PATHS])
def test_attention_rounds_to_fp8_after_turning_back(path):
    spec = choose_backend("reference", 1) if path == "reference" else on_cpu(path)
    s = Scene()
    # With a window of one and no sink, attention gives the cache's rows as they are.
    rows = awkward_rows(s)
    cache, q = s.put(rows, space=Space.STATE), s.floats(len(rows), 2 * 96)
    copying = ops.Attend(q, cache, cache, NOTHING, NOTHING, NOTHING, NOTHING, 0, 96, 1, False, 0)
    window = s.cache(DType.FP8, 70, 96)
    mixing = copying._replace(
        keys=window,
        values=window,
        angles=s.angles(q.rows, 40),
        window=9,
        inverse_rope=True,
        scale=0.1,
    )
    for op in (copying, mixing):
        [plain] = s.run(spec, [op], [q])
        [rounded] = s.run(spec, [op._replace(rounding=DType.FP8)], [q])
        assert (rounded != plain).mean() > 0.5
        np.testing.assert_array_equal(rounded.view(np.uint32), fp8_step(plain).view(np.uint32))


@each("rounding", [DType.F32, DType.FP4_32])
def test_index_query(rounding):
    s = Scene()
    q = s.floats(3, 5 * 64)
    check(s, ops.IndexQuery(q, s.angles(3, 6), 64, rounding), q)


@each("ratio", [1, 2])
@each("dtype", [DType.F32, DType.F16, DType.Q8_0, DType.FP4_32])
def test_scoring_and_selection(dtype, ratio):
    s, rows, block = Scene(), 5, 3
    keys, q, weights = s.cache(dtype, 700, 32, ratio), s.floats(rows, 7 * 32), s.floats(rows, 7)
    scores, narrowed = s.floats(rows, 700), s.floats(rows, 700)
    blocks, first, later = (s.ints(np.zeros((rows, n))) for n in (13, 17, 17))
    score = partial(ops.IndexScores, q=q, weights=weights, keys=keys, at=1, block=block, scale=0.5)
    for position in (0, 30, 601):
        whole = score(scores, candidates=NOTHING)
        check(s, whole, scores.columns(0, (position + 2) // ratio), position=position)
        program = [
            whole,
            ops.TopGroups(first, scores, NOTHING, 1, ratio, block),
            ops.TopBlocks(blocks, scores, 1, ratio, block),
            score(narrowed, candidates=blocks),
            ops.TopGroups(later, narrowed, blocks, 1, ratio, block),
        ]
        check(s, program, first, blocks, later, position=position)


def test_ties_in_selection_go_to_the_lower_index():
    s = Scene()
    scores = np.zeros((1, 900), np.float32)
    scores[0, ::2], scores[0, [700, 333]] = -0.0, 1
    selected = s.ints(np.zeros((1, 5)))
    got = check(s, ops.TopGroups(selected, s.put(scores), NOTHING, 0, 1, 1), selected, position=899)
    assert got.tolist() == [[0, 1, 2, 333, 700]]


@each("kept", [1, 2048])
def test_candidates_when_every_score_is_infinite(kept):
    s = Scene()
    scores, blocks = s.put(np.full((1, 16392), np.inf, np.float32)), s.ints(np.zeros((1, kept)))
    got = check(s, ops.TopBlocks(blocks, scores, 0, 1, 8), blocks, position=16391)
    assert got.tolist() == [[*range(kept - 1), 2048]]


@each("biased", [True, False])
def test_routing_and_its_ties(biased):
    s = Scene()
    logits = s.normal(4, 301, 3)
    logits[0], logits[0, [250, 7]] = 0.5, 2
    bias = s.put(np.full((1, 301), 0.25, np.float32), space=Space.DENSE) if biased else NOTHING
    chosen, weights = s.ints(np.zeros((4, 5))), s.floats(4, 5)
    got = check(s, ops.Route(chosen, weights, s.put(logits), bias, 1.5), chosen, weights)
    assert got[0].tolist() == [0, 1, 2, 7, 250]
    given = np.sort([s.rng.permutation(301)[:5] for _ in range(4)])
    hashed = ops.Route(chosen, weights, s.put(logits), NOTHING, 1.5, s.ints(given))
    np.testing.assert_array_equal(check(s, hashed, chosen, weights), given)


MIXES = [
    ((DType.F32, DType.F16, DType.BF16), 45, 27, 1e-5),
    ((DType.IQ2_XXS, DType.IQ2_XXS, DType.Q2_K), 256, 512, 0.02),
    ((DType.Q8_0, DType.F16, DType.IQ4_NL), 96, 160, 0.02),
]


@each("tokens", [1, 200])
@each("dtypes, width, hidden, limit", MIXES)
def test_shared_and_routed_ffn(dtypes, width, hidden, limit, tokens):
    s = Scene()
    x, out = s.floats(tokens, width), s.floats(tokens, width)
    shapes = (hidden, width), (hidden, width), (width, hidden)
    dense = [s.weight(dtype, *shape) for dtype, shape in zip(dtypes, shapes, strict=True)]
    limits = {"limit": limit, "between_paths": limit / 10}
    check(s, ops.Ffn(out, x, *dense, 1.0), out, **limits)

    routed = s.floats(3 * tokens, width)
    chosen = s.ints(np.sort([s.rng.permutation(4)[:3] for _ in range(tokens)]))
    s.slots, s.slot_count = {4: 0, 0: 2, 1: 3}, 5
    slot_of = s.ints([[4, -1, 0, 1]])
    op = ops.RoutedFfn(routed, x, chosen, slot_of, *s.experts(dtypes, 4, width, hidden), math.inf)
    check(s, op, routed, **limits)


def test_a_slot_beyond_4_gib():
    s = Scene()
    weights, out = s.experts([DType.F32] * 3, 2, 256, 256), s.floats(2, 256)
    s.slot_count = (5 << 30) // (3 * 256 * 256 * 4)
    s.slots = {0: 0, s.slot_count - 1: 1}
    op = ops.RoutedFfn(
        out, s.floats(1, 256), s.ints([[0, 1]]), s.ints([list(s.slots)]), *weights, 10
    )
    assert check(s, op, out, limit=1e-5).all()


def test_kernels_refuse_what_would_leave_their_buffers():
    s = Scene()
    x, out, weight = s.floats(2, 64), s.floats(2, 64), s.weight(DType.Q8_0, 64, 64)
    experts, ring = s.experts([DType.Q8_0] * 3, 2, 64, 32), s.cache(DType.F16, 8, 64)
    chosen, ids = s.ints([[0], [1]]), s.ints([[8], [0]])
    s.slot_count = 2
    refused = [
        ops.Matmul(out._replace(rows=1 << 20), x._replace(rows=1 << 20), weight),
        ops.Matmul(out, x._replace(offset=-64), weight),
        ops.Matmul(out, x, weight._replace(offset=64)),
        ops.Matmul(out, x, weight._replace(cols=48)),
        ops.Matmul(out, x, weight._replace(dtype=77)),
        ops.Matmul(out.first(1), x, weight),
        ops.Matmul(out, x, weight, groups=0),
        ops.RoutedFfn(out, x, chosen, s.ints([[0, 2]]), *experts, 1),
        ops.RoutedFfn(out, x, chosen, s.ints([[-2, 0]]), *experts, 1),
        ops.RoutedFfn(out, x, ids, s.ints([[0, 1]]), *experts, 1),
        ops.Attend(x, ring, ring, NOTHING, NOTHING, ring, ids, 0, 64, 4, False, 1),
        ops.Attend(x, ring, ring, *[NOTHING] * 4, 0, 16, 4, False, 1, DType.FP8),
        ops.Attend(x, ring, ring, *[NOTHING] * 4, 0, 64, 4, False, 1, DType.F16),
        ops.WriteCache(ring, x, NOTHING, NOTHING, -1, 64, 1),
        ops.TopGroups(chosen, x, NOTHING, 63, 1, 1),
        ops.Route(s.ints(np.zeros((2, 65))), s.floats(2, 65), x, NOTHING, 1),
        ops.Route(chosen, s.floats(2, 1), x.columns(0, 8), NOTHING, 1, given=ids),
        ops.CompressGroup(x, s.cache(DType.F32, 8, 128), 0, 4, gate_bias=x),
    ]
    for op in refused:
        with pytest.raises(ValueError, match=f"{type(op).__name__} needs"):
            s.run(on_cpu(), [op], [])
