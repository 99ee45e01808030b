"""`complete` and `complete_batch`: offline work, on both engines."""

import asyncio
import threading
from typing import Literal

import pydantic
import pytest
from chatting import prose, system, user, wait_for

from dsv41_stream import AsyncEngine, Cancelled, Engine, InputError
from dsv41_stream.api import offline

OPTIONS = {"think": "off", "seed": 1, "max_tokens": 3, "ignore_eos": True}
ENDLESS = OPTIONS | {"max_tokens": None}


@pytest.fixture(scope="module")
def engine(small):
    with Engine.open(small, context_length="1K", contexts=2, threads=1) as engine:
        yield engine


def test_a_size_is_a_context_length(engine):
    assert engine.plan.context_length == 1024


def test_each_result_is_that_of_its_conversation_alone(engine, monkeypatch):
    monkeypatch.setattr(offline, "MAX_SUBMITTED", 5)
    conversations = [[user(prose(seed, 5 + 9 * seed))] for seed in range(12)]
    conversations[3] = [user(prose(0, 2000))]
    conversations[7] = [{"role": "nobody"}]
    conversations[8] = None
    reports = []
    results = engine.complete_batch(
        iter(conversations), progress=lambda *report: reports.append(report), reuse=False, **OPTIONS
    )
    for index, (messages, result) in enumerate(zip(conversations, results, strict=True)):
        if index in (3, 7, 8):
            assert isinstance(result, InputError)
        else:
            assert result == engine.complete(messages, reuse=False, **OPTIONS)
    assert reports == sorted(set(reports)) and reports[-1] == (12, 12)
    assert engine.complete_batch([]) == []


def test_conversations_with_one_system_prompt_run_together_whatever_their_order(engine):
    conversations = [[system(prose(n % 3, 200)), user(f"Task {n}")] for n in range(12)]
    results = engine.complete_batch(conversations, **OPTIONS)
    assert sum(result.cached_tokens < 200 for result in results) == 3


def test_an_error_while_decoding_is_one_conversations(engine):
    calls = []

    def fails_once(generated, logits):
        calls.append(None)
        return logits if len(calls) != 2 else 1 / 0

    results = engine.complete_batch([[user("a")]] * 3, logits_processors=[fails_once], **OPTIONS)
    assert sum(isinstance(result, ZeroDivisionError) for result in results) == 1


@pytest.mark.parametrize(
    ("conversations", "options", "cause"),
    [
        ([user("a")], {}, "list of conversations"),
        (["a", "b"], {}, "list of conversations"),
        ([[user("a")]], {"temperature": -1}, "temperature"),
        ([[user("a")]], {"progress": True, **OPTIONS}, "progress must be a function"),
    ],
)
def test_a_slip_that_concerns_all_of_them_raises(engine, conversations, options, cause):
    with pytest.raises(InputError, match=cause):
        engine.complete_batch(conversations, **options)


def test_a_cancel_ends_every_conversation(engine):
    cancel = threading.Event()
    threading.Timer(0.05, cancel.set).start()
    with pytest.raises(Cancelled):
        engine.complete_batch([[user("a")]] * 500, cancel=cancel, **ENDLESS)
    wait_for(lambda: not any(engine.request_counts()))


def test_the_async_engine_gives_the_same_and_stops_with_its_task(engine):
    conversations = [[user("a")], [user("b")]]

    async def main():
        wrapper = AsyncEngine(engine)
        alone = [await wrapper.complete(each, **OPTIONS) for each in conversations]
        together = await wrapper.complete_batch(conversations, **OPTIONS)
        assert [each.tokens for each in together] == [each.tokens for each in alone]
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(wrapper.complete_batch(conversations * 500, **ENDLESS), 0.05)

    asyncio.run(main())
    wait_for(lambda: not any(engine.request_counts()))


def test_a_pydantic_class_is_a_response_format(engine):
    class Harbour(pydantic.BaseModel, extra="forbid"):
        name: Literal["Brest", "Dover"]

    class Tide(pydantic.BaseModel, extra="forbid"):
        harbour: Harbour
        is_high: bool

    finished = engine.complete([user("?")], response_format=Tide, think="off", seed=0)
    assert Tide.model_validate_json(finished.message["content"]).harbour.name
