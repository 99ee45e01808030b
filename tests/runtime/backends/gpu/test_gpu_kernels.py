"""Each kernel against `reference`, and the properties that the promises rest on."""

import os
import subprocess
import sys
from functools import partial
from itertools import pairwise

import gguf
import kernel_cases as cases
import numpy as np
import pytest
import torch
from scene import Scene

from dsv41_stream.errors import InputError
from dsv41_stream.expert_store.cache import Lease
from dsv41_stream.runtime.backends.base import BoundSegment
from dsv41_stream.runtime.backends.gpu.device import transfers
from dsv41_stream.runtime.backends.gpu.lowering import arguments, lower
from dsv41_stream.runtime.backends.gpu.selfcheck.trial import EXPERTS, INT8, Trial, rows_of
from dsv41_stream.runtime.backends.reference_formats import pack, unpack
from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.graph.views import NOTHING, WEIGHT_DTYPES, DType, Space

slow = pytest.mark.slow
each = partial(pytest.mark.parametrize, ids=lambda value: getattr(value, "name", None))
QUICK = ("gemv Q8_0", "gemm Q8_0", "attention grouped F16", "route")


def tiled(found, **sizes):
    tiles = found.target.tiles._replace(**sizes)
    return found._replace(target=found.target._replace(tiles=tiles))


@each("name", [n if n in QUICK else pytest.param(n, marks=slow) for n in cases.CASES])
def test_a_kernel_agrees_with_the_reference(found, name):
    assert cases.CASES[name]().mismatch(found.backend, times=2) is None


@slow
@each("name", ["gemv Q8_0", "gemv MXFP4", "gemv IQ1_M", "gemm Q6_K", "attention grouped F16"])
def test_without_intrinsics(found, name):
    """Blocks of these sizes start at every alignment, and words are then put together by hand."""
    plain = found._replace(target=found.target._replace(intrinsics=False))
    assert cases.CASES[name]().mismatch(plain.backend) is None


@slow
@each("name", ["gemm Q8_0", "attention grouped F16", "index_scores"])
def test_loops_with_a_fence_can_be_pipelined(found, name):
    assert cases.CASES[name]().mismatch(tiled(found, stages=2).backend) is None


@slow
@each("name", ["index_scores", "attention grouped F16", "decoded attention grouped F16"])
def test_the_smallest_tiles_leave_no_warp_a_copy_to_race_on(found, name):
    smallest = tiled(found, heads=16, keys=32, channels=32)
    assert cases.CASES[name]().mismatch(smallest.backend) is None


@slow
def test_the_interpreter_still_runs_the_kernels(request):
    program = """
import kernel_cases as cases
from dsv41_stream.runtime.backends.gpu import discovery
found = discovery.find()
print(found.name)
for name in ("gemv ffn", "gemm Q2_K", "attention grouped F16"):
    print(cases.CASES[name]().mismatch(found.backend))
"""
    env = os.environ | {"TRITON_INTERPRET": "1"}
    command = [sys.executable, "-c", program]
    result = subprocess.run(
        command, env=env, cwd=request.path.parent, capture_output=True, text=True
    )
    assert result.stdout.splitlines() == ["Triton's interpreter", *["None"] * 3], result.stderr


def attention_output(found, trial, decoding, rounding):
    trial.decoding = decoding
    [op] = trial.ops
    trial.ops = [op._replace(rounding=rounding)]
    return rows_of(op.q, trial.run(found.backend)).copy()


def copying_attention():
    """With a window of one, attention gives the cache's rows: ties, zeros, tiny and huge values."""
    trial = Trial()
    rows = trial.rng.normal(size=(8, 96)) * 10.0 ** np.arange(-7, 8, 2).clip(max=4)[:, None]
    rows[2] = trial.rng.integers(-448, 449, 96)
    rows[2, ::32] = 448
    rows[3] = trial.rng.integers(-40, 41, 96) * 2.0**-10  # subnormal codes, beside the 448
    rows[3, ::32] = 448
    rows[4, :32] = 0
    cache = trial.given(rows, Space.STATE)
    q = trial.normal(8, 2 * 96)
    trial.ops = [
        ops.Attend(q, cache, cache, NOTHING, NOTHING, NOTHING, NOTHING, 0, 96, 1, False, 0)
    ]
    return trial


