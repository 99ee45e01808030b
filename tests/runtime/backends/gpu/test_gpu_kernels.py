"""Each kernel against `reference`, and the properties that the promises rest on."""

from functools import partial

import gguf
import numpy as np
import pytest
from scene import Scene

from dsv41_stream.errors import InputError
from dsv41_stream.expert_store.cache import Lease
from dsv41_stream.runtime import ops
from dsv41_stream.runtime.backends.gpu import arguments, cases, targets
from dsv41_stream.runtime.backends.gpu.trial import Trial, rows_of
from dsv41_stream.runtime.views import BLOCKS, NOTHING, WEIGHT_DTYPES, DType, Space

slow = pytest.mark.slow
each = partial(pytest.mark.parametrize, ids=lambda value: getattr(value, "name", None))
QUICK = ("gemv Q8_0", "gemm Q2_K", "attention native", "top", "route")


def tiled(found, tiles):
    return found._replace(target=found.target._replace(tiles=tiles))


@each("name", [n if n in QUICK else pytest.param(n, marks=slow) for n in cases.CASES])
def test_self_check_case(found, name):
    assert cases.CASES[name]().mismatch(found.backend) is None


@slow
@each("name", cases.CASES)
def test_with_strix_halos_tiles_and_no_intrinsics(found, name):
    plain = found._replace(target=found.target._replace(tiles=targets.RDNA, intrinsics=False))
    assert cases.CASES[name]().mismatch(plain.backend) is None


@slow
@each("dtype", [dtype for dtype in WEIGHT_DTYPES if BLOCKS[dtype][0] > 1])
def test_with_amds_unaligned_loads(found, interpreted, monkeypatch, dtype):
    matrix = arguments.Binder.matrix

    def unaligned(self, view):
        argument = matrix(self, view)
        return argument._replace(shape=argument.shape._replace(whole_words=True))

    monkeypatch.setattr(arguments.Binder, "matrix", unaligned)
    assert cases.matmul(dtype, True, rows=1, groups=1).mismatch(found.backend) is None


@slow
@each("dtype", WEIGHT_DTYPES)
def test_every_weight_is_what_gguf_dequantizes(found, dtype):
    def product(x, decoding):
        t = Trial(decoding=decoding)
        weight, out = t.matrix(dtype, 200, 256), t.normal(len(x), 200)
        t.ops = [ops.Matmul(out, t.given(x), weight)]
        want = gguf.dequantize(t.inputs[0][1], gguf.GGMLQuantizationType(dtype))
        return rows_of(out, t.run(found.backend)), want

    got, want = product(np.eye(256), decoding=False)
    np.testing.assert_allclose(got.T, want, rtol=2**-10, atol=2**-24)  # float16's last place
    exact_in_int8 = np.random.default_rng(0).integers(-127, 128, (2, 256)) * 1.0
    exact_in_int8[:, ::16] = 127
    got, want = product(exact_in_int8, decoding=True)
    right = exact_in_int8 @ want.T
    np.testing.assert_allclose(got, right, atol=2e-6 * np.abs(right).max())


def one_weight_row():
    """A lone sum can cancel, so the activations are ones that int8 holds exactly."""
    t = Trial(decoding=True)
    x = t.rng.integers(-127, 128, (3, 32)) * 1.0
    x[:, ::16] = 127
    t.ops = [ops.Matmul(t.result(t.normal(3, 1), 1e-5), t.given(x), t.matrix(DType.Q8_0, 1, 32))]
    return t


ODD = {
    "float rows of 203": partial(cases.matmul, DType.BF16, True, cols=203),
    "float tiles of 203": partial(cases.matmul, DType.F16, False, cols=203),
    "one weight row": one_weight_row,
    "many tokens": partial(cases.matmul, DType.Q8_0, False, rows=300, cols=96),
    "mixed experts": partial(
        cases.routed_ffn, True, (DType.IQ4_NL, DType.F16, DType.MXFP4), width=96
    ),
    "mixed experts in a prompt": partial(
        cases.routed_ffn, False, (DType.BF16, DType.Q8_0, DType.F32), rows=150, width=32
    ),
    "one stream": partial(cases.streams, 1, 75),
    "three streams": partial(cases.streams, 3, 53),
    "odd head stored": partial(cases.compressor, 33),
    "odd head attended": partial(cases.attend, DType.F16, DType.F32, 65),
    "first position": partial(cases.attend, DType.FP4_32, DType.FP8, 32, 0),
    "published head": partial(cases.attend, DType.FP8, DType.FP4_16, 512, 1 << 19),
    "grouped Q8_0": partial(cases.grouped_attend, DType.Q8_0),
    "grouped heads of 22": partial(cases.grouped_attend, DType.F32, 22),
    "many index heads": partial(cases.index_scores, DType.Q8_0, 70),
    "nothing to drop": partial(cases.top, 0),
    "one group wanted": partial(cases.top, 100, 1),
    "long selection": partial(cases.top, 9000, 512),
    "every expert chosen": partial(cases.route, 3, 3),
    "published router": partial(cases.route, 384),
}


