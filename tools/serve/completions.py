"""OpenAI's Chat Completions and Completions."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from dsv41_stream.api.frontend import Frontend
from dsv41_stream.chat.events import Event, Finished, Reasoning, Text, ToolCall
from dsv41_stream.chat.messages import Json, read_chat
from dsv41_stream.core.generation import Generation
from dsv41_stream.errors import InputError

from .replies import Reply, flag, refuse_keys

COMPLETION_TOKENS = 16  # that API's default


def _usage(end: Finished) -> Json:
    return {
        "prompt_tokens": end.prompt_tokens,
        "completion_tokens": len(end.tokens),
        "total_tokens": end.prompt_tokens + len(end.tokens),
        "prompt_tokens_details": {"cached_tokens": end.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": end.reasoning_tokens},
    }


class _Choices(Reply):
    last_frame = b"data: [DONE]\n\n"
    _end: Finished
    _streams_usage: bool

    def _envelope(self, kind: str, choice: Json, reason: str | None = None) -> Json:
        choice = {"index": 0, **choice, "logprobs": None, "finish_reason": reason}
        head = {"id": self.id, "object": kind, "created": self.created, "model": self.model}
        return head | {"choices": [choice]}

    def _finish(self, kind: str, choice: Json, end: Finished) -> Iterator[Json]:
        self._end = end
        yield (last := self._envelope(kind, choice, end.reason))
        if self._streams_usage:
            yield last | {"choices": [], "usage": _usage(end)}

    def _whole(self, kind: str, choice: Json) -> Json:
        return self._envelope(kind, choice, self._end.reason) | {"usage": _usage(self._end)}


class ChatCompletion(_Choices):
    id_prefix = "chatcmpl-"

    def read(self, body: Json, frontend: Frontend, think: str | None) -> Generation:
        refuse_keys(body, ("functions",), "Use tools.")
        self._streams_usage = flag(body.get("stream_options"), "include_usage")
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[Json] = []
        return frontend.chat(read_chat(body, think or "high"), self.settings)

    def start(self) -> Iterator[Json]:
        yield self._chunk({"role": "assistant", "content": ""})

    def add(self, event: Event) -> Iterator[Json]:
        match event:
            case Text(text):
                self._text.append(text)
                yield self._chunk({"content": text})
            case Reasoning(text):
                self._reasoning.append(text)
                yield self._chunk({"reasoning_content": text})
            case ToolCall():
                function = {"name": event.name, "arguments": event.arguments}
                call = {"id": event.id, "type": "function", "function": function}
                yield self._chunk({"tool_calls": [{"index": len(self._calls), **call}]})
                self._calls.append(call)
            case Finished():
                yield from self._finish("chat.completion.chunk", {"delta": {}}, event)

    def whole(self) -> Json:
        message: Json = {"role": "assistant", "content": "".join(self._text)}
        if self._reasoning:
            message["reasoning_content"] = "".join(self._reasoning)
        if self._calls:
            message |= {"content": message["content"] or None, "tool_calls": self._calls}
        return self._whole("chat.completion", {"message": message})

    def _chunk(self, delta: Json) -> Json:
        return self._envelope("chat.completion.chunk", {"delta": delta})


class Completion(_Choices):
    id_prefix = "cmpl-"
    bytes_per_value = 10  # room for a whole context of token ids

    def read(self, body: Json, frontend: Frontend, think: str | None) -> Generation:
        refuse_keys(body, ("suffix",))
        prompt = body.get("prompt")
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            prompt = prompt[0]
        ids = isinstance(prompt, list) and all(type(token) is int for token in prompt)
        if prompt is None or not (ids or isinstance(prompt, str)):
            raise InputError("prompt must be one string, or one list of token ids.")
        if self.settings.max_tokens is None and body.get("max_tokens") is None:
            self.settings = dataclasses.replace(self.settings, max_tokens=COMPLETION_TOKENS)
        if flag(body, "echo") and ids:
            raise InputError("echo needs a prompt that is text.")
        self._streams_usage = flag(body.get("stream_options"), "include_usage")
        self._text = [prompt] if flag(body, "echo") else []
        return frontend.completion(prompt, self.settings)

    def start(self) -> Iterator[Json]:
        yield from (self._envelope("text_completion", {"text": text}) for text in self._text)

    def add(self, event: Event) -> Iterator[Json]:
        if isinstance(event, Finished):
            yield from self._finish("text_completion", {"text": ""}, event)
        elif isinstance(event, Text):
            self._text.append(event.text)
            yield self._envelope("text_completion", {"text": event.text})

    def whole(self) -> Json:
        return self._whole("text_completion", {"text": "".join(self._text)})
