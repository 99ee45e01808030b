"""Parses a request of OpenAI's Responses API."""

from __future__ import annotations

import json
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


class _Text(Struct):
    format: Json | None = None


class _Body(RequestFields, kw_only=True):
    input: str | list[Json] | None = None
    instructions: str | None = None
    tools: list[Json] | None = None
    text: _Text | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[str | Part] | None = None


class _AgentMessage(Struct):
    content: str | list[str | Part]


class _Reasoning(Struct):
    content: list[Part] | None = None


class _Call(Struct):
    call_id: str
    name: str = "tool_search"  # only its calls have no name
    namespace: str | None = None
    arguments: str | Json | None = None
    input: str = ""  # of a custom tool


class _Output(Struct):
    call_id: str | None = None
    output: str | list[str | Part] | None = None
    tools: list[Json] | None = None  # the result of a tool search


class _Group(Namespace, kw_only=True):
    tools: list[Json]


def read_responses(
    body: Mapping[str, Any],
    think: str = "high",
    images: ImageSet | None = None,
    conventions: Conventions = V41_CONVENTIONS,
) -> Request:
    checked = sanitize(body)
    fields = parse(checked, _Body)
    reader = _Reader(History(images, conventions))
    reader.add_tools(fields.tools or [], "tools")
    if fields.instructions:
        reader.history.add("system", [fields.instructions])
    if isinstance(fields.input, str):
        reader.history.add("user", [fields.input])
    else:
        for index, item in enumerate(fields.input or ()):
            reader.add_item(item, f"input[{index}]")
    return make_request(
        checked,
        fields,
        reader.history,
        reader.tool_set,
        response_format=fields.text and fields.text.format,
        think=think,
        dropped=reader.dropped,
    )


class _Reader:
    def __init__(self, history: History) -> None:
        self.history = history
        self.tool_set = ToolSet(history.conventions)
        self.dropped: list[str] = []  # hosted tools, and the items that they left

    def add_tools(
        self,
        tools: list[Json],
        where: str,
        namespace: Namespace | None = None,
        deferred: bool = False,
    ) -> list[str]:
        """Add the tools, and return their names as the model sees them."""
        names = []
        for index, tool in enumerate(tools):
            place = f"{where}[{index}]"
            kind = tool.get("type", "function")
            if kind == "function":
                function = parse(tool, Function, place)
                function.namespace = namespace or function.namespace
                names.append(self.tool_set.add(function, deferred=deferred))
            elif kind == "custom":
                custom = parse(tool, Custom, place)
                names.append(self.tool_set.add_custom(custom, namespace, deferred))
            elif kind == "namespace":
                group = parse(tool, _Group, place)
                names += self.add_tools(group.tools, f"{place}.tools", group, deferred)
            elif kind == "tool_search" and tool.get("execution") == "client":
                search = parse(tool | {"name": kind}, Function, place)
                names.append(self.tool_set.add(search, "tool_search", deferred))
            else:
                self.dropped.append(f"the tool {str(kind)[:40]}")
        return names

    def add_item(self, item: Json, where: str) -> None:
        history = self.history
        kind = item.get("type") or "message"
        if kind == "message":
            message = parse(item, _Message, where)
            content = read_content(message.content)
            if message.role == "assistant":
                history.add_text(text_of(content))
            else:
                roles = {"developer": "system" if history.conventions.late_system else "user"}
                history.add(roles.get(message.role, message.role), content)
        elif kind == "agent_message":  # Codex: a task from another agent, or its result
            history.add("user", read_content(parse(item, _AgentMessage, where).content))
        elif kind == "reasoning":
            parts = parse(item, _Reasoning, where).content or []
            history.add_reasoning("\n".join(part.text or "" for part in parts))
        elif kind in ("function_call", "custom_tool_call", "tool_search_call"):
            call = parse(item, _Call, where)
            arguments = {"input": call.input} if kind == "custom_tool_call" else call.arguments
            name = full_name(call.name, call.namespace, history.conventions)
            history.add_call(call.call_id, name, arguments)
        elif kind in ("function_call_output", "custom_tool_call_output"):
            output = parse(item, _Output, where)
            history.add_result(output.call_id, read_content(output.output))
        elif kind == "tool_search_output":
            output = parse(item, _Output, where)
            names = self.add_tools(output.tools or [], f"{where}.tools", deferred=True)
            history.add_result(output.call_id, [_found(output.tools or [])])
            if names:
                history.add("system", [], names)
        elif kind == "item_reference":
            raise InputError(
                f"{where} refers to a stored item, and this server stores none. Send the item "
                "itself, as clients do with store set to false."
            )
        elif item.get("content"):  # the model would answer without it
            raise InputError(f"{where} has the unknown type {str(kind)[:40]!r}. Send a message.")
        else:
            self.dropped.append(f"the item {str(kind)[:40]}")


def _found(tools: list[Any]) -> str:
    return json.dumps(tools, ensure_ascii=False, separators=(",", ":"))