@slow
@each("name", ODD)
def test_other_geometries(found, name):
    assert ODD[name]().mismatch(tiled(found, targets.RDNA).backend) is None


@slow
def test_work_is_cut_to_fit_the_scratch(found, monkeypatch):
    trials = [
        cases.matmul(DType.Q8_0, False, rows=70, cols=96),
        cases.ffn(False, rows=70),
        cases.routed_ffn(False, (DType.Q8_0,) * 3, rows=70, width=32),
        cases.attend(DType.F16, DType.F16),
    ]
    open_backend = tiled(found, targets.RDNA._replace(routed_m=16)).backend
    whole = [trial.run(open_backend)[Space.WORK] for trial in trials]
    monkeypatch.setattr(arguments, "SCRATCH_BYTES", 21000)
    for trial, want in zip(trials, whole, strict=True):
        np.testing.assert_array_equal(trial.run(open_backend)[Space.WORK], want)
    monkeypatch.setattr(arguments, "SCRATCH_BYTES", 1000)
    with pytest.raises(InputError, match="Lower the context length"):
        trials[-1].run(open_backend)


@each("decoding", [True, False])
def test_a_row_has_the_same_bits_alone_and_among_others(found, decoding):
    t = Trial(decoding=decoding)
    together, apart, x = t.normal(8, 45), t.normal(8, 45), t.normal(8, 64)
    weight = t.matrix(DType.Q8_0, 45, 64)
    t.ops = [ops.Matmul(apart.span(i, 1), x.span(i, 1), weight) for i in (0, 7)]
    t.ops.append(ops.Matmul(together, x, weight))
    spaces = t.run(found.backend)
    np.testing.assert_array_equal(rows_of(apart, spaces)[::7], rows_of(together, spaces)[::7])


def test_products_are_not_joined_across_a_store_that_needs_the_first(found):
    t = Trial(decoding=True)
    x, row = t.normal(1, 32), t.result(t.normal(1, 32), 1e-5)
    cache = t.result(t.normal(4, 32), 1e-5)  # in the workspace, as a draft has it
    t.ops = [
        ops.Matmul(row, x, t.matrix(DType.F32, 32, 32)),
        ops.WriteCache(cache, row, NOTHING, NOTHING, 0, 32, 0.0),
        ops.Matmul(row, x, t.matrix(DType.F32, 32, 32)),
    ]
    assert t.mismatch(found.backend) is None


def test_routing_gives_valid_experts_even_for_nan(found):
    t = Trial()
    chosen, logits = t.given(np.zeros((1, 3), int)), t.given(np.full((1, 5), np.nan))
    t.ops = [ops.Route(chosen, t.normal(1, 3), logits, NOTHING, 1.0)]
    assert rows_of(chosen, t.run(found.backend)).tolist() == [[0, 1, 2]]


@each("decoding", [True, False])
def test_a_slot_beyond_4_gib(found, decoding):
    s = Scene()
    weights, out = s.experts([DType.F32] * 3, 2, 64, 64), s.floats(2, 64)
    s.slot_count = (9 << 29) // (3 * 64 * 64 * 4)
    s.slots = {0: 0, s.slot_count - 1: 1}
    op = ops.RoutedFfn(out, s.floats(1, 64), s.ints([[0, 1]]), s.ints([[0, 0]]), *weights, 10)

    class Leasing:
        """Runs the scene's one program as the driver would."""

        def open(self, spaces, reader):
            backend = found.backend(spaces, reader)
            program = backend.compile([op], decoding=decoding)
            lease = Lease(None, [0, 1], list(s.slots), [], [])
            backend.compile = lambda *_, **__: partial(
                backend.run_experts, program, op.slot_of, lease
            )
            return backend

    [got] = s.run(Leasing(), [op], [out])
    gate, up, down = (part.view(np.float32).reshape(2, 64, 64) for part in s.expert_bytes)
    x = s.contents[1][1][0]
    hidden = (gate @ x) / (1 + np.exp(-(gate @ x))) * (up @ x)
    np.testing.assert_allclose(got, (down @ hidden[..., None])[..., 0], atol=3e-3)


def test_a_wrong_byte_anywhere_fails_a_trial(found):
    def careless(spaces, reader):
        backend = found.backend(spaces, reader)
        write = backend.write
        backend.write = lambda view, rows: write(view, rows + 1 if view == bystander else rows)
        return backend

    t = cases.route()
    bystander = t.given(np.zeros((1, 1), int))
    assert t.mismatch(careless) == "1 bytes that should be exact differ"
