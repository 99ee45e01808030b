"""One request's error, hang or neglect is no other's, and what it held comes back."""

import asyncio
import io
import os
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from borrowing import open_borrowing
from chatting import Answer, prose, system, user, wait_for
from drives import reading_with

from dsv41_stream import AsyncEngine, Cancelled, Engine, InputError, StreamError
from dsv41_stream.core import engine_core, job, job_queue, request
from dsv41_stream.core.background import callbacks, threads
from dsv41_stream.core.engine_core import EngineCore
from dsv41_stream.errors import DeviceError
from dsv41_stream.executor import Executor
from dsv41_stream.grammar.matcher import Matcher
from dsv41_stream.tokenizer import Tokenizer

SAMPLING = {"seed": 1, "ignore_eos": True}


def open_engine(model, **options):
    return Engine.open(model, **{"context_length": 256, "threads": 1} | options)


def chat(engine, seed, count=4, **options):
    return engine.chat([user(prose(seed, 30))], max_tokens=count, **SAMPLING, **options)


def end_of(events):
    return Answer(events).end


def raising(error):
    def function(*arguments):
        raise error

    return function


@pytest.fixture(scope="module")
def engine(small):
    with open_engine(small) as engine:
        yield engine


@pytest.fixture
def hang():
    """An event to hang on, which is set when the test ends."""
    released = threading.Event()
    yield released
    released.set()


def test_a_bad_argument_or_a_raising_callback_fails_only_its_call(engine):
    with engine.context() as context:
        expected = context.feed(range(10, 50))
        context.reset()
        for path in (None, 7, b"name", io.BytesIO(), "", "a\0b"):
            for method in (context.save, context.load):
                with pytest.raises(InputError, match="name of a file"):
                    method(path)
        for name in ("cancel", "progress"):
            with pytest.raises(InputError, match=name):
                context.feed([5], **{name: 5})
            for error in (SystemExit(), AssertionError(), DeviceError()):
                with pytest.raises(type(error)):
                    context.feed(range(10, 50), **{name: raising(error)})
                assert context.tokens == []
        assert np.array_equal(context.feed(range(10, 50)), expected)


@pytest.mark.parametrize("method", ["allocate", "execute", "checkpoint"])
def test_an_error_below_the_engine_fails_one_call(engine, monkeypatch, method):
    expected = end_of(chat(engine, 1)).tokens
    for error in [MemoryError(), OSError(24, "Too many open files")] * 3:  # more than contexts
        with monkeypatch.context() as patch, pytest.raises(type(error)):
            patch.setattr(Executor, method, raising(error))
            end_of(chat(engine, 1, reuse=False))
    assert end_of(chat(engine, 1)).tokens == expected


@pytest.mark.parametrize("error", [DeviceError("The GPU fell off."), AssertionError("fell off")])
def test_a_host_learns_that_the_engine_has_died(small, monkeypatch, error):
    async def main(engine):
        waiting = asyncio.create_task(AsyncEngine(engine).wait_until_stopped())
        with pytest.raises(StreamError, match="has stopped"):
            await AsyncEngine(engine).context().feed([5])
        return await waiting

    with open_engine(small) as engine:
        assert engine.wait_until_stopped(0.01) is None
        monkeypatch.setattr(Executor, "execute", raising(error))
        assert "fell off" in asyncio.run(main(engine))
    assert "fell off" in engine.failure


def test_a_chat_whose_event_loop_has_closed_ends(engine):
    loop = asyncio.new_event_loop()
    before = engine.stats().decode_tokens
    is_closed = threading.Event()

    def processor(generated, logits):
        return logits if len(generated) < 20 or is_closed.wait(60) else None

    events = AsyncEngine(engine).chat([user("a")], logits_processors=[processor], **SAMPLING)
    loop.run_until_complete(anext(events))
    loop.close()
    is_closed.set()
    wait_for(lambda: not engine.request_counts().running)
    assert engine.stats().decode_tokens - before < 40
    assert end_of(chat(engine, 1)).tokens


def test_a_late_processor_loses_its_context_and_no_bit(small, monkeypatch, hang):
    monkeypatch.setattr(callbacks, "WAIT_SECONDS", 0.05)
    monkeypatch.setattr(request, "STALLED_SECONDS", 0.05)
    has_hung = threading.Event()

    def logits_seen(hangs_at):
        seen = []

        def processor(generated, logits):
            seen.append(logits.copy())
            if len(generated) == hangs_at:
                has_hung.set()
                hang.wait()
            return logits

        end = end_of(chat(engine, 1, 16, logits_processors=[processor], reuse=False))
        return np.array(seen).tobytes(), end

    with open_engine(small, contexts=1, tail="bounded") as engine, ThreadPoolExecutor(1) as pool:
        expected = logits_seen(None)
        late = pool.submit(logits_seen, 11)
        assert has_hung.wait(60)
        assert end_of(chat(engine, 2)).reason == "length"
        hang.set()
        assert late.result(60) == expected


