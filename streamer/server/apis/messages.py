"""Anthropic's Messages."""

from __future__ import annotations

from collections.abc import Iterator

from msgspec import Raw

from dsv41_stream import Event, Finished, PreparedRequest, Reasoning, Text, ToolCall, ToolCallDelta
from dsv41_stream.common.validation import Json

from ..errors import HttpError
from ..http.bodies import ImageData
from ..http.json_writer import JsonList
from .base import Reply
from .sampling import SamplingFields

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
# For each type of block: the type of its deltas, and the field that holds their text.
_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}


def _usage(prompt_tokens: int, cached_tokens: int = 0, output_tokens: int = 0) -> Json:
    """This API leaves the cached tokens out of `input_tokens`."""
    return {
        "input_tokens": prompt_tokens - cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached_tokens,
        "output_tokens": output_tokens,
    }


class MessagesReply(Reply):
    id_prefix = "msg_"

    def prepare(self, body: Json, images: ImageData) -> PreparedRequest:
        self.parse_fields(body, SamplingFields)
        conversation = self.parse_prompt("messages", body, images)
        self._blocks = JsonList()  # those that have ended, unless they were streamed
        self._index = 0  # of the open block
        self._open: str | None = None  # its type
        self._text = bytearray()  # and its text, unless that is streamed
        self._next = "thinking" if conversation.thinking else "text"  # the likely next block
        self._ending: Json = {"stop_reason": None, "stop_sequence": None}
        self._usage: Json = {}  # until `message_start`
        return self.engine.prepare(conversation, **self.options)

    def progress(self, done: int, total: int) -> Iterator[Json]:
        yield from self._message_start(len(self.request.prompt_ids) - total)

    def keep_alive(self) -> Iterator[Json]:
        """Anthropic's SDKs hide pings from their callers, so a block also gets an empty delta."""
        yield from self._message_start(self.request.timings.cached_tokens)
        yield {"type": "ping"}
        yield from self._write(self._open or self._next, "")

    def add(self, event: Event) -> Iterator[Json]:
        yield from self._message_start(self.request.timings.cached_tokens)
        match event:
            case Text(text):
                yield from self._write("text", text)
            case Reasoning(text):
                yield from self._write("thinking", text)
            case ToolCallDelta():
                if self._open != "tool_use":
                    block = {"type": "tool_use", "id": event.id, "name": event.name, "input": {}}
                    yield from self._open_block(block)
                yield self._delta(event.arguments)
            case ToolCall():
                yield from self._close_block()
                block = {"type": "tool_use", "id": event.id, "name": event.name}
                self._keep(block | {"input": Raw(event.arguments)})
            case Finished():
                yield from self._close_block()
                reason = "stop_sequence" if event.stop else _STOP_REASONS[event.reason]
                self._ending = {"stop_reason": reason, "stop_sequence": event.stop}
                self._usage = _usage(event.prompt_tokens, event.cached_tokens, len(event.tokens))
                yield {"type": "message_delta", "delta": self._ending, "usage": self._usage}
                yield {"type": "message_stop"}

    def body(self) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.model_name}
        return {**head, "content": self._blocks.take(), **self._ending, "usage": self._usage}

    @property
    def size(self) -> int:
        return self._blocks.size + len(self._text)

    @staticmethod
    def error_body(error: HttpError) -> Json:
        kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": error.message}}

    def _message_start(self, cached_tokens: int) -> Iterator[Json]:
        """Open the stream, once. It waits until the engine knows how many tokens are cached."""
        if not self._usage:
            self._usage = _usage(len(self.request.prompt_ids), cached_tokens)
            yield {"type": "message_start", "message": self.body()}

    def _event(self, name: str, **fields: object) -> Json:
        return {"type": f"content_block_{name}", "index": self._index, **fields}

    def _delta(self, text: str) -> Json:
        kind, field = _DELTAS[self._open or "text"]
        return self._event("delta", delta={"type": kind, field: text})

    def _open_block(self, block: Json) -> Iterator[Json]:
        yield from self._close_block()
        self._open = block["type"]
        self._next = "text"
        yield self._event("start", content_block=block)

    def _write(self, kind: str, text: str) -> Iterator[Json]:
        if kind != self._open:
            signature = {"signature": ""} if kind == "thinking" else {}
            yield from self._open_block({"type": kind, kind: "", **signature})
        if not self.streamed:
            self._text += text.encode()
        yield self._delta(text)

    def _keep(self, block: Json) -> None:
        if not self.streamed:
            self._blocks.append(block)

    def _close_block(self) -> Iterator[Json]:
        if self._open is None:
            return
        if self._open == "thinking":  # clients require a signature; nothing checks it
            self._keep({"type": "thinking", "thinking": self._text.decode(), "signature": self.id})
            yield self._event("delta", delta={"type": "signature_delta", "signature": self.id})
        elif self._open == "text":
            self._keep({"type": "text", "text": self._text.decode()})
        yield self._event("stop")
        self._index += 1
        self._open = None
        self._text.clear()
