"""`EngineCore`: all that the engine thread owns, and one turn of its loop."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import NamedTuple

from dsv41_stream.common.types import FilePath, Progress
from dsv41_stream.config import EngineConfig
from dsv41_stream.distributed.world import rank_of_process
from dsv41_stream.errors import Cancelled, StreamError
from dsv41_stream.executor.auto_draft import DraftFailed
from dsv41_stream.executor.loading import LoadedModel
from dsv41_stream.expert_store.telemetry import OnRecord
from dsv41_stream.runtime.backends.base import Announce
from dsv41_stream.speculative.proposer import Proposer
from dsv41_stream.tokenizer import end_tokens
from dsv41_stream.vision.encoder_cache import EncoderCache
from dsv41_stream.vision.images import ImageReader

from .background.callbacks import RecordCallback
from .background.operations import Drive, Operation
from .background.threads import POLL_SECONDS, HelperPool
from .context_pool import ContextPool
from .disk.prefix_cache import DiskPrefixCache, StateFolder, cache_key, prepare_folder
from .disk.warm_start import WarmStart
from .job import Command, Job, Wake
from .job_queue import JobQueue
from .request import Request
from .sequence import SequenceState
from .stepper import Stepper

IDLE_SECONDS = 2.0  # after this long without a step, conversations and hot experts are saved


class Callbacks(NamedTuple):
    """The callbacks that are given when an engine is opened."""

    progress: Progress
    on_record: OnRecord | None
    announce: Announce


class EngineCore:
    """Loads the model, and runs jobs on it. Call `receive` for each message, and `step` in a loop.

    `closing()` says whether the engine has been asked to close. `wake()` wakes its thread.
    """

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
            try:
                loaded = LoadedModel(path, config, *callbacks, poll, wake)
            except DraftFailed as error:
                callbacks.announce(str(error))
                loaded = LoadedModel(path, replace(config, draft="copy"), *callbacks, poll, wake)
            self.loaded = loaded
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
            if plan.draft != "off":
                proposer = Proposer(executor.draft if loaded.model.draft else None)
            network = loaded.networks.prefill
            self.stepper = Stepper(executor, network, proposer, closing)

            folder = None
            if state:
                key = cache_key(loaded.model, plan.kv, plan.backend)
                disk = DiskPrefixCache(executor, *state, key, callbacks.announce)
                folder = StateFolder(disk, helpers, callbacks.announce)
            self.pool = ContextPool(executor, plan.contexts, self.kv_ids, folder)
            self.jobs = JobQueue(
                executor, self.stepper, self.pool, helpers, closing, plan.context_length
            )

            self.warm_start: WarmStart | None = None
            self._hot_set_drive = Drive(helpers)
            if config.warm_start:
                experts = loaded.experts
                identity = loaded.model.files.identity
                self.warm_start = WarmStart(
                    experts, loaded.store.experts, loaded.check_room, wake, identity
                )
            self._stack = stack.pop_all()

    def receive(self, message: Job | SequenceState) -> None:
        """Take a new job, a job that has been aborted, or a context that has been closed."""
        if isinstance(message, SequenceState):
            self.jobs.close_context(message)
            return
        if isinstance(message, Request):
            message.vision = self.vision
        self.jobs.receive(message)

    def preload_command(self, progress: Progress | None) -> Command | None:
        """A job that loads every expert, or None if they do not all fit. Safe on any thread."""
        loaded = self.loaded
        if not loaded.all_experts_fit:
            return None

        def poll() -> None:
            if command.closing() or command.poll_cancel():
                raise Cancelled("The preload was cancelled.")

        def report(done: int, total: int) -> None:
            if progress and (done == total or not command.callbacks):
                command.call(partial(progress, done, total))
            command.poll_callbacks()
            poll()

        load = partial(loaded.store.load_experts, loaded.guarded(report))
        command = Command(lambda executor: executor.preload(load, poll))
        return command

    def step(self) -> bool:
        """One turn of the loop. Returns False if there was nothing to do."""
        changes_before = self.jobs.num_changes
        self.jobs.update()
        if self.warm_start:
            self.warm_start.advance()
        stepped = self.stepper.step() if self.answers else self.executor.follow()
        self.jobs.remove_ended()
        if stepped or (self._save_at is None and self.pool.next_unsaved()):
            self._save_at = monotonic() + IDLE_SECONDS
        elif self._save_at and monotonic() >= self._save_at and not self.pool.is_busy:
            self._save_while_idle()
        return stepped or self.jobs.num_changes != changes_before

    def sleep_seconds(self) -> float | None:
        """How long the engine thread may sleep after an idle turn. None means until woken."""
        if self.jobs.needs_polling:
            return POLL_SECONDS
        return self._save_at and max(self._save_at - monotonic(), POLL_SECONDS)

    def _save_while_idle(self) -> None:
        """Save one file at a time, so that a new request waits for at most one."""
        if conversation := self.pool.next_unsaved():
            self.jobs.save_in_background(self.pool.save([conversation]))
        else:
            self._save_at = None
            self.jobs.save_in_background(self._save_hot_set())

    def _save_hot_set(self) -> Operation[None]:
        if self.warm_start and (hot := self.warm_start.hot_set()) is not None:
            yield from self._hot_set_drive.run(partial(self.warm_start.write, hot))

    def stop(self, error: BaseException) -> None:
        """Fail every job, for good: after a fatal error, no state can be trusted."""
        cause = error if isinstance(error, StreamError) else f"It met an internal error: {error!r}."
        self.failure = f"The engine has stopped. {cause} Close it, and open another."

        def failure() -> StreamError:
            stopped = StreamError(self.failure)
            stopped.__cause__ = error
            return stopped

        self.jobs.fail_all(failure, keep_saves=False)
        self.loaded.hang_up(error)
        self.stopped_by = error
        self.stopped.set()

    def close(self) -> None:
        """Cancel the jobs, save what is in memory, and free it. A hung drive is not waited for."""
        with self._stack:
            try:
                self.jobs.fail_all(_closed, keep_saves=True)
                self.jobs.save_in_background(self._save_hot_set())
                while self.pool.is_busy:
                    self._advance_saves()
                if not self.failure:
                    self.jobs.save_in_background(self.pool.save_all())
                while self.jobs:
                    self._advance_saves()
            finally:
                self.jobs.fail_all(_closed, keep_saves=False)

    def _advance_saves(self) -> None:
        self.jobs.update()
        time.sleep(POLL_SECONDS / 10)


def _closed() -> Cancelled:
    return Cancelled("The engine was closed.")
