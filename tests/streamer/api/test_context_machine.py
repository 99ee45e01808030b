"""Whatever happens to a context, it goes on exactly as a cold read of its tokens would."""

import errno
import itertools
import os
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from dsv41_stream import Cancelled, Engine, InputError, ReadError
from dsv41_stream.api.waiting import run
from dsv41_stream.core import scheduler
from dsv41_stream.core.job import Command
from dsv41_stream.expert_store.readers import FileReader
from dsv41_stream.tools.synth import write_model

LENGTH = 400
seeds, sizes = st.integers(0, 1 << 30), st.sampled_from([1, 2, 8, 9, 10, 23, 70])
fractions = st.floats(0, 1)


def random_tokens(seed, count):
    return np.random.default_rng(seed).integers(500, size=count).tolist()


def cancel_after(polls):
    calls = itertools.count()
    return lambda: next(calls) >= polls


@contextmanager
def failing_reads(after):
    calls, preadv = itertools.count(), os.preadv

    def read(*args):
        if next(calls) >= after:
            raise OSError(errno.EIO, "Input/output error")
        return preadv(*args)

    with mock.patch("os.preadv", read), mock.patch.object(FileReader, "in_c", False):
        yield


def machine(engine, cold, folder):
    def cold_logits(tokens):
        cold.reset()
        return cold.feed(tokens, all_logits=True)

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.context, self.tokens, self.other = engine.context(), [], None

        def has_room(self):
            return len(self.tokens) < LENGTH - 80

        @precondition(has_room)
        @rule(seed=seeds, count=sizes, all_logits=st.booleans(), mark=fractions)
        def feed(self, seed, count, all_logits=False, mark=0):
            new = random_tokens(seed, count)
            self.tokens += new
            marks = [int(mark * len(self.tokens))]
            got = self.context.feed(new, all_logits, checkpoints=marks)
            want = cold_logits(self.tokens)
            np.testing.assert_array_equal(got, want[-count:] if all_logits else want[-1])
            assert self.context.tokens == self.tokens

        @precondition(lambda self: self.tokens and self.has_room())
        @rule(count=st.integers(1, 20))
        def generate_and_walk_away(self, count):
            new = list(
                itertools.islice(self.context.generate(temperature=0, ignore_eos=True), count)
            )
            self.tokens += new
            assert new == cold_logits(self.tokens)[-count - 1 : -1].argmax(1).tolist()
            assert self.context.tokens == self.tokens

        @rule(back=st.integers(0, 12) | st.integers(0, LENGTH))
        def rewind(self, back):
            del self.tokens[max(len(self.tokens) - back, 0) :]
            self.context.rewind(len(self.tokens))

        @rule()
        def fork(self):
            if self.other:
                self.other[0].close()
            self.other = self.context.fork(), list(self.tokens)

        @precondition(lambda self: self.other)
        @rule()
        def switch(self):
            self.other, (self.context, self.tokens) = (self.context, self.tokens), self.other

        @rule()
        def save_and_load(self):
            self.context.save(folder / "context")
            self.context.close()
            self.context = engine.context()
            self.context.load(folder / "context")

        @precondition(has_room)
        @rule(
            seed=seeds,
            count=sizes,
            after=st.integers(0, 60),
            by_disk=st.booleans(),
            feeding=st.booleans(),
        )
        def fail(self, seed, count, after, by_disk, feeding):
            new, cancel = random_tokens(seed, count), None if by_disk else cancel_after(after)
            try:
                with failing_reads(after if by_disk else 1 << 30):
                    if feeding or not self.tokens:
                        self.context.feed(new, cancel=cancel)
                        self.tokens += new
                    else:
                        self.tokens.extend(
                            self.context.generate(max_tokens=9, seed=seed, cancel=cancel)
                        )
            except (Cancelled, ReadError):
                if (committed := len(self.context.tokens) - len(self.tokens)) > 0:
                    assert len(self.context.tokens) >= scheduler.CHECKPOINT_SPACING  # a whole step
                    self.tokens += new[:committed]
            assert self.context.tokens == self.tokens
            run(engine._thread, Command(lambda _: None))  # a reader may leave in mid-step
            assert engine._core.loaded.store.experts.pinned == 0

        @rule()
        def be_refused(self):
            for bad in ([1, 2, 600], [1] * (LENGTH + 1), [], "text", [1.5]):
                with pytest.raises(InputError):
                    self.context.feed(bad)
            with pytest.raises(InputError):
                self.context.rewind(len(self.tokens) + 1)

        def teardown(self):
            try:
                self.feed(0, 1)
            finally:
                self.context.close()
                if self.other:
                    self.other[0].close()

    return Machine


@pytest.mark.parametrize(
    "model, kv, draft",
    [
        ("small", "native", None),
        ("small", "q8_0", "copy"),
        ("small", "f16", "dspark"),
        ("small", "f32", None),
        pytest.param("small_v4", "native", "copy", marks=pytest.mark.slow),
        ("narrow_granite", "native", None),
        ("narrow_granite", "q8_0", "copy"),
    ],
)
def test_a_context_equals_a_cold_read(request, tmp_path, monkeypatch, model, kv, draft):
    monkeypatch.setattr(scheduler, "CHECKPOINT_SPACING", 30)
    path, common = (
        request.getfixturevalue(model),
        {"kv": kv, "backend": "cpu", "context_length": LENGTH},
    )
    if draft == "dspark":
        draft = write_model(tmp_path / "draft.gguf", "small", draft=True)
    with (
        Engine.open(path, cache_slots=12, wave=24, draft=draft, threads=1, **common) as engine,
        Engine.open(path, threads=1, **common) as plain,
    ):
        run_state_machine_as_test(
            machine(engine, plain.context(), tmp_path),
            settings=settings(max_examples=12, stateful_step_count=25),
        )
