"""What the GPU's runtime takes: its memory and graphs in the plan, and the processor while idle."""

import os
from contextlib import closing
from unittest import mock

import numpy as np
import pytest
from hosts import write_tree
from ranks import Followers

from dsv41_stream import BudgetError, Engine, EngineConfig
from dsv41_stream.api.planning import plan_memory
from dsv41_stream.runtime.backends.gpu import discovery, selfcheck
from dsv41_stream.runtime.backends.gpu.device import driver, footprint
from dsv41_stream.runtime.models.registry import open_model
from dsv41_stream.tools import cli

pytestmark = pytest.mark.usefixtures("hip")
MIB = 1 << 20
OPTIONS = {"backend": "triton", "context_length": 64, "contexts": 1, "wave": 32}
HUNGRY = """
from dsv41_stream.runtime.backends.gpu import selfcheck
from dsv41_stream.runtime.backends.gpu.device import driver
selfcheck.check = lambda found, *_: found
driver.Gpu.load = lambda *_: None
driver.Gpu.grown_bytes = lambda _: 3 << 30
"""


@pytest.fixture
def runtime(monkeypatch):
    """What loading the kernels takes, in bytes. None of them is compiled or checked."""
    takes = {"resident": 0, "device": 0}
    held = []

    def load(device, variants):
        assert len(variants) > 15
        held.append(np.ones(takes["resident"], np.uint8))
        used = device.used_bytes
        device.used_bytes = lambda: used() + takes["device"]

    monkeypatch.setattr(driver.Gpu, "load", load)
    monkeypatch.setattr(selfcheck, "check", lambda found, *_: found)
    monkeypatch.setattr(footprint.Meter, "most_bytes", 0)
    return takes


def plan_of(path, **options):
    with Engine.open(path, **OPTIONS | options) as engine:
        return engine.plan


def test_the_slots_get_what_the_runtime_leaves(small, runtime):
    runtime["device"] = 2000 * MIB  # more than the allowance, once it has room to grow
    roomy = plan_of(small)
    assert roomy.parts["process"] > 2000 * MIB + footprint.GROWTH_BYTES
    budget = roomy.total_bytes - roomy.parts["grammars"] - roomy.parts["slots"] // 2
    tight = plan_of(small, mem_budget=budget)
    assert tight.total_bytes <= budget and tight.slots < roomy.slots

    runtime["device"] = 0  # as for a second engine, which finds the libraries loaded
    assert plan_of(small, mem_budget=budget).slots == tight.slots
    footprint.Meter.most_bytes = 0
    assert plan_of(small, mem_budget=budget).slots == roomy.slots

    runtime["device"] = 3000 * MIB
    with pytest.raises(BudgetError, match="too small"):
        plan_of(small, mem_budget=budget)


def test_the_growth_of_the_process_counts_too(small, runtime):
    plan_of(small)  # which imports what is needed
    footprint.Meter.most_bytes = 0
    lean = plan_of(small)
    runtime["resident"] = 128 * MIB
    assert plan_of(small).parts["process"] - lean.parts["process"] == 128 * MIB


def test_graphs_are_planned_by_what_they_cost(small, runtime, monkeypatch):
    costly = plan_of(small).parts["graphs"]
    with closing(open_model(small)) as model:
        assert costly > 6 * 2 * len(model.layers) * 4 * MIB  # six batch sizes, at 4 MiB a graph
    monkeypatch.setenv("EMULATOR_GRAPH_KIB", "100")
    assert 0 < plan_of(small).parts["graphs"] < costly / 2
    monkeypatch.setenv("DSV41_GRAPHS", "0")
    assert "graphs" not in plan_of(small).parts


def test_graphs_give_way_in_the_least_budget_that_plan_accepts(small, runtime):
    with pytest.raises(BudgetError) as refusal:
        plan_memory(small, EngineConfig(**OPTIONS, mem_budget="1M"))
    budget = str(refusal.value).split()[-1]
    promised = plan_memory(small, EngineConfig(**OPTIONS, mem_budget=budget))[0].plan
    footprint.Meter.most_bytes = footprint.ALLOWANCE.process_bytes - footprint.GROWTH_BYTES
    with Engine.open(small, **OPTIONS, mem_budget=budget) as engine:
        room = engine.plan.parts["graphs"]
        assert engine.plan.total_bytes <= promised.budget_bytes
        assert room == pytest.approx(promised.parts["graphs"], abs=2 * MIB)
        assert 0 < engine._core.loaded.backend._graphs._limit * 4 * MIB <= room


def test_amds_counters_are_read(tmp_path):
    used = {"card0/device/mem_info_gtt_used": 5, "card1/device/mem_info_vram_used": 70}
    files = {f"sys/class/drm/{name}": f"{size}\n" for name, size in used.items()}
    files["sys/class/drm/card0/device/mem_info_vis_vram_used"] = 900  # a part of another
    assert driver.amd_used_bytes(write_tree(tmp_path, files)) == 75


def test_only_the_command_asks_for_an_idle_runtime_to_sleep(small, runtime, hip):
    hip.load().hipSetDeviceFlags(0)  # an earlier test may have run the command
    with mock.patch.dict(os.environ):
        os.environ.pop(discovery.BLOCKING_WAITS, None)
        with Engine.open(small, **OPTIONS):
            assert hip.counter("spinning_streams") and not hip.counter("blocking_waits")
        try:
            assert cli.main(["plan", str(small), "--backend", "cpu"]) == 0
            with hip.counting("spinning_streams") as counts:
                engine = Engine.open(small, **OPTIONS)
            engine.close()
        finally:
            hip.load().hipSetDeviceFlags(0)
    assert counts == {"spinning_streams": 0}


@pytest.mark.slow
def test_graphs_of_every_batch_size_stay_inside_the_plan(narrow_granite, hip, monkeypatch):
    def run():
        """Each step's logits, the most that graphs held, and the room that they had."""
        logits = []
        held = []

        def watch(generated, row):
            logits.append(row.copy())
            held.append(hip.counter("driver_kib") - before << 10)
            return row

        with Engine.open(narrow_granite, **OPTIONS | {"draft": "copy"}) as engine:
            before = hip.counter("driver_kib")
            context = engine.context()
            context.feed([5, 6, 7] * 4)
            options = {"temperature": 0, "ignore_eos": True, "logits_processors": [watch]}
            list(context.generate(max_tokens=8, **options))
            return logits, max(held), engine.plan.parts["graphs"]

    monkeypatch.setattr(selfcheck, "check", lambda found, *_: found)
    want, _, _ = run()
    monkeypatch.setenv("EMULATOR_GRAPH_KIB", str(40 << 10))
    got, held, room = run()
    assert room - 41 * MIB < held <= room
    np.testing.assert_array_equal(got, want)


@pytest.mark.slow
def test_each_rank_plans_by_its_own_measurement(small, runtime):
    followers = Followers(HUNGRY)
    try:
        with followers.engine(2, small, **OPTIONS) as engine:
            assert engine.plan.parts["process"] < footprint.ALLOWANCE.process_bytes
    finally:
        followers.close()
    assert followers.endings[0]["parts"]["process"] > 3 << 30
