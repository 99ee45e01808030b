"""OpenAI's Completions."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from dsv41_stream.chat.events import Event, Finished, Text, TokenLogprobs
from dsv41_stream.chat.messages import ImageSet
from dsv41_stream.chat.messages.conversation import ResponseFormat
from dsv41_stream.chat.prompts import Ids
from dsv41_stream.common.json_data import whole
from dsv41_stream.common.validation import Json
from dsv41_stream.core.generation import Generation
from dsv41_stream.errors import InputError
from dsv41_stream.sampling.params import Grammar, SamplingParams

from .choices import MAX_CHOICES, Choices, ChoiceSettings
from .logprobs import Columns, PromptScorer, echo_size
from .settings import refuse_keys
from .tokens import decode_at_most

COMPLETION_TOKENS = 16  # that API's default


class _Settings(ChoiceSettings, kw_only=True):
    prompt: Any = None
    echo: bool | None = None
    logprobs: bool | int | float | None = None
    response_format: ResponseFormat | None = None  # vLLM


class _Prompt(NamedTuple):
    tokens: Ids
    text: bytes | None  # as it was sent, in UTF-8, if it was text and is to be echoed


def _prompts_in(prompt: object) -> list[Any]:
    def is_one(value: object) -> bool:
        if isinstance(value, list):
            return all(type(token) is int for token in value)
        return isinstance(value, str)

    if is_one(prompt):
        return [prompt]
    if isinstance(prompt, list) and all(map(is_one, prompt)):
        return prompt
    raise InputError("prompt must be a string or a list of token ids, or a list of such prompts.")


def _grammar_of(form: ResponseFormat | None) -> Grammar | None:
    if form is None or form.type == "text":
        return None
    if (regex := form.given_regex) is not None:
        return Grammar("regex", regex)
    return Grammar("json", form.given_schema or {"type": "object"})


class Completion(Choices):
    id_prefix = "cmpl-"
    chunk_object = "text_completion"
    whole_object = "text_completion"
    bytes_per_value = 10  # room for a whole context of token ids

    def read(self, body: Json, images: ImageSet) -> Generation:
        refuse_keys(body, ("suffix",))
        settings = self.read_settings(body, _Settings)
        self.read_choice_settings(settings)
        self.note_unread(key for key in body if body[key] is not None)
        self._echo = bool(settings.echo)
        max_tokens = self.params.max_tokens
        if max_tokens is None and -1 not in (settings.max_tokens, settings.n_predict):
            max_tokens = COMPLETION_TOKENS
        top_count = whole(settings.logprobs)
        if isinstance(top_count, bool):
            top_count = 0 if top_count else None
        grammar = self.params.grammar or _grammar_of(settings.response_format)
        self.params = dataclasses.replace(
            self.params, max_tokens=max_tokens, logprobs=top_count, grammar=grammar
        )
        prompts = _prompts_in(settings.prompt)
        self.choices *= len(prompts)
        if self.choices > MAX_CHOICES:
            raise InputError(f"The prompts times n come to over {MAX_CHOICES:,}. Send fewer.")
        self._prompts = [self._checked(prompt) for prompt in prompts]
        return self._generation()

    def advance(self) -> None:
        self.index += 1
        self.generation = self._generation()

    def start(self) -> Iterator[Json]:
        yield from ()  # an echo waits for the first event, when its logprobs are known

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

    def _checked(self, prompt: str | list[int]) -> _Prompt:
        """Every prompt is refused or accepted before the first one runs."""
        tokens = self.frontend.completion(prompt, SamplingParams()).prompt.tokens
        return _Prompt(tokens, prompt.encode() if self._echo and isinstance(prompt, str) else None)

    def _generation(self) -> Generation:
        prompt = self._prompts[self.index // self.answers_per_prompt]
        generation = self.frontend.completion(prompt.tokens.tolist(), self.choice_params())
        tokenizer = self.frontend.tokenizer
        top_count = self.params.logprobs
        self._text = bytearray()  # in a stream, what has yet to go out
        self._expected_size = 0
        offset = 0
        if self._echo:
            decoded = decode_at_most(tokenizer, prompt.tokens.data, self.options.max_body)
            self._text += decoded.encode() if prompt.text is None else prompt.text
            offset = len(self._text.decode()) - len(decoded)  # below 0 if a BOS was added
        self._columns = None if top_count is None else Columns(tokenizer, offset)
        if self._echo and self._columns and top_count is not None:
            self._expected_size = echo_size(len(prompt.tokens), top_count)
            scorer = PromptScorer(self._columns, prompt.tokens.data, top_count)
            generation.take_prompt_logits = scorer
        return generation

    def _take(self) -> Json:
        text = self._text.decode()
        self._text.clear()
        return {"text": text, "logprobs": self._columns.take() if self._columns else None}
