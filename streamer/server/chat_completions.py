"""OpenAI's Chat Completions."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from dsv41_stream.chat.events import (
    Event,
    Finished,
    Reasoning,
    Text,
    TokenLogprobs,
    ToolCall,
    ToolCallDelta,
)
from dsv41_stream.chat.messages import ImageSet, read_chat
from dsv41_stream.common.json_data import whole
from dsv41_stream.common.validation import Json
from dsv41_stream.core.generation import Generation

from .choices import Choices, ChoiceSettings
from .custom_calls import InputStream, input_of
from .encoding import JsonList
from .logprobs import entry_of
from .settings import Number, refuse_keys


class _Settings(ChoiceSettings, kw_only=True):
    logprobs: bool | int | None = None
    top_logprobs: Number = None


class ChatCompletion(Choices):
    id_prefix = "chatcmpl-"
    chunk_object = "chat.completion.chunk"
    whole_object = "chat.completion"

    def read(self, body: Json, images: ImageSet) -> Generation:
        refuse_keys(body, ("functions",), "Use tools.")
        settings = self.read_settings(body, _Settings)
        self.read_choice_settings(settings)
        if settings.logprobs or settings.top_logprobs:
            top_count = whole(settings.top_logprobs or 0)
            self.params = dataclasses.replace(self.params, logprobs=top_count)
        request = read_chat(body, self.options.think or "high", images)
        if self.choices > 1:
            self._request = request
        return self.chat(request)

    def advance(self) -> None:
        self.index += 1
        self.generation = self.frontend.chat(self._request, self.choice_params())

    def start(self) -> Iterator[Json]:
        self._text = bytearray()
        self._reasoning = bytearray()
        self._calls = JsonList()
        self._logprobs = JsonList()  # in a stream, those that have yet to go out
        self._call_id: str | None = None  # of the call that is being written
        self._call_index = -1
        self._input = InputStream()
        yield self.chunk({"delta": {"role": "assistant", "content": ""}})

    def empty_delta(self) -> Json:
        return {"delta": {"content": ""}}

    def add(self, event: Event) -> Iterator[Json]:
        if isinstance(event, TokenLogprobs):
            self._logprobs.append(entry_of(event, self.frontend.tokenizer))
        elif isinstance(event, Finished):
            fields = {"delta": {}} if self.streamed else {"message": self._message()}
            yield from self.finish(fields | self._take_logprobs(), event)
        elif not self.streamed:
            self._keep(event)
        elif delta := self._delta(event):
            yield self.chunk({"delta": delta} | self._take_logprobs())

    @property
    def size(self) -> int:
        answer = len(self._text) + len(self._reasoning) + self._calls.size
        return super().size + answer + self._logprobs.size

    def _take_logprobs(self) -> Json:
        if self.params.logprobs is None:
            return {}
        return {"logprobs": {"content": self._logprobs.take(), "refusal": None}}

    def _keep(self, event: Event) -> None:
        if isinstance(event, Text):
            self._text += event.text.encode()
        elif isinstance(event, Reasoning):
            self._reasoning += event.text.encode()
        elif isinstance(event, ToolCall):
            custom = self.declared(event.name).kind == "custom"
            self._calls.append(self._call(event, input_of(event) if custom else event.arguments))

    def _message(self) -> Json:
        message: Json = {"role": "assistant", "content": self._text.decode()}
        if self._reasoning:
            message["reasoning_content"] = self._reasoning.decode()
        if self._calls.count:
            message["content"] = message["content"] or None
            message["tool_calls"] = self._calls.take()
        return message

    def _call(self, call: ToolCall | ToolCallDelta, text: str) -> Json:
        tool = self.declared(call.name)
        fields: Json = {"id": call.id, "type": tool.kind}
        fields[tool.kind] = {
            "name": tool.name,
            "input" if tool.kind == "custom" else "arguments": text,
        }
        if tool.namespace:
            fields["namespace"] = tool.namespace
        return fields

    def _delta(self, event: Event) -> Json | None:
        if isinstance(event, Text):
            return {"content": event.text}
        if isinstance(event, Reasoning):
            return {"reasoning_content": event.text}
        if not isinstance(event, ToolCallDelta):
            return None
        if event.id != self._call_id:
            self._call_id = event.id
            self._call_index += 1
            self._input = InputStream()
            fields = self._call(event, "")
        elif self.declared(event.name).kind == "custom":
            fields = {"custom": {"input": self._input.push(event.arguments)}}
        else:
            fields = {"function": {"arguments": event.arguments}}
        return {"tool_calls": [{"index": self._call_index, **fields}]}
