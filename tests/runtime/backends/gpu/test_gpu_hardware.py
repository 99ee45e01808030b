"""What only a real GPU can show. With one, the other files here run on it too."""

import json

import numpy as np
import pytest
from tiny_trials import two_norms

from dsv41_stream import Engine
from dsv41_stream.runtime.backends.gpu import selfcheck
from dsv41_stream.tools.synth.published_geometry import workload

pytestmark = pytest.mark.usefixtures("remembered_check")


def test_the_self_check_passes_with_intrinsics(gpu):
    assert selfcheck.check(gpu, workload()).target.intrinsics


def test_graphs_are_captured_and_replayed(found, monkeypatch):
    """It runs on the emulator too, but only a real driver can refuse a capture by itself."""
    monkeypatch.delenv("DSV41_GRAPHS", raising=False)
    trial = two_norms()
    with trial.opened(found.backend) as (backend, _):
        program = backend.compile(trial.ops, decoding=True)
        program()
        program()
        for view, rows in trial.inputs:
            backend.write(view, rows)
        out = trial.ops[0].out
        before = backend.read(out)
        monkeypatch.setattr(backend.device, "launch", lambda launches: pytest.fail("eager"))
        program()
        assert not np.array_equal(backend.read(out), before)


def test_auto_picks_it_and_memory_changes_no_bit(gpu, deep):
    tokens = np.random.default_rng(0).integers(3, 500, 700).tolist()

    def outputs(**options):
        with Engine.open(deep, context_length=1024, **options) as engine:
            assert engine.plan.backend == "triton"
            context = engine.context()
            logits = context.feed(tokens, all_logits=True)
            return logits, list(context.generate(max_tokens=40, temperature=0, ignore_eos=True))

    want = outputs()
    for options in ({"cache_slots": 6}, {"wave": 33}, {"io": "mmap", "cache_slots": 40}):
        logits, text = outputs(**options)
        np.testing.assert_array_equal(logits, want[0])
        assert text == want[1]


@pytest.mark.slow
def test_doctor_times_every_kernel(gpu, cli):
    result = cli("doctor", "--json")
    report = json.loads(result.stdout)
    assert report["gpu"]["intrinsics"]
    assert all(kernel["microseconds"] > 0 for kernel in report["kernels"])
