"""What happens to a chat before the engine sees it: checking, rendering and tokenizing."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import deepseek_recipe as recipe

from dsv41_stream.chat.formats.registry import format_for
from dsv41_stream.chat.messages import EFFORTS, Request, read_request
from dsv41_stream.chat.parser import Parser
from dsv41_stream.chat.prompts import Format, Prompt, encode_conversation, fitting
from dsv41_stream.core.generation import Generation
from dsv41_stream.core.output_processor import MessageBuilder, OutputProcessor
from dsv41_stream.errors import InputError
from dsv41_stream.runtime.network import Model
from dsv41_stream.sampling.params import SamplingParams
from dsv41_stream.sampling.processors import make_processors
from dsv41_stream.sampling.sampler import Sampler
from dsv41_stream.tokenizer import Tokenizer, end_tokens


class Frontend:
    """Any thread may call it. Bad input raises `InputError` here, before any work is done."""

    def __init__(self, model: Model, context_length: int) -> None:
        self.tokenizer = Tokenizer(model)
        self.model_name = model.files.path.stem
        self._model = model
        self._context_length = context_length
        self._ends = end_tokens(model)

    @functools.cached_property
    def _format(self) -> Format:
        return format_for(self._model, self.tokenizer)

    def read_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        response_format: Mapping[str, Any] | None = None,
        think: str | None = None,
    ) -> Request:
        """The library's arguments, as the request that the server would have made of them."""
        if think is not None and not (isinstance(think, str) and think in EFFORTS):
            raise InputError(f"think is {think!r}. Use off, low or high.")
        body = {
            "messages": messages,
            "tools": tools,
            "tool_choice": tool_choice,
            "response_format": response_format,
            "reasoning_effort": EFFORTS[think] if think else None,
        }
        return read_request(recipe.ChatCompletionRequest, body, "high")

    def count_tokens(self, request: Request) -> int:
        """Also of a prompt that is too long for the context."""
        parts = self._format.render(request.conversation)
        runs = (self.tokenizer.runs(part, markers=i % 2 == 1) for i, part in enumerate(parts))
        return sum(len(run) for part in runs for run in part)

    def chat(self, request: Request, params: SamplingParams) -> Generation:
        prompt = encode_conversation(
            request.conversation, self._format, self.tokenizer, self._context_length
        )
        message = MessageBuilder()
        last = request.conversation.messages[-1]
        if last.prefix:
            message = MessageBuilder(last.reasoning_content or "", last.content)
        return self._generation(prompt, self._format.parser(request), params, message)

    def completion(self, prompt: str | list[int], params: SamplingParams) -> Generation:
        """For a prompt that its writer has formatted: markers in it are markers."""
        tokenizer = self.tokenizer
        runs: Iterable[list[int]]
        if isinstance(prompt, str):
            bos = [] if tokenizer.bos is None else [tokenizer.bos]
            if prompt.startswith(tokenizer.decode(bos)):
                bos = []
            runs = (r for part in ([bos], tokenizer.runs(prompt, markers=True)) for r in part)
        elif all(type(token) is int and 0 <= token < self._model.vocab_size for token in prompt):
            runs = [prompt]
        else:
            raise InputError(f"A prompt's tokens must be from 0 to {self._model.vocab_size - 1}.")
        tokens = fitting(runs, self._context_length)
        return self._generation(Prompt(tokens), Parser(), params, MessageBuilder())

    def _generation(
        self, prompt: Prompt, parser: Parser, params: SamplingParams, message: MessageBuilder
    ) -> Generation:
        if params.temperature is None:
            params = replace(params, temperature=self._format.temperature)
        processors = make_processors(params, prompt.tokens.data, self._model.vocab_size)
        output = OutputProcessor(self.tokenizer, self._ends, parser, params, message)
        return Generation(prompt, params, Sampler(params, processors), output)
