"""One thread runs the engine, so no caller can damage it or wait for another's prompt."""

import contextlib
import gc
import inspect
import os
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from chatting import user, wait_for

from dsv41_stream import Cancelled, Engine, StreamError

GREEDY = {"temperature": 0, "ignore_eos": True}


def open_engine(model, **options):
    return Engine.open(model, **{"context_length": 4096, "threads": 1} | options)


def some_tokens(count):
    return random.Random(count).choices(range(3, 250), k=count)


def interrupted_at(point, function):
    """Ctrl-C at the package's `point`th chance to take a signal. Returns the chances seen."""
    seen = 0

    def hook(frame, event, _):
        nonlocal seen
        starts = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
        ours = frame.f_globals.get("__name__", "").startswith("dsv41_stream")
        if ours and (starts or event == "c_return"):
            seen += 1
            if seen == point:
                raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        try:
            sys.setprofile(hook)
            function()
        finally:
            sys.setprofile(None)
    return seen


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_context_goes_on_after_ctrl_c_anywhere_in_generate(small):
    prompt = some_tokens(12)

    def attempt(point):
        with engine.context() as context:
            context.feed(prompt)
            chances = interrupted_at(point, lambda: list(context.generate(max_tokens=3, **GREEDY)))
            list(context.generate(max_tokens=len(prompt) + 5 - len(context.tokens), **GREEDY))
            return chances, context.tokens

    with open_engine(small, cache_slots=6) as engine:  # so few that one leaked slot would show
        chances, want = attempt(None)
        for point in random.Random(1).sample(range(1, chances + 1), 30):
            assert attempt(point)[1] == want, point


def threads_and_descriptors():
    gc.collect()
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))


@pytest.mark.parametrize("how", ["callback", "signal handler"])
def test_closing_in_the_middle_of_a_step_frees_everything(deep, how):
    threads, descriptors = threads_and_descriptors()
    engine = open_engine(deep, threads=2)
    closed = []

    def progress(done, total):
        if not closed:
            closed.append(how)
            engine.close() if how == "callback" else os.kill(os.getpid(), signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, lambda *_: engine.close())
    try:
        with pytest.raises(StreamError, match=r"closed|cancelled"):
            engine.context().feed(some_tokens(3000), progress=progress)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    engine.close()
    wait_for(lambda: threads_and_descriptors()[0] <= threads)
    assert threads_and_descriptors()[1] <= descriptors


@contextlib.contextmanager
def long_prompt(engine):
    """One wave on another thread. Yields a list whose last item is the share that is done."""
    shares = []
    stop = threading.Event()

    def progress(done, total):
        shares.append(done / total)

    with engine.context() as context, ThreadPoolExecutor(1) as pool:
        pool.submit(context.feed, some_tokens(4000), progress=progress, cancel=stop)
        wait_for(lambda: shares)
        try:
            yield shares
        finally:
            stop.set()


def test_nobody_waits_for_anothers_prompt(deep):
    with open_engine(deep, wave=4096) as engine, engine.context() as context:
        context.feed(some_tokens(12))
        with long_prompt(engine) as shares:
            assert len(list(context.generate(max_tokens=4, **GREEDY))) == 4
            assert list(engine.chat([user("Hello.")], max_tokens=1))[-1].reason == "length"
            began = shares[-1]
            with pytest.raises(Cancelled):
                list(engine.chat([user("Hello. " * 99)], cancel=lambda: shares[-1] > began))
            assert shares[-1] < 0.9


@pytest.mark.slow
def test_the_planned_wave_runs_and_16384_tokens_bring_a_checkpoint(small):
    options = {"context_length": 33000, "cache_slots": 6, "contexts": 1, "mem_budget": "3G"}
    with open_engine(small, wave=32768, **options) as engine, engine.context() as context:
        assert engine.plan.wave == 16384
        context.feed(some_tokens(16384))
        assert engine.stats().expert_misses <= 96  # each expert once
        context.reset()
        context.feed(some_tokens(16600))
        assert context.reusable(16400) == 16384


def test_a_second_preload_needs_no_memory(small, monkeypatch):
    def full(size):
        raise StreamError("The host is full.")

    with open_engine(small) as engine, open_engine(small) as never_loaded:
        assert engine.preload()
        before = engine.stats().bytes_read
        monkeypatch.setattr("dsv41_stream.memory.host.check_still_free", full)
        assert engine.preload()
        assert engine.stats().bytes_read == before
        with pytest.raises(StreamError, match="full"):
            never_loaded.preload()
