"""OpenAI's Responses, without stored responses: a client sends the whole conversation."""

from __future__ import annotations

import itertools
import re
from collections import deque
from collections.abc import Iterator
from typing import Any

from msgspec import Raw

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

from ..errors import HttpError
from ..http.bodies import ImageData
from ..http.json_writer import JsonList, encoded
from .base import Reply
from .custom_tools import CustomInputStream, custom_input
from .logprobs import logprobs_entry
from .sampling import Number, SamplingFields, reject

# The request's fields that a response repeats, with their defaults.
_ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}
_LINE_BREAKS = re.compile("[\r\n]")  # between the tokens of JSON, they would end an event
_MAX_PENDING_LOGPROBS = 1024  # more tokens than a partly matched stop string can hold back
# For each kind of tool: the type of its calls, and the field that holds what the model wrote.
_CALLS = {
    "function": ("function_call", "arguments"),
    "custom": ("custom_tool_call", "input"),
    "tool_search": ("tool_search_call", "arguments"),
}
_ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "custom_tool_call": "ctc",
    "tool_search_call": "tsc",
}


class ResponsesRequest(SamplingFields, kw_only=True):
    """The fields beside the prompt, which `Engine.parse_chat` validates."""

    top_logprobs: Number = None
    include: list[str] | None = None
    # These need stored state, and are rejected.
    previous_response_id: Any = None
    conversation: Any = None
    background: Any = None
    prompt: Any = None


def reject_stored_state(fields: ResponsesRequest) -> None:
    names = ("previous_response_id", "conversation", "background", "prompt")
    reject(fields, *names, remedy="Send the whole conversation as input: its start is cached.")


def _part(kind: str, text: str, logprobs: object) -> Json:
    extra: Json = {"annotations": [], "logprobs": logprobs} if kind == "output_text" else {}
    return {"type": kind, "text": text, **extra}


