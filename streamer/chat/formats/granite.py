"""The demo model's format: the chat template in its file, and tool calls as a JSON list."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Sequence
from typing import Any, NoReturn

import deepseek_recipe as recipe
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from dsv41_stream.chat.parser import Parser
from dsv41_stream.common.validation import Json
from dsv41_stream.errors import InputError
from dsv41_stream.grammar.context import Schemas
from dsv41_stream.runtime.gguf.files import Keys
from dsv41_stream.runtime.models.base import Model
from dsv41_stream.tokenizer import Tokenizer

from .base import Tool, forces_call, offered_tools, tools_to_unwrap
from .granite_calls import CALLS, GraniteParser, calls_rules

# Breaks up markers in users' text while the template runs. No request holds a lone surrogate.
_BREAK = "\ud800"


def _to_json(value: object, indent: int | None = None) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which the model never saw in training."""
    return json.dumps(value, ensure_ascii=False, indent=indent)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


class GraniteFormat:
    temperature = 0.7

    def __init__(self, model: Model, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        source = Keys(model.files, "tokenizer.").text("chat_template")
        environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        environment.filters["tojson"] = _to_json
        environment.globals.update(strftime_now=time.strftime, raise_exception=_refuse)
        try:
            self._template = environment.from_string(source)
        except TemplateError as error:
            raise model.files.invalid(f"its chat template has an error ({error})") from error

    def render(self, conversation: recipe.Conversation) -> list[str]:
        messages = [self._message(message) for message in conversation.messages]
        start = messages.pop()["content"] if conversation.messages[-1].prefix else ""
        if forces_call(conversation):
            start += CALLS
        if conversation.response_format != "text" and messages:
            schema = conversation.response_schema
            rule = f" that matches this schema: {_to_json(schema)}" if schema else "."
            messages[-1]["content"] += self._inert(f"\n\nReply with only a JSON object{rule}")
        tools = [self._tool(tool) for tool in offered_tools(conversation)]
        try:
            prompt = self._template.render(
                messages=messages, tools=tools or None, add_generation_prompt=True
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(f"The model's chat template refused the messages: {error}") from error
        return [part.replace(_BREAK, "") for part in self._tokenizer.split(prompt + start)]

    def opening(self, conversation: recipe.Conversation) -> list[int]:
        return [self._tokenizer.special_token(CALLS)] if forces_call(conversation) else []

    def parser(self, conversation: recipe.Conversation, enforced: bool) -> Parser:
        names = [tool.name for tool in offered_tools(conversation)]
        if not names and conversation.tool_choice != "none":
            return Parser(self._tokenizer)
        last = conversation.messages[-1]
        begun = last.content if last.prefix else ""
        return GraniteParser(self._tokenizer, names, tools_to_unwrap(conversation), enforced, begun)

    def calls_rules(self, tools: Sequence[Tool], schemas: Schemas, lazy: bool) -> str:
        return calls_rules(self._tokenizer.special_token(CALLS), tools, schemas, lazy)

    def end_of_reasoning(self) -> None:
        return None

    def _inert(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._inert(key): self._inert(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._inert(item) for item in value]
        if not isinstance(value, str):
            return value
        parts = self._tokenizer.split(value)
        parts[1::2] = [_BREAK.join(marker) + _BREAK for marker in parts[1::2]]
        return "".join(parts)

    def _tool(self, tool: recipe.ToolDefinition) -> Any:
        function = {"name": tool.name, "description": tool.description}
        function |= {"parameters": tool.parameters}
        function = {key: value for key, value in function.items() if value is not None}
        return self._inert({"type": "function", "function": function})

    def _message(self, message: recipe.Message) -> Json:
        """The template renders only role and content, so earlier calls go into the content."""
        calls = []
        for call in message.tool_calls or ():
            calls.append({"name": call.name, "arguments": call.arguments})
            with contextlib.suppress(ValueError, RecursionError):
                calls[-1]["arguments"] = json.loads(call.arguments)
        content = self._inert(message.content)
        if calls:
            content += CALLS + self._inert(_to_json(calls))
        role = "system" if message.role == "latest_reminder" else message.role
        return {"role": role, "content": content}
