"""Both forms of the selection kernel, on rows that take each of their paths."""

import numpy as np
import pytest

from dsv41_stream.runtime.backends.gpu.launch import compile_for
from dsv41_stream.runtime.backends.gpu.selfcheck.trial import Trial
from dsv41_stream.runtime.backends.gpu.workload import ProgramOps, Workload
from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.graph.views import NOTHING, Space

COUNT = 20_000


def awkward_rows(wanted):
    trial = Trial(position=COUNT - 9)
    scores = trial.rng.normal(size=(6, COUNT))
    scores[1, ::1024] += 9  # more of the best in one column than its registers hold
    scores[2] = trial.rng.choice([0.0, -0.0], COUNT)
    scores[3] = np.arange(COUNT)
    scores[4] = trial.rng.choice([-np.inf, np.inf], COUNT, p=[0.999, 0.001])
    scores[5] = -1 - trial.rng.integers(0, 300, COUNT) * 2.0**-23  # decided by the last bits
    groups, blocks = (trial.given(np.zeros((6, wanted), int)) for _ in range(2))
    trial.ops = [
        ops.TopGroups(groups, trial.given(scores), NOTHING, 0, 1, 2),
        ops.TopBlocks(blocks, trial.result(trial.given(scores), np.inf), 0, 1, 2),
    ]
    return trial


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["top_k", "simple_top_k"])
def test_it_selects_what_the_reference_does(found, kernel):
    trial = awkward_rows(512)
    load = Workload([ProgramOps(trial.ops, False)], trial.layouts[Space.WORK].size, 0, COUNT, 16)
    variants = load.variants(found.target)
    avoided = frozenset(variant.key for variant in variants if kernel == "simple_top_k")
    target = found.target._replace(avoided=avoided)
    for variant in variants:
        compiled = compile_for(target, variant)
        assert compiled.name == kernel
        assert "tt.histogram" not in compiled.asm["ttir"]  # Triton 3.8 misjudges its range on AMD
    assert trial.mismatch(found._replace(target=target).backend) is None
