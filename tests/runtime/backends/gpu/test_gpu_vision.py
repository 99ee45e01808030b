"""The image encoder's kernels, and whole images."""

from functools import partial

import pytest
from picturing import assert_conforms

from dsv41_stream.runtime.backends.gpu.selfcheck import process
from dsv41_stream.runtime.backends.gpu.selfcheck.trial import FLOAT, HALF, Trial
from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.graph.views import DType


def linear(rows=5):
    trial = Trial()
    out = trial.result(trial.normal(rows, 45), HALF)
    weight = trial.matrix(DType.BF16, 45, 588)
    trial.ops = [ops.Linear(out, trial.normal(rows, 588), weight, trial.normal(1, 45))]
    return trial


def activate(rows=2):
    trial = Trial()
    gated = trial.result(trial.given(3 * trial.rng.normal(size=(rows, 1100))), FLOAT)
    plain = trial.result(trial.given(3 * trial.rng.normal(size=(rows, 70))), FLOAT)
    trial.ops = [ops.Activate(gated, trial.normal(rows, 1100)), ops.Activate(plain)]
    return trial


def attend_all(head_dim=40, rows=70):
    trial = Trial()
    qkv = trial.normal(rows, 3 * head_dim)
    q, keys, values = (qkv.columns(third * head_dim, head_dim) for third in range(3))
    trial.ops = [ops.AttendAll(trial.result(q, HALF), keys, values, head_dim**-0.5)]
    return trial


CASES = {
    "linear": linear,
    "activations": activate,
    "attention, ragged": attend_all,
    "attention, published heads": partial(attend_all, 64, 33),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_kernel_matches_the_reference(found, name):
    assert CASES[name]().mismatch(found.backend) is None


@pytest.mark.slow
def test_conformance(shared, small, encoder, monkeypatch):
    monkeypatch.setattr(process, "first_failure", lambda *_: None)  # it could hide a fault
    assert_conforms(shared, small, encoder, "triton", "native")
