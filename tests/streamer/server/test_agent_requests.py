"""What agents and SDKs send beside plain messages, and what they read from the replies."""

from chatting import END, TOOLS, Script, assistant, calls_block, prose, user
from serving import CHAT, COMPLETIONS, MESSAGES, RESPONSES

from dsv41_stream.chat.messages.content import TOOL_NOTE

TEXT = [{"type": "text", "text": "Ebb at nine."}]
FOUND = {"type": "search_result", "source": "log.txt", "title": "Brest", "content": TEXT}
RUN = {"type": "code_execution_tool_result", "tool_use_id": "1", "content": {"stdout": "9"}}
DOCUMENT = {"type": "document", "title": "Log", "source": {"type": "content", "content": TEXT}}


def test_blocks_with_text_reach_the_prompt_and_hosted_steps_leave_a_note(
    engine, clients, monkeypatch
):
    script = Script(engine, monkeypatch)
    hosted = [{"type": "mcp_tool_use", "id": "1", "name": "run", "input": {}}, RUN]
    result = {"type": "tool_result", "tool_use_id": "2", "content": [FOUND]}
    for messages, expected in [
        ([user([result])], "Brest\nlog.txt\nEbb at nine."),
        ([user([DOCUMENT])], "Log\nEbb at nine."),
        ([user("?"), assistant([*hosted, *TEXT]), user("!")], f"{TOOL_NOTE}\n\nEbb at nine."),
    ]:
        clients.post(MESSAGES, messages=messages)
        assert expected in script.prompt
    parts = [*TEXT, {"type": "encrypted_content", "encrypted_content": "Moor now."}]
    items = [user("?"), assistant("!"), {"type": "agent_message", "content": parts}]
    usage = clients.post(RESPONSES, input=items)["usage"]
    assert "<｜User｜>Ebb at nine.\n\nMoor now." in script.prompt
    counted = clients.openai.responses.input_tokens.count(model="any", input=items)
    assert counted.input_tokens == usage["input_tokens"]
    for lost in ({"type": "item_reference", "id": "msg_1"}, {"type": "memo", "content": TEXT}):
        status, reply = clients.fetch({"input": [lost, user("?")]}, RESPONSES)
        assert status == 400 and "input[0]" in reply["error"]["message"]


def test_the_items_of_a_response_have_ids_of_their_kinds(engine, clients, monkeypatch):
    Script(engine, monkeypatch).text = f"Hm.</think>Wait.{calls_block()}{END}"
    events = clients.events(RESPONSES, input="?", tools=[TOOLS[0]["function"]])
    ids = [item["id"] for item in events[-1]["response"]["output"]]
    assert [each.partition("_")[0] for each in ids] == ["rs", "msg", "fc"]
    assert all(e["item_id"] == ids[e["output_index"]] for e in events if "item_id" in e)


def test_an_empty_answer_is_still_a_message(engine, clients, monkeypatch):
    Script(engine, monkeypatch).text = END
    [item] = clients.post(RESPONSES, input="?", reasoning={"effort": "none"})["output"]
    assert item["id"].startswith("msg_") and item["content"][0]["text"] == ""


def test_message_start_has_the_figures_of_the_cache(clients):
    for more, is_reused in [("", False), ("", True), (prose(1, 300), True)]:
        start, *_, end, _ = clients.events(
            MESSAGES, messages=[user(prose(0, 200) + more)], max_tokens=1
        )
        assert start["message"]["usage"] == end["usage"] | {"output_tokens": 0}
        assert (end["usage"]["cache_read_input_tokens"] > 100) == is_reused


def test_a_format_is_enforced_or_refused_and_never_ignored(clients):
    form = {"type": "regex", "pattern": "ebb[0-9]"}
    ask = {"messages": [user("?")], "reasoning_effort": "none"}
    reply = clients.post(CHAT, **ask, response_format=form, max_tokens=9)
    assert reply["choices"][0]["message"]["content"][:-1] == "ebb"
    reply = clients.post(COMPLETIONS, prompt="?", response_format=form)
    assert reply["choices"][0]["text"][:-1] == "ebb"
    for form in (
        {"type": "regex"},
        {"type": "regex", "regex": "a", "pattern": "b"},
        {"type": "json_schema", "json_schema": {"schema": False}},
    ):
        assert clients.fetch(ask | {"response_format": form})[0] == 400
