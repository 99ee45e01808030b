"""A wave in memory that it borrows from the slots, with read-ahead."""

from contextlib import closing

import numpy as np
import pytest
from borrowing import fill_borrowed_with_nan, open_borrowing
from recordings import generate, tokens

from dsv41_stream import Engine
from dsv41_stream.runtime.backends.gpu.selfcheck import process
from dsv41_stream.runtime.backends.gpu.workload import Workload, _cut
from dsv41_stream.runtime.models.base import Sizes
from dsv41_stream.runtime.models.registry import open_model


@pytest.mark.slow
def test_borrowed_memory_full_of_nan_changes_no_bit(small, monkeypatch, unmeasured):
    def run(engine):
        context = engine.context()
        return context.feed(tokens(19)), generate(context, 2)

    monkeypatch.setattr(process, "first_failure", lambda *_: None)
    options = {"backend": "triton", "context_length": 2048, "contexts": 1, "wave": 32}
    with Engine.open(small, **options | {"wave": 16}) as engine:
        want = run(engine)
    fill_borrowed_with_nan(monkeypatch)
    with open_borrowing(small, **options) as engine:
        np.testing.assert_equal(run(engine), want)


@pytest.mark.parametrize("model", ["small", "narrow_granite"])
def test_a_borrowed_wave_runs_only_binaries_that_the_check_has_seen(request, found, model):
    with closing(open_model(request.getfixturevalue(model))) as opened:
        networks = opened.networks(Sizes("native", 2048, 512, borrowed=True))
        checked = Workload.of(networks)
        network = networks.prefill.for_wave(40)
        programs = _cut(network.forward(network.whole_wave(40)), decoding=False)
        run = checked._replace(programs=programs)
        assert set(run.variants(found.target)) <= set(checked.variants(found.target))
