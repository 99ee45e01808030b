"""The plan, on this machine and on others."""

import json
import re
from functools import partial

import numpy as np
import pytest
from hosts import GIB, HOSTS, linux, write_tree
from hypothesis import given, settings
from hypothesis import strategies as st

from dsv41_stream import BudgetError, Engine, InputError, StreamError
from dsv41_stream.config import EngineConfig
from dsv41_stream.memory import host
from dsv41_stream.memory.plan import make_plan
from dsv41_stream.runtime.backends import choose_backend
from dsv41_stream.tools.cli import main
from dsv41_stream.tools.synth.published_geometry import published_model

CPU = choose_backend("cpu", 16)
LARGE_HOST = host.of_size(512 * GIB)


@pytest.mark.parametrize(
    ("machine", "gpu", "gibibytes", "cause", "remedy"),
    [
        ("stock GTT", True, 62, "GTT limit", "ttm.pages_limit=31195136"),
        ("stock GTT", False, 96, None, None),
        ("raised GTT", True, 96, None, None),
        ("carve-out", True, 27 - 31 / 24, "available memory", "BIOS sets 96.0 GiB aside"),
        ("CMA", True, 121 - 32 - 125 / 24, "available memory", "cma="),
        ("container", False, 31, "cgroup limit", "32.0 GiB in /sys/fs/cgroup/memory.max"),
        ("limited ancestor", False, 45, "cgroup limit", "user.slice/memory.high"),
        ("v1 container", False, 15, "cgroup limit", "16.0 GiB"),
        ("discrete GPU", True, 23.75, "GPU memory", "use the GPU"),
        ("discrete GPU", False, 58 - 62 / 24, "available memory", "Close other programs"),
    ],
)
def test_96g_is_fitted_to_the_host(published, tmp_path, machine, gpu, gibibytes, cause, remedy):
    probed = host.probe(write_tree(tmp_path, HOSTS[machine]), gpu=gpu)
    plan = make_plan(published, EngineConfig(mem_budget="96G"), CPU, probed)
    assert plan.budget_bytes == pytest.approx(gibibytes * GIB, abs=1)
    assert 0 <= plan.budget_bytes - plan.total_bytes < 12 << 20  # less than a slot
    notes = [note for note in plan.notes if note not in published.notices]
    assert len(notes) == bool(cause)
    assert all(cause in note and remedy in note for note in notes)


def test_plan_shows_what_binds(published, tmp_path, monkeypatch, capsys):
    probed = host.probe(write_tree(tmp_path, HOSTS["stock GTT"]), gpu=True)
    monkeypatch.setattr(host, "probe", lambda gpu: probed)
    assert main(["plan", str(published.files.path), "--backend", "cpu"]) == 0
    out, err = capsys.readouterr()
    assert re.search(r"GTT limit +62.0 GiB +binds. Add `ttm.pages_limit", out)
    assert "Fitted to 62.0 GiB" in err


def test_percentages_and_the_default_are_of_a_containers_share(published, tmp_path):
    probed = host.probe(write_tree(tmp_path, HOSTS["container"]), gpu=False)
    for budget, size in [("50%", 16 * GIB), (None, 24 * GIB)]:
        assert (
            make_plan(published, EngineConfig(mem_budget=budget), CPU, probed).budget_bytes == size
        )


def test_a_discrete_gpu_is_filled_from_a_smaller_host(published):
    spec = CPU._replace(device_bytes=78 * GIB)
    plan = make_plan(published, EngineConfig(), spec, host.of_size(16 * GIB))
    on_host = sum(plan.parts[name] for name in ("process", "rows", "checkpoints", "page cache"))
    assert 77 * GIB < plan.total_bytes - on_host <= 78 * GIB
    assert (
        make_plan(published, EngineConfig(mem_budget="20G"), spec, LARGE_HOST).total_bytes
        <= 20 * GIB
    )
    with pytest.raises(InputError, match="GPU memory"):
        make_plan(published, EngineConfig(), spec._replace(device_bytes=8 * GIB), LARGE_HOST)


@pytest.mark.parametrize(("backend", "least"), [("cpu", 9269), ("triton", 9000)])
def test_96g_of_128g_leaves_enough_slots(published, capsys, backend, least):
    flags = f"--mem-budget 96G --host-memory 128G --context-length 32K --json --backend {backend}"
    assert main(["plan", str(published.files.path), *flags.split()]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["budget_bytes"], plan["binding"]) == (96 * GIB, "requested budget")
    assert (plan["backend"], plan["slot_memory"]) == (backend, "host")
    assert plan["slots"] >= least
    assert plan["wave"] == 16384
    # The parts against the published sizes: 9,953,280 bytes an expert, 8.74 GB dense.
    assert plan["parts"]["slots"] / plan["slots"] == pytest.approx(9_953_280, rel=0.002)
    assert plan["parts"]["dense weights"] == pytest.approx(8.74e9, rel=0.002)
    assert 96 * GIB - 10e6 < plan["total_bytes"] <= 96 * GIB


