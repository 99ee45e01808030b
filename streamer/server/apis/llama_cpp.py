"""llama.cpp's own API: `/completion`, and the settings that it and `/props` report."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from dsv41_stream import (
    Event,
    Finished,
    InputError,
    PreparedRequest,
    SamplingParams,
    Text,
    TokenLogprobs,
)
from dsv41_stream.common.validation import Json

from ..errors import HttpError
from ..http.bodies import ImageData
from ..http.json_writer import JsonList
from .choices import ChoiceFields, ChoicesReply, phase_timings
from .tokenize import decode_at_most

MAX_PROBS = 20  # the most alternatives that the engine reports
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "unavailable_error",
    500: "server_error",
    503: "unavailable_error",
}


class LlamaCompletionRequest(ChoiceFields, kw_only=True):
    prompt: str | list[int | str | list[int | str]]
    n_probs: int | None = None
    n_cmpl: int | None = None
    return_tokens: bool | None = None
    response_fields: list[str] | None = None


def generation_settings(params: SamplingParams) -> Json:
    """The sampling options under llama.cpp's names, where -1 is no seed, or no limit."""
    limit = -1 if params.max_tokens is None else params.max_tokens
    return {
        "seed": -1 if params.seed is None else params.seed,
        "temperature": params.temperature,
        "top_k": params.top_k,
        "top_p": params.top_p,
        "min_p": params.min_p,
        "repeat_penalty": params.repetition_penalty,
        "presence_penalty": params.presence_penalty,
        "frequency_penalty": params.frequency_penalty,
        "max_tokens": limit,
        "n_predict": limit,
        "ignore_eos": params.ignore_eos,
        "stop": params.stop_strings,
        "n_probs": params.logprobs or 0,
    }


