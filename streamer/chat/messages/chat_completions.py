"""Parses a request of OpenAI's Chat Completions API. `engine.chat` takes the same shapes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct

from dsv41_stream.common.json_data import sanitize
from dsv41_stream.common.validation import Json, parse
from dsv41_stream.errors import InputError

from .content import Part, read_content, text_of
from .conventions import V41_CONVENTIONS, Conventions
from .conversation import Request, RequestFields, make_request
from .history import History
from .images import ImageSet
from .tools import Custom, Function, Namespace, ToolSet, full_name

# Claude Code's, through a proxy. It changes with every request, and would defeat prefix reuse.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header.*?(?=\n|You are|\Z)\s*")


class _Invocation(Struct):
    name: str
    arguments: str | Json | None = None
    input: str = ""  # of a custom tool
    namespace: str | Namespace | None = None


class _Call(Struct):
    id: str | None = None
    function: _Invocation | None = None
    custom: _Invocation | None = None
    namespace: str | Namespace | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "latest_reminder"]
    content: str | list[str | Part] | None = None
    reasoning_content: str | None = None
    reasoning: Any = None  # the same, from clients of vLLM and OpenRouter
    thinking: Any = None  # and of Ollama
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    prefix: bool | None = None


class _Tool(Struct):
    function: Function | None = None
    custom: Custom | None = None
    namespace: str | Namespace | None = None


class _Body(RequestFields, kw_only=True):
    messages: list[_Message]
    tools: list[_Tool] | None = None
    response_format: Json | None = None
    format: Any = None  # Ollama's: "json", or a schema


def read_chat(
    body: Mapping[str, Any],
    think: str = "high",
    images: ImageSet | None = None,
    conventions: Conventions = V41_CONVENTIONS,
) -> Request:
    checked = sanitize(body)
    fields = parse(checked, _Body)
    if any(message.prefix for message in fields.messages[:-1] if message.role == "assistant"):
        raise InputError("Only the last message can have prefix set. Remove it from the others.")
    history = History(images, conventions)
    for message in fields.messages:
        _add_message(history, message)
    continued = any(message.prefix for message in fields.messages if message.role == "assistant")
    unread = []
    if checked.pop("add_generation_prompt", None) is False and not fields.continue_final_message:
        unread.append("add_generation_prompt")
    return make_request(
        checked,
        fields,
        history,
        _read_tools(fields.tools or [], conventions),
        response_format=fields.response_format or _ollama_format(fields.format),
        think=think,
        continued=continued,
        dropped=unread,
    )


def _ollama_format(value: object) -> Json | None:
    if isinstance(value, dict):
        return {"type": "json_schema", "schema": value}
    return {"type": "json_object"} if value == "json" else None


def _read_tools(tools: list[_Tool], conventions: Conventions) -> ToolSet:
    tool_set = ToolSet(conventions)
    for index, tool in enumerate(tools):
        if tool.function:
            tool.function.namespace = tool.function.namespace or tool.namespace
            tool_set.add(tool.function)
        elif tool.custom:
            tool_set.add_custom(tool.custom, tool.namespace)
        else:
            raise InputError(
                f'tools[{index}] has no function. Send {{"type": "function", "function": {{...}}}}.'
            )
    return tool_set


def _add_message(history: History, message: _Message) -> None:
    content = read_content(message.content)
    if message.role in ("system", "developer"):
        if content and isinstance(content[0], str):
            rest = _BILLING_HEADER.sub("", content[0])
            content[:1] = [rest] if rest else []
        if any(content):
            history.add("system", content)
    elif message.role == "tool":
        history.add_result(message.tool_call_id, content)
    elif message.role == "assistant":
        history.start_answer()
        spellings = (message.reasoning_content, message.reasoning, message.thinking)
        history.add_reasoning(next((text for text in spellings if text and type(text) is str), ""))
        history.add_text(text_of(content))
        for call in message.tool_calls or ():
            _add_call(history, call)
    else:
        history.add(message.role, content)


def _add_call(history: History, call: _Call) -> None:
    invocation = call.function or call.custom
    if invocation is None:
        raise InputError('A tool call has no function. Send {"function": {"name": ...}}.')
    name = full_name(invocation.name, invocation.namespace or call.namespace, history.conventions)
    arguments = invocation.arguments if call.function else {"input": invocation.input}
    history.add_call(call.id or "", name, arguments)
