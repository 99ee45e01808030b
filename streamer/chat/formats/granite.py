"""The demo model's format: the chat template in its file, and tool calls as a JSON list."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Sequence
from typing import Any

import deepseek_recipe as recipe

from dsv41_stream.chat.parser import Parser
from dsv41_stream.common.validation import Json
from dsv41_stream.grammar.context import CompileContext
from dsv41_stream.runtime.models.base import Model
from dsv41_stream.tokenizer import Tokenizer

from .base import Format, Tool, forces_call, offered_tools, tools_to_unwrap
from .granite_calls import CALLS, GraniteParser, calls_rules
from .template import ChatTemplate, to_json


class GraniteFormat(Format):
    temperature = 0.7

    def __init__(self, model: Model, tokenizer: Tokenizer) -> None:
        super().__init__(model, tokenizer)
        self._template = ChatTemplate(model, tokenizer)

    def render(self, conversation: recipe.Conversation) -> list[str]:
        messages = [self._message(message) for message in conversation.messages]
        start = messages.pop()["content"] if conversation.messages[-1].prefix else ""
        if forces_call(conversation):
            start += CALLS
        if conversation.response_format != "text" and messages:
            schema = conversation.response_schema
            rule = f" that matches this schema: {to_json(schema)}" if schema else "."
            messages[-1]["content"] += self._template.escape(
                f"\n\nReply with only a JSON object{rule}"
            )
        tools = [self._tool(tool) for tool in offered_tools(conversation)]
        return self._template.render(start, messages=messages, tools=tools or None)

    def opening(self, conversation: recipe.Conversation) -> list[int]:
        return [self._tokenizer.special_token(CALLS)] if forces_call(conversation) else []

    def parser(self, conversation: recipe.Conversation, enforced: bool) -> Parser:
        names = [tool.name for tool in offered_tools(conversation)]
        if not names and conversation.tool_choice != "none":
            return Parser(self._tokenizer)
        last = conversation.messages[-1]
        prefix = last.content if last.prefix else ""
        return GraniteParser(
            self._tokenizer, names, tools_to_unwrap(conversation), enforced, prefix
        )

    def calls_rules(self, tools: Sequence[Tool], context: CompileContext, lazy: bool) -> str:
        return calls_rules(self._tokenizer.special_token(CALLS), tools, context, lazy)

    def _tool(self, tool: recipe.ToolDefinition) -> Any:
        function = {"name": tool.name, "description": tool.description}
        function |= {"parameters": tool.parameters}
        function = {key: value for key, value in function.items() if value is not None}
        return self._template.escape({"type": "function", "function": function})

    def _message(self, message: recipe.Message) -> Json:
        """The template renders only role and content, so earlier calls go into the content."""
        calls = []
        for call in message.tool_calls or ():
            calls.append({"name": call.name, "arguments": call.arguments})
            with contextlib.suppress(ValueError, RecursionError):
                calls[-1]["arguments"] = json.loads(call.arguments)
        content = self._template.escape(message.content)
        if calls:
            content += CALLS + self._template.escape(to_json(calls))
        role = "system" if message.role == "latest_reminder" else message.role
        return {"role": role, "content": content}
