"""All ranks sleep and wake together."""

import numpy as np
import pytest
from ranks import Followers
from recordings import generate, tokens

from dsv41_stream import Engine, WakeError

SIZES = {"context_length": 256, "contexts": 2, "wave": 32}
# A follower finds no memory while a file that is named after its rank exists.
PREAMBLE = """
from dsv41_stream.memory import host
def probe(gpu, real=host.probe):
    return host.of_size(0) if os.path.exists(full + os.environ["RANK"]) else real(gpu=gpu)
host.probe = probe
"""


@pytest.mark.slow
def test_three_ranks_sleep_and_wake_and_one_without_memory_stops_none(deep, tmp_path):
    pytest.importorskip("torch")

    def program(engine, pause):
        with engine.context() as context:
            context.feed(tokens(40))
            sampled = generate(context, 4)
            pause()
            sampled += generate(context, 4)
            pause()
            return sampled, context.feed(tokens(3, 1)), engine.stats()

    def pause():
        engine.sleep()
        for rank in (1, 2):
            (full := tmp_path / f"full{rank}").touch()
            with pytest.raises(WakeError, match=f"Rank {rank}: .*needs at least"):
                engine.wake_up()
            full.unlink()

    with Engine.open(deep, **SIZES) as alone:
        expected, logits, stats = program(alone, lambda: None)
    followers = Followers(f"full = {str(tmp_path / 'full')!r}" + PREAMBLE)
    try:
        with followers.engine(3, deep, draft="off", **SIZES) as engine:
            sampled, got, counted = program(engine, pause)
            engine.sleep()
    finally:
        followers.close()
    assert sampled == expected
    assert np.array_equal(got, logits)
    assert counted.prefill_tokens == stats.prefill_tokens
    prefill_routes = [
        s.expert_hits + s.expert_misses - s.decode_expert_hits - s.decode_expert_misses
        for s in (counted, stats)
    ]
    assert prefill_routes[0] == prefill_routes[1]
    assert all("error" not in ending for ending in followers.endings)
