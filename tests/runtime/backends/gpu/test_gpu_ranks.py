"""Two ranks on the `triton` backend give what one gives."""

import numpy as np
import pytest
from ranks import Followers

from dsv41_stream import Engine
from dsv41_stream.runtime.backends.gpu.selfcheck import process

OPTIONS = {"backend": "triton", "context_length": 2048, "contexts": 2, "wave": 32}
WITHOUT_SELF_CHECK = (
    "from dsv41_stream.runtime.backends.gpu.selfcheck import process\n"
    "process.first_failure = lambda *_: None\n"
)


def logits_of(engine):
    seen = []

    def keep(generated, logits):
        seen.append(logits.copy())
        return logits

    context = engine.context()
    context.feed(range(3, 21))
    list(context.generate(max_tokens=3, temperature=0, ignore_eos=True, logits_processors=[keep]))
    assert engine.plan.backend == "triton"
    return np.array(seen)


@pytest.mark.slow
def test_two_ranks_agree_with_one(small, monkeypatch):
    monkeypatch.setattr(process, "first_failure", lambda *_: None)  # it has its own tests
    with Engine.open(small, **OPTIONS) as engine:
        expected = logits_of(engine)
    followers = Followers(WITHOUT_SELF_CHECK)
    try:
        with followers.engine(2, small, **OPTIONS) as engine:
            assert np.array_equal(logits_of(engine), expected)
    finally:
        followers.close()
    assert "error" not in followers.endings[0]
