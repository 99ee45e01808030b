"""Prompts that wait together share a wave, a common prefix, and the room of a context."""

import threading
from functools import partial

import numpy as np
import pytest
from chatting import prose, system, user
from picturing import encoder, png  # noqa: F401
from sharing import PROMPTS, Waves, assert_a_shared_wave_equals_each_alone, ids, together

from dsv41_stream import Cancelled, Engine, ReadError
from dsv41_stream.core.context_room import ContextRoom
from dsv41_stream.runtime.runner.model_runner import ModelRunner
from dsv41_stream.tools.synth import write_model

SIZES = {"context_length": 1024, "contexts": 4, "wave": 512, "threads": 1}
SAMPLED = {"max_tokens": 4, "seed": 0, "ignore_eos": True}


@pytest.mark.parametrize(
    "model, options",
    [
        ("small", {"cache_slots": 30}),
        ("narrow_granite", {}),
        ("small_v4", {"cache_slots": 80}),
        pytest.param("deep", {}, marks=pytest.mark.slow),
        pytest.param("deep", {"tail": "bounded"}, marks=pytest.mark.slow),
    ],
)
def test_a_shared_wave_gives_each_prompt_its_own_logits(request, model, options):
    waves = Waves()
    path = request.getfixturevalue(model)
    with Engine.open(path, **SIZES, **options, on_record=waves) as engine:
        assert_a_shared_wave_equals_each_alone(engine, waves, PROMPTS)


def test_with_images_and_a_draft(small, encoder, tmp_path):  # noqa: F811
    waves = Waves()
    draft = write_model(tmp_path / "draft.gguf", "small", draft=True)
    with Engine.open(small, **SIZES, vision=encoder, draft=draft, on_record=waves) as engine:
        first, second = (engine.encode_image(png(seed=seed)) for seed in (0, 1))
        prompts = [([], [5, first], {}), ([], [second, *ids(0, 9)], {}), PROMPTS[3]]
        assert_a_shared_wave_equals_each_alone(engine, waves, prompts)


@pytest.fixture(scope="module")
def engine(small):
    with Engine.open(small, **SIZES) as engine:
        yield engine


@pytest.mark.parametrize("fault", ["cancel", "read error"])
def test_a_fault_in_a_shared_wave_is_one_requests_and_leaves_no_trace(engine, monkeypatch, fault):
    def cancel(done, total):
        if fault == "cancel" and done > total // 2:
            raise Cancelled("enough")

    def write_inputs(runner, step, network, write=ModelRunner.write_inputs):
        if fault == "read error" and any(300 in s.token_ids for s in step.batch.segments):
            raise ReadError("a bad sector")
        write(runner, step, network)

    with engine.context() as victim, engine.context() as other, monkeypatch.context() as patch:
        victim.feed(ids(0, 20))
        patch.setattr(ModelRunner, "write_inputs", write_inputs)
        calls = [
            partial(other.feed, ids(1, 60), all_logits=True),
            partial(victim.feed, [300] * 60, progress=cancel),
        ]
        logits, error = together(engine, calls)
        assert isinstance(error, Cancelled if fault == "cancel" else ReadError)
        assert victim.tokens == ids(0, 20)
        with engine.context() as alone:
            np.testing.assert_array_equal(logits, alone.feed(ids(1, 60), all_logits=True))
        with engine.context() as alone:
            np.testing.assert_array_equal(victim.feed([5]), alone.feed([*ids(0, 20), 5]))


def ask(engine, messages, **options):
    return engine.complete(messages, **SAMPLED | options)


@pytest.mark.parametrize(
    "model, options",
    [
        ("small", {"contexts": 1}),
        ("small", {"wave": 64}),
        ("narrow_granite", {"wave": 64}),
        pytest.param("small_v4", {"wave": 64}, marks=pytest.mark.slow),
        pytest.param("deep", {"tail": "bounded"}, marks=pytest.mark.slow),
    ],
)
def test_a_prefix_is_computed_once_for_chats_that_arrive_together(request, model, options):
    """It ends inside a message, where a lone prompt keeps no checkpoint."""
    chats = [[user(prose(0, 200) + prose(seed, 40))] for seed in range(1, 5)]
    with Engine.open(request.getfixturevalue(model), **SIZES | options) as engine:
        ends = together(engine, [partial(ask, engine, chat) for chat in chats])
        computed = engine.stats().prefill_tokens
        alone = [ask(engine, chat, reuse=False) for chat in chats]
    assert [end.tokens for end in ends] == [end.tokens for end in alone]
    assert [end.cached_tokens >= 190 for end in ends] == [False, True, True, True]
    assert computed == sum(end.prompt_tokens - end.cached_tokens for end in ends)


@pytest.mark.parametrize("other", [{"cache_salt": "theirs"}, {"reuse": False}], ids=str)
def test_nothing_is_shared_across_salts_or_without_reuse(engine, other):
    chat = partial(ask, engine, [user(prose(1, 80))], cache_salt=str(other))
    ends = together(engine, [chat, partial(chat, **other)])
    assert [end.cached_tokens for end in ends] == [0, 0]


def test_chats_go_on_when_their_leader_or_another_in_their_wave_is_cancelled(engine):
    stop = threading.Event()
    chats = [[system(prose(2, 150)), user(str(number))] for number in range(3)]
    chats.append([user(prose(3, 50))])
    calls = [partial(ask, engine, chat) for chat in chats]
    calls[0] = partial(calls[0], cancel=stop, progress=lambda *_: stop.set())
    error, *ends = together(engine, calls)
    assert isinstance(error, Cancelled)
    assert [end.cached_tokens >= 150 for end in ends] == [False, True, False]
    assert [end.tokens for end in ends] == [ask(engine, c, reuse=False).tokens for c in chats[1:]]


def test_short_chats_share_a_contexts_room_and_take_turns_as_they_outgrow_it(
    narrow_granite, monkeypatch
):
    chats = [[user(prose(seed, 20))] for seed in range(12)]
    options = SAMPLED | {"max_tokens": 150}
    # Here a token takes far less than a context's overheads, so this makes 256 of them a context.
    monkeypatch.setattr(
        ContextRoom, "bytes_of", lambda room, n: room.whole_bytes * min(n, 256) // 256
    )
    waves = Waves()
    with Engine.open(narrow_granite, context_length=256, threads=1, on_record=waves) as engine:
        ends = engine.complete_batch(chats, **options)
        assert max(waves.sizes) > engine.plan.contexts
        assert sum(waves.sizes) > len(chats)  # some were preempted
        assert [end.tokens for end in ends] == [ask(engine, c, **options).tokens for c in chats]


def test_a_shared_context_keeps_no_more_pages_than_it_has_room_for(narrow_granite):
    def resident_bytes(memory):
        return 4096 * int(
            np.add.reduceat(memory != 0, range(0, len(memory), 4096)).astype(bool).sum()
        )

    with Engine.open(narrow_granite, context_length=2048, threads=1) as engine:
        for seed in range(engine.plan.contexts):
            ask(engine, [system(prose(0, 50)), user(prose(seed, 1900))])
        engine.complete_batch([[system(prose(0, 50)), user(str(n))] for n in range(20)], **SAMPLED)
        core = engine._core
        caches = core.executor.workers[0].caches
        conversations = core.pool._conversations
        assert len(conversations) > engine.plan.contexts
        assert sum(each.size for each in conversations.values()) <= core.pool.room.total_bytes
        for kv_id, conversation in conversations.items():
            assert resident_bytes(caches[kv_id].memory) <= conversation.size
