"""The demo model's formats: the chat template in its file, and tool calls as a JSON list."""

from __future__ import annotations

import contextlib
import json
import re
import time
from collections.abc import Iterator
from typing import Any, NoReturn

import deepseek_recipe as recipe
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from dsv41_stream.chat.events import Piece, Text
from dsv41_stream.chat.messages import Json, Request
from dsv41_stream.chat.parser import Parser, Scanner
from dsv41_stream.errors import InputError
from dsv41_stream.runtime.model_files import Keys
from dsv41_stream.runtime.network import Model
from dsv41_stream.tokenizer import Tokenizer

_CALLS = "<|tool_call|>"
_CALL_OPENERS = (_CALLS, "<tool_call>")  # the model writes both
# Breaks up markers in users' text while the template runs. No request holds a lone surrogate.
_BREAK = "\ud800"
_BARE_OPENERS = ('[{"name":', '{"name":', '[{"arguments":', '{"arguments":')
_BETWEEN_CALLS = re.compile(r"(?:[\s\[\],]|<\|tool_call\|>|</?tool_call>)*")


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
        """Plain text at the even places, and markers at the odd ones."""
        messages = [self._message(message) for message in conversation.messages]
        start = messages.pop()["content"] if conversation.messages[-1].prefix else ""
        if conversation.tool_choice == "required":
            start += _CALLS
        if conversation.response_format != "text" and messages:
            schema = conversation.response_schema
            rule = f" that matches this schema: {_to_json(schema)}" if schema else "."
            messages[-1]["content"] += self._inert(f"\n\nReply with only a JSON object{rule}")
        tools = [self._tool(tool) for tool in conversation.tools]
        try:
            prompt = self._template.render(
                messages=messages, tools=tools or None, add_generation_prompt=True
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(f"The model's chat template refused the messages: {error}") from error
        return [part.replace(_BREAK, "") for part in self._tokenizer.split(prompt + start)]

    def parser(self, request: Request) -> Parser:
        conversation = request.conversation
        return _GraniteParser(conversation) if conversation.tools else Parser()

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
            content += _CALLS + self._inert(_to_json(calls))
        role = "system" if message.role == "latest_reminder" else message.role
        return {"role": role, "content": content}


class _GraniteParser(Parser):
    def __init__(self, conversation: recipe.Conversation) -> None:
        self._names = [tool.name for tool in conversation.tools]
        self._scanner = Scanner(_CALL_OPENERS)
        self._opening: str | None = ""  # the answer so far, while it may be a call with no marker
        if conversation.tool_choice == "required":
            self._scanner.push(_CALLS)

    def push(self, text: str) -> Iterator[Piece]:
        text = self._scanner.push(text)
        if self._opening is not None:
            self._opening += text
            dense = "".join(self._opening.split())
            if any(start.startswith(dense[: len(start)]) for start in _BARE_OPENERS):
                return
            text, self._opening = self._opening, None
        yield Text(text)

    def finish(self) -> Iterator[Piece]:
        calls = self._scanner.held
        text = (self._opening or "") + self._scanner.flush()
        dense = "".join(text.split())
        if any(f'"name":"{name}"' in dense for name in self._names):
            yield from self._calls(text)
        else:
            yield Text(text)
        if self._scanner.found:
            yield from self._calls(calls)

    def _calls(self, text: str) -> Iterator[Piece]:
        """Objects are read one by one, so that those before a cut still count."""
        found = False
        while True:
            gap = _BETWEEN_CALLS.match(text)
            text = text[gap.end() if gap else 0 :]
            if found and not text.startswith("{"):
                return
            try:
                call, end = json.JSONDecoder().raw_decode(text)
                name, arguments = call["name"], call.get("arguments", {})
            except (ValueError, RecursionError, TypeError, KeyError):
                self.withheld = True
                return
            yield from self.call(name, arguments if type(arguments) is str else _to_json(arguments))
            found, text = True, text[end:]
