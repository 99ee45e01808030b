"""What the four APIs have in common: how a body is read, and how events become a reply."""

from __future__ import annotations

import json
import re
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from dsv41_stream.api.frontend import Frontend
from dsv41_stream.chat.events import Event
from dsv41_stream.chat.messages import Json
from dsv41_stream.core.generation import Generation
from dsv41_stream.errors import InputError
from dsv41_stream.sampling.params import SamplingParams
from dsv41_stream.tokenizer import well_formed

_STRING = re.compile(rb'"(?:[^"\\]++|\\.?)*+"?', re.DOTALL)
_LENGTH_KEYS = ("max_completion_tokens", "max_output_tokens", "max_tokens")


class Refusal(Exception):
    """An error with its HTTP status, before it takes an API's shape."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        self.status, self.message, self.code = status, message, code


def parse_body(raw: bytearray, most: int) -> Json:
    """Values are counted first, since two bytes of JSON can become a kilobyte of objects."""
    structure = _STRING.sub(b"", raw)
    if sum(map(structure.count, (b",", b"[", b"{"))) > most:
        raise Refusal(413, f"The body has over {most:,} values. Send fewer, or raise --max-body.")
    try:
        body = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The body is not valid JSON: {error}.") from error
    if not isinstance(body, dict):
        raise InputError("The body must be a JSON object.")
    return body


def to_json(value: Json) -> bytes:
    return well_formed(json.dumps(value, ensure_ascii=False, separators=(",", ":"))).encode()


def flag(body: object, key: str, default: bool = False) -> bool:
    value = body.get(key) if isinstance(body, dict) else None
    if value is not None and not isinstance(value, bool):
        raise InputError(f"{key} must be true or false.")
    return default if value is None else value


def refuse_keys(body: Json, keys: tuple[str, ...], remedy: str = "Leave it out.") -> None:
    for key in keys:
        if body.get(key):
            raise InputError(f"{key} is not supported. {remedy}")


def read_settings(body: Json, reuse: bool) -> SamplingParams:
    refuse_keys(body, ("logprobs", "top_logprobs"))
    if any(body.get(key) not in (None, 1) for key in ("n", "best_of")):
        raise InputError("One request gets one answer. Set n and best_of to 1.")
    given: dict[str, Any] = {
        key: body.get(key) for key in ("temperature", "top_p", "top_k", "min_p", "seed")
    }
    given["max_tokens"] = next((body[k] for k in _LENGTH_KEYS if body.get(k) is not None), None)
    given["stop"] = body.get("stop_sequences") or body.get("stop")
    for key in ("seed", "top_k", "max_tokens"):
        if given[key] == -1:  # "none", to clients of llama.cpp and vLLM
            given[key] = None
    if type(given["seed"]) is int:  # OpenAI's may be negative
        given["seed"] %= 1 << 64
    one_call = flag(body.get("tool_choice"), "disable_parallel_tool_use")
    return SamplingParams(
        **{key: value for key, value in given.items() if value is not None},
        ignore_eos=flag(body, "ignore_eos"),
        parallel_tool_calls=flag(body, "parallel_tool_calls", True) and not one_call,
        reuse=reuse,
    )


class Reply(ABC):
    """One request and its answer. Every event goes to `add`, whether or not it is streamed."""

    id_prefix: str
    bytes_per_value = 64  # a body may hold one JSON value for this many bytes of its limit
    keep_alive = b": keep-alive\n\n"
    last_frame = b""

    def __init__(self, body: Json, frontend: Frontend, model: str, think: str | None, reuse: bool):
        self.id, self.created = self.id_prefix + secrets.token_hex(12), int(time.time())
        self.model = model
        self.streamed = flag(body, "stream")
        self.settings = read_settings(body, reuse)
        self.generation = self.read(body, frontend, think)

    @abstractmethod
    def read(self, body: Json, frontend: Frontend, think: str | None) -> Generation: ...

    @abstractmethod
    def start(self) -> Iterator[Json]:
        """The stream's first messages."""

    @abstractmethod
    def add(self, event: Event) -> Iterator[Json]:
        """The stream's messages for an event."""

    @abstractmethod
    def whole(self) -> Json:
        """The reply that is not streamed, once every event is added."""

    def failure(self, refusal: Refusal) -> Json:
        """The message that ends a stream which has failed."""
        return self.error(refusal)

    def frame(self, message: Json) -> bytes:
        name = f"event: {message['type']}\n" if "type" in message else ""
        return name.encode() + b"data: " + to_json(message) + b"\n\n"

    @staticmethod
    def error(refusal: Refusal) -> Json:
        kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if refusal.status == 429 else kind
        return {
            "error": {"message": refusal.message, "type": kind, "param": None, "code": refusal.code}
        }
