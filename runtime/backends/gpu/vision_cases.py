"""Small inputs for the image encoder's kernels, as `cases.py` has for the others."""

from __future__ import annotations

from collections.abc import Callable

from dsv41_stream.runtime import ops
from dsv41_stream.runtime.views import DType

from .trial import FLOAT, HALF, Trial


def linear(rows: int = 5) -> Trial:
    trial = Trial()
    out = trial.result(trial.normal(rows, 45), HALF)
    weight = trial.matrix(DType.BF16, 45, 588)
    trial.ops = [ops.Linear(out, trial.normal(rows, 588), weight, trial.normal(1, 45))]
    return trial


def activate(rows: int = 2) -> Trial:
    trial = Trial()
    gated = trial.result(trial.given(3 * trial.rng.normal(size=(rows, 1100))), FLOAT)
    plain = trial.result(trial.given(3 * trial.rng.normal(size=(rows, 70))), FLOAT)
    trial.ops = [ops.Activate(gated, trial.normal(rows, 1100)), ops.Activate(plain)]
    return trial


def attend_all(head_dim: int = 40, rows: int = 70) -> Trial:
    trial = Trial()
    qkv = trial.normal(rows, 3 * head_dim)
    q, keys, values = (qkv.columns(third * head_dim, head_dim) for third in range(3))
    trial.ops = [ops.AttendAll(trial.result(q, HALF), keys, values, head_dim**-0.5)]
    return trial


VISION_CASES: dict[str, Callable[[], Trial]] = {
    "image linear": linear,
    "image activations": activate,
    "image attention": attend_all,
}
