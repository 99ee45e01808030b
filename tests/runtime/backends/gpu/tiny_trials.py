"""Trials for tests of the host's side, which should compile as little as they can."""

import os

import numpy as np

from dsv41_stream.runtime.backends.gpu.selfcheck.trial import EXPERTS, FLOAT, HALF, Trial
from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.graph.views import DType


class Fatal(float):
    """A kernel's constant that ends the process which compiles it."""

    def __repr__(self):
        os.abort()


def experts(decoding=True, width=16):
    trial = Trial(decoding=decoding)
    out = trial.result(trial.normal(6, width), 2 * HALF)
    chosen = trial.given(np.sort(np.arange(6).reshape(2, 3) % EXPERTS))
    slot_of = trial.result(trial.given(np.zeros((1, EXPERTS), int)), np.inf)
    weights = trial.experts((DType.F32,) * 3, width, width)
    trial.ops = [ops.RoutedFfn(out, trial.normal(2, width), chosen, slot_of, *weights, 2.0)]
    return trial


def two_norms():
    trial = Trial(decoding=True)
    for _ in range(2):
        out = trial.result(trial.normal(2, 16), FLOAT)
        trial.ops.append(ops.Norm(out, trial.normal(2, 16), trial.normal(1, 16), 1e-6))
    return trial
