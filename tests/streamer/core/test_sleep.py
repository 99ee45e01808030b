"""Sleep gives the memory back, and changes no answer."""

import asyncio
import gc
import itertools
import os
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from chatting import prose, user, wait_for
from model_edits import flip_bit
from picturing import image_part, png
from recordings import counted, generate, records, replayed, tokens

from dsv41_stream import AsyncEngine, Engine, InputError, StreamError, WakeError
from dsv41_stream.core import job_queue
from dsv41_stream.memory import host
from dsv41_stream.tools.synth import write_model

OPTIONS = {"context_length": 512, "threads": 1}
CHAT = {"max_tokens": 6, "seed": 1, "ignore_eos": True}
MIB = 1 << 20


def answer(engine, seed=0, **options):
    return engine.complete([user(prose(seed, 20))], **CHAT | options).tokens


def leave_free(monkeypatch, size):
    """Another program takes all the memory but this much."""
    machine = host.Host(8 << 30, (host.Limit("available memory", size, "Close other programs."),))
    monkeypatch.setattr(host, "probe", lambda gpu: machine)


@pytest.fixture
def frozen():
    """`serve` calls `gc.freeze`, after which no cycle of older objects is ever freed."""
    yield lambda: (gc.collect(), gc.freeze())
    gc.unfreeze()


def test_asleep_it_holds_no_weights_and_answers_questions_about_itself(small, frozen):
    threads = set(threading.enumerate())
    with Engine.open(small, **OPTIONS) as engine:
        expected = answer(engine)
        loaded = weakref.ref(engine._core.loaded)
        arena = weakref.ref(engine._core.loaded.backend.arena)
        stats, plan, length = engine.stats(), engine.plan, engine.count_tokens([user("1")])
        frozen()
        engine.sleep()
        engine.sleep()
        assert loaded() is arena() is None
        left = sorted(thread.name for thread in set(threading.enumerate()) - threads)
        assert left == ["dsv41-engine", "dsv41-helper"]  # the second tokenizes
        assert (engine.stats(), engine.plan) == (stats, plan)
        assert engine.count_tokens([user("1")]) == length
        assert engine.decode(engine.encode("12")) == "12"
        assert engine.check_health() is engine.cache_map() is None
        assert engine.request_counts() == (0, 0)
        engine.context().close()
        assert engine.is_sleeping
        assert answer(engine) == expected
        assert not engine.is_sleeping
        assert (engine.plan.parts, engine.plan.slots) == (plan.parts, plan.slots)
        assert engine.stats().decode_tokens == 2 * stats.decode_tokens
        assert engine.stats().bytes_read > stats.bytes_read
        engine.sleep()
    assert set(threading.enumerate()) <= threads
    with pytest.raises(InputError, match="closed"):
        engine.wake_up()


def test_it_wakes_warm_with_its_conversations_and_its_recording(small, tmp_path):
    file = tmp_path / "run.jsonl"
    messages = [user(prose(0, 200))]
    with Engine.open(small, state_dir=tmp_path / "state", telemetry=file, **OPTIONS) as engine:
        first = engine.complete(messages, **CHAT)
        cached = engine.cache_map() > 0
        misses = engine.stats().expert_misses
        engine.sleep()
        engine.wake_up()
        assert np.array_equal(engine.cache_map() > 0, cached)
        again = engine.complete(messages, **CHAT)
        assert again.tokens == first.tokens
        assert again.cached_tokens > 190
        assert engine.stats().expert_misses == misses
    kinds = [r["type"] for r in records(file) if r["type"] in ("header", "sleep", "wake", "step")]
    assert [kind for kind, _ in itertools.groupby(kinds)] == [
        "header",
        "step",
        "sleep",
        "wake",
        "step",
    ]
    assert replayed(file) == counted(engine)