@each("case", [copying_attention, pytest.param(cases.CASES["attention native"], marks=slow)])
@each("decoding", [pytest.param(True, marks=slow), False])
def test_attention_rounds_to_fp8_bit_for_bit(found, case, decoding):
    plain = attention_output(found, case(), decoding, DType.F32)
    rounded = attention_output(found, case(), decoding, DType.FP8)
    want = unpack(DType.FP8, pack(DType.FP8, torch.from_numpy(plain)), plain.shape[1]).numpy()
    assert (want != plain).mean() > 0.5
    np.testing.assert_array_equal(rounded.view(np.uint32), want.view(np.uint32))


def as_int8(x):
    """What the decode matmuls make of activations: a scale for each 16."""
    runs = x.reshape(-1, 16)
    scales = np.abs(runs).max(1, keepdims=True) / 127
    return (np.rint(runs / scales) * scales).reshape(x.shape)


def dequantized(dtype, raw):
    return gguf.dequantize(raw, gguf.GGMLQuantizationType(dtype)).astype(np.float64)


@slow
def test_routed_experts_lose_only_what_int8_activations_lose(found):
    trial = cases.routed_ffn(decoding=True)
    [op] = trial.ops
    inputs = dict(trial.inputs)
    gate, up, down = (
        dequantized(dtype, raw).reshape(EXPERTS, 256, 256)
        for dtype, raw in zip(cases.PUBLISHED_EXPERTS, trial._experts, strict=True)
    )

    def ffn(x, expert, quantize):
        gates = np.minimum(gate[expert] @ quantize(x), op.limit)
        ups = np.clip(up[expert] @ quantize(x), -op.limit, op.limit)
        return down[expert] @ quantize(gates / (1 + np.exp(-gates)) * ups)

    def error(got, want):
        return np.linalg.norm(got - want) / np.linalg.norm(want)

    out = rows_of(op.out, trial.run(found.backend)).reshape(op.x.rows, op.experts.cols, -1)
    for (token, route), expert in np.ndenumerate(inputs[op.experts]):
        if expert != 2:  # which a trial gives no slot
            x = inputs[op.x][token]
            assert error(out[token, route], ffn(x, expert, as_int8)) < 1e-3
            # Blocks far off centre would make `down` nearly of rank one, and this a lottery.
            assert error(out[token, route], ffn(x, expert, np.asarray)) < INT8


@slow
@each("dtype", WEIGHT_DTYPES)
def test_every_weight_is_what_gguf_dequantizes(found, dtype):
    def matmul(x, decoding):
        """With the binaries of `cases.CASES`, which are compiled already."""
        trial = cases.matmul(dtype, decoding, rows=len(x))
        [op] = trial.ops
        inputs = dict(trial.inputs)
        inputs[op.x][:] = np.tile(x, op.groups)
        want = gguf.dequantize(inputs[op.weight], gguf.GGMLQuantizationType(dtype))
        return rows_of(op.out, trial.run(found.backend)), want

    got, want = matmul(np.eye(768), decoding=False)
    np.testing.assert_allclose(got.T, want, rtol=2**-10, atol=2**-24)  # float16's last place
    exact_in_int8 = np.random.default_rng(0).integers(-127, 128, (2, 768)) * 1.0
    exact_in_int8[:, ::16] = 127
    got, want = matmul(exact_in_int8, decoding=True)
    right = exact_in_int8 @ want.T
    np.testing.assert_allclose(got, right, atol=2e-6 * np.abs(right).max())


def one_weight_row():
    """A lone sum can cancel, so the activations are ones that int8 holds exactly."""
    trial = Trial(decoding=True)
    x = trial.rng.integers(-127, 128, (3, 32)) * 1.0
    x[:, ::16] = 127
    trial.ops = [
        ops.Matmul(
            trial.result(trial.normal(3, 1), 1e-5), trial.given(x), trial.matrix(DType.Q8_0, 1, 32)
        )
    ]
    return trial


