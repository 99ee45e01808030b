"""`Engine`: a model opened under a memory budget."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self, Unpack

import numpy as np
from numpy.typing import NDArray

from dsv41_stream.chat.events import Event, Finished
from dsv41_stream.common.json_data import well_formed
from dsv41_stream.common.options import UNLIMITED, whole_number
from dsv41_stream.common.types import Progress
from dsv41_stream.config import EngineConfig, checked_tokens
from dsv41_stream.core.engine_core import EngineCore
from dsv41_stream.core.engine_thread import EngineThread
from dsv41_stream.core.generation import Generation
from dsv41_stream.core.job import Cancel, Command
from dsv41_stream.core.lifecycle import Callbacks, Lifecycle, Replan, Sleep, WakeUp
from dsv41_stream.core.request import ChatRequest
from dsv41_stream.errors import BudgetError, InputError, WakeError
from dsv41_stream.expert_store.telemetry import Stats
from dsv41_stream.memory.image_limits import ImageLimits
from dsv41_stream.memory.plan import Plan
from dsv41_stream.memory.requests import RequestLimits, request_limits
from dsv41_stream.runtime.models.base import Model
from dsv41_stream.sampling.params import MAX_TOP_LOGPROBS, SamplingParams
from dsv41_stream.vision.images import Image, no_encoder

from .context import Context
from .context_jobs import ContextJobs
from .frontend import Api, Frontend, ImageData
from .health import HealthCheck
from .offline import Messages, OfflineBatch, Result, list_of_conversations
from .options import ChatOptions, EngineArgs, PromptOptions, split_chat_options, takes_arguments_of
from .prepared import Conversation, PreparedRequest
from .profiler import Profiler
from .waiting import blocking, outputs_of, run

_log = logging.getLogger("dsv41_stream")
_log.addHandler(logging.NullHandler())  # the library prints nothing unless its host asks


class RequestCounts(NamedTuple):
    running: int  # requests that have a context
    waiting: int  # requests that wait for one


def _silent(done: int, total: int) -> None:
    pass


class Engine:
    """A loaded model. Make one with `Engine.open`.

    Any thread may call it. Requests from different threads are decoded together, in one batch.
    """

    def __init__(
        self, path: str | os.PathLike[str], config: EngineConfig, callbacks: Callbacks
    ) -> None:
        self._thread = thread = EngineThread(path, config, callbacks)
        weakref.finalize(self, _close_dropped, thread)  # at exit, too
        self._opened = opened = thread.life.opened  # a closed engine keeps its plan and counters
        self._lock = threading.RLock()
        self._config = config
        self._name = well_formed(opened.model.files.path.stem)  # the file name may not be UTF-8
        self._cached_frontend: Frontend | None = None
        self._health_check = HealthCheck()
        self._close_callbacks = contextlib.ExitStack()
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
    def name(self) -> str:
        """The model file's name, without its extension."""
        return self._name

    @property
    def config(self) -> EngineConfig:
        """A copy of the options that the engine was opened with."""
        return replace(self._config)

    @property
    def plan(self) -> Plan:
        """How the memory budget is divided, and the sizes that were chosen. A wake plans again."""
        return self._opened.plan

    def request_limits(self, **options: Any) -> RequestLimits:
        """The limits that keep a server's memory bounded.

        The options are `max_body` and `queue`, and default to the engine's.
        """
        plan = self.plan
        return request_limits(replace(self._config, **options), plan.context_length, plan.contexts)

    def plan_for_serving(self, **options: Any) -> None:
        """Make room in the budget for requests within `request_limits(**options)`.

        If the plan has none, the engine sleeps and wakes with a new one, which may have fewer
        slots. If that does not fit, it raises BudgetError.
        """
        asked = self.request_limits(**options)
        planned = self._life.opened.config
        covered = self.request_limits(max_body=planned.max_body, queue=planned.queue)
        if planned.serving and asked.max_body <= covered.max_body and asked.queue <= covered.queue:
            return
        queue = max(asked.queue, covered.queue) if planned.serving else asked.queue
        max_body = max(asked.max_body, covered.max_body)
        config = replace(planned, serving=True, max_body=max_body, queue=queue)
        try:
            run(self._thread, Replan(config))
        except WakeError as error:
            if isinstance(cause := error.__cause__, BudgetError):
                raise BudgetError(f"A server's requests need memory too. {cause}") from None
            raise

    def request_counts(self) -> RequestCounts:
        """How many requests are running and waiting now."""
        life = self._life
        if core := life.core:
            return RequestCounts(core.jobs.num_running, core.jobs.num_waiting + life.num_waiting)
        return RequestCounts(0, life.num_waiting)

    def stats(self) -> Stats:
        """A snapshot of the counters. It never waits for a step."""
        return self._opened.stats()

    def cache_map(self) -> NDArray[np.uint8] | None:
        """[layers, experts]: 0 for an expert on disk, and 1 to 9 in memory, the hottest last.

        It is None while the engine sleeps. It never waits for a step.
        """
        core = self._life.core
        return core.loaded.store.experts.heat_map() if core else None

    def profiler(self) -> Profiler:
        """A `Profiler`, which splits the engine's time between kernels, the disk and Python."""
        return Profiler(self._thread, self.stats)

    @property
    def telemetry_error(self) -> str | None:
        """Why recording stopped early, if it did. Requests go on regardless."""
        return self._opened.recorder.error

    @property
    def failure(self) -> str | None:
        """Why the engine has stopped for good, such as a device error. None while it works."""
        return self.wait_until_stopped(timeout=0)

    def check_health(self) -> str | None:
        """Return why requests would fail now, or None. It takes under 3 s, even if a drive hangs.

        After a failed step, an idle engine tries one of its own, so it recovers without a request.
        """
        try:
            if problem := self.failure or self._health_check.drive_problem(self._model):
                return problem
            if self._last_problem() and not any(self.request_counts()):
                self._health_check.try_step(
                    lambda ids: list(self.run(self.prepare(ids, max_tokens=1, reuse=False)))
                )
            return self._last_problem()
        except InputError as closed:
            return str(closed)

    def wait_until_stopped(self, timeout: float | None = None) -> str | None:
        """Block until the engine dies or is closed, or for `timeout` seconds. Returns `failure`."""
        try:
            return self._thread.ended.result(timeout)
        except TimeoutError:
            return None

    def preload(self, progress: Progress | None = None) -> bool:
        """Load every expert now, if all of them fit in memory. Returns whether they fit."""
        if command := self._preload_command(progress):
            run(self._thread, command)
        return self._opened.share.all_experts_fit

    def sleep(self) -> None:
        """Give the memory back, once the requests in progress have finished.

        The next request wakes the engine. Open contexts go on where they were.
        """
        run(self._thread, Sleep())

    def wake_up(self, *, warm: bool = True) -> None:
        """Take the memory again. With `warm`, also wait until the hot experts are loaded.

        If too little is free, this or a request raises WakeError, and the engine stays asleep.
        """
        run(self._thread, WakeUp(warm))

    def sleep_when_idle(self, seconds: float | None) -> None:
        """From now on, sleep after this long without a request. None turns that off."""
        if not (seconds is None or (isinstance(seconds, int | float) and 0 < seconds < 1e9)):
            raise InputError(f"The time to sleep after is {seconds!r}. Give seconds, or None.")
        self._life.idle_seconds = seconds
        self._thread.wake()

    @property
    def is_sleeping(self) -> bool:
        """Whether it has given its memory back, and has not finished waking."""
        return not self._thread.closing and self._life.is_asleep

    def context(self) -> Context:
        """A new, empty context."""
        return Context(self._context_jobs())

    def encode(self, text: str) -> list[int]:
        """The token ids of `text`, with no BOS. Special tokens such as `<think>` are parsed."""
        if not isinstance(text, str):
            raise InputError(f"Only text can be encoded, and this is {type(text).__name__}.")
        return list(self.iter_tokens(text))

    def iter_tokens(self, prompt: str | Conversation, *, special: bool = True) -> Iterator[int]:
        """The token ids of a text or a conversation's prompt, without holding them all in memory.

        With `special=False`, a special token's spelling in a text is plain text.
        """
        if isinstance(prompt, Conversation):
            return self._frontend.prompt_ids(prompt._request)
        return self._frontend.text_ids(prompt, special)

    @property
    def image_limits(self) -> ImageLimits | None:
        """The limits on a conversation's images. None if the engine has no image encoder."""
        reader = self._life.kept.images
        return reader.limits if reader else None

    def encode_image(self, data: bytes, *, beside: Sequence[Image] = ()) -> Image:
        """Validate the bytes of an image file. The encoder runs later, during prefill.

        `beside` are the conversation's other images, which count towards its limits.
        """
        reader = self._life.kept.images
        if reader is None:
            raise no_encoder()
        if not isinstance(data, bytes | bytearray | memoryview):
            raise InputError(f"Give the bytes of an image file, and not {type(data).__name__}.")
        image = reader.read(bytes(data))
        reader.check([*beside, image])
        return image

    @property
    def prefix(self) -> list[int]:
        """What the model expects ahead of plain text: its beginning-of-sentence token, if any."""
        bos = self._frontend.tokenizer.bos
        return [] if bos is None else [bos]

    @property
    def end_tokens(self) -> frozenset[int]:
        """The ids that end an answer."""
        return self._frontend.end_tokens

    @property
    def vocab_size(self) -> int:
        """Token ids are from 0 to one less than this. It is the length of a row of logits."""
        return self._model.vocab_size

    def decode(self, tokens: Iterable[int]) -> str:
        """The text that these token ids spell."""
        ids = checked_tokens(tokens, self._model.vocab_size)
        return self._frontend.tokenizer.decode(ids)

    def chat(
        self,
        messages: Messages,
        *,
        cancel: Cancel = None,
        progress: Progress | None = None,
        **options: Unpack[ChatOptions],
    ) -> Generator[Event, None, None]:
        """Answer a conversation, as a stream of events. A cached prefix is not prefilled again."""
        return self._answer(self._chat_generation(messages, options), cancel, progress)

    def complete(
        self,
        messages: Messages,
        *,
        cancel: Cancel = None,
        progress: Progress | None = None,
        **options: Unpack[ChatOptions],
    ) -> Finished:
        """Run `chat` to its end. The answer is the result's `message`."""
        events = self.chat(messages, cancel=cancel, progress=progress, **options)
        [finished] = deque(events, maxlen=1)
        assert isinstance(finished, Finished)
        return finished

    def complete_batch(
        self,
        conversations: Iterable[Messages],
        *,
        cancel: Cancel = None,
        progress: Progress | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[Result]:
        """Answer any number of conversations, in order. One that fails has its error in its place.

        `progress` is called with (conversations that have ended, all of them).
        """
        self._thread.check_open()
        split_chat_options(options)  # a bad option is no one conversation's error
        if not (progress is None or callable(progress)):
            raise InputError("progress must be a function of (done, total).")
        image_limits = self.image_limits
        batch = OfflineBatch(
            self._thread,
            list_of_conversations(conversations),
            partial(self._chat_generation, options=options),
            max_tokens=2 * self.plan.contexts * self.plan.context_length,
            max_image_bytes=image_limits.total_bytes if image_limits else UNLIMITED,
        )
        return list(blocking(self._thread, partial(batch.run, cancel, progress)))

    def count_tokens(self, messages: Messages, **options: Unpack[PromptOptions]) -> int:
        """The length of `chat`'s prompt for these messages, whether or not it fits the context."""
        request = self._frontend.read_chat(messages, **options)
        return sum(1 for _ in self._frontend.prompt_ids(request))

    def encode_chat(self, messages: Messages, **options: Unpack[PromptOptions]) -> list[int]:
        """The ids of `chat`'s prompt for these messages, which must be text. For `Context.feed`."""
        request = self._frontend.read_chat(messages, **options)
        if request.images:
            raise InputError("encode_chat takes text only. Give messages with images to chat.")
        return list(self._frontend.prompt_ids(request))

    def token_bytes(self, token: int) -> bytes:
        """The bytes of one token. Unlike `decode`, it keeps a partial UTF-8 character."""
        return self._frontend.tokenizer.bytes_of(token)

    def parse_chat(
        self,
        body: Mapping[str, Any],
        *,
        api: Api = "chat",
        think: str = "high",
        image_data: ImageData | None = None,
    ) -> Conversation:
        """Validate the prompt in a request body of Chat Completions, Responses or Messages.

        `think` applies if the body does not say. `image_data` holds base64 images that were cut out
        of the body, by the key left in their place. The ones that are used are removed from it.
        """
        return Conversation(self._frontend.read_body(body, api, think, image_data))

    def render(self, conversation: Conversation) -> str:
        """The conversation's prompt as text, in the model's chat format."""
        return self._frontend.prompt_text(conversation._request)

    def prepare(
        self,
        prompt: Conversation | str | Sequence[int],
        *,
        prompt_logprobs: int | None = None,
        **options: Any,
    ) -> PreparedRequest:
        """Tokenize a prompt and compile its grammar. Bad input raises here, before `run`.

        Text gets the model's BOS and no chat format. The options are `SamplingParams`' fields.
        `prompt_logprobs=N` scores each prompt token with its N likeliest alternatives, and so
        prefills the whole prompt.
        """
        if isinstance(prompt, Conversation):
            options.setdefault("thinking_budget", prompt._request.thinking_budget)
        params = SamplingParams(**options)
        if prompt_logprobs is not None:
            prompt_logprobs = whole_number("prompt_logprobs", prompt_logprobs, 0, MAX_TOP_LOGPROBS)
        if not isinstance(prompt, Conversation):
            generation = self._frontend.completion(prompt, params)
        elif prompt.has_images and prompt_logprobs is not None:
            raise InputError("An image has no logprobs. Leave out prompt_logprobs.")
        else:
            generation = self._frontend.chat(prompt._request, params)
        return PreparedRequest(generation, prompt_logprobs)

    def run(
        self, request: PreparedRequest, *, cancel: Cancel = None, progress: Progress | None = None
    ) -> Generator[Event, None, None]:
        """Run a prepared request. Yields the same events as `chat`."""
        return self._answer(request._take(), cancel, progress)

    def on_close(self, callback: Callable[[], object]) -> None:
        """Have `close` call `callback`, to free something that should not outlive the engine."""
        self._thread.check_open()
        self._close_callbacks.callback(callback)

    def close(self) -> None:
        """Cancel any running step, and free every thread, descriptor and buffer."""
        with self._close_callbacks.pop_all():
            self._thread.close(wait=False)  # first, so that no other thread makes a new frontend
            with self._lock:
                frontend, self._cached_frontend = self._cached_frontend, None
            if frontend:
                frontend.close()
            self._thread.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # Private. `AsyncEngine` shares these.

    @property
    def _life(self) -> Lifecycle:
        return self._thread.life

    @property
    def _model(self) -> Model:
        return self._life.opened.model

    @property
    def _core(self) -> EngineCore:
        """For tests and benchmarks, which look inside an engine that is awake."""
        assert self._life.core
        return self._life.core

    @property
    def _frontend(self) -> Frontend:
        with self._lock:
            images = self._life.kept.images
            frontend = self._cached_frontend or Frontend(self._model, self.plan, images)
            frontend.follow(self.plan)
            self._cached_frontend = frontend
            return frontend

    def _preload_command(self, progress: Progress | None) -> Command | None:
        if not self._life.opened.share.all_experts_fit:
            return None
        life = self._life

        def preload(_: object) -> None:
            assert life.core  # the command has woken it
            life.core.preload(command, progress)

        command = Command(preload)
        return command

    def _chat_generation(self, messages: Messages, options: ChatOptions) -> Generation:
        for_prompt, params = split_chat_options(options)
        return self._frontend.chat(self._frontend.read_chat(messages, **for_prompt), params)

    def _answer(
        self, generation: Generation, cancel: Cancel = None, progress: Progress | None = None
    ) -> Generator[Event, None, None]:
        request = ChatRequest(generation, cancel, progress)
        del generation  # an iterator that nobody reads keeps only its events
        yield from blocking(self._thread, partial(outputs_of, self._thread, request))

    def _context_jobs(self) -> ContextJobs:
        with self._lock:
            sequence = self._life.kept.reservations.reserve()
            return ContextJobs(self._thread, sequence, self._context_jobs)

    def _last_problem(self) -> str | None:
        """Why the engine has stopped, which read hangs, or why its latest step failed."""
        life = self._life
        if core := life.core:
            return life.failure or core.loaded.reader.problem() or core.stepper.last_error
        return life.failure


def _close_dropped(thread: EngineThread) -> None:
    """Close an engine that was garbage-collected.

    Only the main thread waits: the collector may run on a thread that closing would wait for.
    """
    thread.close(wait=threading.current_thread() is threading.main_thread())