class LlamaCompletionReply(ChoicesReply):
    """One choice gives an object, and several give a list of them."""

    id_prefix = "cmpl-"
    stream_end = b""
    bytes_per_value = 10  # room for a whole context of token ids

    def prepare(self, body: Json, images: ImageData) -> PreparedRequest:
        body = {"n": body.get("n_cmpl")} | body
        self._fields = fields = self.parse_fields(body, LlamaCompletionRequest)
        self.init_choices(fields)
        self.note_unused(key for key in body if body[key] is not None)
        self._top_count = min(fields.n_probs or 0, MAX_PROBS)
        if self._top_count or self.streamed:  # a stream has each piece's token ids
            self.options["logprobs"] = self._top_count
        # A list that holds an id is one prompt, of ids and texts. Any other is a list of prompts.
        prompts: Any = fields.prompt
        if isinstance(prompts, str) or not prompts or any(isinstance(p, int) for p in prompts):
            prompts = [prompts]
        fields.prompt = ""  # its ids take less memory
        self.num_choices *= len(prompts)
        if self.num_choices > self.max_choices:
            raise InputError(
                f"The prompts times n_cmpl come to over {self.max_choices}. Send fewer."
            )
        self._prompts = [self.engine.prepare(self._joined(each)).prompt_ids for each in prompts]
        self._results = JsonList()
        request = self.prepare_choice(0)
        self._begin_choice(request)
        return request

    def _joined(self, parts: str | list[Any]) -> str | list[int]:
        if isinstance(parts, str):
            return parts
        ids = list(self.engine.prefix) if parts and isinstance(parts[0], str) else []
        for part in parts:
            ids += self.engine.encode(part) if isinstance(part, str) else [part]
        return ids

    @property
    def longest_prompt(self) -> int:
        return max(map(len, self._prompts))

    def prepare_choice(self, index: int) -> PreparedRequest:
        prompt = self._prompts[index // self.choices_per_prompt]
        return self.engine.prepare(prompt.data, **self.choice_options(index))

    def next_choice(self, request: PreparedRequest) -> None:
        super().next_choice(request)
        self._begin_choice(request)

    def _begin_choice(self, request: PreparedRequest) -> None:
        prompt = decode_at_most(self.engine, request.prompt_ids.data, self.limits.max_body)
        self._prompt = prompt.encode()
        self._num_predicted = 0
        self._has_new_line = False
        # In a stream, these three hold what has yet to go out.
        self._text = bytearray()
        self._tokens: list[int] = []
        self._probs = JsonList()

    def empty_delta(self) -> Json:
        return {"content": "", "tokens": []}

    def add(self, event: Event) -> Iterator[Json]:
        if isinstance(event, TokenLogprobs):
            self._add_token(event)
        elif isinstance(event, Text):
            self._text += event.text.encode()
            self._has_new_line |= "\n" in event.text
            if self.streamed:
                yield self.chunk(self._take())
        elif isinstance(event, Finished):
            if not self.streamed:
                self._tokens = list(event.tokens) if self._fields.return_tokens else []
            elif self._tokens:  # they have no text, as an end token
                yield self.chunk(self._take())
            self._last = self._final(event)
            if not self.streamed and self.num_choices > 1:
                self._results.append(self._last)
            yield self._last

    def body(self) -> object:
        return self._results.take() if self.num_choices > 1 else self._last

    @property
    def size(self) -> int:
        return len(self._prompt) + len(self._text) + self._probs.size + self._results.size

    @staticmethod
    def error_body(error: HttpError) -> Json:
        kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
        if error.code == "context_length_exceeded":
            kind = "exceed_context_size_error"
        return {"error": {"code": error.status, "message": error.message, "type": kind}}

    def _add_token(self, event: TokenLogprobs) -> None:
        self._num_predicted += 1
        self._tokens.append(event.token)
        if self._top_count:
            top = [self._scored(token, logprob) for token, logprob in event.top]
            self._probs.append(self._scored(event.token, event.logprob) | {"top_logprobs": top})

    def _scored(self, token: int, logprob: float) -> Json:
        data = self.engine.token_bytes(token)
        text = data.decode(errors="ignore")
        return {"id": token, "token": text, "bytes": list(data), "logprob": logprob}

    def _take(self) -> Json:
        fields: Json = {"content": self._text.decode(), "tokens": self._tokens}
        self._text.clear()
        self._tokens = []
        if self._probs.count:
            fields["completion_probabilities"] = self._probs.take()
        return fields

    def chunk(self, fields: Json) -> Json:
        return {
            "index": self.index,
            **fields,
            "stop": False,
            "id_slot": -1,
            "tokens_predicted": self._num_predicted,
            "tokens_evaluated": len(self.request.prompt_ids),
        }

    def _final(self, end: Finished) -> Json:
        self._num_predicted = len(end.tokens)
        timings = self.request.timings
        length = end.prompt_tokens + len(end.tokens)
        is_cut = end.reason == "length"
        fields = self.chunk(self._take()) | {
            "stop": True,
            "model": self.model_name,
            "generation_settings": generation_settings(self.request.params),
            "prompt": self._prompt.decode(),
            "has_new_line": self._has_new_line,
            "truncated": is_cut and length >= self.engine.plan.context_length,
            "stop_type": "limit" if is_cut else "word" if end.stop else "eos",
            "stopping_word": end.stop or "",
            "tokens_cached": length - 1,  # the last token has not been run
            "timings": {
                "cache_n": end.cached_tokens,
                **phase_timings(
                    "prompt", end.prompt_tokens - end.cached_tokens, timings.prefill_seconds
                ),
                **phase_timings("predicted", len(end.tokens), timings.decode_seconds),
            },
        }
        paths = self._fields.response_fields
        return _selected(fields, paths) if paths else fields


def _selected(fields: Json, paths: list[str]) -> Json:
    """The fields that exist among `paths`, such as `content` or `timings/cache_n`."""
    flat = dict(fields)
    for name, group in fields.items():
        if isinstance(group, dict):
            flat |= {f"{name}/{key}": value for key, value in group.items()}
    return {path: flat[path] for path in paths if path in flat}
