"""Turns a chat or a text into a `Generation`: validates, renders, tokenizes, compiles grammars."""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeVar

from dsv41_stream.chat.constraint import Constraint
from dsv41_stream.chat.formats.base import Format
from dsv41_stream.chat.formats.registry import format_for
from dsv41_stream.chat.messages import READERS, ImageSet, Request
from dsv41_stream.chat.parser import Parser
from dsv41_stream.chat.prompts import (
    Prompt,
    encode_conversation,
    encode_parts,
    join_within_context,
    salt_of,
)
from dsv41_stream.chat.rules import RuleMaker, Rules
from dsv41_stream.common.efforts import EFFORTS
from dsv41_stream.common.json_data import sanitize
from dsv41_stream.common.threads import lower_gil_priority
from dsv41_stream.config import checked_chunks
from dsv41_stream.core.background.threads import HelperPool
from dsv41_stream.core.generation import Generation
from dsv41_stream.core.output_processor import MessageBuilder, OutputProcessor
from dsv41_stream.errors import InputError
from dsv41_stream.grammar.matcher import MaskVocabulary
from dsv41_stream.memory.plan import Plan
from dsv41_stream.runtime.models.base import Model
from dsv41_stream.sampling.params import SamplingParams
from dsv41_stream.sampling.processors import make_processors
from dsv41_stream.sampling.sampler import Sampler
from dsv41_stream.tokenizer import Tokenizer, end_tokens
from dsv41_stream.vision.images import ImageReader

T = TypeVar("T")
Api = Literal["chat", "responses", "messages"]
ImageData = dict[str, bytes | memoryview]
TOKENS_PER_CHUNK = 8192  # of a long text, before another caller gets to tokenize