ODD = {
    "float rows of 203": partial(cases.matmul, DType.BF16, True, cols=203),
    "float tiles of 203": partial(cases.matmul, DType.F16, False, cols=203),
    "one weight row": one_weight_row,
    "two matrices, one of floats": partial(cases.fused_matmuls, second=DType.F16),
    "many tokens": partial(cases.matmul, DType.Q8_0, False, rows=300, cols=96),
    "mixed experts": partial(
        cases.routed_ffn, True, (DType.IQ4_NL, DType.F16, DType.MXFP4), width=96
    ),
    "many routes to each expert": partial(cases.routed_ffn, True, rows=16),
    "experts that end in floats": partial(
        cases.routed_ffn, True, (DType.Q8_0, DType.Q8_0, DType.F32), width=96
    ),
    "mixed experts in a prompt": partial(
        cases.routed_ffn, False, (DType.BF16, DType.Q8_0, DType.F32), rows=150, width=32
    ),
    "one stream": partial(cases.streams, 1, 75),
    "three streams": partial(cases.streams, 3, 53),
    "odd head stored": partial(cases.compressor, 33),
    "odd head attended": partial(cases.attend, DType.F16, DType.F32, 65),
    "odd head decoded": partial(cases.attend, DType.F16, DType.F32, 65, decoding=True),
    "first position": partial(cases.attend, DType.FP4_32, DType.FP8, 32, 0),
    "published head": partial(cases.attend, DType.FP8, DType.FP4_16, 512, 1 << 19),
    "grouped Q8_0": partial(cases.grouped_attend, DType.Q8_0),
    "grouped heads of 22": partial(cases.grouped_attend, DType.F32, 22),
    "many index heads": partial(cases.index_scores, DType.Q8_0, 70),
    "nothing to drop": partial(cases.top, 0),
    "one group wanted": partial(cases.top, 100, 1),
    "every expert chosen": partial(cases.route, 3, 3),
    "published router": partial(cases.route, 384),
}


@slow
@each("name", ODD)
def test_other_geometries(found, name):
    assert ODD[name]().mismatch(found.backend) is None


@slow
def test_work_is_cut_to_fit_the_scratch(found, monkeypatch):
    trials = [
        cases.matmul(DType.Q8_0, False, rows=70, cols=96),
        cases.ffn(False, rows=70),
        cases.routed_ffn(False, (DType.Q8_0,) * 3, rows=70, width=32),
        cases.attend(DType.FP8, DType.FP4_16, decoding=True),
    ]
    open_backend = tiled(found, routed_m=16).backend
    whole = [trial.run(open_backend)[Space.WORK] for trial in trials]
    monkeypatch.setattr(arguments, "SCRATCH_BYTES", 21000)
    for trial, want in zip(trials, whole, strict=True):
        np.testing.assert_array_equal(trial.run(open_backend)[Space.WORK], want)
    monkeypatch.setattr(arguments, "SCRATCH_BYTES", 1000)
    with pytest.raises(InputError, match="Lower the context length"):
        trials[-1].run(open_backend)


def test_a_row_of_a_prompt_has_the_same_bits_alone_and_among_others(found):
    trial = cases.matmul(DType.Q8_0, decoding=False, rows=20)
    [op] = trial.ops
    apart = trial.normal(20, op.out.cols)
    trial.ops += [op._replace(out=apart.span(row, 1), x=op.x.span(row, 1)) for row in range(20)]
    spaces = trial.run(found.backend)
    np.testing.assert_array_equal(rows_of(apart, spaces), rows_of(op.out, spaces))


@slow
def test_aprefill_attends_in_one_launch_and_with_the_same_bits_however_it_is_cut(found):
    def output(cuts):
        trial = cases.attend(DType.FP8, DType.FP4_16, position=60, rows=20)
        [op] = trial.ops
        launches = []
        with trial.opened(found.backend) as (backend, _):
            state = backend.new_state()
            backend.bind([BoundSegment(state)])
            for view, rows in trial.inputs:
                backend.write(view, rows)
            for start, end in pairwise(cuts):  # each a wave of its own
                backend.bind([BoundSegment(state, trial.position + op.at + start)])
                piece = ops.slice_rows(op, op.at + start, end - start)
                launches += lower(backend.binder, [piece], decoding=False)
                backend.compile([piece], decoding=False)()
            assert len(launches) == len(cuts) - 1
            return backend.read(op.q)

    np.testing.assert_array_equal(output([0, 1, 4, 13, 20]), output([0, 20]))


@slow
@each(
    "case, fused, apart",
    [(cases.normed_matmuls, 4, 6), (cases.attend_and_project, 2, 3)],
)
def test_fused_operations_give_the_bits_of_separate_ones(found, case, fused, apart):
    trial = case()
    decoding = trial.decoding
    results = []
    for programs, count in (([trial.ops], fused), ([[op] for op in trial.ops], apart)):
        with trial.opened(found.backend) as (backend, _):
            for view, rows in trial.inputs:
                backend.write(view, rows)
            lowered = [list(lower(backend.binder, part, decoding=decoding)) for part in programs]
            assert sum(map(len, lowered)) == count
            for program in programs:
                backend.compile(program, decoding=decoding)()
            results.append(np.hstack([backend.read(op[0]) for op in trial.ops]))
    np.testing.assert_array_equal(*results)


