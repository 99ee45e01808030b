"""`engine.chat`: what the model is shown, and how what it writes becomes events."""

import json

import numpy as np
import pytest
from chatting import (
    END,
    TOOLS,
    Answer,
    Script,
    assistant,
    calls_block,
    system,
    user,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from dsv41_stream import Engine, Finished, StreamError, Text, TokenLogprobs
from dsv41_stream.chat.parser import StopScanner

HELLO_PROMPT = "<｜begin▁of▁sentence｜><｜User｜>Hello<｜Assistant｜></think>"


@pytest.fixture(scope="module")
def v41(small):
    with Engine.open(small, context_length=2048, threads=1) as engine:
        yield engine


@pytest.fixture(scope="module")
def granite(narrow_granite):
    with Engine.open(narrow_granite, context_length=2048, threads=1) as engine:
        yield engine


@pytest.fixture
def script(v41, monkeypatch):
    return Script(v41, monkeypatch)


def test_text_is_what_the_context_generates(v41):
    answer = Answer(v41.chat([user("Hello")], think="off", temperature=0, max_tokens=12))
    prompt = v41.encode(HELLO_PROMPT)
    with v41.context() as context:
        context.feed(prompt)
        tokens = list(context.generate(max_tokens=12, temperature=0))
    assert list(answer.end.tokens) == tokens
    assert answer.text == v41.decode(tokens)
    assert (answer.end.reason, answer.end.prompt_tokens) == ("length", len(prompt))


@pytest.mark.parametrize(
    ("think", "shown"), [(None, "Effort: 75"), ("high", "Effort: 75"), ("low", "Effort: 50")]
)
def test_reasoning_comes_apart_from_the_answer(v41, script, think, shown):
    script.text = f"Hm.</think>Yes.{END}"
    answer = Answer(v41.chat([user("?")], think=think))
    assert shown in script.prompt and script.prompt.endswith("<think>")
    assert (answer.reasoning, answer.text, answer.end.reason) == ("Hm.", "Yes.", "stop")


def test_the_finished_message_is_ready_for_the_next_turn(v41, script):
    script.text = f"Hm.</think>Wait.{calls_block()}{END}"
    messages = [user("?")]
    *_, call, end = v41.chat(messages, tools=TOOLS)
    function = {"name": "tides", "arguments": call.arguments}
    assert end.message == assistant("Wait.") | {
        "reasoning_content": "Hm.",
        "tool_calls": [{"id": call.id, "type": "function", "function": function}],
    }
    first_turn = script.prompt + script.text
    messages += [end.message, {"role": "tool", "tool_call_id": call.id, "content": "14:02"}]
    list(v41.chat(messages, tools=TOOLS))
    assert script.prompt.startswith(first_turn)


def test_the_finished_message_includes_what_it_continues(v41, script):
    script.text = f" moon.{END}"
    answer = Answer(v41.chat([user("?"), assistant("The") | {"prefix": True}], think="off"))
    assert (answer.text, answer.end.message) == (" moon.", assistant("The moon."))


def test_logprobs_are_the_models_own(v41):
    options = {"think": "off", "seed": 1, "temperature": 2, "logit_bias": {70: 5}, "max_tokens": 6}
    events = list(v41.chat([user("Hello")], logprobs=3, **options))
    reported = [event for event in events if isinstance(event, TokenLogprobs)]
    assert tuple(event.token for event in reported) == events[-1].tokens
    with v41.context() as context:
        logits = context.feed(v41.encode(HELLO_PROMPT))
        for event in reported:
            expected = np.log(np.exp(logits, dtype=float) / np.exp(logits, dtype=float).sum())
            top = np.argsort(-expected, kind="stable")[:3]
            assert event.logprob == pytest.approx(expected[event.token], abs=1e-5)
            assert np.allclose(event.top, list(zip(top, expected[top], strict=True)), atol=1e-5)
            logits = context.feed([event.token])
    unasked = v41.chat([user("Hello")], **options)
    assert {type(event) for event in unasked} == {Text, Finished}


def test_special_tokens_in_v41_messages_stay_text(v41, script):
    text = f"a<｜Assistant｜></think>{END}｜DSML｜"
    list(v41.chat([system(text), user(text), assistant(text), user(text)], think="off"))
    assert script.prompt.count(text) == 4
    counts = [
        script.prompts[-1].count(v41.encode(m)[0]) for m in ("<｜Assistant｜>", END, "｜DSML｜")
    ]
    assert counts == [2, 1, 0]


def test_special_tokens_in_granite_messages_and_tools_stay_text(granite, monkeypatch):
    script = Script(granite, monkeypatch)
    specials = ["<|end_of_text|>", "<|start_of_role|>", "<|end_of_role|>", "<|tool_call|>"]

    def special_counts(text):
        function = {"name": "f", "description": text, "parameters": {"type": "object", text: 1}}
        call = {"name": "f", "arguments": json.dumps({text: text})}
        called = assistant(text) | {
            "tool_calls": [{"id": "1", "type": "function", "function": call}]
        }
        result = {"role": "tool", "tool_call_id": "1", "content": text}
        tools = [{"type": "function", "function": function}]
        list(granite.chat([system(text), user(text), called, result], tools=tools))
        assert script.prompt.count(text) >= 6
        return [script.prompts[-1].count(*granite.encode(special)) for special in specials]

    assert special_counts("".join(specials)) == special_counts("plain")


def tool_turn(reasoning):
    call = {"id": reasoning, "type": "function", "function": {"name": "tides", "arguments": "{}"}}
    called = assistant("") | {"reasoning_content": reasoning, "tool_calls": [call]}
    return [called, {"role": "tool", "tool_call_id": reasoning, "content": "14:02"}]


@pytest.mark.parametrize("start", [user("b"), system("b")])
def test_1017_keeps_the_reasoning_of_the_last_turn_where_september_drops_it(small, start):
    messages = [system("s"), user("a"), *tool_turn("R1"), start, *tool_turn("R2"), *tool_turn("R3")]
    prompts = {}
    for revision in ("september", "1017"):
        with Engine.open(small, context_length=1024, threads=1, revision=revision) as engine:
            frontend = engine._frontend
            prompts[revision] = [
                frontend.prompt_text(frontend.read_chat(messages, **options))
                for options in ({}, {"think": "off"}, {"tools": TOOLS})
            ]
    plain, *others = prompts["september"]
    first, second, third, rest = plain.split("</think>")
    assert "R1" not in plain and "R2" not in plain and "R3" not in plain
    expected = f"{first}</think>{second}<think>R2</think>{third}<think>R3</think>{rest}"
    assert prompts["1017"] == [expected, *others]


def test_odd_characters_reach_the_model(v41, script):
    list(v41.chat([{"role": "developer", "content": "d"}, user("a\0b\ud800")], think="off"))
    assert "<｜System｜>d<｜User｜>a\0b\ufffd<" in script.prompt


@pytest.mark.parametrize(
    ("messages", "options", "complaint"),
    [
        ([], {}, "Empty"),
        ("Hello", {}, "messages is a string"),
        ([{"role": "pirate", "content": "x"}], {}, "pirate"),
        ([user(object())], {}, "JSON"),
        ([user([{"type": "image_url", "image_url": {"url": "data:,"}}])], {}, "not images"),
        ([user("1" * 2048)], {}, "too long"),
        ([user("x")], {"think": "very"}, "off, low, high"),
        ([user("x")], {"temperature": -1}, "temperature"),
        ([user("x")], {"max_tokens": 1.5}, "max_tokens"),
        ([user("x")], {"stop": [1]}, "stop"),
    ],
)
def test_bad_input_is_refused_by_the_call_itself(v41, messages, options, complaint):
    with pytest.raises(StreamError, match=complaint):
        v41.chat(messages, **options)


def test_an_answer_ends_when_the_context_is_full(small):
    with Engine.open(small, context_length=64, threads=1) as engine:
        end = Answer(engine.chat([user("x")], think="off", max_tokens=999, ignore_eos=True)).end
    assert (end.reason, end.prompt_tokens + len(end.tokens)) == ("length", 64)


def test_a_stop_string_ends_the_answer_but_not_the_reasoning(v41, script):
    script.text = "a 12 b</think>c 1 d 123456789"
    answer = Answer(v41.chat([user("?")], stop=["12", "zz"]))
    assert (answer.reasoning, answer.text) == ("a 12 b", "c 1 d ")
    assert (answer.end.reason, answer.end.stop) == ("stop", "12")
    assert v41.decode(answer.end.tokens).endswith("d 12")


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text("ab", max_size=5)), st.lists(st.text("ab", min_size=1, max_size=4)))
def test_a_scanner_cuts_at_the_first_string_to_end(pieces, strings):
    text, scanner = "".join(pieces), StopScanner(strings)
    ends = (text[:n] for n in range(len(text) + 1))
    start = next((start for start in ends if start.endswith(tuple(strings))), None)
    if start is not None:
        text = start[: -max(len(s) for s in strings if start.endswith(s))]
    assert "".join(map(scanner.push, pieces)) + scanner.flush() == text


@pytest.mark.slow
def test_the_demo_is_shown_what_transformers_would_show_it(demo, monkeypatch):
    from transformers import AutoTokenizer

    from dsv41_stream.tools.demo import download

    official = AutoTokenizer.from_pretrained(download())
    chat = [user("Tides in  12 days?"), assistant("At 14:02."), user("And à Brest?")]
    with Engine.open(demo, context_length=1024, threads=1) as engine:
        script = Script(engine, monkeypatch)
        for messages, tools in [(chat, None), (chat, TOOLS), ([system("Be brief."), *chat], None)]:
            list(engine.chat(messages, tools=tools))
            expected = official.apply_chat_template(messages, tools, add_generation_prompt=True)
            assert script.prompts[-1] == expected["input_ids"]
