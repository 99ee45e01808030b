"""Our readers of the three APIs, beside deepseek-recipe's own where that accepts the request."""

import json

import deepseek_recipe as recipe
import pytest
from chatting import SCHEMA, TOOLS, assistant, system, user

from dsv41_stream.chat.messages import read_chat
from dsv41_stream.chat.messages.anthropic import read_messages
from dsv41_stream.chat.messages.content import FILE_NOTE, IMAGE_NOTE
from dsv41_stream.chat.messages.conventions import V4_CONVENTIONS
from dsv41_stream.chat.messages.responses import read_responses
from dsv41_stream.errors import InputError

RECIPES = {
    read_chat: recipe.ChatCompletionRequest,
    read_responses: recipe.ResponsesRequest,
    read_messages: recipe.MessagesRequest,
}
FUNCTION = {"type": "function", "name": "tides", "description": "Tides.", "parameters": SCHEMA}
SEA = {"type": "namespace", "name": "sea", "description": "Of the sea.", "tools": [FUNCTION]}
TOOL = {"name": "tides", "input_schema": SCHEMA}
PICTURE = {"type": "image_url", "image_url": {"url": "data:,"}}


def rendered(conversation):
    return recipe.DeepseekV41Encoding().render_conversation(conversation).prompt


def prompt_of(read, **body):
    return rendered(read(body, "high").conversation)


def text(words, kind="text"):
    return {"type": kind, "text": words}


def calling(*ids, **more):
    function = {"name": "tides", "arguments": '{"harbour": "Brest"}'}
    calls = [{"id": each, "type": "function", "function": function, **more} for each in ids]
    return assistant("") | {"tool_calls": calls}


def result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def item(kind, call_id, **fields):
    return {"type": kind, "call_id": call_id, **fields}


def use(call_id):
    return {"type": "tool_use", "id": call_id, "name": "tides", "input": {"é": [1, 2.5]}}


def used(call_id, content):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content}


CHAT_HISTORY = [
    system("x-anthropic-billing-header: 1\n You are brief."),
    user([text("a"), text("b")]),
    calling("1", "2") | {"reasoning_content": "Hm."},
    result("2", "two"),
    result("1", [text("one")]),
    assistant("Done."),
    assistant("Quite."),
    user("More"),
    {"role": "latest_reminder", "content": "Today."},
]
RESPONSES_HISTORY = [
    {"role": "developer", "content": [text("Rules.", "input_text")]},
    user("?"),
    {"type": "reasoning", "summary": [], "content": [text("Hm.", "reasoning_text")]},
    assistant([text("Wait.", "output_text")]),
    item("function_call", "1", name="tides", namespace="sea", arguments="{}"),
    item("custom_tool_call", "2", name="apply_patch", input="*** Begin Patch"),
    item("custom_tool_call_output", "2", output="two"),
    item("function_call_output", "1", output=[text("one", "input_text")]),
    {"type": "web_search_call"},
    item("function_call_output", None, output="lost"),
]
MESSAGES_HISTORY = [
    user([text("a"), text("b")]),
    assistant([{"type": "thinking", "thinking": "Hm.", "signature": ""}, text("So."), use("1")]),
    user([used("1", [{"type": "tool_reference", "tool_name": "later"}]), text("Go on.")]),
    system("Mind."),
]


