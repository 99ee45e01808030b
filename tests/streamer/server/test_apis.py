"""The four APIs, through the vendors' own clients on a real socket."""

import json

import anthropic
import openai
import pytest
from chatting import (
    ARGUMENTS,
    END,
    INVOKE,
    SCHEMA,
    TOOLS,
    Answer,
    Script,
    assistant,
    calls_block,
    prose,
    user,
)
from serving import serve_command, serving

from dsv41_stream.errors import ReadError

FULL_ANSWER = f"Hm é.</think>Wait 潮.{calls_block(2)}{END}"
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture
def script(engine, monkeypatch):
    return Script(engine, monkeypatch)


def chat(clients, stream, messages, **options):
    if not stream:
        return clients.chat(messages, **options)
    with clients.openai.chat.completions.stream(
        model="any", messages=messages, stream_options={"include_usage": True}, **options
    ) as events:
        return events.until_done().current_completion_snapshot


def respond(clients, stream, **options):
    if not stream:
        return clients.openai.responses.create(model="any", **options)
    with clients.openai.responses.stream(model="any", **options) as events:
        events = list(events)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == events[-1].response.output_text
    return events[-1].response


def message(clients, stream, messages, **options):
    options = {"model": "any", "max_tokens": 999, "messages": messages} | options
    if not stream:
        return clients.anthropic.messages.create(**options)
    with clients.anthropic.messages.stream(**options) as events:
        return events.get_final_message()


@both_ways
def test_every_api_gives_the_engines_own_answer(engine, clients, stream):
    messages = [user(prose(0, 30))]
    expected = Answer(engine.chat(messages, think="off", temperature=0, max_tokens=20))
    prompt, greedy = expected.end.prompt_tokens, {"extra_body": {"temperature": 0}}
    reply = chat(clients, stream, messages, max_tokens=20, reasoning_effort="none", **greedy)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (
        expected.text,
        "length",
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (prompt, 20)
    assert reply.usage.prompt_tokens_details.cached_tokens == prompt - 1

    off = {"effort": "none"}
    reply = respond(clients, stream, input=messages, max_output_tokens=20, reasoning=off, **greedy)
    assert (reply.output_text, reply.status) == (expected.text, "incomplete")
    assert reply.usage.input_tokens_details.cached_tokens == prompt - 1

    reply = message(clients, stream, messages, max_tokens=20, **greedy)
    assert (reply.content[0].text, reply.stop_reason) == (expected.text, "max_tokens")
    usage = reply.usage
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (1, prompt - 1)
    count = clients.anthropic.messages.count_tokens(model="any", messages=messages)
    assert (count.input_tokens, usage.output_tokens) == (prompt, 20)


@both_ways
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions_continue_text_or_ids(engine, clients, stream):
    ids = [0, *engine.encode("<｜User｜>the sea")]
    with engine.context() as context:
        context.feed(ids)
        expected = engine.decode(context.generate(max_tokens=16, temperature=0))
    assert expected.endswith(END)
    for prompt in ("<｜User｜>the sea", [engine.decode(ids)], ids, [ids]):
        reply = clients.openai.completions.create(
            model="any", prompt=prompt, temperature=0, stream=stream
        )
        choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
        assert "".join(choice.text for choice in choices) == expected.removesuffix(END)
        assert choices[-1].finish_reason == "stop"


@both_ways
def test_chat_completions_call_tools_and_take_results(clients, script, stream):
    script.text = FULL_ANSWER
    reply = chat(clients, stream, [user("?")], tools=TOOLS)
    said = reply.choices[0].message
    assert (said.reasoning_content, said.content) == ("Hm é.", "Wait 潮.")
    assert [json.loads(call.function.arguments) for call in said.tool_calls] == [ARGUMENTS] * 2
    assert reply.choices[0].finish_reason == "tool_calls"
    assert 0 < reply.usage.completion_tokens_details.reasoning_tokens < 10

    script.text = f"</think>Noon.{END}"
    results = [{"role": "tool", "tool_call_id": c.id, "content": "12"} for c in said.tool_calls]
    second = chat(clients, stream, [user("?"), said.to_dict(), *results], tools=TOOLS)
    assert f"<think>{FULL_ANSWER}<｜User｜><tool_result>12" in script.prompt
    assert (second.choices[0].message.content, second.choices[0].finish_reason) == ("Noon.", "stop")
    assert second.usage.prompt_tokens_details.cached_tokens >= reply.usage.total_tokens - 1


@both_ways
def test_responses_call_tools_and_take_results(clients, script, stream):
    script.text = FULL_ANSWER
    tools = [{"type": "function", "name": "tides", "parameters": SCHEMA}]
    reply = respond(clients, stream, input="?", tools=tools)
    reasoning, _, *calls = reply.output
    assert (reasoning.content[0].text, reply.output_text) == ("Hm é.", "Wait 潮.")
    assert [json.loads(call.arguments) for call in calls] == [ARGUMENTS] * 2

    script.text = f"</think>Noon.{END}"
    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "12"} for c in calls
    ]
    history = [user("?"), *(item.to_dict() for item in reply.output), *results]
    second = respond(clients, stream, input=history, tools=tools)
    assert f"<think>{FULL_ANSWER}<｜User｜><tool_result>12" in script.prompt
    assert (second.output_text, second.status) == ("Noon.", "completed")


