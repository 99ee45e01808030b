"""Penalties, bias and the caller's processors, through `generate`."""

from collections import Counter

import numpy as np
import pytest
from drafting import always_verify

from dsv41_stream import Engine, InputError

PROMPT = [0, 11, 12, 13, 11, 40, 41, 42] * 2


@pytest.fixture(scope="module")
def engine(small):
    with Engine.open(small, context_length=256, threads=1) as engine:
        yield engine


def generate(engine, **options):
    with engine.context() as context:
        context.feed(PROMPT)
        return list(context.generate(**{"max_tokens": 12, "ignore_eos": True, **options}))


def recorder(calls):
    def record(generated, logits):
        calls.append((generated.tolist(), logits.copy()))
        return logits

    return record


@pytest.mark.parametrize(("repetition", "presence", "frequency"), [(1.5, 0.25, 2), (0.5, -1, 0)])
def test_bias_then_penalties_then_the_callers_processor(engine, repetition, presence, frequency):
    calls = []
    bias = {12: 30, 50: 18, 13: -np.inf}
    tokens = generate(
        engine,
        temperature=0,
        logit_bias=bias,
        repetition_penalty=repetition,
        presence_penalty=presence,
        frequency_penalty=frequency,
        logits_processors=[recorder(calls)],
    )
    assert max(Counter(tokens).values()) > 2
    with engine.context() as context:
        rows = context.feed(PROMPT + tokens[:-1], all_logits=True)[len(PROMPT) - 1 :]
    for step, (expected, (generated, logits)) in enumerate(zip(rows, calls, strict=True)):
        expected[list(bias)] += list(bias.values())
        for token in {*PROMPT, *generated}:
            expected[token] *= 1 / repetition if expected[token] > 0 else repetition
        for token, count in Counter(generated).items():
            expected[token] -= presence + frequency * count
        np.testing.assert_allclose(logits, expected, rtol=1e-5, atol=1e-5)
        assert (generated, logits.argmax()) == (tokens[:step], tokens[step])


def test_a_processor_is_called_once_for_each_kept_token_under_a_draft(engine, small, monkeypatch):
    always_verify(monkeypatch)
    options = {"seed": 3, "logit_bias": {11: 9, 12: 9}, "frequency_penalty": 0.1, "max_tokens": 60}
    calls = []
    with Engine.open(small, context_length=256, threads=1, draft="copy") as drafting:
        tokens = generate(drafting, logits_processors=[recorder(calls)], **options)
        stats = drafting.stats()
    assert stats.drafted_tokens > stats.accepted_tokens
    assert tokens == generate(engine, **options)
    assert [generated for generated, _ in calls] == [tokens[:step] for step in range(60)]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"logits_processors": [lambda _, logits: logits[1:]]}, "shape"),
        ({"logits_processors": [lambda _, logits: logits * np.nan]}, "No token can be drawn"),
        ({"logits_processors": print}, "list of functions"),
        ({"logit_bias": {10**6: 1}}, "names the token"),
        ({"logit_bias": {1: np.nan}}, "logit_bias"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"temperature": 10**400}, "temperature"),
    ],
)
def test_a_bad_option_fails_only_its_own_request(engine, options, complaint):
    with pytest.raises(InputError, match=complaint):
        generate(engine, **options)
    assert len(generate(engine)) == 12