@pytest.mark.parametrize(
    ("read", "body"),
    [
        (read_chat, {"messages": CHAT_HISTORY, "tools": TOOLS}),
        (read_chat, {"messages": CHAT_HISTORY, "tools": TOOLS, "tool_choice": "none"}),
        (read_chat, {"messages": CHAT_HISTORY, "tools": TOOLS, "reasoning_effort": "none"}),
        (read_chat, {"messages": [user("?"), assistant("A") | {"prefix": True}]}),
        (read_chat, {"messages": [user("json")], "response_format": {"type": "json_object"}}),
        (read_chat, {"messages": [user("?")], "reasoning_effort": "ultra"}),
        (
            read_responses,
            {
                "instructions": "Be brief.",
                "input": RESPONSES_HISTORY,
                "tools": [SEA, {"type": "custom", "name": "apply_patch"}, {"type": "web_search"}],
                "reasoning": {"effort": "minimal", "summary": "auto"},
            },
        ),
        (
            read_responses,
            {
                "input": "?",
                "text": {"format": {"type": "json_schema", "name": "", "schema": SCHEMA}},
            },
        ),
        (
            read_messages,
            {
                "system": [text("X-Anthropic-Billing-Header: 1"), text("Be"), text("brief.")],
                "messages": MESSAGES_HISTORY,
                "tools": [TOOL, TOOL | {"name": "later", "defer_loading": True}],
                "output_config": {"effort": "max"},
            },
        ),
        (
            read_messages,
            {
                "messages": [user("?")],
                "tools": [TOOL, TOOL | {"name": "other"}],
                "tool_choice": {"type": "tool", "name": "other"},
                "thinking": {"type": "disabled"},
            },
        ),
    ],
)
def test_the_prompt_is_the_one_that_deepseek_gives(read, body):
    theirs = RECIPES[read](body | {"model": "DeepSeek-V4.1-Flash"})
    expected = rendered(theirs.convert(recipe.ConversionOptions()).conversation)
    assert prompt_of(read, **body) == expected

    render_v4 = recipe.DeepseekV4Encoding().render_conversation
    theirs = RECIPES[read](body | {"model": "DeepSeek-V4-Pro"}).convert(recipe.ConversionOptions())
    assert (
        render_v4(read(body, "high", conventions=V4_CONVENTIONS).conversation).prompt
        == render_v4(theirs.conversation).prompt
    )


def test_a_namespace_reads_the_same_in_chat_completions():
    namespace = {"name": "sea", "description": "Of the sea."}
    tools = [{"type": "function", "function": FUNCTION, "namespace": namespace}]
    messages = [user("?"), calling("1", namespace="sea"), result("1", "Noon.")]
    call = item("function_call", "1", name="tides", namespace="sea")
    call["arguments"] = '{"harbour": "Brest"}'
    items = [user("?"), call, item("function_call_output", "1", output="Noon.")]
    prompt = prompt_of(read_chat, messages=messages, tools=tools)
    assert prompt == prompt_of(read_responses, input=items, tools=[SEA])
    assert prompt.count('"sea::tides"') == 2 and "Of the sea.\\nTides." in prompt


def test_calls_keep_the_order_in_which_they_were_made():
    calls = [item("function_call", name, name=name, arguments="{}") for name in ("z", "a")]
    outputs = [item("function_call_output", name, output=name) for name in ("a", "z")]
    prompt = prompt_of(read_responses, input=[user("?"), *calls, *outputs])
    assert prompt.index('name="z"') < prompt.index('name="a"')
    assert "<tool_result>z</tool_result>\n\n<tool_result>a<" in prompt


def test_a_tool_that_a_search_found_is_shown_once_from_there_on():
    search = {"type": "tool_search", "execution": "client", "parameters": SCHEMA}
    items = [user("?")]
    for call_id in "12":
        items.append(item("tool_search_call", call_id, arguments={"harbour": "x"}))
        items.append(item("tool_search_output", call_id, tools=[SEA]))
    before, _, after = prompt_of(read_responses, input=items, tools=[search]).partition(
        "<｜User｜>"
    )
    assert "sea::tides" not in before and after.count('"name": "sea::tides"') == 1


@pytest.mark.parametrize(
    ("later", "note"),
    [
        ([user([PICTURE]), assistant("A cat."), user("Sure?")], IMAGE_NOTE),
        ([user([PICTURE]), user("Never mind.")], IMAGE_NOTE),
        ([calling("1"), result("1", [PICTURE])], IMAGE_NOTE),
        ([calling("1"), result("1", "It follows."), user([PICTURE])], IMAGE_NOTE),
        ([calling("1"), result("1", [{"type": "file", "file": {}}])], FILE_NOTE),
    ],
)
def test_media_that_a_person_has_not_just_sent_becomes_a_note(later, note):
    assert note in prompt_of(read_chat, messages=[user("Look."), *later])


