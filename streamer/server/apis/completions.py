"""OpenAI's Completions."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dsv41_stream import Event, Finished, Grammar, InputError, PreparedRequest, Text, TokenLogprobs
from dsv41_stream.common.json_data import int_if_whole
from dsv41_stream.common.response_format import ResponseFormat
from dsv41_stream.common.validation import Json

from ..http.bodies import ImageData
from .choices import ChoiceFields, ChoicesReply
from .logprobs import LogprobColumns, echo_size
from .sampling import reject, token_limit
from .tokenize import decode_at_most

DEFAULT_MAX_TOKENS = 16  # OpenAI's
MAX_TOTAL_CHOICES = 1024  # prompts times `n`


class CompletionRequest(ChoiceFields, kw_only=True):
    prompt: str | list[int | str | list[int]]
    suffix: Any = None
    echo: bool | None = None
    logprobs: bool | int | float | None = None
    response_format: ResponseFormat | None = None  # vLLM


class _Prompt(NamedTuple):
    tokens: NDArray[np.int32]
    text: bytes | None  # as it was sent, in UTF-8, if it was text and is to be echoed


def _prompts_in(prompt: str | list[Any]) -> list[Any]:
    """The request's prompts as a list, each of them text or token ids."""
    if isinstance(prompt, str) or all(isinstance(item, int) for item in prompt):
        return [prompt]
    if not any(isinstance(item, int) for item in prompt):
        return prompt
    raise InputError("prompt must be a string or a list of token ids, or a list of such prompts.")


def _grammar_of(form: ResponseFormat | None) -> Grammar | None:
    if form is None or form.type == "text":
        return None
    if (regex := form.given_regex) is not None:
        return Grammar("regex", regex)
    return Grammar("json", form.given_schema or {"type": "object"})


class CompletionReply(ChoicesReply):
    id_prefix = "cmpl-"
    chunk_object = "text_completion"
    body_object = "text_completion"
    bytes_per_value = 10  # room for a whole context of token ids

    def prepare(self, body: Json, images: ImageData) -> PreparedRequest:
        fields = self.parse_fields(body, CompletionRequest)
        reject(fields, "suffix")
        self.init_choices(fields)
        self.note_unused(key for key in body if body[key] is not None)
        self._echo = bool(fields.echo)
        if token_limit(fields) != -1:
            self.options.setdefault("max_tokens", DEFAULT_MAX_TOKENS)
        top_count = int_if_whole(fields.logprobs)
        if isinstance(top_count, bool):
            top_count = 0 if top_count else None
        self.options["logprobs"] = top_count
        if "grammar" not in self.options:
            self.options["grammar"] = _grammar_of(fields.response_format)
        prompts = _prompts_in(fields.prompt)
        self.num_choices *= len(prompts)
        if self.num_choices > MAX_TOTAL_CHOICES:
            raise InputError(f"The prompts times n come to over {MAX_TOTAL_CHOICES:,}. Send fewer.")
        self._prompts = list(map(self._tokenized, prompts))  # all are valid before the first runs
        request = self.prepare_choice(0)
        self._begin_choice(request)
        return request

    def max_together(self) -> int:
        """The scores of one echoed prompt may take all the memory that a reply has."""
        is_scored = self._echo and self.options["logprobs"] is not None
        return 1 if is_scored else super().max_together()

    @property
    def longest_prompt(self) -> int:
        return max(len(prompt.tokens) for prompt in self._prompts)

    def prepare_choice(self, index: int) -> PreparedRequest:
        return self.engine.prepare(
            self._prompts[index // self.choices_per_prompt].tokens.data,
            prompt_logprobs=self.options["logprobs"] if self._echo else None,
            **self.choice_options(index),
        )

    def next_choice(self, request: PreparedRequest) -> None:
        super().next_choice(request)
        self._begin_choice(request)

    def empty_delta(self) -> Json:
        return {"text": ""}

    def add(self, event: Event) -> Iterator[Json]:
        self._expected_size = 0
        if isinstance(event, TokenLogprobs) and self._columns:
            self._columns.add(event)
        elif isinstance(event, Text):
            self._text += event.text.encode()
            if self.streamed:
                yield self.chunk(self._take())
        elif isinstance(event, Finished):
            yield from self.finish(self._take(), event)

    @property
    def size(self) -> int:
        logprobs = self._columns.size if self._columns else 0
        return super().size + len(self._text) + max(logprobs, self._expected_size)

    def _tokenized(self, prompt: str | list[int]) -> _Prompt:
        tokens = self.engine.prepare(prompt).prompt_ids
        return _Prompt(tokens, prompt.encode() if self._echo and isinstance(prompt, str) else None)

    def _begin_choice(self, request: PreparedRequest) -> None:
        prompt = self._prompts[self.index // self.choices_per_prompt]
        top_count = self.options["logprobs"]
        self._text = bytearray()  # in a stream, what has yet to go out
        self._expected_size = 0  # of the echo's logprobs, so that too many are refused early
        offset = 0
        if self._echo:  # it goes out with the first event, when its logprobs are known
            decoded = decode_at_most(self.engine, prompt.tokens.data, self.limits.max_body)
            self._text += decoded.encode() if prompt.text is None else prompt.text
            offset = len(self._text.decode()) - len(decoded)  # below 0 if a BOS was added
        self._columns = None if top_count is None else LogprobColumns(self.engine, offset)
        if self._echo and self._columns:
            self._expected_size = echo_size(len(prompt.tokens), top_count)
            self.after_prefill = partial(self._columns.add_prompt, request)

    def _take(self) -> Json:
        text = self._text.decode()
        self._text.clear()
        return {"text": text, "logprobs": self._columns.take() if self._columns else None}