def test_responses_name_custom_and_namespaced_tools_as_they_were_given(clients, script):
    opening, closer, _ = INVOKE.partition("</｜DSML｜ parameter>\n")
    patch = opening.replace("tides", "apply_patch").replace("harbour", "input")
    patch += f"{closer}</｜DSML｜ invoke>\n"
    block = calls_block().replace(INVOKE, patch + INVOKE.replace("tides", "sea::tides"))
    script.text = f"</think>{block}{END}"
    inner = [{"type": "function", "name": "tides", "parameters": SCHEMA}]
    space = {"type": "namespace", "name": "sea", "description": "", "tools": inner}
    tools = [{"type": "custom", "name": "apply_patch"}, space]
    custom, call = respond(clients, True, input="?", tools=tools).output
    assert (custom.type, custom.input) == ("custom_tool_call", ARGUMENTS["harbour"])
    assert (call.namespace, call.name) == ("sea", "tides")


@both_ways
def test_messages_call_tools_and_take_results(clients, script, stream):
    script.text = FULL_ANSWER
    options = {
        "tools": [{"name": "tides", "input_schema": SCHEMA}],
        "thinking": {"type": "adaptive"},
    }
    reply = message(clients, stream, [user("?")], **options)
    thinking, text, *calls = reply.content
    assert (thinking.thinking, text.text, reply.stop_reason) == ("Hm é.", "Wait 潮.", "tool_use")
    assert [call.input for call in calls] == [ARGUMENTS] * 2 and thinking.signature

    script.text = f"</think>Noon.{END}"
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "12"} for call in calls]
    second = message(
        clients, stream, [user("?"), assistant(reply.content), user(results)], **options
    )
    assert f"<think>{FULL_ANSWER}<｜User｜><tool_result>12" in script.prompt
    assert (second.content[0].text, second.stop_reason) == ("Noon.", "end_turn")


@both_ways
def test_stop_strings(clients, script, stream):
    script.text = "one, two; three"
    choice = chat(clients, stream, [user("?")], stop="o;", reasoning_effort="none").choices[0]
    assert (choice.message.content, choice.finish_reason) == ("one, tw", "stop")
    reply = message(clients, stream, [user("?")], stop_sequences=["three", ";"])
    assert (reply.content[0].text, reply.stop_reason) == ("one, two", "stop_sequence")
    assert reply.stop_sequence == ";"


def test_messages_continue_a_started_answer_and_read_text_documents(clients, script):
    script.text = f" two{END}"
    source = {"type": "text", "media_type": "text/plain", "data": "Count."}
    reply = message(
        clients, False, [user([{"type": "document", "source": source}]), assistant("One,")]
    )
    assert script.prompt.endswith("<｜User｜>Count.<｜Assistant｜></think>One,")
    assert reply.content[0].text == " two"


def test_settings_that_the_library_drops_reach_the_sampler(clients, script):
    extra = {"top_k": 5, "min_p": 0.25}
    messages = [{"role": "developer", "content": "Be brief."}, user("?")]
    clients.chat(
        messages, temperature=0.25, top_p=0.5, seed=-1, max_completion_tokens=7, extra_body=extra
    )
    wanted = {"temperature": 0.25, "top_p": 0.5, "seed": None, "max_tokens": 7, **extra}
    assert script.options[-1] == wanted | {"ignore_eos": False}
    assert script.prompt.endswith("Be brief.<｜User｜>?<｜Assistant｜><think>")
    clients.chat(messages, seed=-2)
    assert script.options[-1]["seed"] == 2**64 - 2


