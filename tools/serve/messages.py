"""Anthropic's Messages."""

from __future__ import annotations

import json
from collections.abc import Iterator

from dsv41_stream.api.frontend import Frontend
from dsv41_stream.chat.events import Event, Finished, Reasoning, Text, ToolCall
from dsv41_stream.chat.messages import Json
from dsv41_stream.chat.messages.anthropic import read_messages
from dsv41_stream.core.generation import Generation

from .replies import Refusal, Reply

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


def _usage(prompt_tokens: int, cached_tokens: int = 0, output_tokens: int = 0) -> Json:
    """This API leaves the cached tokens out of `input_tokens`."""
    return {
        "input_tokens": prompt_tokens - cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached_tokens,
        "output_tokens": output_tokens,
    }


class Message(Reply):
    id_prefix = "msg_"
    keep_alive = b'event: ping\ndata: {"type":"ping"}\n\n'

    def read(self, body: Json, frontend: Frontend, think: str | None) -> Generation:
        self._blocks: list[Json] = []
        self._open: str | None = None  # the type of the block that text is being added to
        self._text: list[str] = []
        self._ending: Json = {"stop_reason": None, "stop_sequence": None}
        # Its clients expect no thinking block unless they ask for one.
        generation = frontend.chat(read_messages(body, think or "off"), self.settings)
        self._usage = _usage(len(generation.prompt.tokens))
        return generation

    def start(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.whole()}

    def add(self, event: Event) -> Iterator[Json]:
        match event:
            case Text(text) | Reasoning(text):
                kind = "text" if isinstance(event, Text) else "thinking"
                if kind != self._open:
                    yield from self._close()
                    self._open = kind
                    signature = {"signature": ""} if kind == "thinking" else {}
                    yield self._event("start", content_block={"type": kind, kind: "", **signature})
                self._text.append(text)
                yield self._event("delta", delta={"type": f"{kind}_delta", kind: text})
            case ToolCall():
                yield from self._close()
                block = {"type": "tool_use", "id": event.id, "name": event.name, "input": {}}
                yield self._event("start", content_block=block)
                delta = {"type": "input_json_delta", "partial_json": event.arguments}
                yield self._event("delta", delta=delta)
                yield self._event("stop")
                self._blocks.append(block | {"input": json.loads(event.arguments)})
            case Finished():
                yield from self._close()
                reason = "stop_sequence" if event.stop else _STOP_REASONS[event.reason]
                self._ending = {"stop_reason": reason, "stop_sequence": event.stop}
                self._usage = _usage(event.prompt_tokens, event.cached_tokens, len(event.tokens))
                yield {"type": "message_delta", "delta": self._ending, "usage": self._usage}
                yield {"type": "message_stop"}

    def whole(self) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.model}
        return {**head, "content": self._blocks, **self._ending, "usage": self._usage}

    @staticmethod
    def error(refusal: Refusal) -> Json:
        kind = _ERROR_TYPES.get(refusal.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": refusal.message}}

    def _event(self, name: str, **fields: object) -> Json:
        return {"type": f"content_block_{name}", "index": len(self._blocks), **fields}

    def _close(self) -> Iterator[Json]:
        if self._open is None:
            return
        block = {"type": self._open, self._open: "".join(self._text)}
        if self._open == "thinking":  # clients require a signature; nothing checks it
            block["signature"] = self.id
            yield self._event("delta", delta={"type": "signature_delta", "signature": self.id})
        yield self._event("stop")
        self._blocks.append(block)
        self._open, self._text = None, []