class Frontend:
    """Any thread may call it. Bad input raises `InputError` here, before any work is done."""

    def __init__(self, model: Model, plan: Plan, images: ImageReader | None = None) -> None:
        self.tokenizer = Tokenizer(model)
        self.vocab_size = model.vocab_size
        self.image_reader = images
        self._model = model
        self._context_length = plan.context_length
        self.end_tokens = end_tokens(model)
        self._vocabulary = MaskVocabulary(self.tokenizer, self.end_tokens)
        self._rule_maker = RuleMaker(self.tokenizer, self._vocabulary, "grammars" in plan.parts)
        self._tokenizing = threading.Lock()
        self._helpers = HelperPool()
        self.close = weakref.finalize(self, self._helpers.close)

    def follow(self, plan: Plan) -> None:
        """A wake may have planned for less memory, or for more."""
        self._rule_maker.has_memory = "grammars" in plan.parts

    def _tokenize(self, function: Callable[[], T]) -> T:
        """Run `function` on the one thread that tokenizes.

        The plan has memory for one. A lock would not be enough: malloc keeps each thread's peak.
        """

        def in_background() -> T:
            lower_gil_priority()
            return function()

        with self._tokenizing:
            task = self._helpers.start(in_background)
            task.wait(float("inf"))
            return task.result()

    def _in_chunks(self, runs: Iterator[list[int]]) -> Iterator[int]:
        """The ids of `runs`, tokenized a chunk at a time so that other callers can go between."""

        def next_chunk() -> list[int]:
            tokens: list[int] = []
            for run in runs:
                tokens += run
                if len(tokens) >= TOKENS_PER_CHUNK:
                    break
            return tokens

        return itertools.chain.from_iterable(iter(lambda: self._tokenize(next_chunk), []))

    def text_ids(self, text: str, special: bool) -> Iterator[int]:
        return self._in_chunks(self.tokenizer.encode_chunks(text, special=special))

    @functools.cached_property
    def _format(self) -> Format:
        return format_for(self._model, self.tokenizer)

    def new_image_set(self) -> ImageSet:
        return ImageSet(self.image_reader, self._context_length)

    def read_body(
        self, body: Mapping[str, Any], api: Api, think: str, image_data: ImageData | None = None
    ) -> Request:
        """Validate the body of a request to one of the three chat APIs."""
        if api not in READERS:
            raise InputError(f"api is {api!r}. Use one of {', '.join(READERS)}.")
        if not isinstance(body, Mapping):
            raise InputError(f"The body is {type(body).__name__}. Give a dict.")
        images = self.new_image_set()
        if image_data is not None:
            images.set_aside = image_data
        checked = dict(body) if api == "chat" else sanitize(body)
        return READERS[api](checked, think, images, self._format.conventions)

    def read_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        response_format: Any = None,
        think: str | None = None,
    ) -> Request:
        """Validate the arguments of `Engine.chat`, as the body of a Chat Completions request."""
        if think is not None and str(think).lower() not in EFFORTS:
            raise InputError(f"think is {think!r}. Use off, low, high, xhigh or max.")
        if hasattr(response_format, "model_json_schema"):
            described = {"name": "response", "schema": response_format.model_json_schema()}
            response_format = {"type": "json_schema", "json_schema": described}
        body = {
            "messages": messages,
            "tools": tools,
            "tool_choice": tool_choice,
            "response_format": response_format,
            "reasoning_effort": None if think is None else str(think),
        }
        return self.read_body(body, "chat", "high")

    def prompt_ids(self, request: Request) -> Iterator[int]:
        """The prompt's token ids, even if they are too many for the context."""
        parts = self._tokenize(lambda: self._format.render(request.conversation))
        return self._in_chunks(encode_parts(parts, request.images, self.tokenizer))

    def prompt_text(self, request: Request) -> str:
        return "".join(self._format.render(request.conversation))

    def chat(self, request: Request, params: SamplingParams) -> Generation:
        conversation = request.conversation
        form = self._format
        prompt = self._tokenize(
            lambda: encode_conversation(request, form, self.tokenizer, self._context_length)
        )
        rules = self._rule_maker.for_chat(conversation, form, params.grammar)

        def new_parser() -> Parser:
            parser = form.parser(conversation, enforced=rules.answer is not None)
            for token in form.opening(conversation):
                parser.push(token)
            return parser

        constraint = None
        if rules.answer or rules.calls or conversation.thinking_mode:
            end = form.end_of_reasoning()
            constraint = Constraint(rules, new_parser(), self._vocabulary, params, end)
        message = MessageBuilder()
        last = conversation.messages[-1]
        if last.prefix:
            message = MessageBuilder(last.reasoning_content or "", last.content)
        return self._generation(prompt, new_parser(), params, message, constraint, rules)

    def completion(self, prompt: str | Sequence[int], params: SamplingParams) -> Generation:
        """For a raw prompt, with no chat format. Special tokens in its text are parsed."""
        tokenizer = self.tokenizer
        runs: Iterable[list[int]]
        if isinstance(prompt, str):
            bos = [] if tokenizer.bos is None else [tokenizer.bos]
            if prompt.startswith(tokenizer.decode(bos)):
                bos = []
            runs = (
                r for part in ([bos], tokenizer.encode_chunks(prompt, special=True)) for r in part
            )
        else:
            runs = checked_chunks(prompt, self.vocab_size)
        tokens = self._tokenize(lambda: join_within_context(runs, self._context_length))
        rules = self._rule_maker.for_completion(params.grammar)
        constraint = None
        if rules.answer:
            constraint = Constraint(rules, Parser(tokenizer), self._vocabulary, params)
        return self._generation(
            Prompt(tokens), Parser(tokenizer), params, MessageBuilder(), constraint, rules
        )

    def _generation(
        self,
        prompt: Prompt,
        parser: Parser,
        params: SamplingParams,
        message: MessageBuilder,
        constraint: Constraint | None,
        rules: Rules,
    ) -> Generation:
        prompt = replace(prompt, salt=salt_of(params.cache_salt))
        if params.temperature is None:
            params = replace(params, temperature=self._format.temperature)
        processors = make_processors(params, prompt.tokens.data, self.vocab_size)
        if constraint:
            processors.append(constraint)
        output = OutputProcessor(self.end_tokens, parser, params, message, rules.checks)
        sampler = Sampler(params, processors)
        return Generation(
            prompt, params, sampler, output, notices=rules.notices, constraint=constraint
        )
