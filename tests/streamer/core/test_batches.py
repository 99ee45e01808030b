"""Company changes speed, never the answer: many contexts at once equal each one run alone."""

import asyncio
import random
import threading
from dataclasses import dataclass, field

import numpy as np
import pytest
from drafting import always_verify
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from dsv41_stream import AsyncContext, AsyncEngine, Cancelled, Engine
from dsv41_stream.core.job import Command
from dsv41_stream.speculative.controller import DraftToken
from dsv41_stream.speculative.proposer import Proposer
from dsv41_stream.tools.synth import write_model

CONTEXTS = 18  # more than a batch has rows
LENGTH = 300
GREEDY = {"temperature": 0, "ignore_eos": True}
seeds = st.integers(0, 1 << 30)


class Planted(Exception):
    pass


@dataclass
class Member:
    context: AsyncContext
    tokens: list = field(default_factory=list)
    sampled_from: dict = field(default_factory=dict)  # logits, by the length that they follow

    async def feed(self, rng):
        new = rng.choices(range(500), k=rng.choice([1, 9, 17, 40]))
        await self.context.feed(new)
        self.tokens += new

    async def generate(self, rng):
        """It ends by its limit, by a processor that raises, by a cancel, or by walking away."""
        ending = rng.choice(["limit", "limit", "error", "cancel", "leave"])
        after = rng.randrange(1, 8)
        start = len(self.tokens)
        seen = {}  # the engine may run ahead of what is read

        def watch(generated, logits):
            if ending == "error" and len(generated) == after:
                raise Planted
            seen[start + len(generated)] = logits.copy()
            return logits

        def cancel():
            return ending == "cancel" and len(self.tokens) >= start + after

        answer = self.context.generate(
            max_tokens=12, cancel=cancel, logits_processors=[watch], **GREEDY
        )
        try:
            async for token in answer:
                self.tokens.append(token)
                if ending == "leave" and len(self.tokens) == start + after:
                    await answer.aclose()
        except (Planted, Cancelled) as error:
            assert ending == ("error" if isinstance(error, Planted) else "cancel")
        else:
            assert ending != "error"
        self.sampled_from |= {length: seen[length] for length in range(start, len(self.tokens))}

    async def take_a_turn(self, rng, feeding):
        if not self.tokens or rng.random() < feeding:
            await self.feed(rng)
        await self.generate(rng)
        assert self.context.tokens == self.tokens

    def check(self, alone):
        if not self.sampled_from:
            return
        with alone.context() as context:
            want = context.feed(self.tokens, all_logits=True)
        for length, logits in self.sampled_from.items():
            np.testing.assert_array_equal(logits, want[length - 1])
            assert self.tokens[length] == logits.argmax()


def machine(engine, alone, run):
    class Crowd(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.members = [Member(engine.context())]

        @rule(count=st.sampled_from([1, 4, CONTEXTS]))
        def join(self, count):
            for _ in range(min(count, CONTEXTS - len(self.members))):
                self.members.append(Member(engine.context()))

        @precondition(lambda self: len(self.members) > 1)
        @rule(seed=seeds)
        def leave(self, seed):
            member = self.members.pop(seed % len(self.members))
            member.context.close()
            member.check(alone)

        @precondition(lambda self: len(self.members) < CONTEXTS)
        @rule(seed=seeds)
        def fork(self, seed):
            parent = self.members[seed % len(self.members)]
            self.members.append(Member(run(parent.context.fork()), list(parent.tokens)))

        @rule(seed=seeds)
        def run_together(self, seed, feeding=0.25):
            async def together():
                ready = [member for member in self.members if len(member.tokens) < LENGTH - 60]
                turns = [
                    member.take_a_turn(random.Random(seed + number), feeding)
                    for number, member in enumerate(ready)
                ]
                all_posted = threading.Event()  # so that they do meet, however threads are run
                engine._thread.post(Command(lambda _: all_posted.wait(60)))
                running = asyncio.gather(*turns)
                await asyncio.sleep(0)
                all_posted.set()
                await running

            run(together())

        def teardown(self):
            try:
                self.join(CONTEXTS)
                self.run_together(0)
                self.run_together(100, feeding=0)
                for member in self.members:
                    member.check(alone)
            finally:
                for member in self.members:
                    member.context.close()

    return Crowd


def guess_from(alone):
    """A stand-in for copies: the right token twice, and then a wrong one."""

    def guess(proposer, kv_id, tokens):
        if len(tokens) % 4:
            return []
        with alone.context() as context:
            context.feed(tokens)
            right = list(context.generate(max_tokens=3, **GREEDY))
        return [DraftToken(token, 0.95) for token in (*right[:2], abs(right[2] - 1))]

    return guess


@pytest.mark.parametrize(
    "model, draft",
    [
        ("small", "dspark"),
        ("narrow_granite", "copy"),
        pytest.param("small_v4", "copy", marks=pytest.mark.slow),
    ],
)
def test_contexts_that_join_leave_fail_fork_and_draft_each_equal_a_run_alone(
    request, tmp_path, monkeypatch, model, draft
):
    path = request.getfixturevalue(model)
    if draft == "dspark":
        draft = write_model(tmp_path / "draft.gguf", "small", draft=True)
    widest = [0]

    def on_record(record):
        if record["type"] == "step" and record["phase"] == "decode":
            widest[0] = max(widest[0], len(record["segments"]))

    common = {"backend": "cpu", "context_length": LENGTH, "threads": 1}
    crowded = {"contexts": CONTEXTS, "cache_slots": 30, "wave": 32, "draft": draft}
    with (
        Engine.open(path, **common) as alone,
        Engine.open(path, **common, **crowded, on_record=on_record) as engine,
        asyncio.Runner() as runner,
    ):
        always_verify(monkeypatch)
        monkeypatch.setattr(Proposer, "guess", guess_from(alone))
        run_state_machine_as_test(
            machine(AsyncEngine(engine), alone, runner.run),
            settings=settings(max_examples=2, stateful_step_count=10, phases=[Phase.generate]),
        )
        stats = engine.stats()
    assert widest[0] == 16
    assert 0 < stats.accepted_tokens < stats.drafted_tokens
