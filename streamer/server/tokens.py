"""Routes that need only the tokenizer. Each answers with llama.cpp's fields and with vLLM's."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from msgspec import Struct

from dsv41_stream.api.frontend import Frontend
from dsv41_stream.chat.messages import ImageSet, read_chat
from dsv41_stream.chat.messages.anthropic import read_messages
from dsv41_stream.chat.messages.responses import read_responses
from dsv41_stream.common.sizes import format_size
from dsv41_stream.common.validation import Json, parse
from dsv41_stream.errors import InputError
from dsv41_stream.tokenizer import Tokenizer

from .encoding import JsonList
from .options import Options
from .refusals import Refusal
from .responses import refuse_stored

_SLACK = 1024  # bytes, for a BOS before a text of the greatest length


class _Text(Struct):
    content: str | None = None  # llama.cpp, which adds no BOS unless it is asked to
    add_special: bool | None = None
    parse_special: bool | None = None
    with_pieces: bool | None = None
    prompt: str | None = None  # vLLM, which adds one unless it is asked not to
    add_special_tokens: bool | None = None


class _Tokens(Struct):
    tokens: list[int]


def decode_at_most(tokenizer: Tokenizer, tokens: Iterable[int], limit: int) -> str:
    """A token can be a hundred times as long as its id."""
    data = bytearray()
    for token in tokens:
        data += tokenizer.bytes_of(token)
        if len(data) > limit + _SLACK:
            raise Refusal(413, f"The text is over {format_size(limit)}. Send fewer tokens.")
    return data.decode(errors="replace")


def _piece_of(token: int, tokenizer: Tokenizer) -> Json:
    data = tokenizer.bytes_of(token)
    try:
        return {"id": token, "piece": data.decode()}
    except UnicodeDecodeError:
        return {"id": token, "piece": list(data)}


class TokenRoutes:
    """Each takes a body and gives a reply, off the event loop."""

    def __init__(self, frontend: Frontend, options: Options, context_length: int) -> None:
        self._frontend = frontend
        self._options = options
        self._context_length = context_length

    def count_tokens(self, body: Json, images: ImageSet) -> Json:
        request = read_messages(body, self._options.think or "off", images)
        return {"input_tokens": self._count(request)}

    def input_tokens(self, body: Json, images: ImageSet) -> Json:
        refuse_stored(body)
        count = self._count(read_responses(body, self._options.think or "high", images))
        return {"object": "response.input_tokens", "input_tokens": count}

    def apply_template(self, body: Json, images: ImageSet) -> Json:
        request = read_chat(body, self._options.think or "high", images)
        return {"prompt": self._frontend.prompt_text(request)}

    def tokenize(self, body: Json, images: ImageSet) -> Json:
        fields = parse(body, _Text)
        tokenizer = self._frontend.tokenizer
        tokens = JsonList()
        for run in self._runs(body, images, fields):
            for token in run:
                tokens.append(_piece_of(token, tokenizer) if fields.with_pieces else token)
            if tokens.size > self._options.room:
                raise Refusal(413, "The tokens are too many for one reply. Send the text in parts.")
        count = tokens.count
        return {"tokens": tokens.take(), "count": count, "max_model_len": self._context_length}

    def detokenize(self, body: Json, images: ImageSet) -> Json:
        tokens = parse(body, _Tokens).tokens
        text = decode_at_most(self._frontend.tokenizer, tokens, self._options.max_body)
        return {"content": text, "prompt": text}

    def _runs(self, body: Json, images: ImageSet, fields: _Text) -> Iterator[list[int]]:
        tokenizer = self._frontend.tokenizer
        if body.get("messages") is not None:
            request = read_chat(body, self._options.think or "high", images)
            if request.images:
                raise InputError("An image has no tokens. Count it at /v1/messages/count_tokens.")
            yield from ([token] for token in self._frontend.prompt_ids(request))
            return
        if fields.content is not None:
            text = fields.content
            add_bos = bool(fields.add_special)
        elif fields.prompt is not None:
            text = fields.prompt
            add_bos = fields.add_special_tokens is not False
        else:
            raise InputError("There is nothing to tokenize. Send content, prompt or messages.")
        if add_bos and tokenizer.bos is not None:
            yield [tokenizer.bos]
        yield from tokenizer.runs(text, special=fields.parse_special is not False)

    def _count(self, request: object) -> int:
        return sum(1 for _ in self._frontend.prompt_ids(request))  # type: ignore[arg-type]