class ResponsesReply(Reply):
    id_prefix = "resp_"

    def prepare(self, body: Json, images: ImageData) -> PreparedRequest:
        fields = self.parse_fields(body, ResponsesRequest)
        reject_stored_state(fields)
        if fields.top_logprobs or "message.output_text.logprobs" in (fields.include or ()):
            self.options["logprobs"] = int_if_whole(fields.top_logprobs or 0)
        self._echo = {}
        for key, default in _ECHOED.items():
            self._echo[key] = encoded(default if body.get(key) is None else body[key])
        self._status_fields: Json = {"status": "in_progress"}
        self._numbers = itertools.count()
        self._items: list[Raw] = []  # those that have ended
        self._items_size = 0
        self._item_id = ""  # of the open item
        self._open: str | None = None  # "output_text", "reasoning_text" or "call"
        self._text = bytearray()
        self._logprobs = JsonList()
        self._pending_logprobs: deque[TokenLogprobs] = deque(maxlen=_MAX_PENDING_LOGPROBS)
        self._input = CustomInputStream()
        return self.engine.prepare(self.parse_prompt("responses", body, images), **self.options)

    def start(self) -> Iterator[Json]:
        yield self._event("created", response=self.body())
        yield from self.keep_alive()

    def keep_alive(self) -> Iterator[Json]:
        yield self._event("in_progress", response=self.body())

    def add(self, event: Event) -> Iterator[Json]:
        match event:
            case TokenLogprobs():
                self._pending_logprobs.append(event)
                return
            case Text(text):
                yield from self._write("output_text", text, self._logprobs_of(text))
            case Reasoning(text):
                yield from self._write("reasoning_text", text, [])
            case ToolCallDelta():
                yield from self._write_call(event)
            case ToolCall():
                yield from self._end_call(event)
            case Finished():
                yield from self._finish(event)
        self._pending_logprobs.clear()

    def body(self) -> Json:
        head = {"id": self.id, "object": "response", "created_at": self.created}
        unset = dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage"))
        body = {"model": self.model_name, "output": self._items, "store": False}
        return {**head, **unset, **body, **self._echo, **self._status_fields}

    @property
    def size(self) -> int:
        held = self._items_size + len(self._text) + self._logprobs.size
        return 4 * held if self.streamed else held  # a stream's last four events repeat it

    def error_event(self, error: HttpError) -> Json:
        details = {"code": "server_error", "message": error.message}
        self._status_fields = {"status": "failed", "error": details}
        return self._event("failed", response=self.body())

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _item_event(self, name: str, /, **fields: object) -> Json:
        return self._event(name, item_id=self._item_id, output_index=len(self._items), **fields)

    def _item_added(self, item: Json) -> Json:
        unique = f"{self.id.removeprefix(self.id_prefix)}_{len(self._items)}"
        self._item_id = f"{_ID_PREFIXES[item['type']]}_{unique}"
        item = item | {"id": self._item_id, "status": "in_progress"}
        return self._event("output_item.added", output_index=len(self._items), item=item)

    def _item_done(self, item: Json, status: str = "completed") -> Json:
        done = encoded(item | {"id": self._item_id, "status": status})
        self._items.append(done)
        self._items_size += len(done)
        self._open = None
        return self._event("output_item.done", output_index=len(self._items) - 1, item=done)

    def _text_item(self, content: list[Json]) -> Json:
        if self._open == "output_text":
            return {"type": "message", "role": "assistant", "content": content}
        return {"type": "reasoning", "summary": [], "content": content}

    def _logprobs_of(self, text: str) -> list[Json]:
        """The logprobs of the last tokens, which spell `text`. Any before them were markup."""
        entries = []
        missing = len(text.encode())
        while self._pending_logprobs and missing > 0:
            entry = logprobs_entry(self._pending_logprobs.pop(), self.engine)
            missing -= len(entry["bytes"])
            entries.append(entry)
        entries.reverse()
        return entries

    def _write(self, kind: str, text: str, logprobs: list[Json]) -> Iterator[Json]:
        if kind != self._open:
            yield from self._close_item()
            self._open = kind
            yield self._item_added(self._text_item([]))
            yield self._item_event("content_part.added", content_index=0, part=_part(kind, "", []))
        self._text += text.encode()
        for entry in logprobs:
            self._logprobs.append(entry)
        yield self._item_event(f"{kind}.delta", content_index=0, delta=text, logprobs=logprobs)

    def _close_item(self, status: str = "completed") -> Iterator[Json]:
        """End the open item. A call that was cut short never ends, or an agent would run it."""
        if self._open is None or self._open == "call":
            return
        text = self._text.decode()
        self._text.clear()
        logprobs = self._logprobs.take()
        part = _part(self._open, text, logprobs)
        yield self._item_event(f"{self._open}.done", content_index=0, text=text, logprobs=logprobs)
        yield self._item_event("content_part.done", content_index=0, part=part)
        yield self._item_done(self._text_item([part]), status)

    def _call_item(self, call: ToolCall | ToolCallDelta, written: str) -> Json:
        tool = self.tool(call.name)
        kind, field = _CALLS[tool.kind]
        item: Json = {"type": kind, "call_id": call.id}
        if tool.kind == "tool_search":
            return item | {
                "execution": "client",
                field: Raw(_LINE_BREAKS.sub(" ", written) or "{}"),
            }
        item |= {"name": tool.name, field: written}
        if tool.namespace:
            item["namespace"] = tool.namespace
        return item

    def _write_call(self, delta: ToolCallDelta) -> Iterator[Json]:
        if self._open != "call":
            yield from self._close_item()
            self._open = "call"
            self._input = CustomInputStream()
            yield self._item_added(self._call_item(delta, ""))
        tool = self.tool(delta.name)
        kind, field = _CALLS[tool.kind]
        text = self._input.push(delta.arguments) if tool.kind == "custom" else delta.arguments
        if text and tool.kind != "tool_search":
            yield self._item_event(f"{kind}_{field}.delta", delta=text)

    def _end_call(self, call: ToolCall) -> Iterator[Json]:
        tool = self.tool(call.name)
        kind, field = _CALLS[tool.kind]
        written = custom_input(call) if tool.kind == "custom" else call.arguments
        if tool.kind != "tool_search":
            yield self._item_event(f"{kind}_{field}.done", name=tool.name, **{field: written})
        yield self._item_done(self._call_item(call, written))

    def _finish(self, end: Finished) -> Iterator[Json]:
        status = "incomplete" if end.reason == "length" else "completed"
        if status == "completed" and not (self._items or self._open):  # clients read output[0]
            yield from self._write("output_text", "", [])
        yield from self._close_item(status)
        usage = {
            "input_tokens": end.prompt_tokens,
            "input_tokens_details": {"cached_tokens": end.cached_tokens},
            "output_tokens": len(end.tokens),
            "output_tokens_details": {"reasoning_tokens": end.reasoning_tokens},
            "total_tokens": end.prompt_tokens + len(end.tokens),
        }
        self._status_fields = {"status": status, "usage": usage}
        if end.reason == "length":
            self._status_fields["incomplete_details"] = {"reason": "max_output_tokens"}
        yield self._event(status, response=self.body())