def test_a_discrete_gpu_cannot_keep_the_slots_on_the_host(published):
    spec = CPU._replace(device_bytes=78 * GIB)
    assert make_plan(published, EngineConfig(), spec, LARGE_HOST).slot_memory == "device"
    with pytest.raises(InputError, match="slot_memory"):
        make_plan(published, EngineConfig(slot_memory="host"), spec, LARGE_HOST)


@settings(max_examples=25)
@given(
    budget=st.integers(6 * GIB, 30 * GIB) | st.integers(30 * GIB, 400 * GIB),
    context_length=st.none() | st.integers(1, 1 << 20),
    contexts=st.none() | st.integers(1, 16),
    cache_slots=st.none() | st.integers(6, 20000),
    wave=st.none() | st.integers(1, 8192),
    kv=st.sampled_from(["native", "q8_0", "f16", "f32"]),
)
def test_a_plan_fits_or_names_the_least_budget_that_does(published, budget, **options):
    def plan_for(size):
        return make_plan(published, EngineConfig(mem_budget=size, **options), CPU, LARGE_HOST)

    try:
        plan = plan_for(budget)
    except InputError as error:
        budget = int(re.search(r"--mem-budget (\d+)M", str(error))[1]) << 20
        plan = plan_for(budget)
        with pytest.raises(InputError):
            plan_for(budget - (1 << 20))
    assert plan.total_bytes <= plan.budget_bytes == budget
    assert 6 <= plan.slots <= 15360
    for name in ("context_length", "contexts"):
        assert options[name] in (None, getattr(plan, name))


@pytest.mark.parametrize(
    ("profile", "budget", "dense", "state"),
    [("v4-flash", "12G", 7.73e9, 3509), ("v4-pro", "96G", 27.55e9, 5024)],
)
def test_v4_plans_and_names_its_least_budget(profile, budget, dense, state):
    """The sizes are the published ones. Rows of 583 bytes are padded to 584."""
    with published_model(profile) as model:
        plan = make_plan(model, EngineConfig(mem_budget=budget), CPU, LARGE_HOST)
        with pytest.raises(BudgetError) as refused:
            make_plan(model, EngineConfig(mem_budget="4G"), CPU, LARGE_HOST)
        least = re.search(r"--mem-budget (\d+M)", str(refused.value))[1]
        assert make_plan(model, EngineConfig(mem_budget=least), CPU, LARGE_HOST).slots < plan.slots
    assert plan.parts["dense weights"] == pytest.approx(dense, rel=0.005)
    history = plan.parts["compressed rows"] + plan.parts["index keys"]
    assert history / plan.contexts / plan.context_length == pytest.approx(state, rel=0.002)


def test_workspace_does_not_grow_with_context_times_wave(published):
    def work(length, wave):
        options = EngineConfig(mem_budget="96G", context_length=length, contexts=1, wave=wave)
        plan = make_plan(published, options, CPU, LARGE_HOST)
        return published.networks(plan._sizes).prefill.work.size

    assert work(1 << 20, 4096) - work(32768, 4096) <= work(1 << 20, 256) - work(32768, 256)
    assert work(1 << 20, 4096) - work(32768, 4096) < 32 << 20


def test_the_least_budget_chats_and_refuses_only_grammars(small):
    options = {"backend": "cpu", "context_length": 512, "contexts": 1}
    with pytest.raises(BudgetError) as refused:
        Engine.open(small, mem_budget="10M", **options)
    least = int(re.search(r"--mem-budget (\d+)M", str(refused.value))[1])
    messages = [{"role": "user", "content": "Hello, in JSON"}]
    as_json = {"max_tokens": 2, "response_format": {"type": "json_object"}}
    with Engine.open(small, mem_budget=f"{least}M", **options) as engine:
        assert "grammars" not in engine.plan.parts
        with pytest.raises(BudgetError, match="too small for tools"):
            list(engine.chat(messages, **as_json))
        assert list(engine.chat(messages, max_tokens=2))
    with Engine.open(small, mem_budget=f"{least + 100}M", **options) as engine:
        assert engine.plan.parts["grammars"] > 0
        assert list(engine.chat(messages, **as_json))


def test_going_past_the_context_is_refused_before_any_work(small):
    with Engine.open(small, context_length=64) as engine:
        context, before = engine.context(), engine.stats()
        with pytest.raises(InputError, match="65 tokens"):
            context.feed([5] * 65)
        assert (context.tokens, engine.stats()) == ([], before)


@pytest.fixture
def set_free(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "check_still_free", partial(host.check_still_free, root=tmp_path))
    return lambda gibibytes: write_tree(tmp_path, linux(125, gibibytes))


def test_a_load_stops_when_another_program_takes_the_memory(small, set_free):
    set_free(100)
    with pytest.raises(StreamError, match="Another program") as caught:
        Engine.open(small, backend="cpu", progress=lambda done, total: set_free(1))
    assert not isinstance(caught.value, InputError)


def test_empty_slots_are_not_filled_from_memory_that_has_gone(small, set_free):
    set_free(100)
    with Engine.open(small, backend="cpu") as engine:
        context = engine.context()
        set_free(1)
        with pytest.raises(StreamError, match="Another program"):
            context.feed([5, 6, 7])
        set_free(100)
        assert np.array_equal(context.feed([5, 6, 7]), engine.context().feed([5, 6, 7]))
