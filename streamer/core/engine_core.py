"""`EngineCore`: all that the engine thread owns while it is awake, and one turn of its loop."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from time import monotonic
from typing import BinaryIO, TypeVar

from dsv41_stream.common.types import Progress
from dsv41_stream.errors import Cancelled, DeviceError, StreamError
from dsv41_stream.executor.loading import LoadedModel, OpenModel
from dsv41_stream.expert_store.arena import ExpertId
from dsv41_stream.speculative.proposer import Proposer
from dsv41_stream.vision.encoder_cache import EncoderCache
from dsv41_stream.vision.images import ImageReader

from .background.operations import Drive, Operation
from .background.threads import POLL_SECONDS, HelperPool
from .context_pool import ContextPool
from .context_room import ContextRoom, has_free_address_space
from .disk.context_files import park_context, unpark_context
from .disk.prefix_cache import DiskPrefixCache, StateFolder, cache_key
from .disk.warm_start import Hot, WarmStart
from .job import Job, Wake
from .job_queue import JobQueue
from .request import Request
from .reservations import Reservations
from .sequence import SequenceState
from .stepper import Stepper

T = TypeVar("T")
IDLE_SECONDS = 2.0  # after this long without a step, conversations and hot experts are saved


@dataclass
class Kept:
    """What one core leaves for the next, across a sleep."""

    opened: OpenModel
    helpers: HelperPool
    reservations: Reservations
    state: tuple[Path, int] | None  # the state folder, and its size limit
    closing: Callable[[], bool]  # whether the engine has been asked to close
    wake: Wake  # wakes the engine's thread
    images: ImageReader | None = None
    hot: Hot | None = None  # None until the first sleep
    parked: dict[SequenceState, BinaryIO] = field(default_factory=dict)  # open contexts' KV caches

    def discard_parked(self, *sequences: SequenceState) -> None:
        for sequence in sequences:
            if file := self.parked.pop(sequence, None):
                file.close()

    def close(self) -> None:
        self.discard_parked(*self.parked)
        if self.images:
            self.images.close()


class EngineCore:
    """Loads the model, and runs jobs. Call `receive` for each message, and `step` in a loop."""

    def __init__(self, kept: Kept, progress: Progress) -> None:
        self._kept = kept
        self._save_at: float | None = None  # None while nothing has run since the last idle save
        opened, helpers, closing = kept.opened, kept.helpers, kept.closing
        self._answers = opened.peers.rank == 0  # the other ranks only run their layers
        with ExitStack() as stack:
            self.loaded = loaded = LoadedModel(opened, progress)
            stack.callback(loaded.close)
            self.plan = plan = loaded.plan
            self.executor = executor = loaded.executor

            self.vision: EncoderCache | None = None
            if encoder := loaded.networks.decode.encoder:
                self.vision = EncoderCache(encoder, loaded.mapped_backend, plan, kept.images)
                kept.images = self.vision.reader
                stack.callback(self.vision.close)

            proposer = None
            if plan.draft != "off":
                run_draft = executor.draft if loaded.model.draft else None
                proposer = Proposer(run_draft, lambda: loaded.recorder.stats.expert_wait_seconds)
            network = loaded.networks.prefill
            self.stepper = Stepper(executor, network, proposer, closing)

            folder = None
            if kept.state:
                key = cache_key(loaded.model, plan.kv, plan.backend)
                disk = DiskPrefixCache(executor, *kept.state, key, opened.announce)
                folder = StateFolder(disk, helpers, opened.announce)
            kept.reservations.capacity = plan.contexts
            # A state folder loads conversations of any length, and makes each eviction wait.
            is_shared = not (opened.config.contexts or folder or executor.depth > 1)
            is_shared = is_shared and plan.backend != "triton" and has_free_address_space()
            room = ContextRoom(network, plan.contexts, is_shared)
            self.pool = ContextPool(executor, room, kept.reservations, folder)
            self.jobs = JobQueue(
                executor, self.stepper, self.pool, helpers, closing, plan.context_length
            )

            self._hot_set_drive = Drive(helpers)
            identity = loaded.model.files.identity if opened.config.warm_start else None
            cache = loaded.store.experts
            self.warm_start = WarmStart(
                loaded.experts, cache, loaded.check_room, kept.wake, identity, kept.hot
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

    def preload(self, command: Job, progress: Progress | None) -> None:
        """Load every expert, if all of them fit. `command` is the job that this runs in."""
        loaded = self.loaded

        def poll() -> None:
            if command.closing() or command.poll_cancel():
                raise Cancelled("The preload was cancelled.")

        def report(done: int, total: int) -> None:
            if progress and (done == total or not command.callbacks):
                command.call(partial(progress, done, total))
            command.poll_callbacks()
            poll()

        load = partial(loaded.store.load_experts, loaded.guarded(report))
        if self.executor.all_experts_fit:
            self.executor.preload(load, poll)

    def step(self) -> bool:
        """One turn of the loop. Returns False if there was nothing to do."""
        changes_before = self.jobs.num_changes
        self.jobs.update()
        self.warm_start.advance()
        stepped = self.stepper.step() if self._answers else self.executor.follow()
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
        if (hot := self.warm_start.unsaved()) is not None:
            yield from self._hot_set_drive.run(partial(self.warm_start.write, hot))

    def hot_experts(self) -> Hot:
        """What to load after a sleep: the hottest experts, and then the others in memory."""
        layers, experts = self.loaded.store.experts.heat_map().nonzero()
        resident = zip(layers.tolist(), map(ExpertId, experts.tolist()), strict=True)
        return list(dict.fromkeys([*self.warm_start.hottest(), *resident]))

    def park_contexts(self) -> None:
        """Before a sleep, when no job is left: move the open contexts' KV caches to files."""
        kept = self._kept
        for sequence in kept.reservations.sequences:
            if not sequence.closed and sequence.reusable(self.executor, len(sequence.tokens)):
                kept.parked[sequence] = self._on_drive(
                    partial(park_context, self.executor, sequence)
                )

    def unpark_contexts(self) -> None:
        """After a wake, before any job. A context whose file fails is prefilled again."""
        for sequence, file in list(self._kept.parked.items()):
            try:
                _wait_for(self.pool.allocate_reserved(sequence))
                self._on_drive(partial(unpark_context, self.executor, sequence, file))
            except DeviceError:
                raise
            except StreamError as error:
                self._kept.opened.announce(f"An open context will be computed again. {error}")
            self._kept.discard_parked(sequence)

    def _on_drive(self, function: Callable[[], T]) -> T:
        return _wait_for(Drive(self._kept.helpers).run(function))

    def close(self, save: bool) -> None:
        """Cancel the jobs, `save` conversations, and free the memory. It outwaits no hung drive."""
        with self._stack:
            try:
                self.jobs.fail_all(engine_closed, keep_saves=True)
                self.jobs.save_in_background(self._save_hot_set())
                while self.pool.is_busy:
                    self._advance_saves()
                if save:
                    self.jobs.save_in_background(self.pool.save_all())
                while self.jobs:
                    self._advance_saves()
            finally:
                self.jobs.fail_all(engine_closed, keep_saves=False)

    def _advance_saves(self) -> None:
        self.jobs.update()
        time.sleep(POLL_SECONDS / 10)


def _wait_for(operation: Operation[T]) -> T:
    try:
        while True:
            next(operation).wait(POLL_SECONDS)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


def engine_closed() -> Cancelled:
    return Cancelled("The engine was closed.")
