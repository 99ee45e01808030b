"""OpenAI's Responses, without stored responses: a client sends the whole conversation."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections import deque
from collections.abc import Iterator

from msgspec import Raw

from dsv41_stream.chat.events import (
    Event,
    Finished,
    Reasoning,
    Text,
    TokenLogprobs,
    ToolCall,
    ToolCallDelta,
)
from dsv41_stream.chat.messages import ImageSet
from dsv41_stream.chat.messages.responses import read_responses
from dsv41_stream.common.json_data import whole
from dsv41_stream.common.validation import Json
from dsv41_stream.core.generation import Generation
from dsv41_stream.sampling.params import MAX_STOP_LENGTH

from .custom_calls import InputStream, input_of
from .encoding import JsonList, frozen
from .logprobs import entry_of
from .refusals import Refusal
from .replies import Reply
from .settings import Number, Settings, refuse_keys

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
_STORED = ("previous_response_id", "conversation", "background", "prompt")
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


class _Settings(Settings, kw_only=True):
    top_logprobs: Number = None
    include: list[str] | None = None


def refuse_stored(body: Json) -> None:
    refuse_keys(body, _STORED, "Send the whole conversation as input: its start is reused.")


def _part(kind: str, text: str, logprobs: object) -> Json:
    extra: Json = {"annotations": [], "logprobs": logprobs} if kind == "output_text" else {}
    return {"type": kind, "text": text, **extra}


class Response(Reply):
    id_prefix = "resp_"

    def read(self, body: Json, images: ImageSet) -> Generation:
        refuse_stored(body)
        settings = self.read_settings(body, _Settings)
        if settings.top_logprobs or "message.output_text.logprobs" in (settings.include or ()):
            top_count = whole(settings.top_logprobs or 0)
            self.params = dataclasses.replace(self.params, logprobs=top_count)
        self._echo = {}
        for key, default in _ECHOED.items():
            self._echo[key] = frozen(default if body.get(key) is None else body[key])
        self._outcome: Json = {"status": "in_progress"}
        self._numbers = itertools.count()
        self._items: list[Raw] = []  # those that have ended
        self._items_size = 0
        self._item_id = ""  # of the open item
        self._open: str | None = None  # "output_text", "reasoning_text" or "call"
        self._text = bytearray()
        self._logprobs = JsonList()
        self._unplaced: deque[TokenLogprobs] = deque(maxlen=4 * MAX_STOP_LENGTH)
        self._input = InputStream()
        return self.chat(read_responses(body, self.options.think or "high", images))

    def start(self) -> Iterator[Json]:
        yield self._event("created", response=self.whole())
        yield from self.pulse()

    def pulse(self) -> Iterator[Json]:
        yield self._event("in_progress", response=self.whole())

    def add(self, event: Event) -> Iterator[Json]:
        match event:
            case TokenLogprobs():
                self._unplaced.append(event)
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
        self._unplaced.clear()

    def whole(self) -> Json:
        head = {"id": self.id, "object": "response", "created_at": self.created}
        unset = dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage"))
        body = {"model": self.options.model, "output": self._items, "store": False}
        return {**head, **unset, **body, **self._echo, **self._outcome}

    @property
    def size(self) -> int:
        held = self._items_size + len(self._text) + self._logprobs.size
        return 4 * held if self.streamed else held  # a stream's last four events repeat it

    def failure(self, refusal: Refusal) -> Json:
        error = {"code": "server_error", "message": refusal.message}
        self._outcome = {"status": "failed", "error": error}
        return self._event("failed", response=self.whole())

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _inside(self, name: str, /, **fields: object) -> Json:
        return self._event(name, item_id=self._item_id, output_index=len(self._items), **fields)

    def _item_added(self, item: Json) -> Json:
        unique = f"{self.id.removeprefix(self.id_prefix)}_{len(self._items)}"
        self._item_id = f"{_ID_PREFIXES[item['type']]}_{unique}"
        item = item | {"id": self._item_id, "status": "in_progress"}
        return self._event("output_item.added", output_index=len(self._items), item=item)

    def _item_done(self, item: Json, status: str = "completed") -> Json:
        done = frozen(item | {"id": self._item_id, "status": status})
        self._items.append(done)
        self._items_size += len(done)
        self._open = None
        return self._event("output_item.done", output_index=len(self._items) - 1, item=done)

    def _text_item(self, content: list[Json]) -> Json:
        if self._open == "output_text":
            return {"type": "message", "role": "assistant", "content": content}
        return {"type": "reasoning", "summary": [], "content": content}

    def _logprobs_of(self, text: str) -> list[Json]:
        """Those of the last tokens, which spell `text`. Any before them were markup."""
        entries = []
        missing = len(text.encode())
        while self._unplaced and missing > 0:
            entry = entry_of(self._unplaced.pop(), self.frontend.tokenizer)
            missing -= len(entry["bytes"])
            entries.append(entry)
        entries.reverse()
        return entries

    def _write(self, kind: str, text: str, logprobs: list[Json]) -> Iterator[Json]:
        if kind != self._open:
            yield from self._close()
            self._open = kind
            yield self._item_added(self._text_item([]))
            yield self._inside("content_part.added", content_index=0, part=_part(kind, "", []))
        self._text += text.encode()
        for entry in logprobs:
            self._logprobs.append(entry)
        yield self._inside(f"{kind}.delta", content_index=0, delta=text, logprobs=logprobs)

    def _close(self, status: str = "completed") -> Iterator[Json]:
        """A call that was cut short is never reported as done, or an agent would run it."""
        if self._open is None or self._open == "call":
            return
        text = self._text.decode()
        self._text.clear()
        logprobs = self._logprobs.take()
        part = _part(self._open, text, logprobs)
        yield self._inside(f"{self._open}.done", content_index=0, text=text, logprobs=logprobs)
        yield self._inside("content_part.done", content_index=0, part=part)
        yield self._item_done(self._text_item([part]), status)

    def _call_item(self, call: ToolCall | ToolCallDelta, written: str) -> Json:
        tool = self.declared(call.name)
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
            yield from self._close()
            self._open = "call"
            self._input = InputStream()
            yield self._item_added(self._call_item(delta, ""))
        tool = self.declared(delta.name)
        kind, field = _CALLS[tool.kind]
        text = self._input.push(delta.arguments) if tool.kind == "custom" else delta.arguments
        if text and tool.kind != "tool_search":
            yield self._inside(f"{kind}_{field}.delta", delta=text)

    def _end_call(self, call: ToolCall) -> Iterator[Json]:
        tool = self.declared(call.name)
        kind, field = _CALLS[tool.kind]
        written = input_of(call) if tool.kind == "custom" else call.arguments
        if tool.kind != "tool_search":
            yield self._inside(f"{kind}_{field}.done", name=tool.name, **{field: written})
        yield self._item_done(self._call_item(call, written))

    def _finish(self, end: Finished) -> Iterator[Json]:
        status = "incomplete" if end.reason == "length" else "completed"
        yield from self._close(status)
        usage = {
            "input_tokens": end.prompt_tokens,
            "input_tokens_details": {"cached_tokens": end.cached_tokens},
            "output_tokens": len(end.tokens),
            "output_tokens_details": {"reasoning_tokens": end.reasoning_tokens},
            "total_tokens": end.prompt_tokens + len(end.tokens),
        }
        self._outcome = {"status": status, "usage": usage}
        if end.reason == "length":
            self._outcome["incomplete_details"] = {"reason": "max_output_tokens"}
        yield self._event(status, response=self.whole())
