"""A wave's workspace comes out of the slots, and changes no bit."""

import threading
import time

import numpy as np
import pytest
from borrowing import fill_borrowed_with_nan, open_borrowing
from narrow_granite import write_narrow_granite
from recordings import counted, generate, records, replayed, tokens

from dsv41_stream import Cancelled, Engine
from dsv41_stream.tools.synth import write_model

OPTIONS = {"threads": 1, "context_length": 1024, "contexts": 2}


@pytest.fixture(scope="module")
def granite(models):
    return write_narrow_granite(models / "many experts.gguf", num_local_experts=64)


def two_prompts(engine):
    context = engine.context()
    first = context.feed(tokens(50), all_logits=True, checkpoints=[20])
    answer = generate(context, 3)
    return first, answer, context.feed(tokens(20, 1))


@pytest.mark.parametrize(
    ("model", "backend", "draft"),
    [("small", "cpu", False), ("small", "cpu", True), ("granite", "reference", False)],
)
def test_borrowed_memory_full_of_nan_changes_no_bit(
    request, tmp_path, monkeypatch, model, backend, draft
):
    path = request.getfixturevalue(model)
    options = OPTIONS | {"backend": backend, "wave": 32}
    if draft:
        options["draft"] = write_model(tmp_path / "draft.gguf", "small", draft=True)
    with Engine.open(path, **options) as engine:
        want = two_prompts(engine)
    fill_borrowed_with_nan(monkeypatch)
    with open_borrowing(path, tightest=True, **options) as engine:
        np.testing.assert_equal(two_prompts(engine), want)


def test_a_wave_borrows_only_what_it_needs_and_gives_it_back(granite, tmp_path):
    path = tmp_path / "run.jsonl"
    with open_borrowing(granite, wave=1024, telemetry=path, **OPTIONS) as engine:
        context = engine.context()
        for length in (16, 200, 700):
            context.feed(tokens(length))
            generate(context, 2)
        cache = engine._core.loaded.store.experts
        assert (cache.lent, cache.pinned) == (0, 0)
        cache.check_invariants()
    short, long = (record["size"] for record in records(path, "lend"))
    assert short < long / 2
    assert replayed(path) == counted(engine)


def test_others_decode_while_a_paused_wave_holds_the_slots(granite, tmp_path):
    with Engine.open(granite, **OPTIONS) as engine:
        want_logits = engine.context().feed(tokens(500))
        talker = engine.context()
        talker.feed(tokens(5, 1))
        want_answer = generate(talker, 40)

    path = tmp_path / "run.jsonl"
    answer = []
    with open_borrowing(granite, wave=512, tightest=True, telemetry=path, **OPTIONS) as engine:
        talker = engine.context()
        talker.feed(tokens(5, 1))
        thread = threading.Thread(target=lambda: answer.extend(generate(talker, 40)))

        def start_talking(done, total):
            if not thread.ident:
                thread.start()
                while engine._thread._inbox.empty():  # until its request has arrived
                    time.sleep(0.001)

        logits = engine.context().feed(tokens(500), progress=start_talking)
        thread.join()
    np.testing.assert_array_equal(logits, want_logits)
    assert answer == want_answer
    kinds = [record.get("phase", record["type"]) for record in records(path)]
    assert "decode" in kinds[kinds.index("lend") : kinds.index("reclaim")]
    assert replayed(path) == counted(engine)


def test_a_cancelled_wave_gives_back_its_slots(granite, tmp_path):
    path = tmp_path / "run.jsonl"
    with open_borrowing(granite, wave=256, telemetry=path, **OPTIONS) as engine:
        cache = engine._core.loaded.store.experts
        context = engine.context()
        with pytest.raises(Cancelled):
            context.feed(tokens(200), cancel=lambda: cache.pins_ahead > 0)
        context.feed(tokens(10))
        assert (cache.lent, cache.pinned) == (0, 0)
        cache.check_invariants()
        context.feed(tokens(200))
    assert records(path, "abandon")
    assert replayed(path) == counted(engine)
