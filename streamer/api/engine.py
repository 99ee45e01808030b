"""`Engine`: a model opened under a memory budget."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import weakref
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self, Unpack

from dsv41_stream.chat.events import Event
from dsv41_stream.common.types import Progress
from dsv41_stream.config import EngineConfig, checked_tokens
from dsv41_stream.core.engine_core import Callbacks, EngineCore
from dsv41_stream.core.engine_thread import EngineThread
from dsv41_stream.core.generation import Generation
from dsv41_stream.core.job import Cancel, Command
from dsv41_stream.core.request import ChatRequest
from dsv41_stream.errors import Cancelled, InputError
from dsv41_stream.expert_store.telemetry import Stats
from dsv41_stream.memory.plan import Plan
from dsv41_stream.vision.images import Image, no_encoder

from .context import Context
from .context_jobs import ContextJobs
from .frontend import Frontend
from .options import ChatOptions, EngineArgs, PromptOptions, split_chat_options, takes_arguments_of
from .waiting import blocking, outputs_of, run

_log = logging.getLogger("dsv41_stream")
_log.addHandler(logging.NullHandler())  # the library prints nothing unless its host asks

Messages = Sequence[Mapping[str, Any]]


class Load(NamedTuple):
    running: int
    waiting: int


def _silent(done: int, total: int) -> None:
    pass


class Engine:
    """Made by `Engine.open`. Any thread may call it, and their decode steps run as one batch."""

    def __init__(
        self, path: str | os.PathLike[str], config: EngineConfig, callbacks: Callbacks
    ) -> None:
        self._thread = thread = EngineThread(path, config, callbacks)
        weakref.finalize(self, _close_dropped, thread)  # at exit, too
        loaded = thread.core.loaded
        self._plan = loaded.plan
        self._recorder = loaded.recorder
        self._reader = loaded.reader
        self._evicted_ms = 0
        self._lock = threading.RLock()
        self._text: Frontend | None = None
        thread.follow_rank_0()

    @classmethod
    @takes_arguments_of(EngineArgs)
    def open(cls, *path: Any, **options: Any) -> Engine:
        """Validate the model file, plan the memory, and load the dense weights.

        `EngineConfig` declares the options.
        """
        args = EngineArgs(*path, **options)
        callbacks = Callbacks(args.progress or _silent, args.on_record, _log.warning)
        return cls(args.path, args.config, callbacks)

    @property
    def plan(self) -> Plan:
        return self._plan

    def stats(self) -> Stats:
        """A snapshot of the counters. It never waits for a step."""
        with contextlib.suppress(InputError):  # a closed engine keeps its last figures
            self._evicted_ms = self._core.loaded.evicted_ms()
        bytes_read = self._reader.bytes_read + self._recorder.stats.bytes_read  # other ranks'
        return replace(self._recorder.stats, bytes_read=bytes_read, evicted_ms=self._evicted_ms)

    @property
    def telemetry_error(self) -> str | None:
        """Why recording stopped early, if it did. A full disk or a callback ends no step."""
        return self._recorder.error

    @property
    def failure(self) -> str | None:
        """Why the engine has stopped for good, such as a device error. None while it works."""
        return self.wait_until_stopped(timeout=0)

    def wait_until_stopped(self, timeout: float | None = None) -> str | None:
        """Block until the engine dies or is closed, or for `timeout` seconds. Returns `failure`."""
        try:
            return self._thread.ended.result(timeout)
        except TimeoutError:
            return None

    def preload(self, progress: Progress | None = None) -> bool:
        """Read every expert now, if all of them fit. Says whether they do."""
        command = self._preload_command(progress)
        if command:
            run(self._thread, command)
        return command is not None

    def context(self) -> Context:
        """A new, empty context."""
        return Context(self._context_jobs())

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, with nothing added. A marker such as `<think>` is its one token."""
        if not isinstance(text, str):
            raise InputError(f"Only text can be encoded, and this is {type(text).__name__}.")
        return self._frontend.encode(text)

    def encode_image(self, data: bytes) -> Image:
        """From the bytes of an image file. The encoder runs when a prompt first reads the image."""
        reader = self._core.images
        if reader is None:
            raise no_encoder()
        if not isinstance(data, bytes | bytearray | memoryview):
            raise InputError(f"Give the bytes of an image file, and not {type(data).__name__}.")
        image = reader.read(bytes(data))
        reader.check([image])
        return image

    @property
    def prefix(self) -> list[int]:
        """What the model expects ahead of plain text: its beginning-of-sentence token, if any."""
        bos = self._frontend.tokenizer.bos
        return [] if bos is None else [bos]

    @property
    def vocab_size(self) -> int:
        """Token ids are from 0 to one less than this. It is the length of a row of logits."""
        return self._core.loaded.model.vocab_size

    def decode(self, tokens: Iterable[int]) -> str:
        ids = checked_tokens(tokens, self._core.loaded.model.vocab_size)
        return self._frontend.tokenizer.decode(ids)

    def chat(
        self,
        messages: Messages,
        *,
        cancel: Cancel = None,
        progress: Progress | None = None,
        **options: Unpack[ChatOptions],
    ) -> Generator[Event, None, None]:
        """Answer a conversation, reading only what no earlier one has read."""
        return self._answer(self._prepare(messages, options), cancel, progress)

    def count_tokens(self, messages: Messages, **options: Unpack[PromptOptions]) -> int:
        """How long `chat`'s prompt for these messages is, whether or not it fits the context."""
        return self._frontend.count_tokens(self._frontend.read_chat(messages, **options))

    def encode_chat(self, messages: Messages, **options: Unpack[PromptOptions]) -> list[int]:
        """The ids of `chat`'s prompt for these messages, which must be text. For `Context.feed`."""
        request = self._frontend.read_chat(messages, **options)
        if request.images:
            raise InputError("encode_chat takes text only. Give messages with images to chat.")
        return [token for run in self._frontend.prompt_runs(request) for token in run]

    def token_bytes(self, token: int) -> bytes:
        """What one token spells. Unlike `decode`, it keeps a part of a UTF-8 character."""
        return self._frontend.tokenizer.bytes_of(token)

    def close(self) -> None:
        """Cancel any running step, and free every thread, descriptor and buffer."""
        frontend, self._text = self._text, None
        if frontend:
            frontend.close()
        self._thread.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # For `AsyncEngine` and the command line. Not part of the public surface.

    @property
    def _core(self) -> EngineCore:
        return self._thread.core

    @property
    def _frontend(self) -> Frontend:
        with self._lock:
            core = self._core
            length = self.plan.context_length
            self._text = frontend = self._text or Frontend(core.loaded.model, length, core.images)
            return frontend

    def _prepare(self, messages: Messages, options: ChatOptions) -> Generation:
        for_prompt, params = split_chat_options(options)
        return self._frontend.chat(self._frontend.read_chat(messages, **for_prompt), params)

    def _answer(
        self, generation: Generation, cancel: Cancel = None, progress: Progress | None = None
    ) -> Generator[Event, None, None]:
        request = self._chat_request(generation, cancel, progress)
        del generation  # an iterator that nobody reads keeps only its events
        yield from blocking(self._thread, partial(outputs_of, self._thread, request))

    def _chat_request(
        self, generation: Generation, cancel: Cancel, progress: Progress | None
    ) -> ChatRequest:
        return ChatRequest(generation, cancel, progress)

    def _context_jobs(self) -> ContextJobs:
        with self._lock:
            sequence = self._core.pool.reserve()
            return ContextJobs(self._thread, sequence, self._context_jobs)

    def _preload_command(self, progress: Progress | None) -> Command | None:
        """None if the experts do not fit."""
        loaded = self._core.loaded
        thread = self._thread
        if not loaded.all_experts_fit:
            return None

        def poll() -> None:
            if thread.closing or command.has_failed():
                raise Cancelled("The preload was cancelled.")

        def report(done: int, total: int) -> None:
            if progress and (done == total or not command.calls):
                command.call(partial(progress, done, total))
            command.collect()
            poll()

        load = partial(loaded.store.load_experts, loaded.guarded(report))
        command = Command(lambda executor: executor.preload(load, poll))
        return command

    def _load(self) -> Load:
        return Load(self._core.jobs.num_running, self._core.jobs.num_waiting)

    def _health(self) -> str | None:
        """Why the engine has stopped, which read hangs, or why its latest step could not run."""
        return self._core.failure or self._reader.problem() or self._core.stepper.last_error


def _close_dropped(thread: EngineThread) -> None:
    """The collector may run on a reader thread, which closing waits for."""
    thread.close(wait=threading.current_thread() is threading.main_thread())
