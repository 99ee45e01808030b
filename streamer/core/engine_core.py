"""All that the engine thread owns, and the loop that takes each job through its `Status`."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from time import monotonic
from typing import NamedTuple

from dsv41_stream.common.types import FilePath, Progress
from dsv41_stream.config import EngineConfig
from dsv41_stream.distributed.world import rank_of_process
from dsv41_stream.errors import Cancelled, StreamError
from dsv41_stream.expert_store.telemetry import OnRecord
from dsv41_stream.runtime.backends.base import Announce
from dsv41_stream.speculative.proposer import Proposer
from dsv41_stream.tokenizer import end_tokens
from dsv41_stream.vision.encoder_cache import EncoderCache
from dsv41_stream.vision.images import ImageReader

from .background.callbacks import RecordCallback
from .background.threads import POLL_SECONDS, HelperPool
from .context_pool import ContextPool
from .disk.context_files import Drive, Operation, Storage
from .disk.prefix_cache import DiskPrefixCache, owner_of, prepare_folder
from .disk.warm_start import WarmStart
from .job import BackgroundSave, Job, Wake
from .job_queue import JobQueue
from .loading import LoadedModel
from .request import Request
from .sequence import SequenceState
from .slots import Slots
from .state_folder import StateFolder
from .stepper import Stepper

IDLE_SECONDS = 2.0  # after this long without a step, conversations and the hot set are saved


class Callbacks(NamedTuple):
    """Of whoever opens the engine."""

    progress: Progress
    on_record: OnRecord | None
    announce: Announce


class EngineCore:
    """`closing` says whether the engine has been asked to close. `wake` ends its thread's sleep."""

    def __init__(
        self,
        path: FilePath,
        config: EngineConfig,
        callbacks: Callbacks,
        closing: Callable[[], bool],
        wake: Wake,
    ) -> None:
        self.kv_ids = itertools.count()
        self.failure: str | None = None  # why the engine has stopped for good
        self.stopped_by: BaseException | None = None
        self.stopped = threading.Event()
        self._save_at: float | None = None  # None while nothing has run since the last idle save

        def poll() -> None:
            if closing():
                raise Cancelled("The engine was closed.")

        self.answers = rank_of_process(config) == 0  # the other ranks only run their layers
        state = None
        if config.state_dir and self.answers:
            state = prepare_folder(config.state_dir, config.state_size)
        with ExitStack() as stack:
            self.helpers = helpers = HelperPool(wake)
            stack.callback(helpers.close)
            if callbacks.on_record:
                on_record = RecordCallback(callbacks.on_record, helpers, closing)
                callbacks = callbacks._replace(on_record=on_record)
            self.loaded = loaded = LoadedModel(path, config, *callbacks, poll, wake)
            stack.callback(loaded.close)
            self.plan = plan = loaded.plan
            self.end_tokens = end_tokens(loaded.model)
            self.executor = executor = loaded.executor

            self.vision: EncoderCache | None = None
            self.images: ImageReader | None = None
            if encoder := loaded.networks.decode.encoder:
                self.vision = EncoderCache(encoder, loaded.mapped_backend, plan)
                self.images = self.vision.reader
                stack.callback(self.vision.close)

            proposer = None
            if config.draft is not None:
                proposer = Proposer(executor.draft if config.draft_file else None)
            network = loaded.networks.prefill
            self.stepper = Stepper(executor, network, proposer, closing, Slots(loaded))

            folder = None
            if state:
                owner = owner_of(loaded.model, plan.kv, plan.backend)
                disk = DiskPrefixCache(Storage(executor), *state, owner, callbacks.announce)
                folder = StateFolder(disk, helpers, callbacks.announce)
            self.pool = ContextPool(executor, plan.contexts, self.kv_ids, folder)
            self.jobs = JobQueue(
                executor, self.stepper, self.pool, helpers, closing, plan.context_length
            )

            self.warm_start: WarmStart | None = None
            self._hot_set_drive = Drive(helpers)
            if config.warm_start:
                experts = loaded.model.experts
                identity = loaded.model.files.identity
                self.warm_start = WarmStart(
                    experts, loaded.store.experts, loaded.check_room, wake, identity
                )
            self._stack = stack.pop_all()

    def receive(self, message: Job | SequenceState) -> None:
        """A new job, one that was aborted since, or a context that was closed."""
        if isinstance(message, SequenceState):
            self.jobs.close_context(message)
            return
        if isinstance(message, Request):
            message.vision = self.vision
        self.jobs.receive(message)

    def step(self) -> bool:
        """One turn of the loop. False if there was nothing to do."""
        self.jobs.update()
        if self.warm_start:
            self.warm_start.advance()
        stepped = self.stepper.step() if self.answers else self.executor.follow()
        self.jobs.sweep()
        if stepped or self.jobs.has_released_chat:
            self._save_at = monotonic() + IDLE_SECONDS
        elif self._save_at and monotonic() >= self._save_at and not self.pool.is_busy:
            self._save_while_idle()
        return self.jobs.take_news() or stepped

    def sleep_seconds(self) -> float | None:
        """How long the engine thread may sleep after an empty turn. None is until it is woken."""
        if self.jobs.needs_polling:
            return POLL_SECONDS
        return self._save_at and max(self._save_at - monotonic(), POLL_SECONDS)

    def _save_while_idle(self) -> None:
        """One file at a time, so that a new request waits for at most one."""
        if operation := self.pool.next_idle_save():
            self.jobs.run_in_background(BackgroundSave(operation))
        else:
            self._save_at = None
            self.jobs.run_in_background(BackgroundSave(self._save_hot_set()))

    def _save_hot_set(self) -> Operation[None]:
        if self.warm_start and (hot := self.warm_start.hot_set()) is not None:
            yield from self._hot_set_drive.run(partial(self.warm_start.write, hot))

    def stop(self, error: BaseException) -> None:
        """After a device error or a broken invariant, no state can be trusted."""
        cause = error if isinstance(error, StreamError) else f"It met an internal error: {error!r}."
        self.failure = f"The engine has stopped. {cause} Close it, and open another."

        def failure() -> StreamError:
            stopped = StreamError(self.failure)
            stopped.__cause__ = error
            return stopped

        self.jobs.abandon(failure, keep_saves=False)
        self.loaded.hang_up(error)
        self.stopped_by = error
        self.stopped.set()

    def close(self) -> None:
        """Saves run to their end, unless their drive stalls."""
        with self._stack:
            try:
                self.jobs.abandon(_closed, keep_saves=True)
                self.jobs.run_in_background(BackgroundSave(self._save_hot_set()))
                while self.pool.is_busy:
                    self._advance_saves()
                if not self.failure:
                    self.jobs.run_in_background(BackgroundSave(self.pool.save_all()))
                while self.jobs:
                    self._advance_saves()
            finally:
                self.jobs.abandon(_closed, keep_saves=False)

    def _advance_saves(self) -> None:
        self.jobs.update()
        time.sleep(POLL_SECONDS / 10)


def _closed() -> Cancelled:
    return Cancelled("The engine was closed.")
