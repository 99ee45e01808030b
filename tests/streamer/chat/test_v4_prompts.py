"""V4's prompts, beside what deepseek-recipe makes of the same request."""

import json

import deepseek_recipe as recipe
import pytest
from chatting import ARGUMENTS, END, TOOLS, Script, assistant, calls_block, system, user
from playing import as_v4

from dsv41_stream import Engine

CALL = {"id": "1", "type": "function", "function": {"name": "tides", "arguments": "{}"}}
AGENT = [
    system("Be brief."),
    user("When is high tide?"),
    assistant("") | {"reasoning_content": "Ask.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "At noon."},
]


@pytest.fixture(scope="module")
def engines(small_v4):
    options = {"context_length": 2048, "threads": 1}
    with (
        Engine.open(small_v4, **options) as current,
        Engine.open(small_v4, revision="preview", **options) as preview,
    ):
        yield {"current": current, "preview": preview}


def recipes_prompt(messages, effort, **fields):
    body = {
        "model": "DeepSeek-V4-Pro",
        "messages": messages,
        "reasoning_effort": effort,
        **fields,
    }
    request = recipe.ChatCompletionRequest(body)
    conversation = request.convert(recipe.ConversionOptions()).conversation
    return recipe.DeepseekV4Encoding().render_conversation(conversation).prompt


@pytest.mark.parametrize(
    ("revision", "asked", "rendered"),
    [
        *(("current", effort, effort) for effort in ("none", "low", "high", "xhigh", "max")),
        *(("preview", effort, "low") for effort in ("low", "high", "xhigh")),
        ("preview", "max", "high"),
        ("preview", "none", "none"),
    ],
)
def test_prompts_are_the_recipes(engines, revision, asked, rendered):
    engine = engines[revision]
    for messages, fields in [
        (AGENT, {"tools": TOOLS}),
        (AGENT, {}),
        ([user("Hi."), assistant("Hello."), system("Now in French."), user("Again.")], {}),
        ([user("Some JSON?")], {"response_format": {"type": "json_object"}}),
    ]:
        ids = engine.encode_chat(messages, think=asked, **fields)
        assert ids == engine.encode(recipes_prompt(messages, rendered, **fields))


def test_an_agents_reminder_leaves_the_start_of_the_prompt_alone(engines):
    engine = engines["current"]
    history = [user("Hi."), assistant("Hello."), user("Again.")]
    plain, reminded = (
        engine.decode(engine.iter_tokens(engine.parse_chat({"messages": messages}, api="messages")))
        for messages in (history, [*history, system("Mind.")])
    )
    assert reminded == plain.replace(
        "Again.", "Again.\n\n<system-reminder>\nMind.\n</system-reminder>"
    )


def test_a_call_goes_back_into_the_prompt_as_it_was_written(engines, monkeypatch):
    engine = engines["current"]
    script = Script(engine, monkeypatch)
    script.text = f"Ask.</think>{as_v4(calls_block())}{END}"
    answer = engine.complete([user("?")], tools=TOOLS, think="low")
    [call] = answer.message["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == ARGUMENTS
    result = {"role": "tool", "tool_call_id": call["id"], "content": "At noon."}
    follow_up = engine.encode_chat([user("?"), answer.message, result], tools=TOOLS, think="low")
    assert engine.decode(follow_up).startswith(script.prompt + script.text)
