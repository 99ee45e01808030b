"""OpenAI's Responses, without stored responses: a client sends the whole conversation."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator

from dsv41_stream.api.frontend import Frontend
from dsv41_stream.chat.events import Event, Finished, Reasoning, Text, ToolCall
from dsv41_stream.chat.messages import Json
from dsv41_stream.chat.messages.responses import read_responses
from dsv41_stream.core.generation import Generation

from .replies import Refusal, Reply, refuse_keys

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


def _part(kind: str, text: str) -> Json:
    extra: Json = {"annotations": [], "logprobs": []} if kind == "output_text" else {}
    return {"type": kind, "text": text, **extra}


class Response(Reply):
    id_prefix = "resp_"

    def read(self, body: Json, frontend: Frontend, think: str | None) -> Generation:
        stored = ("previous_response_id", "conversation", "background", "prompt")
        refuse_keys(body, stored, "Send the whole conversation as input: its start is reused.")
        request = read_responses(body, think or "high")
        self._echo = {
            key: default if body.get(key) is None else body[key] for key, default in _ECHOED.items()
        }
        self._custom = [t.get("name") for t in self._echo["tools"] if t.get("type") == "custom"]
        self._outcome: Json = {"status": "in_progress"}
        self._items: list[Json] = []
        self._open: str | None = None  # the type of the part that text is being added to
        self._text: list[str] = []
        self._numbers = itertools.count()
        return frontend.chat(request, self.settings)

    def start(self) -> Iterator[Json]:
        yield self._event("created", response=self.whole())
        yield self._event("in_progress", response=self.whole())

    def add(self, event: Event) -> Iterator[Json]:
        match event:
            case Text(text):
                yield from self._write("output_text", text)
            case Reasoning(text):
                yield from self._write("reasoning_text", text)
            case ToolCall():
                yield from self._close()
                yield from self._call(event)
            case Finished():
                yield from self._finish(event)

    def whole(self) -> Json:
        head = {"id": self.id, "object": "response", "created_at": self.created}
        unset = dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage"))
        body = {"model": self.model, "output": self._items, "store": False}
        return {**head, **unset, **body, **self._echo, **self._outcome}

    def failure(self, refusal: Refusal) -> Json:
        error = {"code": "server_error", "message": refusal.message}
        self._outcome = {"status": "failed", "error": error}
        return self._event("failed", response=self.whole())

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    @property
    def _item_id(self) -> str:
        return f"item_{self.id.removeprefix(self.id_prefix)}_{len(self._items)}"

    def _inside(self, name: str, /, **fields: object) -> Json:
        return self._event(name, item_id=self._item_id, output_index=len(self._items), **fields)

    def _item_added(self, item: Json) -> Json:
        item = item | {"id": self._item_id, "status": "in_progress"}
        return self._event("output_item.added", output_index=len(self._items), item=item)

    def _item_done(self, item: Json, status: str = "completed") -> Json:
        self._items.append(item := item | {"id": self._item_id, "status": status})
        return self._event("output_item.done", output_index=len(self._items) - 1, item=item)

    def _text_item(self, content: list[Json]) -> Json:
        if self._open == "output_text":
            return {"type": "message", "role": "assistant", "content": content}
        return {"type": "reasoning", "summary": [], "content": content}

    def _write(self, kind: str, text: str) -> Iterator[Json]:
        if kind != self._open:
            yield from self._close()
            self._open = kind
            yield self._item_added(self._text_item([]))
            yield self._inside("content_part.added", content_index=0, part=_part(kind, ""))
        self._text.append(text)
        yield self._inside(f"{kind}.delta", content_index=0, delta=text, logprobs=[])

    def _close(self, status: str = "completed") -> Iterator[Json]:
        if self._open is None:
            return
        part = _part(self._open, "".join(self._text))
        yield self._inside(f"{self._open}.done", content_index=0, text=part["text"], logprobs=[])
        yield self._inside("content_part.done", content_index=0, part=part)
        yield self._item_done(self._text_item([part]), status)
        self._open, self._text = None, []

    def _call(self, call: ToolCall) -> Iterator[Json]:
        kind, field, value = "function_call", "arguments", call.arguments
        if call.name in self._custom:  # the model sees it as a function of one string
            kind, field, value = (
                "custom_tool_call",
                "input",
                str(json.loads(value).get("input", "")),
            )
        namespace, _, name = call.name.rpartition("::")
        item = {"type": kind, "call_id": call.id, "name": name}
        item |= {"namespace": namespace} if namespace else {}
        yield self._item_added(item | {field: ""})
        yield self._inside(f"{kind}_{field}.delta", delta=value)
        yield self._inside(f"{kind}_{field}.done", name=name, **{field: value})
        yield self._item_done(item | {field: value})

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
