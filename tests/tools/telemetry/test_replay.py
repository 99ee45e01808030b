"""A replay gives what the engine did, or would have done."""

import contextlib
import errno
import functools
import itertools
import os
import random

import pytest
from drafting import always_verify
from recordings import OPTIONS, SAMPLES, converse, counted, generate, records, replayed, tokens

from dsv41_stream import BudgetError, Cancelled, Engine, ReadError
from dsv41_stream.config import EngineConfig
from dsv41_stream.expert_store import readers
from dsv41_stream.memory import host
from dsv41_stream.memory.plan import make_plan
from dsv41_stream.runtime.backends import choose_backend
from dsv41_stream.runtime.models.registry import open_model
from dsv41_stream.tools.synth import write_model
from dsv41_stream.tools.telemetry.reading import read
from dsv41_stream.tools.telemetry.replay import budget_for, layout_within

each_policy = pytest.mark.parametrize("policy", ["lru", "frequency"])
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
each_cache = pytest.mark.parametrize(
    "policy, slots", [("lru", 40), ("frequency", 40), slow("lru", 7), slow("frequency", 7)]
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


@pytest.mark.parametrize("model", [slow("small"), "narrow_granite"])
def test_one_recording_foretells_runs_at_other_settings(request, model, path):
    model, found = request.getfixturevalue(model), set()
    with Engine.open(model, telemetry=path, wave=16, **OPTIONS) as engine:
        assert engine.preload()
        converse(engine)
    assert replayed(path) == counted(engine) and engine.stats().expert_misses == 0
    least, every = read(path).per_token, engine.plan.slots
    for slots, policy in itertools.product((least, every // 2, every - 1), ("lru", "frequency")):
        with Engine.open(model, cache_slots=slots, policy=policy, wave=16, **OPTIONS) as engine:
            converse(engine)
        assert replayed(path, slots, policy) == counted(engine)
        assert replayed(path, slots, "belady")[1] <= engine.stats().expert_misses
        found.add(counted(engine))
    assert len(found) >= 4


def test_a_drafts_layers_and_its_verification_replay_exactly(small, tmp_path, path, monkeypatch):
    draft = write_model(tmp_path / "draft.gguf", "small", draft=True)
    with Engine.open(small, draft=draft, cache_slots=30, telemetry=path, **OPTIONS) as engine:
        always_verify(monkeypatch)
        converse(engine)
    several = {route["phase"] for route in records(path, "route") if route["batch"] > 1}
    assert several == {"prefill", "decode", "draft"}
    assert replayed(path) == counted(engine)
    assert read(path).decode["tokens"] == engine.stats().decode_tokens


@pytest.mark.parametrize(
    ("name", "version"), [("v1", 1), ("v1-frequency", 1), ("v2", 2), ("v3", 3)]
)
def test_a_stored_recording_replays_to_its_own_counts(name, version):
    sample = SAMPLES / f"telemetry-{name}.jsonl.zst"
    routes = records(sample, "route")
    misses = sum(len(route["missed"]) for route in routes)
    assert records(sample)[0]["version"] == version
    assert replayed(sample) == (sum(len(route["experts"]) for route in routes) - misses, misses)


def test_the_sample_of_version_2_has_batches_borrowing_and_read_ahead():
    sample = SAMPLES / "telemetry-v2.jsonl.zst"
    assert {"lend", "reclaim", "foretell"} <= {record["type"] for record in records(sample)}
    assert max(len(step["segments"]) for step in records(sample, "step")) == 3
    assert read(sample).decode_segments > 2 * read(sample).decode_steps


def stumble(engine, seed, cancel=None):
    rng, failures = random.Random(seed), 0
    with engine.context() as context:
        for turn in range(30):
            try:
                context.rewind(min(len(context.tokens), 10))
                context.feed(tokens(rng.choice([1, 4, 20]), turn), cancel=cancel)
                list(context.generate(max_tokens=3, seed=0, cancel=cancel))
            except (Cancelled, ReadError):
                failures += 1
    assert 0 < failures < 30


@each_cache
def test_cancelled_steps_replay_exactly(small, path, policy, slots):
    rng = random.Random(slots)
    with Engine.open(small, cache_slots=slots, policy=policy, telemetry=path, **OPTIONS) as engine:
        stumble(engine, slots, lambda: rng.random() < 0.015)
    assert any(abort["served"] for abort in records(path, "abort"))
    assert replayed(path) == counted(engine)


@each_cache
def test_failed_reads_replay_exactly(small, path, policy, slots, monkeypatch):
    calls, read_one = itertools.count(1), readers.FileReader.read

    def flaky(*args):
        if next(calls) % 601 == 0:
            raise ReadError(os.strerror(errno.EIO))
        read_one(*args)

    with Engine.open(small, cache_slots=slots, policy=policy, telemetry=path, **OPTIONS) as engine:
        monkeypatch.setattr(readers.FileReader, "in_c", False)
        monkeypatch.setattr(readers.FileReader, "read", flaky)
        stumble(engine, slots)
    assert records(path, "drop") and records(path, "abort")
    assert replayed(path) == counted(engine)


@pytest.mark.slow
def test_a_budget_gives_the_slots_that_the_planner_would(deep, path):
    with Engine.open(deep, backend="cpu", threads=1, cache_slots=9, telemetry=path) as engine:
        context = engine.context()
        context.feed([5])
        generate(context, 2)
    recording, offer, found = read(path), choose_backend("cpu", 1), set()
    least = recording.budgets[0][0]
    with contextlib.closing(open_model(deep)) as model:

        def slots_at(budget):
            options = EngineConfig(mem_budget=budget, telemetry=path)
            return make_plan(model, options, offer, host.of_size(1 << 40)).slots

        for budget in range(least, least + (140 << 20), 7 << 20):
            layout = layout_within(recording, budget)
            assert layout.slots == slots_at(budget)
            assert budget_for(recording, layout) <= budget
            found.add(layout.slots)
        for refuse in (slots_at, lambda budget: layout_within(recording, budget)):
            with pytest.raises(BudgetError, match=f"--mem-budget {least >> 20}M"):
                refuse(least - (1 << 20))
    assert len(found) > 5