@slow
def test_a_route_has_the_same_bits_in_a_tile_of_any_height(found):
    """Each token has 3 routes among 5 experts."""
    trial = cases.routed_ffn(decoding=False, rows=115)
    [op] = trial.ops
    assert trial.mismatch(found.backend) is None
    whole = rows_of(op.out, trial.run(found.backend))
    for rows in (1, 28, 55):  # 1, 17 and 33 routes for an expert
        trial.ops = [
            op._replace(
                out=op.out.first(3 * rows), x=op.x.first(rows), experts=op.experts.first(rows)
            )
        ]
        [part] = trial.ops
        np.testing.assert_array_equal(
            rows_of(part.out, trial.run(found.backend)), whole[: 3 * rows]
        )


def test_matmuls_are_not_fused_across_a_store_that_needs_the_first(found):
    trial = Trial(decoding=True)
    x, row = trial.normal(1, 32), trial.result(trial.normal(1, 32), 1e-5)
    cache = trial.result(trial.normal(4, 32), 1e-5)  # in the workspace, as a draft has it
    trial.ops = [
        ops.Matmul(row, x, trial.matrix(DType.F32, 32, 32)),
        ops.WriteCache(cache, row, NOTHING, NOTHING, 0, 32, 0.0),
        ops.Matmul(row, x, trial.matrix(DType.F32, 32, 32)),
    ]
    assert trial.mismatch(found.backend) is None


def test_a_nan_among_the_activations_reaches_every_output(found):
    trial = cases.matmul(DType.Q8_0, decoding=True)
    [op] = trial.ops
    dict(trial.inputs)[op.x][1, 5] = np.nan
    is_nan = np.isnan(rows_of(op.out, trial.run(found.backend)))
    assert is_nan[1, : op.out.cols // op.groups].all()
    assert is_nan.sum() == op.out.cols // op.groups


@each("written", [1, transfers.RING_BYTES // 4])
def test_a_started_read_gives_the_bytes_of_that_moment(found, written):
    """The larger write goes round the ring, and over the room that the read lands in."""
    trial = Trial()
    view = trial.given(np.zeros((1, transfers.RING_BYTES // 4), int))
    with trial.opened(found.backend) as (backend, _):
        backend.write(view.columns(0, 3), np.array([1, 2, 3], np.int32))
        finish_read = backend.start_read(view.columns(0, 3))
        backend.write(view.columns(0, written), np.full(written, 9, np.int32))
        assert finish_read().view(np.int32).tolist() == [[1, 2, 3]]
        assert backend.read(view.columns(0, 1)).view(np.int32).tolist() == [[9]]


def test_routing_gives_valid_experts_even_for_nan(found):
    trial = Trial()
    chosen, logits = trial.given(np.zeros((1, 3), int)), trial.given(np.full((1, 5), np.nan))
    trial.ops = [ops.Route(chosen, trial.normal(1, 3), logits, NOTHING, 1.0)]
    assert rows_of(chosen, trial.run(found.backend)).tolist() == [[0, 1, 2]]


@slow
@each("decoding", [True, False])
def test_a_slot_beyond_4_gib(found, decoding):
    scene = Scene()
    weights, out = scene.experts([DType.F32] * 3, 2, 64, 64), scene.floats(2, 64)
    scene.slot_count = (9 << 29) // (3 * 64 * 64 * 4)
    scene.slots = {0: 0, scene.slot_count - 1: 1}
    op = ops.RoutedFfn(
        out, scene.floats(1, 64), scene.ints([[0, 1]]), scene.ints([[0, 0]]), *weights, 10
    )

    class Leasing:
        """Runs the scene's one program as the driver would."""

        def open(self, spaces, reader):
            backend = found.backend(spaces, reader)
            program = backend.compile([op], decoding=decoding)
            lease = Lease(None, [0, 1], list(scene.slots), [], [])
            backend.compile = lambda *_, **__: partial(
                backend.run_experts, program, op.slot_of, lease
            )
            return backend

    [got] = scene.run(Leasing(), [op], [out])
    gate, up, down = (part.view(np.float32).reshape(2, 64, 64) for part in scene.expert_bytes)
    x = scene.contents[1][1][0]
    hidden = (gate @ x) / (1 + np.exp(-(gate @ x))) * (up @ x)
    np.testing.assert_allclose(got, (down @ hidden[..., None])[..., 0], atol=3e-3)


def test_a_wrong_byte_anywhere_fails_a_trial(found):
    def careless(spaces, reader):
        backend = found.backend(spaces, reader)
        write = backend.write
        backend.write = lambda view, rows: write(view, rows + 1 if view == bystander else rows)
        return backend

    trial = cases.route()
    bystander = trial.given(np.zeros((1, 1), int))
    assert trial.mismatch(careless) == "1 bytes that should be exact differ"
