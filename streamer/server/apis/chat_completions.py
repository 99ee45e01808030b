"""OpenAI's Chat Completions."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from dsv41_stream import (
    Event,
    Finished,
    PreparedRequest,
    Reasoning,
    Text,
    TokenLogprobs,
    ToolCall,
    ToolCallDelta,
)
from dsv41_stream.common.json_data import int_if_whole
from dsv41_stream.common.validation import Json

from ..http.bodies import ImageData
from ..http.json_writer import JsonList
from .choices import ChoiceFields, ChoicesReply
from .custom_tools import CustomInputStream, custom_input
from .logprobs import logprobs_entry
from .sampling import Number, reject


class ChatCompletionRequest(ChoiceFields, kw_only=True):
    """The fields beside the prompt, which `Engine.parse_chat` validates."""

    functions: Any = None
    logprobs: bool | int | None = None
    top_logprobs: Number = None


class ChatCompletionReply(ChoicesReply):
    id_prefix = "chatcmpl-"
    chunk_object = "chat.completion.chunk"
    body_object = "chat.completion"

    def prepare(self, body: Json, images: ImageData) -> PreparedRequest:
        fields = self.parse_fields(body, ChatCompletionRequest)
        reject(fields, "functions", remedy="Use tools.")
        self.init_choices(fields)
        if fields.logprobs or fields.top_logprobs:
            self.options["logprobs"] = int_if_whole(fields.top_logprobs or 0)
        conversation = self.parse_prompt("chat", body, images)
        if self.num_choices > 1:  # otherwise its memory is freed now
            self._conversation = conversation
        return self.engine.prepare(conversation, **self.options)

    def prepare_choice(self, index: int) -> PreparedRequest:
        return self.engine.prepare(self._conversation, **self.choice_options(index))

    def start(self) -> Iterator[Json]:
        self._text = bytearray()
        self._reasoning = bytearray()
        self._calls = JsonList()
        self._logprobs = JsonList()  # in a stream, those that have yet to go out
        self._call_id: str | None = None  # of the call that is being written
        self._call_index = -1
        self._input = CustomInputStream()
        yield self.chunk({"delta": {"role": "assistant", "content": ""}})

    def empty_delta(self) -> Json:
        return {"delta": {"content": ""}}

    def add(self, event: Event) -> Iterator[Json]:
        if isinstance(event, TokenLogprobs):
            self._logprobs.append(logprobs_entry(event, self.engine))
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
        if "logprobs" not in self.options:
            return {}
        return {"logprobs": {"content": self._logprobs.take(), "refusal": None}}

    def _keep(self, event: Event) -> None:
        """Collect an event for a reply that is not streamed."""
        if isinstance(event, Text):
            self._text += event.text.encode()
        elif isinstance(event, Reasoning):
            self._reasoning += event.text.encode()
        elif isinstance(event, ToolCall):
            custom = self.tool(event.name).kind == "custom"
            self._calls.append(
                self._call(event, custom_input(event) if custom else event.arguments)
            )

    def _message(self) -> Json:
        message: Json = {"role": "assistant", "content": self._text.decode()}
        if self._reasoning:
            message["reasoning_content"] = self._reasoning.decode()
        if self._calls.count:
            message["content"] = message["content"] or None
            message["tool_calls"] = self._calls.take()
        return message

    def _call(self, call: ToolCall | ToolCallDelta, text: str) -> Json:
        tool = self.tool(call.name)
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
            self._input = CustomInputStream()
            fields = self._call(event, "")
        elif self.tool(event.name).kind == "custom":
            fields = {"custom": {"input": self._input.push(event.arguments)}}
        else:
            fields = {"function": {"arguments": event.arguments}}
        return {"tool_calls": [{"index": self._call_index, **fields}]}