@pytest.mark.parametrize(
    ("extra", "shown"),
    [
        ({"chat_template_kwargs": {"enable_thinking": False}}, "?<｜Assistant｜></think>"),
        ({"chat_template_kwargs": {"thinking": False}}, "?<｜Assistant｜></think>"),
        ({"chat_template_kwargs": {"thinking": True, "reasoning_effort": "low"}}, "Effort: 50"),
        ({"thinking": {"type": "disabled"}}, "?<｜Assistant｜></think>"),
        (
            {"tools": TOOLS, "tool_choice": "required"},
            "?<｜Assistant｜></think>\n\n<｜DSML｜ calls>",
        ),
    ],
)
def test_ways_to_switch_thinking(clients, script, extra, shown):
    clients.chat([user("?")], extra_body=extra)
    assert shown in script.prompt


def test_the_servers_thinking_default_yields_to_the_request(engine, script):
    with serving(engine, think="low") as clients:
        clients.chat([user("?")])
        respond(clients, False, input="?")
        message(clients, False, [user("?")])
        assert all("Effort: 50" in engine.decode(prompt) for prompt in script.prompts)
        message(clients, False, [user("?")], thinking={"type": "disabled"})
        assert "Effort" not in script.prompt


def test_models_are_listed_for_both_clients(clients):
    assert [model.id for model in clients.openai.models.list()] == [clients.engine.name]
    assert [model.display_name for model in clients.anthropic.models.list()] == [
        clients.engine.name
    ]


@both_ways
def test_refusals_come_in_each_apis_shape(clients, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(clients, stream, [user(prose(0, 5000))])
    assert caught.value.code == "context_length_exceeded"
    picture = "data:image/png;base64,AAAA"
    with pytest.raises(openai.BadRequestError, match="not images"):
        chat(clients, stream, [user([{"type": "image_url", "image_url": {"url": picture}}])])
    with pytest.raises(openai.BadRequestError, match="not images"):
        respond(clients, stream, input=[user([{"type": "input_image", "image_url": picture}])])
    with pytest.raises(openai.BadRequestError, match="whole conversation"):
        respond(clients, stream, input="?", previous_response_id="resp_1")
    image = {"type": "image", "source": {"type": "url", "url": f"{clients.url}/health"}}
    with pytest.raises(anthropic.BadRequestError, match="not images") as caught:
        message(clients, stream, [user([image])])
    assert caught.value.body["error"]["type"] == "invalid_request_error"


@both_ways
def test_a_failure_while_answering_reaches_the_client(clients, script, stream):
    script.text, script.error = "Half an", ReadError("The disk failed.")
    with pytest.raises(openai.APIError, match="disk failed"):
        chat(clients, stream, [user("?")])
    with pytest.raises(anthropic.APIError, match="disk failed"):
        message(clients, stream, [user("?")])
    if stream:
        *_, last = clients.openai.responses.create(model="any", input="?", stream=True)
        assert (last.type, last.response.error.message) == ("response.failed", "The disk failed.")


@pytest.mark.slow
def test_the_demo_answers_and_uses_a_tool(demo):
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tool = {"name": "get_weather", "description": "Get the current weather in a city"}
    tools, options = [tool | {"input_schema": city}], {"extra_body": {"temperature": 0}}
    question = user("What is the weather in Boston?")
    with serve_command(demo, "--context-length", 2048) as clients:
        reply = chat(clients, True, [user("What is the capital of France?")], temperature=0)
        assert "Paris" in reply.choices[0].message.content
        reply = message(clients, True, [question], tools=tools, **options)
        (call,) = reply.content
        assert (call.name, call.input) == ("get_weather", {"city": "Boston"})
        result = {"type": "tool_result", "tool_use_id": call.id, "content": '{"celsius": 17}'}
        history = [question, assistant(reply.content), user([result])]
        reply = message(clients, False, history, tools=tools, **options)
        assert "17" in reply.content[0].text and reply.usage.cache_read_input_tokens > 100
