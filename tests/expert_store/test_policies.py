"""Each policy against a plain statement of it, and what the cache keeps through a prompt."""

import itertools
import random
import subprocess
import sys
from array import array

import numpy as np
import pytest
from paths import ROOT

from dsv41_stream.expert_store.arena import SlotLayout
from dsv41_stream.expert_store.cache import ExpertCache
from dsv41_stream.expert_store.fetch import SWEEP_DEPTH, SWEEP_GROUP, ExpertFetch
from dsv41_stream.expert_store.policies import POLICIES, Average, Frequency


def cache_of(policy, layers, per_layer, slots):
    layout = SlotLayout.of([4096] * layers, per_layer, 1, slots)
    return ExpertCache(layout, per_layer, POLICIES[policy](layers * per_layer, per_layer), no_read)


def no_read(layer, expert, slot):
    return ()


def visit(cache, layer, experts, count=1, batch=1):
    made = ExpertFetch(cache, layer, experts, [count] * len(experts), batch, decoding=batch == 1)
    assert sorted(expert for lease in made for expert in lease.experts) == experts
    return made.missed


def skewed(tokens, layers, per_layer, per_token):
    rng, weights = np.random.default_rng(0), 1 / np.arange(1, per_layer + 1)
    for _, layer in itertools.product(range(tokens), range(layers)):
        chosen = rng.choice(per_layer, per_token, replace=False, p=weights / weights.sum())
        yield layer, sorted(chosen.tolist())


def test_lru_evicts_the_least_recently_used():
    cache, held = cache_of("lru", 3, 16, 20), []
    for layer, experts in skewed(200, 3, 16, 4):
        wanted = [(layer, expert) for expert in experts]
        assert visit(cache, layer, experts) == [e for e in experts if (layer, e) not in held]
        held = ([pair for pair in held if pair not in wanted] + wanted)[-20:]


def test_frequency_evicts_the_longest_expected_wait():
    layers, per_layer, rng = 3, 16, np.random.default_rng(1)
    policy, averages = Frequency(layers * per_layer, per_layer), np.zeros((layers, 4, per_layer))
    half_lives, shares, _ = np.array(policy.AVERAGES).T
    keep = 0.5 ** (1 / half_lives[:, None])
    for layer, experts in skewed(3 * policy.PERIOD, layers, per_layer, 4):
        policy.use(layer * per_layer, experts)
        averages[layer] *= keep
        averages[layer][:, experts] += 1 - keep
        chance = (shares @ np.sqrt(averages)) ** 2
        ahead = [[(other - layer) % layers or layers] for other in range(layers)]
        waits = (1 / (chance + 1e-12) + np.divide(ahead, layers)).reshape(-1)
        allowed = rng.choice(len(waits), 5, replace=False)
        barred = np.where(np.isin(range(len(waits)), allowed), 0, np.inf)
        policy.changed[:] = [True] * layers
        victim = policy.victim(barred, array("q", [0] * layers), layer)
        assert victim in allowed and waits[victim] == pytest.approx(waits[allowed].max())


def test_looking_only_at_changed_layers_picks_the_victims_of_a_full_scan():
    class Thorough(Frequency):
        def victim(self, *arguments):
            self.changed[:] = [True] * 5
            return super().victim(*arguments)

    layout, rng = SlotLayout.of([4096, 8192, 4096, 4096, 8192], 16, 4, 30), random.Random(0)
    caches = [ExpertCache(layout, 16, kind(80, 16), no_read) for kind in (Frequency, Thorough)]
    for layer in rng.choices(range(5), k=2000):
        experts, batch = sorted(rng.sample(range(16), 4)), rng.choice([1, 1, 50])
        quick, thorough = (visit(cache, layer, experts, batch=batch) for cache in caches)
        assert quick == thorough
    assert caches[0].evictions > 1000


def test_only_frequency_hits_in_a_cache_smaller_than_one_token():
    def hits(policy):
        cache = cache_of(policy, 8, 16, 16)
        return sum(4 - len(visit(cache, *request)) for request in skewed(100, 8, 16, 4))

    assert hits("lru") == 0 and hits("frequency") > 800


