"""`AsyncEngine` and `AsyncContext`: the same engine for asyncio. Cancelling a task aborts."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import threading
from collections.abc import (
    AsyncGenerator,
    Callable,
    Coroutine,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from typing import Any, ParamSpec, Self, Unpack

import numpy as np
from numpy.typing import NDArray

from dsv41_stream.chat.events import Event, Finished
from dsv41_stream.common.types import Floats, Progress
from dsv41_stream.config import EngineConfig
from dsv41_stream.core.generation import Generation
from dsv41_stream.core.job import Cancel, check_cancel
from dsv41_stream.core.lifecycle import Sleep, WakeUp
from dsv41_stream.core.request import ChatRequest
from dsv41_stream.expert_store.telemetry import Stats
from dsv41_stream.memory.image_limits import ImageLimits
from dsv41_stream.memory.plan import Plan
from dsv41_stream.memory.requests import RequestLimits
from dsv41_stream.sampling.params import SamplingParams
from dsv41_stream.vision.images import Image

from .context_jobs import ContextJobs
from .engine import Engine, RequestCounts
from .offline import Messages, Result
from .options import ChatOptions, GenerateOptions, PromptOptions
from .prepared import Conversation, PreparedRequest
from .waiting import awaiting, outputs_of, run_async

Arguments = ParamSpec("Arguments")


def _in_a_thread(
    open_engine: Callable[Arguments, Engine],
) -> Callable[Arguments, Coroutine[Any, Any, AsyncEngine]]:
    @functools.wraps(open_engine, assigned=("__name__", "__doc__"), updated=())
    async def opened(*args: Arguments.args, **options: Arguments.kwargs) -> AsyncEngine:
        return AsyncEngine(await asyncio.to_thread(open_engine, *args, **options))

    return opened


class AsyncEngine:
    """An `Engine` whose slow methods are awaited. `Engine` documents them.

    Make one with `await AsyncEngine.open(...)`, or wrap an open engine with `AsyncEngine(engine)`.
    """

    open = staticmethod(_in_a_thread(Engine.open))

    def __init__(self, engine: Engine) -> None:
        self.engine = engine  # blocking callers may share it, and its batches
        self._thread = engine._thread

    @property
    def name(self) -> str:
        return self.engine.name

    @property
    def config(self) -> EngineConfig:
        return self.engine.config

    def request_limits(self, **options: Any) -> RequestLimits:
        return self.engine.request_limits(**options)

    def request_counts(self) -> RequestCounts:
        return self.engine.request_counts()

    async def check_health(self) -> str | None:
        return await asyncio.to_thread(self.engine.check_health)

    @property
    def plan(self) -> Plan:
        return self.engine.plan

    def stats(self) -> Stats:
        return self.engine.stats()

    def cache_map(self) -> NDArray[np.uint8] | None:
        return self.engine.cache_map()

    @property
    def telemetry_error(self) -> str | None:
        return self.engine.telemetry_error

    @property
    def failure(self) -> str | None:
        return self.engine.failure

    async def wait_until_stopped(self) -> str | None:
        """Wait until the engine dies or is closed. Returns `failure`."""
        return await asyncio.wrap_future(self._thread.ended)

    @property
    def prefix(self) -> list[int]:
        return self.engine.prefix

    @property
    def end_tokens(self) -> frozenset[int]:
        return self.engine.end_tokens

    @property
    def image_limits(self) -> ImageLimits | None:
        return self.engine.image_limits

    def iter_tokens(self, prompt: str | Conversation, *, special: bool = True) -> Iterator[int]:
        return self.engine.iter_tokens(prompt, special=special)

    def render(self, conversation: Conversation) -> str:
        return self.engine.render(conversation)

    def encode(self, text: str) -> list[int]:
        return self.engine.encode(text)

    @property
    def vocab_size(self) -> int:
        return self.engine.vocab_size

    def encode_chat(self, messages: Messages, **options: Unpack[PromptOptions]) -> list[int]:
        return self.engine.encode_chat(messages, **options)

    def token_bytes(self, token: int) -> bytes:
        return self.engine.token_bytes(token)

    async def encode_image(self, data: bytes, *, beside: Sequence[Image] = ()) -> Image:
        return await asyncio.to_thread(self.engine.encode_image, data, beside=beside)

    def decode(self, tokens: Iterable[int]) -> str:
        return self.engine.decode(tokens)

    def count_tokens(self, messages: Messages, **options: Unpack[PromptOptions]) -> int:
        return self.engine.count_tokens(messages, **options)

    def context(self) -> AsyncContext:
        return AsyncContext(self.engine._context_jobs())

    async def preload(self, progress: Progress | None = None) -> bool:
        if command := self.engine._preload_command(progress):
            await run_async(self._thread, command)
        return self.engine._opened.share.all_experts_fit

    async def sleep(self) -> None:
        await run_async(self._thread, Sleep())

    async def wake_up(self, *, warm: bool = True) -> None:
        await run_async(self._thread, WakeUp(warm))

    def sleep_when_idle(self, seconds: float | None) -> None:
        self.engine.sleep_when_idle(seconds)

    @property
    def is_sleeping(self) -> bool:
        return self.engine.is_sleeping

    async def plan_for_serving(self, **options: Any) -> None:
        await asyncio.to_thread(self.engine.plan_for_serving, **options)

    async def chat(
        self,
        messages: Messages,
        *,
        cancel: Cancel = None,
        progress: Progress | None = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncGenerator[Event, None]:
        """Tokenizes off the event loop, so bad input raises when the first event is asked for."""
        generation = await asyncio.to_thread(self.engine._chat_generation, messages, options)
        async with contextlib.aclosing(self._answer(generation, cancel, progress)) as events:
            del generation  # an iterator that nobody reads keeps only its events
            async for event in events:
                yield event

    async def complete(
        self,
        messages: Messages,
        *,
        cancel: Cancel = None,
        progress: Progress | None = None,
        **options: Unpack[ChatOptions],
    ) -> Finished:
        async for event in self.chat(messages, cancel=cancel, progress=progress, **options):
            last = event
        assert isinstance(last, Finished)
        return last

    async def complete_batch(
        self,
        conversations: Iterable[Messages],
        *,
        cancel: Cancel = None,
        progress: Progress | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[Result]:
        """Runs in a thread, since it tokenizes as it goes. `progress` is called on that thread."""
        task_ended = threading.Event()

        def is_cancelled() -> bool:
            check_cancel(cancel)
            return task_ended.is_set()

        complete = functools.partial(self.engine.complete_batch, conversations, **options)
        try:
            return await asyncio.to_thread(complete, cancel=is_cancelled, progress=progress)
        finally:
            task_ended.set()

    async def parse_chat(self, body: Mapping[str, Any], **options: Any) -> Conversation:
        return await asyncio.to_thread(self.engine.parse_chat, body, **options)

    async def prepare(
        self, prompt: Conversation | str | Sequence[int], **options: Any
    ) -> PreparedRequest:
        return await asyncio.to_thread(self.engine.prepare, prompt, **options)

    def run(
        self, request: PreparedRequest, *, cancel: Cancel = None, progress: Progress | None = None
    ) -> AsyncGenerator[Event, None]:
        return self._answer(request._take(), cancel, progress)

    def _answer(
        self, generation: Generation, cancel: Cancel = None, progress: Progress | None = None
    ) -> AsyncGenerator[Event, None]:
        request = ChatRequest(generation, cancel, progress)
        return awaiting(functools.partial(outputs_of, self._thread, request))

    def on_close(self, callback: Callable[[], object]) -> None:
        self.engine.on_close(callback)

    async def close(self) -> None:
        await asyncio.to_thread(self.engine.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


class AsyncContext:
    """A `Context` whose slow methods are awaited. `AsyncEngine.context` makes one."""

    def __init__(self, jobs: ContextJobs) -> None:
        self._jobs = jobs
        self._thread = jobs.thread

    @property
    def tokens(self) -> list[int]:
        return self._jobs.tokens()

    async def feed(
        self,
        tokens: Iterable[int | Image],
        all_logits: bool = False,
        *,
        cancel: Cancel = None,
        progress: Progress | None = None,
        checkpoints: Iterable[int] = (),
    ) -> Floats:
        request, logits = self._jobs.feed(tokens, all_logits, cancel, progress, checkpoints)
        await run_async(self._thread, request)
        return logits

    async def score(
        self,
        tokens: Iterable[int | Image],
        *,
        cancel: Cancel = None,
        progress: Progress | None = None,
    ) -> Floats:
        request, scores = self._jobs.score(tokens, cancel, progress)
        await run_async(self._thread, request)
        return scores

    async def stream_logits(
        self,
        tokens: Iterable[int | Image],
        on_rows: Callable[[Floats], object],
        *,
        last: int | None = None,
        cancel: Cancel = None,
        progress: Progress | None = None,
    ) -> None:
        request = self._jobs.stream_logits(tokens, on_rows, last, cancel, progress)
        await run_async(self._thread, request)

    def generate(
        self, *, cancel: Cancel = None, **options: Unpack[GenerateOptions]
    ) -> AsyncGenerator[int, None]:
        return awaiting(self._jobs.generate(SamplingParams(**options), cancel))

    def reusable(self, length: int) -> int:
        return self._jobs.reusable(length)

    async def rewind(self, length: int) -> None:
        await run_async(self._thread, self._jobs.rewind(length))

    async def reset(self) -> None:
        await self.rewind(0)

    async def fork(self) -> AsyncContext:
        command, copy = self._jobs.fork()
        try:
            await run_async(self._thread, command)
        except BaseException:
            copy.close()
            raise
        return AsyncContext(copy)

    async def save(self, path: str | os.PathLike[str]) -> None:
        await run_async(self._thread, self._jobs.save(path))

    async def load(self, path: str | os.PathLike[str]) -> None:
        await run_async(self._thread, self._jobs.load(path))

    def close(self) -> None:
        """It never waits, so both `with` and `async with` work."""
        self._jobs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()
