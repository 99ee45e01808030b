"""A draft's experts compete with the model's for memory."""

import itertools
import random
from concurrent.futures import Future

import numpy as np
import pytest
from drafting import always_verify
from recordings import counted, generate, replayed, tokens

from dsv41_stream import Engine
from dsv41_stream.expert_store.arena import SlotLayout
from dsv41_stream.expert_store.cache import ExpertCache
from dsv41_stream.expert_store.fetch import ExpertFetch
from dsv41_stream.expert_store.policies import Frequency
from dsv41_stream.speculative.controller import DraftController
from dsv41_stream.tools.synth import write_model

PAGE = 4096


@pytest.mark.parametrize("pages", [(3, 3, 3, 5), (5, 5, 5, 2), (3, 3, 1, 4)], ids=str)
def test_no_two_experts_ever_share_memory(pages):
    layer_bytes = [count * PAGE for count in pages]
    layout = SlotLayout.of(layer_bytes, 32, 2, 80).with_draft(1)
    starts, luck, given = layout.starts(), random.Random(0), set()
    cache = ExpertCache(layout, 32, Frequency(4 * 32, 32), lambda *_: ())
    for step in range(400):
        layer, experts = luck.randrange(4), sorted(luck.sample(range(32), 6))
        for _ in ExpertFetch(cache, layer, experts, [1] * 6, 1, True):
            pass
        if step % 40 in (10, 30):
            cache.lend(9 * PAGE) if step % 40 == 10 else cache.reclaim()
        if step % 7 == 0:
            cache.share(luck.randrange(-3, 25))
            given.add(cache.given)
        cache.check_invariants()
        spans = [(0, cache.lent * layout.sizes[0])]
        for layer, size in enumerate(layer_bytes):
            slots = [cache.slot_of(layer, each) for each in cache.resident(layer, range(32))]
            spans += [(starts[slot], starts[slot] + size) for slot in slots]
        spans = [*sorted(spans), (layout.bytes, 0)]
        assert all(one[1] <= other[0] for one, other in itertools.pairwise(spans))
    assert {0, layout.givable} < given


def test_a_slot_that_is_leased_or_being_read_is_not_given():
    layout = SlotLayout.of([PAGE, PAGE, PAGE, 2 * PAGE], 32, 2, 64).with_draft(1)
    read = Future()
    cache = ExpertCache(layout, 32, Frequency(4 * 32, 32), lambda *_: [read])
    lease = cache.lease(3, [0])
    for end_a_use in (lease.release, lambda: read.set_result(None)):
        cache.share(layout.givable)
        assert cache.given == 0
        end_a_use()
    cache.share(layout.givable)
    assert cache.given == layout.givable > 0


def test_an_idle_draft_gives_its_slots_and_a_busy_one_takes_them_back(small, tmp_path, monkeypatch):
    draft = write_model(tmp_path / "draft.gguf", "small", draft=True)
    options = {"context_length": 256, "cache_slots": 75, "threads": 1}
    with Engine.open(small, draft="off", **options) as engine, engine.context() as context:
        context.feed(tokens(9))
        want = generate(context, 40) + generate(context, 12), context.feed([1])

    path = tmp_path / "run.jsonl"
    with Engine.open(small, draft=draft, telemetry=path, **options) as engine:
        cache, context = engine._core.loaded.store.experts, engine.context()
        context.feed(tokens(9))
        monkeypatch.setattr(DraftController, "should_draft", lambda self: False)
        text = generate(context, 40)
        assert cache.given == cache.layout.givable > 0
        in_memory = sum(len(cache.resident(layer, range(24))) for layer in range(4))
        assert in_memory > cache.layout.counts[0] + cache.given  # the model's experts are smaller

        always_verify(monkeypatch)
        text += generate(context, 12)
        assert cache.given < cache.layout.givable / 2
        assert text == want[0]
        np.testing.assert_array_equal(context.feed([1]), want[1])
        cache.check_invariants()
    assert replayed(path) == counted(engine)
