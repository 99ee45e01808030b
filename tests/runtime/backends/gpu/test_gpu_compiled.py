"""What can be checked of the real devices' code without one."""

import json

import pytest
import triton

from dsv41_stream.runtime.backends.gpu import targets, timing
from dsv41_stream.runtime.views import BLOCKS, WEIGHT_DTYPES

KERNELS = {
    *("quantize_rows", "gemv", "gated_gemv", "narrow", "gemm"),
    *("attention_scores", "attention_values"),
    *("store", "pool", "index_query", "index_scores", "top", "route", "norm", "accumulate"),
    *("sinkhorn", "read_streams", "write_streams", "engram_gate"),
}
QUANTIZED = {dtype.name for dtype in WEIGHT_DTYPES if BLOCKS[dtype][0] > 1}
# Dense matrices keep up with the bus at 8 rows, except in these types, which are meant for experts.
DENSE_ROWS = {"IQ1_S": 4, "IQ2_XXS": 4, "IQ2_XS": 4}


@pytest.mark.slow
@pytest.mark.skipif(triton.__version__.startswith("3.6."), reason="the limits are for Triton 3.8")
@pytest.mark.parametrize("target", ["gfx1151", "sm_90"])
def test_every_kernel_compiles_without_spills(cli, target):
    result = cli("doctor", "--target", target, "--json")
    assert result.returncode == 0, result.stderr
    compiled = json.loads(result.stdout)["kernels"]
    assert {kernel["name"].split()[0] for kernel in compiled} == KERNELS
    types = {"gemv": set(), "gated_gemv": set(), "gemm": set()}
    for kernel in compiled:
        name, *words = kernel["name"].split()
        assert kernel["spills"] == kernel["scratch"] == 0, kernel
        assert 0 < kernel["vgprs"] <= 256, kernel
        assert kernel["lds"] <= 64 << 10, kernel
        if name in types:
            types[name].add(words[0])
        if name in ("gemm", "attention_scores", "attention_values", "index_scores"):
            assert kernel["matrix_instructions"], kernel
        if name.endswith("gemv") and words[0] in QUANTIZED:
            assert kernel["dot_instructions"], kernel
            if target != "sm_90":
                rows = 1 if "routed" in words else DENSE_ROWS.get(words[0], 8)
                passes = rows / kernel["rows_per_pass"]
                assert 0.25 < passes * kernel["per_weight"] < kernel["per_weight_limit"], kernel
    assert all(found == {dtype.name for dtype in WEIGHT_DTYPES} for found in types.values())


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
