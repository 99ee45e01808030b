"""The next layer's experts are read while this one computes."""

import errno
import os

import numpy as np
import pytest
from narrow_granite import write_narrow_granite
from recordings import OPTIONS, counted, generate, records, replayed, tokens

from dsv41_stream import Engine, ReadError
from dsv41_stream.expert_store import prefetch
from dsv41_stream.expert_store.arena import SlotLayout
from dsv41_stream.expert_store.cache import ExpertCache
from dsv41_stream.expert_store.fetch import ExpertFetch
from dsv41_stream.expert_store.policies import Lru
from dsv41_stream.expert_store.prefetch import Prefetcher
from dsv41_stream.expert_store.readers import FileReader
from dsv41_stream.runtime.backends.base import HostBackend
from dsv41_stream.runtime.models import base as network


@pytest.fixture(scope="module")
def granite(models):
    return write_narrow_granite(models / "read ahead.gguf", num_local_experts=64)


@pytest.mark.parametrize("model", ["small", "granite"])
def test_a_layer_is_read_before_the_one_above_it_has_run(request, monkeypatch, model):
    path = request.getfixturevalue(model)
    with monkeypatch.context() as without:
        without.setattr(network, "MIN_PREFETCH_ROWS", 1000)
        with Engine.open(path, **OPTIONS) as engine:
            want = engine.context().feed(tokens(30), all_logits=True)

    events = []
    fill = HostBackend.fill
    run_experts = HostBackend.run_experts

    def spied_fill(backend, layer, expert, slot):
        events.append(("read", layer))
        return fill(backend, layer, expert, slot)

    def spied_run(backend, program, slot_of, lease):
        events.append(("run", lease.layer))
        run_experts(backend, program, slot_of, lease)

    monkeypatch.setattr(HostBackend, "fill", spied_fill)
    monkeypatch.setattr(HostBackend, "run_experts", spied_run)
    seen = []
    with Engine.open(path, on_record=seen.append, **OPTIONS) as engine:
        context = engine.context()
        np.testing.assert_array_equal(context.feed(tokens(30), all_logits=True), want)
        predicted = [record for record in seen if record["type"] == "foretell"]
        generate(context, 3)
    assert [record for record in seen if record["type"] == "foretell"] == predicted
    for layer in (1, 2):
        assert events.index(("read", layer)) < events.index(("run", layer - 1))


def test_the_next_router_predicts_better_than_chance(granite, tmp_path):
    path = tmp_path / "run.jsonl"
    with Engine.open(granite, telemetry=path, **OPTIONS) as engine:
        engine.context().feed(tokens(17), all_logits=True)
    predicted = records(path, "foretell")
    assert [record["layer"] for record in predicted] == [0, 1, 2]
    for record in predicted:
        routes = [route for route in records(path, "route") if route["layer"] == record["layer"]]
        used = {expert for route in routes for expert in route["experts"]}
        right = len(used.intersection(record["experts"])) / len(record["experts"])
        assert right > 1.4 * len(used) / 64


def test_one_recording_predicts_prefetch_in_other_caches(granite, tmp_path):
    def run(**options):
        with Engine.open(granite, **OPTIONS, **options) as engine:
            context = engine.context()
            for seed in range(3):
                context.feed(tokens(30, seed))
                generate(context, 4)
        return counted(engine)

    path = tmp_path / "run.jsonl"
    assert run(telemetry=path) == replayed(path)
    for slots in (20, 40, 150):
        assert run(cache_slots=slots) == replayed(path, slots)


def test_a_long_wave_looks_further_ahead_as_it_goes(tmp_path, monkeypatch):
    model = write_narrow_granite(tmp_path / "tall.gguf", num_hidden_layers=12, num_local_experts=16)
    with Engine.open(model, **OPTIONS) as engine:
        want = engine.context().feed(tokens(20))
    monkeypatch.setattr(prefetch, "LONG_WAVE", 20)
    monkeypatch.setattr(prefetch, "MANY_ROWS", 20)
    path = tmp_path / "run.jsonl"
    with Engine.open(model, cache_slots=80, telemetry=path, **OPTIONS) as engine:
        np.testing.assert_array_equal(engine.context().feed(tokens(20)), want)
    leads = []
    running = 0
    for record in records(path):
        if record["type"] == "route":
            running = record["layer"] + 1
        elif record["type"] == "foretell":
            leads.append(record["layer"] - running)
    assert leads == [0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5]  # the last layer routes only one row
    assert replayed(path) == counted(engine)


def test_a_failed_prefetch_fails_one_prompt(granite, tmp_path, monkeypatch):
    with Engine.open(granite, **OPTIONS) as engine:
        want = engine.context().feed(tokens(40))
    path = tmp_path / "run.jsonl"
    read = FileReader.read
    with Engine.open(granite, cache_slots=150, telemetry=path, **OPTIONS) as engine:
        damaged = engine._core.loaded.model.experts.layers[1][0]

        def flaky(reader, extent, room):
            if 0 <= extent.offset - damaged.offset < damaged.size:
                raise ReadError(os.strerror(errno.EIO))
            read(reader, extent, room)

        context = engine.context()
        with monkeypatch.context() as faulty, pytest.raises(ReadError):
            faulty.setattr(FileReader, "in_c", False)
            faulty.setattr(FileReader, "read", flaky)
            context.feed(tokens(40))
        np.testing.assert_array_equal(context.feed(tokens(40)), want)
    assert replayed(path) == counted(engine)


def test_the_window_leaves_half_the_slots_and_wrong_guesses_keep_none():
    layout = SlotLayout.of([4096] * 2, 64, 4, 40)
    cache = ExpertCache(layout, 64, Lru(128, 64), lambda layer, expert, slot: ())
    ahead = Prefetcher(cache)
    ahead.predict(0, range(63, 0, -1))
    assert cache.resident(0, range(64)) == list(range(44, 64))
    ahead.predict(1, range(64))
    needed = list(range(0, 64, 2))
    fetch = ExpertFetch(cache, 0, needed, [1] * len(needed), 32, False, ahead)
    served = []
    for lease in fetch:
        assert cache.pinned <= 20
        served += lease.experts
    assert served[:10] == list(range(62, 42, -2))
    assert sorted(served) == sorted(fetch.missed) == needed
    assert not cache.resident(0, range(1, 64, 2))
    assert cache.resident(1, range(64)) == list(range(20))
    ahead.close()
    assert cache.pinned == 0
    cache.check_invariants()