@pytest.mark.parametrize(("policy", "waves"), [("lru", 50), ("frequency", 1)])
def test_a_long_prompt_leaves_the_hot_set(policy, waves):
    cache, hot = cache_of(policy, 4, 64, 32 + SWEEP_GROUP * SWEEP_DEPTH), list(range(20, 28))
    for _, layer in itertools.product(range(100), range(4)):
        visit(cache, layer, hot)
    for _, layer in itertools.product(range(waves), range(4)):
        visit(cache, layer, [e for e in range(64) if e not in hot], count=2340, batch=16384)
    assert [visit(cache, layer, hot) for layer in range(4)] == [[]] * 4


@pytest.mark.parametrize("decoding", [True, False])
def test_sixteen_rows_count_as_uses_only_while_decoding(decoding):
    cache = cache_of("lru", 1, 8, 8)
    list(ExpertFetch(cache, 0, [2, 5], [16, 16], 16, decoding))
    assert np.flatnonzero(cache.policy.heat()).tolist() == ([2, 5] if decoding else [])


def test_frequency_keeps_what_a_prompt_used_most():
    cache = cache_of("frequency", 2, 64, 8 + SWEEP_GROUP * SWEEP_DEPTH)
    for layer in range(2):
        counts = [90 if expert % 16 == 3 else 2 for expert in range(64)]
        list(ExpertFetch(cache, layer, list(range(64)), counts, 100, decoding=False))
    assert [visit(cache, layer, [3, 19, 35, 51]) for layer in range(2)] == [[], []]


def test_a_prompt_counts_as_fewer_tokens_would_if_they_were_decoded(monkeypatch):
    monkeypatch.setattr(Frequency, "AVERAGES", [Average(256, 0.5, 0.25), Average(1024, 0.5, 0.25)])
    decoded = Frequency(8, 8)
    prompted = Frequency(8, 8)
    for policy in (decoded, prompted):
        for _ in range(300):
            policy.use(0, [0, 1])
    for token in range(100):
        decoded.use(0, [1, 2] if token % 4 else [1, 3])
    prompted.use_in_prompt(0, [1, 2, 3], [400, 300, 100], 400)
    assert prompted.heat() == pytest.approx(decoded.heat(), rel=0.01)


def test_the_answer_finds_its_prompts_experts_in_a_cache_that_was_full_of_others():
    cache = cache_of("frequency", 1, 64, 8 + SWEEP_GROUP * SWEEP_DEPTH)
    for token in range(100):
        visit(cache, 0, [40 + token % 5 * 4 + i for i in range(4)])
    counts = [400 if expert < 4 else 10 for expert in range(40)]
    list(ExpertFetch(cache, 0, list(range(40)), counts, 490, decoding=False))
    assert visit(cache, 0, [0, 1, 2, 3]) == []


@pytest.mark.parametrize("policy", POLICIES)
def test_an_expert_only_takes_a_slot_of_its_own_size(policy):
    layout, rng = SlotLayout.of([4096, 8192, 4096], [16, 6, 16], 4, 17), random.Random(0)

    def fill(layer, expert, slot):
        assert (slot >= layout.counts[0]) == (layer == 1)
        return ()

    cache = ExpertCache(layout, 16, POLICIES[policy](48, 16), fill)
    for layer in rng.choices(range(3), k=300):
        experts = sorted(rng.sample(range(6 if layer == 1 else 16), 4))
        visit(cache, layer, experts, batch=rng.choice([1, 50]))
        cache.check_invariants()
    assert cache.evictions > 100 and cache.pinned == 0


@pytest.mark.slow
def test_the_default_closes_40_percent_of_the_gap_on_traces_it_was_not_tuned_on(demo, tmp_path):
    script = ROOT / "benchmarks" / "policies.py"
    table = subprocess.check_output([sys.executable, script, tmp_path, "--model", demo], text=True)
    halves = [line.split("|")[-2] for line in table.splitlines() if "| 384 |" in line]
    assert len(halves) == 4 and all(int(gap.strip(" %")) >= 40 for gap in halves), table