def test_unread_chats_wait_for_their_readers_past_one_bound(small, monkeypatch):
    monkeypatch.setattr(request, "STALLED_SECONDS", 0.01)
    start = partial(chat, count=60, logprobs=20, reuse=False)
    with open_engine(small, contexts=1) as engine:
        expected = [list(start(engine, seed)) for seed in range(2)]
        monkeypatch.setattr(job_queue, "UNREAD_EVENT_BYTES", 100_000)
        before = engine.stats().decode_tokens
        chats = [start(engine, seed) for seed in range(2)]
        firsts = [next(events) for events in chats]
        assert end_of(chat(engine, 5, count=1))
        assert engine.stats().decode_tokens - before < 80
        assert [[first, *rest] for first, rest in zip(firsts, chats, strict=True)] == expected


def test_each_further_unread_chat_holds_a_few_events(small, monkeypatch):
    monkeypatch.setattr(request, "STALLED_SECONDS", 0.01)
    monkeypatch.setattr(job_queue, "UNREAD_EVENT_BYTES", 0)
    with open_engine(small, contexts=1) as engine:
        chats = [chat(engine, 1, count=60, logprobs=20) for _ in range(5)]
        assert all(next(events) for events in chats)
        assert end_of(chat(engine, 1, count=1))
        assert engine.stats().decode_tokens <= 4 * len(chats)


def test_a_chat_frees_its_grammar_whenever_it_has_no_context(small, monkeypatch):
    monkeypatch.setattr(request, "STALLED_SECONDS", 0.01)
    matchers = weakref.WeakSet()

    def record(matcher, *arguments, real=Matcher.__init__):
        matchers.add(matcher)
        real(matcher, *arguments)

    monkeypatch.setattr(Matcher, "__init__", record)
    pattern = {"type": "regex", "regex": "[a-z]{200}"}
    start = partial(chat, seed=1, count=50, think="off", response_format=pattern, reuse=False)
    with open_engine(small, contexts=1) as engine:
        expected = list(start(engine))
        monkeypatch.setattr(job_queue, "UNREAD_EVENT_BYTES", 0)
        events = start(engine)
        first = next(events)
        assert end_of(chat(engine, 2, count=1))  # which preempts the unread chat
        assert engine._core.jobs.num_waiting == 1
        assert matchers and not any(matcher._llmatcher for matcher in matchers)
        assert [first, *events] == expected


def test_streamed_logits_are_feeds_and_a_hung_receiver_fails_its_call(engine, monkeypatch, hang):
    with engine.context() as context:
        expected = context.feed(range(10, 50), all_logits=True)
        context.reset()
        with monkeypatch.context() as patch, pytest.raises(StreamError, match="not returned"):
            patch.setattr(job, "STEP_CALLBACK_SECONDS", 0.05)
            context.stream_logits(range(10, 50), lambda rows: hang.wait())
        rows = []
        context.stream_logits(range(10, 50), rows.append, last=25)
        assert np.array_equal(np.concatenate(rows), expected[-25:])


def test_callers_tokenize_on_one_thread(engine, monkeypatch):
    threads = set()

    def spy(*arguments, real=Tokenizer.encode_chunks, **options):
        threads.add(threading.current_thread())
        yield from real(*arguments, **options)

    monkeypatch.setattr(Tokenizer, "encode_chunks", spy)
    calls = [partial(engine.encode, "a b"), partial(engine.count_tokens, [user("a")])]
    calls.append(partial(engine.chat, [user("a")]))
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda call: call(), calls * 6))
    assert len(threads) == 1


def test_cancel_does_not_wait_for_a_read_that_another_request_hangs_in(small, monkeypatch, hang):
    has_hung = threading.Event()

    def read(*arguments, real=os.preadv):
        has_hung.set()
        hang.wait()
        return real(*arguments)

    with open_engine(small, cache_slots=8) as engine, ThreadPoolExecutor(1) as pool:
        reading_with(monkeypatch, read)
        stuck = pool.submit(engine.context().feed, [5, 6])
        assert has_hung.wait(60)
        context = engine.context()
        with pytest.raises(Cancelled):
            context.feed([7], cancel=lambda: True)
        assert not stuck.done()
        hang.set()
        assert np.array_equal(stuck.result(60), context.feed([5, 6]))


