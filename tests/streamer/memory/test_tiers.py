"""What more memory buys."""

import copy
import itertools
import random
from contextlib import closing

import pytest
from narrow_granite import write_narrow_granite

from dsv41_stream.config import EngineConfig
from dsv41_stream.expert_store.arena import ExpertFiles
from dsv41_stream.memory import host
from dsv41_stream.memory.plan import make_plan
from dsv41_stream.memory.tiers import Ladder, with_page_tables
from dsv41_stream.runtime.backends import choose_backend
from dsv41_stream.runtime.models.registry import open_model

CPU = choose_backend("cpu", 16)
OPTIONS = [
    {},
    {"serving": True},
    {"wave": 16384},
    {"context_length": 4096, "kv": "f32"},
    {"contexts": 3, "wave": 100},
]


@pytest.fixture(params=["published", "uneven", "small", "deep", "granite"])
def model(request, tmp_path):
    if request.param == "published":
        yield request.getfixturevalue("published")
    elif request.param == "uneven":  # five sizes of expert, and some layers with few of them
        uneven = copy.copy(request.getfixturevalue("published"))
        counts = [384 if number % 7 else 96 for number in range(40)]
        layers = []
        for number, tensors in enumerate(uneven.experts.layers):
            size = counts[number] * (3 + number % 5) << 19
            layers.append([tensor.part(0, min(size, tensor.size)) for tensor in tensors])
        uneven.experts = ExpertFiles(layers, 384, 6, counts)
        yield uneven
    else:
        if request.param == "granite":
            path = write_narrow_granite(tmp_path / "granite.gguf", num_local_experts=64)
        else:
            path = request.getfixturevalue(request.param)
        with closing(open_model(path)) as opened:
            yield opened


def test_more_memory_never_holds_fewer_experts(model):
    rng = random.Random(0)
    for options in OPTIONS:
        ladder = Ladder(model, EngineConfig(**options), CPU)
        steps = [tier.least_budget for tier in ladder.tiers]
        budgets = {*steps, *(step - 1 for step in steps), 1 << 40}
        for low, high in itertools.pairwise(steps):
            budgets.update(rng.randint(low, high) for _ in range(3))
        slots = []
        for budget in sorted(budgets)[1:]:
            tier, layout = ladder.choose(budget)
            assert with_page_tables(ladder.parts.of(tier.shape).total() + layout.bytes) <= budget
            if tier.shape.borrowed:
                workspace = ladder.parts.networks(tier.shape).prefill.work.size
                assert workspace <= layout.lendable_bytes(model.experts.per_token)
                assert layout.slots < model.experts.count
            slots.append(layout.slots)
        assert slots == sorted(slots)
        assert (slots[0], slots[-1]) == (model.experts.per_token, model.experts.count)


@pytest.mark.slow
def test_the_demo_holds_no_fewer_experts_in_1500m_than_in_1400m(demo):
    with closing(open_model(demo)) as model:
        configs = [EngineConfig(mem_budget=f"{size}M") for size in range(500, 2200, 100)]
        slots = [make_plan(model, config, CPU, host.of_size(1 << 40)).slots for config in configs]
    assert slots == sorted(slots)
    assert slots[0] < slots[-1] == 768


def test_a_server_gets_eight_contexts_only_where_they_are_cheap(published):
    def plan(budget, serving):
        config = EngineConfig(mem_budget=budget, serving=serving)
        return make_plan(published, config, CPU, host.of_size(1 << 40))

    assert (plan("96G", serving=True).contexts, plan("96G", serving=False).contexts) == (8, 4)
    assert plan("96G", serving=True).context_length == 131072
    assert plan("12G", serving=True).contexts == 4
