"""Requests as real clients send them, which a stricter reader would refuse or misread."""

import json
from pathlib import Path

import pytest
from chatting import Script

from dsv41_stream.chat.messages.content import IMAGE_NOTE

LINES = Path(__file__).with_name("ordinary_requests.jsonl").read_text().splitlines()
REQUESTS = {request["name"]: request for request in map(json.loads, LINES)}
NO_THINKING = "Hello<｜Assistant｜></think>"
IN_THE_PROMPT = {
    "image in tool result": f"<tool_result>{IMAGE_NOTE}</tool_result>\n\nNever mind the picture.",
    "strict tool and schema": "## Response Format",
    "forced call with effort": "Hello<｜Assistant｜><think>",
    "json object": '{"type": "json_object"}',
    "empty parameters": '"name": "now"',
    "custom tool": '"name": "query"',
    "prompt list": "Two",
    "echo ids": "",
    "continue": f"{NO_THINKING}The\0",
    "thinking off": f"{NO_THINKING}\0",
    "reasoning field": "<think>I will save it.</think>",
    "empty tool_calls": "</think>Yes<｜end▁of▁sentence｜>",
    "pattern with a dash": r"^[\\w-.]+$",
    "tuple items": '"items": [{"type": "number"}, {"type": "number"}]',
    "dotted tool name": '"name": "files.read"',
    "whole number as a float": "Hello",
    "enable_thinking": f"{NO_THINKING}\0",
    "text between a call and its output": "</think>Wait.\n\n<｜DSML｜ calls>",
    "text before a tool_result": "<｜User｜><tool_result>done</tool_result>\n\nHere.",
}  # \0 stands for the prompt's end


@pytest.mark.parametrize("name", REQUESTS)
def test_an_ordinary_request_is_answered(engine, clients, monkeypatch, name):
    script = Script(engine, monkeypatch)
    script.text = "12345"
    body = REQUESTS[name]["body"]
    reply = clients.post(REQUESTS[name]["path"], **body)
    assert IN_THE_PROMPT[name] in script.prompt + "\0"
    if name == "prompt list":
        assert [choice["text"] for choice in reply["choices"]] == ["12", "12"]
    elif name == "echo ids":
        assert reply["choices"][0]["text"] == engine.decode([11, 12, 13]) + "1"
    elif name in ("continue", "thinking off", "enable_thinking"):
        assert reply["choices"][0]["message"] == {"role": "assistant", "content": "1234"}
    elif name == "whole number as a float":
        assert reply["usage"]["completion_tokens"] == 4
