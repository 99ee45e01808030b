import contextlib
import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from chatting import wait_for
from paths import SAMPLES

from dsv41_stream import Cancelled, Engine, InputError, StreamError
from dsv41_stream.core.background.threads import HelperPool
from dsv41_stream.runtime.models.registry import open_model
from dsv41_stream.tools.synth import PROFILES, write_model

TOKENS = np.random.default_rng(0).integers(3, 500, size=600).tolist()
SAMPLE = SAMPLES / "context-v1.bin"


@pytest.fixture
def engine(small):
    with Engine.open(small, backend="cpu", context_length=1024) as engine:
        yield engine


def tokens_run(engine, action):
    before = engine.stats()
    action()
    after = engine.stats()
    return after.prefill_tokens + after.decode_tokens - before.prefill_tokens - before.decode_tokens


def test_a_rewind_replays_only_from_the_nearest_checkpoint(engine):
    context = engine.context()
    context.feed(TOKENS[:300], checkpoints=[100])
    context.feed(TOKENS[300:400])
    list(context.generate(max_tokens=50, seed=0, ignore_eos=True))
    for length, replayed in (
        (442, 0),
        (420, 20),
        (392, 0),
        (300, 0),
        (250, 150),
        (100, 0),
        (60, 60),
    ):
        with context.fork() as copy:
            copy.rewind(length)
            assert copy.reusable(length) == length - replayed
            assert tokens_run(engine, lambda copy=copy: copy.feed([5])) == replayed + 1


def test_checkpoints_are_bounded_and_keep_the_first(engine):
    context = engine.context()
    for at in range(0, 600, 20):
        context.feed(TOKENS[at : at + 20])
    kept = [length for length in range(20, 601, 20) if context.reusable(length) == length]
    assert len(kept) == 8
    assert kept[0] == 20 and kept[-3:] == [560, 580, 600]


def test_one_context_too_many(small):
    with Engine.open(small, contexts=2) as engine:
        first, second = engine.context(), engine.context()
        for another in (engine.context, first.fork):
            with pytest.raises(InputError, match="All 2 contexts"):
                another()
        second.close()
        engine.context().feed([1])  # dropped at once, which frees it too
        first.fork()
        with pytest.raises(InputError, match="context is closed"):
            second.feed([1])
    with pytest.raises(InputError, match="engine is closed"):
        first.feed([1])


def test_generation_stops_at_the_end_of_sentence_and_of_the_context(small):
    with Engine.open(small, context_length=600) as engine:
        context = engine.context()
        context.feed([5])
        everything = list(context.generate(temperature=50, seed=0, ignore_eos=True))
        assert len(context.tokens) == 600
        with pytest.raises(InputError, match="context length"):
            context.generate()
        context.rewind(1)
        assert (
            list(context.generate(temperature=50, seed=0)) == everything[: everything.index(1) + 1]
        )


def test_scores_are_log_probabilities(engine):
    logits = engine.context().feed(TOKENS[:50], all_logits=True).astype(float)
    want = logits[range(49), TOKENS[1:50]] - np.log(np.exp(logits[:49]).sum(1))
    np.testing.assert_allclose(engine.context().score(TOKENS[:50]), want, atol=1e-5)


def test_progress_rises_to_the_total_and_an_event_cancels(engine):
    context, seen, cancel = engine.context(), [], threading.Event()
    context.feed(TOKENS[:200], progress=lambda *both: seen.append(both), checkpoints=[50])
    assert seen == sorted(seen) and len(seen) > 4 and seen[-1] == (200, 200)
    with pytest.raises(Cancelled):
        context.feed(TOKENS[200:], cancel=cancel, progress=lambda *_: cancel.set())
    with pytest.raises(InputError, match="callback"):
        context.feed(TOKENS[200:], progress=lambda *_: context.reset())
    assert context.tokens == TOKENS[:200]


