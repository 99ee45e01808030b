"""A sleep returns all that the engine holds of the device."""

import numpy as np
import pytest
from recordings import generate, tokens

from dsv41_stream import Engine
from dsv41_stream.runtime.backends.gpu.selfcheck import process


@pytest.mark.slow
def test_cycles_of_sleep_leave_nothing_on_the_device_and_change_no_bit(
    small, hip, monkeypatch, unmeasured
):
    def run(pause):
        with engine.context() as context:
            context.feed(tokens(10))
            sampled = []
            for _ in range(2):  # a prefill would round these tokens' caches differently
                sampled += generate(context, 2)
                pause()
            return sampled, context.feed(tokens(1))

    def sleep():
        assert hip.counter("live") > before
        engine.sleep()
        assert hip.counter("live") == before

    monkeypatch.setattr(process, "first_failure", lambda *_: None)
    before = hip.counter("live")
    options = {"backend": "triton", "context_length": 64, "contexts": 1, "wave": 16, "draft": "off"}
    with Engine.open(small, **options) as engine:
        expected = run(lambda: None)
        sleep()
        np.testing.assert_equal(run(sleep), expected)
        assert engine.plan.backend == "triton"
