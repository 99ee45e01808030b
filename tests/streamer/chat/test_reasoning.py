"""A reasoning always leads to an answer: the model neither ends inside it nor loops there."""

import random

import pytest
from chatting import END, TOOLS, Answer, calls_block, prose, user
from drafting import always_verify
from playing import Model

from dsv41_stream import Engine
from dsv41_stream.chat.loops import LoopDetector


@pytest.fixture(scope="module")
def engine(small):
    with Engine.open(small, context_length=2048, threads=1) as engine:
        yield engine


@pytest.fixture(scope="module")
def v41(engine):
    return Model(engine._frontend, END)


def test_an_end_token_that_the_reasoning_quotes_ends_nothing(v41):
    answer = v41.write(f"It ends with {END}, so.</think>Yes.", think="high", tools=None)
    assert (answer.text, answer.end.reason, v41.replaced) == ("Yes.", "stop", 1)


@pytest.mark.parametrize("reasoning", ["So.", calls_block().replace("tides", "unknown")])
def test_a_model_that_insists_on_ending_in_its_reasoning_has_to_answer(v41, reasoning):
    tokens = v41.tokens(reasoning + END * 9)
    [seven] = v41.tokens("7")
    events = v41.events(tokens, think="high", tools=TOOLS, logit_bias={seven: 0.5})
    answer = Answer(events)
    assert (answer.reasoning, answer.text, answer.calls) == (reasoning + "7", "7", [])
    assert answer.end.reason == "stop"


def first_loop(tokens):
    detector = LoopDetector()
    return next((index + 1 for index, token in enumerate(tokens) if detector.push(token)), None)


@pytest.mark.parametrize("length", [1, 7, 128, 500, 4096])
def test_a_passage_of_any_length_is_a_loop_after_four_times_and_512_tokens(length):
    rng = random.Random(length)
    start, passage = (rng.choices(range(129_280), k=count) for count in (100, length))
    needed = len(start) + max(512, 4 * length)
    assert needed <= first_loop(start + passage * (5 + 600 // length)) < needed + 32


def test_text_that_is_much_alike_is_no_loop():
    rows = [token for row in range(400) for token in [1, 2, 3, 4, 5, 6, 7, 10 + row]]
    assert first_loop(rows) is None
    assert first_loop(list(range(1000)) * 3 + [5] * 400 + rows) is None


def test_a_loop_ends_the_reasoning_and_an_answer_may_repeat_itself(v41):
    passage = prose(1, 10)
    answer = v41.write(passage * 130, think="high", tools=None)
    assert answer.reasoning == (passage * 52)[:512]
    assert answer.text == (passage * 130)[513:]


@pytest.mark.slow
def test_a_draft_does_not_move_the_end_of_a_loop(engine, small, monkeypatch):
    always_verify(monkeypatch)
    [seven] = engine.encode("7")
    options = {"temperature": 0, "logit_bias": {seven: 100}, "max_tokens": 530}
    with Engine.open(small, draft="copy", context_length=2048, threads=1) as drafting:
        answers = [Answer(each.chat([user("?")], **options)) for each in (engine, drafting)]
        assert drafting.stats().drafted_tokens > 0
    assert [(a.reasoning, a.text) for a in answers] == [("7" * 512, "7" * 17)] * 2