def test_logits_that_are_not_finite_commit_nothing(small, tmp_path, engine):
    model, data = open_model(small), bytearray(small.read_bytes())
    at = model.embedding.extent.offset + 7 * model.embedding.row_bytes
    model.close()
    data[at : at + 2] = np.float16("nan").tobytes()
    (tmp_path / "nan.gguf").write_bytes(data)
    good = [token for token in TOKENS[:60] if token != 7]
    with Engine.open(tmp_path / "nan.gguf", backend="cpu") as damaged:
        context = damaged.context()
        context.feed(good[:30])
        for bad in ([7], [*good, 7], [4, 7, 4]):
            with pytest.raises(StreamError, match="not finite"):
                context.feed(bad)
        np.testing.assert_array_equal(context.feed(good[30:]), engine.context().feed(good))


def test_threads_each_drive_their_own_context(small):
    def answer(engine, seed):
        with engine.context() as context:
            context.feed(TOKENS[seed : seed + 40])
            return list(context.generate(max_tokens=20, seed=seed))

    with Engine.open(small, cache_slots=8) as engine, ThreadPoolExecutor(4) as pool:
        together = list(pool.map(answer, [engine] * 12, range(12)))
        assert together == [answer(engine, seed) for seed in range(12)]


def test_a_call_during_close_starts_no_new_tokenizer(small, monkeypatch):
    def close_and_call(pool, close=HelperPool.close):
        close(pool)
        with contextlib.suppress(InputError):
            engine.encode("as another thread might")

    monkeypatch.setattr(HelperPool, "close", close_and_call)
    before = set(threading.enumerate())
    with Engine.open(small, context_length=64, threads=1) as engine:
        engine.encode("a")
    wait_for(lambda: set(threading.enumerate()) <= before)


def test_closing_cancels_a_step_and_leaves_nothing_behind(small, capfd):
    def resources():
        mapped = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")), mapped

    gc.collect()
    threads, descriptors, resident = resources()
    engine = Engine.open(small, backend="cpu", threads=3)
    context = engine.context()
    started = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        step = pool.submit(context.feed, TOKENS * 50, progress=lambda *_: started.set())
        started.wait()
        engine.close()
        assert isinstance(step.exception(), Cancelled)
    del step
    gc.collect()
    wait_for(lambda: resources()[0] <= threads)  # a thread that has been joined may still be listed
    after = resources()
    assert after[1] == descriptors
    assert after[2] < resident + (20 << 20)
    assert capfd.readouterr() == ("", "")


def test_load_refuses_before_any_change(engine, small, tmp_path):
    saved, other = tmp_path / "a context", tmp_path / "other"
    context = engine.context()
    context.feed(TOKENS[:40])
    context.save(saved)
    with pytest.raises(InputError, match="empty"):
        context.load(saved)
    context.reset()
    data = saved.read_bytes()
    for at in (0, 8, 20, len(data) // 2, len(data) - 1):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
            other.write_bytes(damaged)
            with pytest.raises(InputError, match=r"damaged|not a saved context"):
                context.load(other)
    assert context.tokens == []
    reseeded = write_model(tmp_path / "reseeded.gguf", replace(PROFILES["small"], seed=1))
    for path, options, cause in (
        (reseeded, {}, "different model"),
        (small, {"kv": "f16"}, "cache format native"),
        (small, {"context_length": 39}, "holds 40 tokens"),
    ):
        with Engine.open(path, **options) as another, pytest.raises(InputError, match=cause):
            another.context().load(saved)


def test_a_context_saved_by_the_first_release_loads(engine):
    context = engine.context()
    context.load(SAMPLE)
    assert context.tokens == TOKENS[:30] and context.reusable(30) == 30
    got, want = context.feed([5]), engine.context().feed([*TOKENS[:30], 5])
    assert np.linalg.norm(got - want) < 0.06 * np.linalg.norm(want)  # another machine made it


def test_bad_settings_are_refused_by_name(engine, small):
    context = engine.context()
    context.feed([1])
    bad = {
        "temperature": float("nan"),
        "top_p": 2,
        "top_k": -1,
        "min_p": "x",
        "seed": 1.5,
        "max_tokens": -1,
    }
    for name, value in bad.items():
        with pytest.raises(InputError, match=name):
            context.generate(**{name: value})
    bad = {
        "kv": "q4",
        "backend": "vulkan",
        "io": 1,
        "policy": "",
        "wave": 0,
        "threads": True,
        "contexts": "2",
    }
    for name, value in bad.items():
        with pytest.raises(InputError, match=name):
            Engine.open(small, **{name: value})
