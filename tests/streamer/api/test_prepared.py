"""`parse_chat`, `prepare` and `run`: the stages of `chat`, for hosts with an API of their own."""

import asyncio

import numpy as np
import pytest
from chatting import Answer, user

from dsv41_stream import AsyncEngine, Engine, InputError, PromptTooLong

GREEDY = {"temperature": 0, "max_tokens": 4}


@pytest.fixture(scope="module")
def engine(small):
    with Engine.open(small, context_length=256, threads=1, backend="cpu") as engine:
        yield engine


@pytest.mark.parametrize(
    ("api", "field"), [("chat", "messages"), ("messages", "messages"), ("responses", "input")]
)
def test_a_body_of_each_api_gets_the_prompt_and_answer_of_chat(engine, api, field):
    async def answer():
        awaited = AsyncEngine(engine)
        conversation = await awaited.parse_chat({field: messages}, api=api, think="off")
        assert list(engine.iter_tokens(conversation)) == engine.encode(engine.render(conversation))
        request = await awaited.prepare(conversation, **GREEDY)
        assert request.prompt_ids.tolist() == engine.encode_chat(messages, think="off")
        return Answer([event async for event in awaited.run(request)])

    messages = [user("Tides?")]
    assert asyncio.run(answer()).end.tokens == (
        Answer(engine.chat(messages, think="off", **GREEDY)).end.tokens
    )


def test_prompt_logprobs_are_the_scores_of_a_context(engine):
    request = engine.prepare("High water at six", prompt_logprobs=3, max_tokens=0)
    list(engine.run(request))
    scored, ids = list(request.prompt_logprobs()), request.prompt_ids.tolist()
    with engine.context() as context:
        logits = context.feed(ids, all_logits=True)[:-1].astype(np.float64)
    expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    assert [each.token for each in scored] == ids[1:]
    for each, row in zip(scored, expected, strict=True):
        assert each.logprob == pytest.approx(row[each.token], abs=1e-4)
        assert [token for token, _ in each.top] == np.argsort(-row)[:3].tolist()


def test_bad_input_is_refused_before_anything_runs(engine):
    with pytest.raises(PromptTooLong):
        engine.prepare([7] * 256)
    with pytest.raises(InputError, match="no token"):
        engine.prepare([engine.vocab_size])
    with pytest.raises(InputError, match="api is 'ollama'"):
        engine.parse_chat({}, api="ollama")
    request = engine.prepare("12", **GREEDY)
    list(engine.run(request))
    with pytest.raises(InputError, match="already run"):
        engine.run(request)
