"""What can be checked of the real devices' code without one."""

import json

import pytest
import triton

from dsv41_stream.runtime.backends.gpu import targets
from dsv41_stream.runtime.backends.gpu.launch import compile_for, read_probe
from dsv41_stream.runtime.backends.gpu.profiling import timing
from dsv41_stream.runtime.backends.gpu.profiling.inspection import inspect, instructions_per_weight
from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.graph.views import BLOCKS, WEIGHT_DTYPES, DType
from dsv41_stream.tools.synth.published_geometry import workload

KERNELS = {
    *("quantize_rows", "activate_rows", "group_routes", "gemv", "scale_to_fp16", "gemm"),
    *("attention_scores", "attention_values", "prefill_attention"),
    *("write_cache", "compress_group", "index_query", "index_scores", "top_k", "route"),
    *("norm", "accumulate", "read_streams", "write_streams", "engram_gate"),
}
ON_MATRIX_UNITS = {"gemm", "index_scores"} | {name for name in KERNELS if "attention" in name}
QUANTIZED = {dtype.name for dtype in WEIGHT_DTYPES if BLOCKS[dtype][0] > 1}
# Every matmul keeps up with the bus when 8 rows use its weights, even if they are one expert's.
ROWS = 8
needs_triton_3_8 = pytest.mark.skipif(
    triton.__version__.startswith("3.6."), reason="the limits are for Triton 3.8"
)


def assert_fits(kernel):
    name, *words = kernel["name"].split()
    assert kernel["spills"] == kernel["scratch"] == 0, kernel
    assert 0 < kernel["vgprs"] <= 256, kernel
    assert kernel["lds"] <= 64 << 10, kernel
    if name in ON_MATRIX_UNITS:
        assert kernel["matrix_instructions"], kernel
    if name == "gemv" and words[0] in QUANTIZED:
        assert kernel["dot_instructions"], kernel


@pytest.mark.slow
@needs_triton_3_8
def test_every_kernel_fits_gfx1151_and_its_instruction_limit(cli):
    result = cli("doctor", "--target", "gfx1151", "--json")
    assert result.returncode == 0, result.stderr
    compiled = json.loads(result.stdout)["kernels"]
    assert {kernel["name"].split()[0] for kernel in compiled} == KERNELS
    types = {"gemv": set(), "gemm": set()}
    for kernel in compiled:
        assert_fits(kernel)
        name, *words = kernel["name"].split()
        if name in types:
            types[name].add(words[0])
        if name == "gemv" and words[0] in QUANTIZED:
            assert 0.25 < kernel["per_further_row"] < 0.7, kernel  # four weights to a dot product
            assert instructions_per_weight(kernel, ROWS) < kernel["per_weight_limit"], kernel
    assert all(found == {dtype.name for dtype in WEIGHT_DTYPES} for found in types.values())


@pytest.mark.slow
@needs_triton_3_8
def test_the_published_kernels_fit_sm_90():
    target = targets.Target.named("sm_90")
    for variant in workload().variants(target):
        assert_fits(inspect(target, variant))


@pytest.mark.slow
@needs_triton_3_8
def test_attention_fits_with_the_fp8_step_of_revision_1017():
    load = workload()
    programs = [
        program._replace(ops=[op._replace(rounding=DType.FP8)])
        for program in load.programs
        for op in program.ops
        if isinstance(op, ops.Attend) and op.selected.rows
    ]
    target = targets.Target.named("gfx1151")
    variants = load._replace(programs=programs).variants(target)
    assert "prefill_attention" in {variant.kernel.__name__ for variant in variants}
    for variant in variants:
        assert_fits(inspect(target, variant))


@pytest.mark.slow
@needs_triton_3_8
def test_v4_pros_attention_fits_gfx1151():
    """`benchmarks/kernel_instructions.py --profile v4-pro` has its matmuls."""
    target = targets.Target.named("gfx1151")
    attention = [each for each in workload("v4-pro").variants(target) if "attention" in each.name]
    fused = [each for each in attention if each.name.startswith("prefill_attention")]
    assert sorted(dict(each.constants)["all_rows"] for each in fused) == [0, 1024]
    for variant in attention:
        assert_fits(inspect(target, variant))


@pytest.mark.filterwarnings("error")
def test_fp_fusion_does_not_follow_tritons_default(monkeypatch):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    launch, _ = read_probe(0, 0, 4096)
    assert compile_for(targets.Target.named("gfx1151"), launch.variant).metadata.enable_fp_fusion


def test_a_target_that_is_no_gpu_is_refused(cli):
    result = cli("doctor", "--target", "strix")
    assert result.returncode == 2
    assert "gfx1151" in result.stderr


def test_tuning_keeps_clear_gains_and_survives_tiles_that_do_not_fit():
    def seconds(target):
        if target.tiles.gemm_k == 128:
            raise timing.StreamError("out of shared memory")
        return (0.5 if target.tiles.gemv_depth == 8 else 1) * (
            0.99 if target.tiles.stages == 2 else 1
        )

    best = timing.fastest(targets.Target.named(" GFX1151 "), seconds)
    assert best.tiles == targets.RDNA._replace(gemv_depth=8)
