"""`draft="auto"`: the pulled draft where it pays, and copies wherever else."""

import json
import os
import shutil
from contextlib import closing

import pytest
from drafting import always_verify
from ranks import Followers

from dsv41_stream import BudgetError, Engine, EngineConfig, ReadError
from dsv41_stream.api.planning import plan_memory
from dsv41_stream.common.published import PUBLISHED, default_path
from dsv41_stream.runtime.weights.store import WeightStore
from dsv41_stream.tools.synth import write_model

OPTIONS = {"revision": "1017", "context_length": 64}


@pytest.fixture(scope="module")
def draft(models):
    return write_model(models / "auto-draft.gguf", "small", draft=True)


@pytest.fixture
def pulled(draft):
    path = default_path(PUBLISHED["draft"])
    path.parent.mkdir(parents=True)
    return shutil.copy(draft, path)


def planned(model, ranks=None, **options):
    return plan_memory(model, EngineConfig(**OPTIONS | options), ranks=ranks)[0].plan


def answer(model, **options):
    with Engine.open(model, **OPTIONS | options) as engine, engine.context() as context:
        context.feed(range(3, 13))
        return list(context.generate(max_tokens=8, seed=1, ignore_eos=True)), engine


def test_the_pulled_draft_runs_by_default_and_changes_no_text(small, pulled, monkeypatch, cli):
    always_verify(monkeypatch)
    text, engine = answer(small)
    plain_text, plain = answer(small, draft=None)
    assert text == plain_text
    assert (engine.plan.draft, plain.plan.draft) == (str(pulled), "off")
    assert engine.stats().drafted_tokens > 10 and not plain.stats().drafted_tokens
    plan = json.loads(cli("plan", small, "--revision", "1017", "--json").stdout)
    assert plan["draft"] == str(pulled)


def test_only_auto_takes_it_and_only_for_its_model(small, narrow_granite, pulled):
    assert planned(small, draft="Auto").draft == planned(small, ranks=2).draft == str(pulled)
    assert planned(small, draft="OFF").draft == planned(small, draft="none").draft == "off"
    for plan in (
        planned(small, draft="copy"),
        planned(small, revision="september"),
        planned(narrow_granite, revision="auto"),
    ):
        assert (plan.draft, plan.notes) == ("copy", ())


def test_it_gives_way_to_a_small_budget(small, pulled):
    with pytest.raises(BudgetError) as refusal:
        planned(small, draft="off", mem_budget="1M")
    least = str(refusal.value).split()[-1]
    for options in ({"mem_budget": least}, {"cache_slots": 12}):
        plan = planned(small, **options)
        assert plan.draft == "copy" and "would not pay" in plan.notes[0]
        assert plan.parts == planned(small, draft="off", **options).parts


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def lose_its_drive(path):
    path.unlink()
    path.symlink_to(path.with_name("unmounted"))


@pytest.mark.parametrize(
    "damage",
    [
        cut,
        lose_its_drive,
        lambda path: path.write_text("<html>"),
        lambda path: write_model(path, "small", force=True),
        lambda path: write_model(path, "deep", draft=True),
    ],
    ids=["cut", "unmounted", "no GGUF", "no draft", "another model's"],
)
def test_an_unfit_one_never_stops_a_start(small, pulled, damage):
    damage(pulled)
    descriptors = len(os.listdir("/proc/self/fd"))
    plan = answer(small)[1].plan
    assert plan.draft == planned(small).draft == "copy"
    assert not pulled.exists() or f"{pulled} is not used" in plan.notes[0]
    assert len(os.listdir("/proc/self/fd")) == descriptors


def test_nor_does_one_that_cannot_be_read(small, pulled, monkeypatch):
    load_dense = WeightStore.load_dense

    def cut_first(*arguments):
        os.truncate(pulled, 1 << 16)  # after its header has been checked
        return load_dense(*arguments)

    monkeypatch.setattr(WeightStore, "load_dense", cut_first)
    whole = pulled.read_bytes()
    assert answer(small)[1].plan.draft == "copy"
    pulled.write_bytes(whole)
    with pytest.raises(ReadError):
        answer(small, draft=pulled)


def test_weights_that_are_noise_or_vanish_cost_only_speed(small, pulled, monkeypatch):
    always_verify(monkeypatch)
    want, _ = answer(small, draft="off")
    size = pulled.stat().st_size
    with pulled.open("r+b") as file:
        file.seek(size // 8)
        file.write(b"\xff" * (size - size // 8))  # NaN, in every type
    text, engine = answer(small)
    assert text == want and engine.plan.draft == str(pulled)
    with Engine.open(small, **OPTIONS) as engine, engine.context() as context:
        os.truncate(pulled, 0)
        assert engine.preload()
        context.feed(range(3, 13))
        assert list(context.generate(max_tokens=8, seed=1, ignore_eos=True)) == want


def test_a_state_folder_outlasts_a_change_of_draft(small, pulled, tmp_path, monkeypatch):
    always_verify(monkeypatch)
    ends = []
    for draft in ("off", "auto", "copy"):
        options = OPTIONS | {"context_length": 1024, "state_dir": tmp_path, "draft": draft}
        with Engine.open(small, **options) as engine:
            messages = [{"role": "user", "content": "Why is the sky blue? " * 30}]
            ends.append(engine.complete(messages, max_tokens=6, seed=1))
    assert ends[0].tokens == ends[1].tokens == ends[2].tokens
    assert not ends[0].cached_tokens and all(end.cached_tokens for end in ends[1:])


@pytest.mark.slow
def test_ranks_use_it_only_if_all_do(small, pulled, monkeypatch):
    always_verify(monkeypatch)
    want, _ = answer(small, draft="off")
    with closing(Followers()) as followers:
        for theirs, chosen in (("auto", str(pulled)), ("copy", "copy")):
            with followers.engine(2, small, {1: {"draft": theirs}}, **OPTIONS) as engine:
                context = engine.context()
                context.feed(range(3, 13))
                assert list(context.generate(max_tokens=8, seed=1, ignore_eos=True)) == want
                assert engine.plan.draft == chosen
