"""What the model writes, as each API's client gets it: drafts, mentions and invalid values."""

import json

import anthropic
import openai
import pytest
from chatting import END, Script, user
from playing import dsml_call, parameter, schema_format, tool
from serving import serving

SCHEMA = {"type": "object", "properties": {"days": {"type": "array", "uniqueItems": True}}}
TOOL = {"name": "f", "strict": True}


@pytest.fixture(scope="module")
def clients(engine):
    with serving(engine, keep_alive=600) as clients:
        yield clients


@pytest.fixture
def script(engine, monkeypatch):
    return Script(engine, monkeypatch)


def test_only_the_call_that_is_made_is_streamed(clients, script):
    call = dsml_call("f", parameter("arguments", '{"days": [1]}', "false"))
    text = 'I use `<｜DSML｜ invoke name="f">`.'
    script.text = f"So:{call}</think>{text}{call}{END}"
    options = {"model": "m", "messages": [user("?")], "tools": [tool("f", SCHEMA)], "stream": True}
    chunks = clients.openai.chat.completions.create(**options)
    deltas = [chunk.choices[0].delta for chunk in chunks if chunk.choices]
    arguments = "".join(c.function.arguments or "" for d in deltas for c in d.tool_calls or ())
    assert ("".join(d.content or "" for d in deltas), json.loads(arguments)) == (
        text,
        {"days": [1]},
    )


def test_an_invalid_value_is_an_error_in_every_api(clients, script):
    ask = {"model": "m", "messages": [user("?")]}
    script.text = '{"days":[1,1]}' + END
    with pytest.raises(openai.InternalServerError, match="uniqueItems"):
        clients.openai.chat.completions.create(
            **ask, reasoning_effort="none", response_format=schema_format(SCHEMA)
        )
    with pytest.raises(openai.InternalServerError, match="uniqueItems"):
        clients.openai.completions.create(
            model="m", prompt="?", max_tokens=50, extra_body={"json_schema": SCHEMA}
        )

    script.text = "</think>" + dsml_call("f", parameter("days", "[1,1]", "false")) + END
    tools = [TOOL | {"type": "function", "parameters": SCHEMA}]
    events = list(clients.openai.responses.create(model="m", input="?", tools=tools, stream=True))
    assert events[-1].type == "response.failed"
    assert "response.function_call_arguments.done" not in [event.type for event in events]
    ask |= {"max_tokens": 500, "thinking": {"type": "adaptive"}, "stream": True}
    with pytest.raises(anthropic.APIStatusError, match="uniqueItems"):
        list(clients.anthropic.messages.create(**ask, tools=[TOOL | {"input_schema": SCHEMA}]))