def test_a_save_that_was_given_up_never_replaces_the_file(small, tmp_path, monkeypatch, hang):
    monkeypatch.setattr(threads, "STALL_SECONDS", 0.1)
    hung = []

    def sync(descriptor):
        hung.append(threading.current_thread())
        hang.wait()

    with open_engine(small) as engine, ThreadPoolExecutor(1) as pool:
        context = engine.context()
        context.save(tmp_path / "saved")
        before = (tmp_path / "saved").read_bytes()
        context.feed([5, 6])
        monkeypatch.setattr(os, "fdatasync", sync)
        saving = pool.submit(context.save, tmp_path / "saved")
        wait_for(lambda: hung)
        engine.close()
        assert "has not answered" in str(saving.exception(60))
    hang.set()
    hung[0].join(60)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_close_lets_a_slow_save_end(small, tmp_path, monkeypatch):
    has_begun = threading.Event()
    with open_engine(small) as engine, ThreadPoolExecutor(1) as pool:
        context = engine.context()
        context.feed([5, 6])
        monkeypatch.setattr(os, "fdatasync", lambda _: (has_begun.set(), time.sleep(0.15)))
        saving = pool.submit(context.save, tmp_path / "saved")
        assert has_begun.wait(60)
        engine.close()
        assert saving.exception(60) is None and (tmp_path / "saved").exists()


def test_an_idle_engine_saves_and_then_sleeps(small, tmp_path, private_cache, monkeypatch):
    monkeypatch.setattr(engine_core, "IDLE_SECONDS", 0.05)
    sleeps = []

    def sleep_seconds(core, real=EngineCore.sleep_seconds):
        sleeps.append(real(core))
        return sleeps[-1]

    monkeypatch.setattr(EngineCore, "sleep_seconds", sleep_seconds)
    with open_engine(small, state_dir=tmp_path, warm_start=True, contexts=2) as engine:
        ends = [end_of(chat(engine, seed, reuse=False)) for seed in range(2)]
        wait_for(lambda: len(list(tmp_path.glob("*.context"))) == 2)
        wait_for(lambda: list(private_cache.rglob("*.json")) and sleeps[-1] is None)
        with open_engine(small, state_dir=tmp_path) as after_a_crash:
            again = end_of(chat(after_a_crash, 1))
        assert (again.tokens, again.cached_tokens) == (ends[1].tokens, again.prompt_tokens - 1)


@pytest.mark.parametrize("contexts", [1, 3], ids=["on disk", "in memory"])
def test_conversations_are_reused_only_within_their_salt(small, tmp_path, contexts):
    def cached(salt, text):
        messages = [system(prose(0, 40)), user(text)]
        return end_of(engine.chat(messages, max_tokens=1, cache_salt=salt)).cached_tokens

    salts = ["one", None, "one\ud800"]
    with open_engine(small, contexts=contexts, state_dir=tmp_path) as engine:
        assert [cached(salt, "a") for salt in salts] == [0, 0, 0]
        assert all(cached(salt, "b") >= 40 for salt in salts)
        with pytest.raises(InputError, match="cache_salt"):
            cached(5, "a")


def test_a_cancelled_wave_keeps_its_slots_only_until_another_request_runs(small):
    borrowed = []

    def on_record(record):
        borrowed.append({"lend": 1, "reclaim": -1}.get(record["type"], 0))

    options = {"context_length": 256, "contexts": 2, "wave": 32, "threads": 1}
    with open_borrowing(small, on_record=on_record, **options) as engine:
        messages = [user(prose(1, 56))]
        cancel = threading.Event()
        watch = {"cancel": cancel, "progress": lambda done, _: done > 32 and cancel.set()}
        with pytest.raises(Cancelled):
            end_of(engine.chat(messages, **watch))
        assert sum(borrowed) == 1
        engine.context().feed([5])
        assert sum(borrowed) == 0
        retry = end_of(engine.chat(messages, max_tokens=2, **SAMPLING))
        afresh = end_of(engine.chat(messages, max_tokens=2, reuse=False, **SAMPLING))
        assert (retry.cached_tokens, retry.tokens) == (32, afresh.tokens)


def test_a_bounded_rewind_reads_as_a_new_prompt_however_far_generate_ran_ahead(small):
    with open_engine(small, tail="bounded") as engine, engine.context() as fresh:
        for back, ahead in ((1, 0), (5, 8), (12, 0), (12, 8), (14, 8)):
            with engine.context() as context:
                context.feed(range(10, 30))
                goal = engine.stats().decode_tokens + 13 + ahead
                stream = context.generate(max_tokens=14 + ahead, **SAMPLING)
                assert len([next(stream) for _ in range(14)]) == 14
                wait_for(lambda: engine.stats().decode_tokens >= goal)  # noqa: B023
                context.rewind(34 - back)
                fresh.reset()
                assert np.array_equal(fresh.feed([*context.tokens, 7]), context.feed([7]))