@pytest.mark.parametrize(
    ("fields", "effort", "budget"),
    [
        ({}, "high", None),
        ({"think": False}, None, None),
        ({"think": "Low"}, "low", None),
        ({"reasoning": {"enabled": False}}, None, None),
        ({"reasoning": {"effort": "low", "max_tokens": 7.0}}, "low", 7),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, "high", 9),
        ({"thinking": {"type": "disabled"}, "reasoning_effort": "max"}, None, None),
        ({"thinking_token_budget": 0}, "high", 0),
        ({"thinking_budget_tokens": -1}, "high", None),
        ({"tools": TOOLS, "tool_choice": "required"}, None, None),
        ({"tools": TOOLS, "tool_choice": "required", "think": True}, "high", None),
    ],
)
def test_each_clients_way_to_set_thinking(fields, effort, budget):
    request = read_chat({"messages": [user("?")], **fields})
    conversation = request.conversation
    assert (conversation.thinking_mode, conversation.reasoning_effort) == (bool(effort), effort)
    assert request.thinking_budget == budget


def nested(depth):
    return json.loads('{"items":' * depth + "{}" + "}" * depth)


def tool_with(**function):
    return {"tools": [{"type": "function", "function": {"name": "f", **function}}]}


def test_a_bare_name_as_tool_choice_forces_that_tool():
    tools = [{"function": {"name": name}} for name in ("ebb", "web_search")]
    request = read_chat({"messages": [user("?")], "tools": tools, "tool_choice": "web_search"})
    conversation = request.conversation
    assert conversation.tool_choice == "required"
    assert [tool.name for tool in conversation.tools] == ["web_search"]


@pytest.mark.parametrize(
    ("nested", "schema"),
    [
        ({"name": "x", "schema": {"enum": [1]}}, {"enum": [1]}),
        ({"type": "object", "required": ["a"]}, {"type": "object", "required": ["a"]}),
        ({"schema": True}, {}),
        ({"name": "x"}, None),
    ],
)
def test_a_response_formats_schema_is_found(nested, schema):
    response_format = {"type": "json_schema", "json_schema": nested}
    request = read_chat({"messages": [user("?")], "response_format": response_format})
    assert request.conversation.response_schema == schema


def test_schemas_may_be_deep_and_hold_any_number():
    schema = nested(100) | {"maximum": 2**70, "title": "\ud800"}
    prompt = prompt_of(read_chat, messages=[user("?")], **tool_with(parameters=schema))
    assert prompt.count('"items"') == 100 and "1.18059" in prompt and "\ufffd" in prompt


LOOP = []
LOOP.append(LOOP)
DENSE_CALL = {"function": {"name": "f", "arguments": json.dumps({"a": [{}] * 20_000})}}
WORDY = {"name": "n", "description": "x" * 100_000}


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        (tool_with(parameters=nested(200)), "128 levels"),
        ({"messages": LOOP}, "128 levels"),
        (tool_with(parameters={"maximum": 10**400}), "maximum is too large"),
        (tool_with(name='a"b'), "cannot be named"),
        (tool_with(name=5), r"tools\[0\].function.name"),
        ({"tools": TOOLS * 2}, "Two tools"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "x"}}}, "not among"),
        (
            {"tools": [{"function": {"name": f"f{i}"}, "namespace": WORDY} for i in range(11)]},
            "rep",
        ),
        ({"messages": [assistant("") | {"tool_calls": [DENSE_CALL]}]}, "JSON values"),
        ({"messages": [user([PICTURE]), system("Mind.")]}, "not images"),
        ({"tools": TOOLS, "tool_choice": "x"}, "name one of the tools"),
        ({"continue_final_message": True}, "last message of the assistant"),
        ({"reasoning_effort": "very"}, "minimal, low"),
    ],
)
def test_what_cannot_be_rendered_is_refused_by_name(fields, complaint):
    with pytest.raises(InputError, match=complaint):
        read_chat({"messages": [user("?")], **fields})
