"""The routes that need only the tokenizer. Each answers with llama.cpp's fields and vLLM's."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain

from msgspec import Struct

from dsv41_stream import Engine, InputError, RequestLimits
from dsv41_stream.common.sizes import format_size
from dsv41_stream.common.validation import Json, parse

from ..config import ServerConfig
from ..errors import HttpError
from ..http.bodies import ImageData
from ..http.json_writer import JsonList
from .base import Api, parse_chat
from .responses import ResponsesRequest, reject_stored_state

_BOS_BYTES = 1024  # allowed beyond the limit, for a BOS before a text of the greatest length


class TokenizeRequest(Struct):
    content: str | None = None  # llama.cpp, which adds no BOS unless it is asked to
    add_special: bool | None = None
    parse_special: bool | None = None
    with_pieces: bool | None = None
    prompt: str | None = None  # vLLM, which adds one unless it is asked not to
    add_special_tokens: bool | None = None


class DetokenizeRequest(Struct):
    tokens: list[int]


def decode_at_most(engine: Engine, tokens: Iterable[int], limit: int) -> str:
    """Decode, or raise 413 past `limit` bytes. A token can be 100 times as long as its id."""
    data = bytearray()
    for token in tokens:
        data += engine.token_bytes(token)
        if len(data) > limit + _BOS_BYTES:
            raise HttpError(413, f"The text is over {format_size(limit)}. Send fewer tokens.")
    return data.decode(errors="replace")


class TokenizerRoutes:
    """Each public method turns a body into a reply. They run off the event loop."""

    def __init__(self, engine: Engine, config: ServerConfig, limits: RequestLimits) -> None:
        self._engine = engine
        self._config = config
        self._limits = limits

    def count_messages_tokens(self, body: Json, images: ImageData) -> Json:
        return {"input_tokens": self._count("messages", body, images)}

    def count_responses_tokens(self, body: Json, images: ImageData) -> Json:
        reject_stored_state(parse(body, ResponsesRequest))
        count = self._count("responses", body, images)
        return {"object": "response.input_tokens", "input_tokens": count}

    def apply_template(self, body: Json, images: ImageData) -> Json:
        conversation = parse_chat(self._engine, self._config, "chat", body, images)
        return {"prompt": self._engine.render(conversation)}

    def tokenize(self, body: Json, images: ImageData) -> Json:
        fields = parse(body, TokenizeRequest)
        tokens = JsonList()
        for token in self._token_ids(body, images, fields):
            tokens.append(self._with_piece(token) if fields.with_pieces else token)
            if tokens.size > self._limits.buffer_bytes:
                raise HttpError(413, "The tokens are too many for one reply. Send less text.")
        count, context_length = tokens.count, self._engine.plan.context_length
        return {"tokens": tokens.take(), "count": count, "max_model_len": context_length}

    def detokenize(self, body: Json, images: ImageData) -> Json:
        tokens = parse(body, DetokenizeRequest).tokens
        text = decode_at_most(self._engine, tokens, self._limits.max_body)
        return {"content": text, "prompt": text}

    def _count(self, api: Api, body: Json, images: ImageData) -> int:
        conversation = parse_chat(self._engine, self._config, api, body, images)
        return sum(1 for _ in self._engine.iter_tokens(conversation))

    def _token_ids(self, body: Json, images: ImageData, fields: TokenizeRequest) -> Iterator[int]:
        engine = self._engine
        if body.get("messages") is not None:
            conversation = parse_chat(engine, self._config, "chat", body, images)
            if conversation.has_images:
                raise InputError("An image has no tokens. Count it at /v1/messages/count_tokens.")
            return engine.iter_tokens(conversation)
        if fields.content is not None:
            text, add_bos = fields.content, bool(fields.add_special)
        elif fields.prompt is not None:
            text, add_bos = fields.prompt, fields.add_special_tokens is not False
        else:
            raise InputError("There is nothing to tokenize. Send content, prompt or messages.")
        ids = engine.iter_tokens(text, special=fields.parse_special is not False)
        return chain(engine.prefix if add_bos else (), ids)

    def _with_piece(self, token: int) -> Json:
        data = self._engine.token_bytes(token)
        try:
            return {"id": token, "piece": data.decode()}
        except UnicodeDecodeError:
            return {"id": token, "piece": list(data)}
