"""Conversations: messages in, events out, and no token read twice where that can be helped."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import deepseek_recipe as recipe

from dsv41_stream.expert_store.errors import InputError
from dsv41_stream.runtime.network import Model

from ..tokenizer import Tokenizer, end_tokens
from .deepseek import DeepseekFormat
from .events import Event, Finished, Reasoning, Text, ToolCall
from .output import Parser
from .pool import Pool
from .prompts import Format, Prompt, encode_conversation, fitting
from .reader import Reader
from .requests import EFFORTS, Request, read_request
from .settings import Settings
from .shelf import Shelf

if TYPE_CHECKING:
    from ..engine import Engine

__all__ = ["Chats", "Event", "Finished", "Reasoning", "Text", "ToolCall"]

Cancel = threading.Event | Callable[[], bool] | None
Progress = Callable[[int, int], None] | None


class Chats:
    def __init__(self, engine: Engine, tokenizer: Tokenizer, model: Model) -> None:
        self._engine, self._tokenizer, self._model = engine, tokenizer, model
        self.model_name = model.files.path.stem
        self._ends = end_tokens(model)
        self._pool = Pool(engine)

    @functools.cached_property
    def _format(self) -> Format:
        if self._model.architecture != "granitemoe":
            return DeepseekFormat()
        from .granite import GraniteFormat  # only this one needs jinja

        return GraniteFormat(self._model, self._tokenizer)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        response_format: Mapping[str, Any] | None = None,
        think: str | None = None,
        cancel: Cancel = None,
        progress: Progress = None,
        **settings: Any,
    ) -> Generator[Event, None, None]:
        """Bad input raises here. The work starts with the first event that is asked for."""
        if think is not None and not (isinstance(think, str) and think in EFFORTS):
            raise InputError(f"think is {think!r}. Use off, low or high.")
        body = {
            "messages": messages,
            "tools": tools,
            "tool_choice": tool_choice,
            "response_format": response_format,
            "reasoning_effort": EFFORTS[think] if think else None,
        }
        request = read_request(recipe.ChatCompletionRequest, body, "high")
        return self.answer(*self.prepare(request), Settings(**settings), cancel, progress)

    def prepare(self, request: Request) -> tuple[Prompt, Parser]:
        length = self._engine.plan.context_length
        prompt = encode_conversation(request.conversation, self._format, self._tokenizer, length)
        return prompt, self._format.parser(request)

    def prepare_raw(self, prompt: str | list[int]) -> tuple[Prompt, Parser]:
        """For a prompt that its writer has formatted: markers in it are markers."""
        runs: Iterable[list[int]]
        if isinstance(prompt, str):
            bos = [] if self._tokenizer.bos is None else [self._tokenizer.bos]
            if prompt.startswith(self._tokenizer.decode(bos)):
                bos = []
            runs = (r for part in ([bos], self._tokenizer.runs(prompt, markers=True)) for r in part)
        elif all(type(token) is int and 0 <= token < self._model.vocab_size for token in prompt):
            runs = [prompt]
        else:
            raise InputError(f"A prompt's tokens must be from 0 to {self._model.vocab_size - 1}.")
        return Prompt(fitting(runs, self._engine.plan.context_length)), Parser()

    def answer(
        self,
        prompt: Prompt,
        parser: Parser,
        settings: Settings,
        cancel: Cancel = None,
        progress: Progress = None,
    ) -> Generator[Event, None, None]:
        cancelled = cancel.is_set if isinstance(cancel, threading.Event) else cancel or bool
        reader = Reader(self._tokenizer, self._ends, parser, settings)
        with self._pool.lease(prompt, settings.reuse, cancelled) as context:
            kept = len(context.tokens)
            cached = context.reusable(kept)
            checkpoints = [length for length in prompt.checkpoints if length > cached]
            context.feed(
                prompt.tokens[kept:].tolist(),
                cancel=cancel,
                progress=progress,
                checkpoints=checkpoints,
            )
            temperature = settings.temperature
            tokens = context.generate(
                max_tokens=settings.max_tokens,
                temperature=self._format.temperature if temperature is None else temperature,
                top_p=settings.top_p,
                top_k=settings.top_k,
                min_p=settings.min_p,
                seed=settings.seed,
                ignore_eos=settings.ignore_eos,
                cancel=cancel,
            )
            yield from reader.read(tokens)
        yield reader.finished(len(prompt.tokens), cached)

    def keep_on_disk(self, folder: Path, cap: int, warn: Callable[[str], None]) -> None:
        """From now on, a conversation that leaves memory is saved, and found again there."""
        files, plan = self._model.files, self._engine.plan
        owner = f"{files.path.name} {files.files[0].size} {plan.kv} {plan.backend}"
        self._pool.shelf = Shelf(folder, cap, owner, warn)

    def release_idle(self) -> bool:
        """Closes the least recently used context that no chat is using, if there is one."""
        return self._pool.release_idle()

    def close(self) -> None:
        self._pool.close()
