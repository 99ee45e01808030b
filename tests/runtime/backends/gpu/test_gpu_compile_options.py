"""A binary depends on its variant and target, not on Triton's defaults."""

import pytest

from dsv41_stream.runtime.backends.gpu.launch import compile_for, read_probe
from dsv41_stream.runtime.backends.gpu.targets import Target


@pytest.mark.filterwarnings("error")
def test_tritons_default_for_fusion_changes_no_binary(monkeypatch):
    variant = read_probe(0, 0, 4096)[0].variant
    monkeypatch.delenv("TRITON_DEFAULT_FP_FUSION", raising=False)
    usual = compile_for(Target.named("gfx1151"), variant)
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    other = compile_for(Target.named("gfx1151"), variant)
    assert usual.metadata.enable_fp_fusion and other.metadata.enable_fp_fusion
    assert usual.kernel == other.kernel