@pytest.mark.parametrize(
    "model, options",
    [
        ("small", {}),
        ("small", {"tail": "bounded"}),
        ("small_v4", {}),
        pytest.param("small", {"backend": "reference"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_an_open_context_goes_on_without_another_prefill(request, private_cache, model, options):
    path = request.getfixturevalue(model)

    def program(engine, pause):
        with engine.context() as context, engine.context() as closed_meanwhile:
            context.feed(tokens(200))
            closed_meanwhile.feed(tokens(3))
            pause()
            closed_meanwhile.close()
            sampled = []
            for token in context.generate(max_tokens=24, seed=1, ignore_eos=True):
                sampled.append(token)
                if len(sampled) == 3:
                    pause()  # the request waits for this very reader
            pause()
            return sampled, context.feed(tokens(4, 1)).tobytes(), engine.stats().prefill_tokens

    with Engine.open(path, **OPTIONS | options) as engine:
        expected = program(engine, lambda: None)
    with Engine.open(path, **OPTIONS | options) as engine:
        assert program(engine, engine.sleep) == expected
    assert not [kept for kept in private_cache.rglob("*") if kept.name != "dsv41-stream"]


def test_it_stays_awake_if_an_open_context_cannot_be_kept(small, monkeypatch):
    with Engine.open(small, **OPTIONS) as engine, engine.context() as context:
        context.feed(tokens(20))
        monkeypatch.setenv("XDG_CACHE_HOME", str(small))  # not a folder
        with pytest.raises(StreamError, match="XDG_CACHE_HOME"):
            engine.sleep()
        assert not engine.is_sleeping
        assert context.reusable(20) == 20


def test_a_request_in_progress_finishes_first_and_a_later_one_wakes_it(small):
    started, go_on = threading.Event(), threading.Event()

    def hold(generated, logits):
        started.set()
        assert go_on.wait(60)
        return logits

    seen = []
    with Engine.open(small, on_record=seen.append, **OPTIONS) as engine:
        expected = answer(engine)
        with ThreadPoolExecutor(3) as threads:
            running = threads.submit(answer, engine, logits_processors=[hold])
            assert started.wait(60)
            sleeping = threads.submit(engine.sleep)
            wait_for(lambda: engine._life._pending or not engine._thread._inbox.empty())
            later = threads.submit(answer, engine)
            assert not sleeping.done()
            go_on.set()
            assert running.result() == later.result() == expected
            sleeping.result()
        assert not engine.is_sleeping
    assert [r["type"] for r in seen if r["type"] in ("sleep", "wake")] == ["sleep", "wake"]


def test_a_chat_that_nobody_reads_holds_up_no_sleep_and_is_not_lost(small, monkeypatch):
    monkeypatch.setattr(job_queue, "UNREAD_EVENT_BYTES", 0)
    options = CHAT | {"max_tokens": 40, "logprobs": 20}
    with Engine.open(small, **OPTIONS) as engine:
        expected = engine.complete([user("1")], **options).tokens
        events, dropped = engine.chat([user("1")], **options), engine.chat([user("2")], **options)
        next(events), next(dropped)
        engine.sleep()
        dropped.close()
        engine.sleep()
        assert engine.is_sleeping
        assert list(events)[-1].tokens == expected


@pytest.mark.slow
def test_it_plans_again_for_the_memory_that_is_left_or_stays_able_to_wake(small, monkeypatch):
    with Engine.open(small, threads=1) as engine, engine.context() as context:
        context.feed(tokens(40))
        with context.fork() as fork:
            expected = generate(fork, 6)
        before = engine.plan
        engine.sleep()
        leave_free(monkeypatch, 50 * MIB)
        for attempt in (engine.wake_up, lambda: answer(engine), lambda: generate(context, 6)):
            with pytest.raises(WakeError, match=r"cannot wake.*needs at least.*Close other"):
                attempt()
        assert engine.is_sleeping
        assert engine.check_health() is None

        leave_free(monkeypatch, before.total_bytes - MIB)
        assert generate(context, 6) == expected
        after = engine.plan
        assert after.total_bytes <= after.budget_bytes == before.total_bytes - MIB
        assert (after.context_length, after.contexts) == (before.context_length, before.contexts)


@pytest.mark.slow
def test_a_model_file_that_changed_meanwhile_gives_no_wrong_answer(small, tmp_path):
    path, other = tmp_path / "model.gguf", tmp_path / "other.gguf"
    shutil.copy(small, path)
    with Engine.open(path, **OPTIONS) as engine:
        expected = answer(engine)
        engine.sleep()
        stamp = path.stat()
        for is_damaged in (True, False):  # the second flip restores it
            flip_bit(path, "output.weight", 0.5)
            os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
            if is_damaged:
                with pytest.raises(WakeError, match="rewritten"):
                    answer(engine)
        assert answer(engine) == expected

        engine.sleep()
        flip_bit(shutil.copy(small, other), "output.weight", 0.5).replace(path)
        assert answer(engine) == expected
        engine.sleep()
        path.unlink()
        assert answer(engine) == expected


def test_a_draft_an_encoder_and_a_mirror_all_come_back(small, encoder, tmp_path):
    draft = write_model(tmp_path / "draft.gguf", "small", draft=True)
    mirror = shutil.copy(small, tmp_path / "mirror.gguf")
    messages = [user([image_part(png())])]
    with Engine.open(small, draft=draft, vision=encoder, mirrors=[mirror], **OPTIONS) as engine:
        expected = engine.complete(messages, **CHAT)
        with engine.context() as context:
            context.feed([5, engine.encode_image(png()), 6])
            with context.fork() as fork:
                logits = fork.feed([7, engine.encode_image(png(seed=1))])
            engine.sleep()
            assert engine.count_tokens(messages) == expected.prompt_tokens
            image = engine.encode_image(png(seed=1))
            assert engine.is_sleeping
            assert np.array_equal(context.feed([7, image]), logits)
        assert engine.complete(messages, **CHAT).tokens == expected.tokens
        assert engine.plan.draft == str(draft)
        assert len(engine._core.loaded.reader.mirrors.drives) == 2


def test_it_sleeps_when_idle_in_an_event_loop_too(small):
    async def main():
        async with await AsyncEngine.open(small, **OPTIONS) as engine:
            await engine.sleep()
            await engine.wake_up()
            assert not engine.is_sleeping
            engine.sleep_when_idle(0.01)
            for _ in range(2):
                wait_for(lambda: engine.is_sleeping)
                assert len((await engine.complete([user("1")], **CHAT)).tokens) == 6
            with pytest.raises(InputError, match="seconds"):
                engine.sleep_when_idle(-1)

    asyncio.run(main())


def test_an_engine_that_is_dropped_asleep_is_closed(small):
    engine = Engine.open(small, **OPTIONS)
    engine.sleep()
    ended = engine._thread.ended
    del engine
    gc.collect()
    assert ended.result(60) is None
