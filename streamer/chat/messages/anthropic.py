"""Parses a request of Anthropic's Messages API."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct

from dsv41_stream.common.json_data import sanitize
from dsv41_stream.common.validation import Json, parse
from dsv41_stream.errors import InputError

from .content import Part, read_content, read_parts, text_of
from .conventions import V41_CONVENTIONS, Conventions
from .conversation import Request, RequestFields, make_request
from .history import History
from .images import ImageSet
from .tools import Function, ToolSet

# Claude Code's. It changes with every request, and would defeat prefix reuse.
_BILLING_HEADER = "x-anthropic-billing-header"


class _Reference(Struct):
    name: str


class _Block(Part):
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str | None = None
    tool: _Reference | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Block] | None = None


class _Tool(Struct):
    name: str
    description: str | None = None
    input_schema: Json | None = None
    type: str | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class _Body(RequestFields, kw_only=True):
    messages: list[_Message]
    system: str | list[Part] | None = None
    tools: list[_Tool] | None = None
    output_format: Json | None = None  # the older place of `output_config.format`


def read_messages(
    body: Mapping[str, Any],
    think: str = "off",
    images: ImageSet | None = None,
    conventions: Conventions = V41_CONVENTIONS,
) -> Request:
    checked = sanitize(body)
    fields = parse(checked, _Body)
    history = History(images, conventions)
    system = fields.system
    if isinstance(system, list):
        system = [p for p in system if not (p.text or "").lower().startswith(_BILLING_HEADER)]
    if system is not None and fields.messages:
        history.add("system", read_content(system))
    for message in fields.messages:
        blocks = message.content
        if not isinstance(blocks, list):
            blocks = [_Block(text=blocks or "")]
        if message.role == "assistant":
            _add_answer(history, blocks)
        else:
            _add_message(history, "user" if message.role == "user" else "system", blocks)
    response_format = fields.output_config and fields.output_config.format
    return make_request(
        checked,
        fields,
        history,
        _read_tools(fields.tools or [], conventions),
        response_format=response_format or fields.output_format,
        think=think,
        continued=history.ends_in_text,  # this API's way to give the answer's prefix
    )


def _read_tools(tools: list[_Tool], conventions: Conventions) -> ToolSet:
    tool_set = ToolSet(conventions)
    for tool in tools:
        if tool.type not in (None, "custom") and tool.input_schema is None:
            # Without the tool, the model would make up what a search had found.
            raise InputError(
                f"{tool.name[:80]!r} is one of Anthropic's own tools, which this server does not "
                "have. Leave it out."
            )
        function = Function(tool.name, tool.description, tool.input_schema, tool.strict)
        tool_set.add(function, deferred=bool(tool.defer_loading))
    return tool_set


def _add_answer(history: History, blocks: list[_Block]) -> None:
    history.start_answer()
    for block in blocks:
        if block.type == "thinking":
            history.add_reasoning(block.thinking)
    for block in blocks:
        if block.type == "tool_use":
            history.add_call(block.id, block.name, block.input)
        elif block.type not in ("thinking", "redacted_thinking"):
            history.add_text(text_of(read_content([block])))


def _add_message(history: History, role: str, blocks: list[_Block]) -> None:
    parts: list[Part] = []
    new_tools = []
    for block in blocks:
        if block.type == "tool_result":
            content = read_parts(block.content)
            history.add_result(block.tool_use_id, read_content(content))
            if isinstance(content, list):
                new_tools += [part.tool_name for part in content if part.tool_name]
        elif block.type == "tool_addition" and block.tool:
            new_tools.append(block.tool.name)
        else:
            parts.append(block)
    if role == "system" and history.conventions.late_system:
        history.add(role, read_content(parts), new_tools)
        return
    if role == "system":
        history.add_reminder(read_content(parts))
    elif parts:
        history.add(role, read_content(parts))
    if new_tools:
        history.add("system", [], new_tools)
