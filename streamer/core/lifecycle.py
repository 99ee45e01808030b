"""An engine from its opening to its close: awake with an `EngineCore`, or asleep without one."""

from __future__ import annotations

import ctypes
import gc
import threading
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from time import monotonic
from typing import NamedTuple

from dsv41_stream.common.types import FilePath, Progress
from dsv41_stream.config import EngineConfig
from dsv41_stream.distributed.messages import PeerError
from dsv41_stream.distributed.world import rank_of_process
from dsv41_stream.errors import Cancelled, StreamError, WakeError
from dsv41_stream.executor.auto_draft import DraftFailed
from dsv41_stream.executor.loading import OpenModel
from dsv41_stream.expert_store.telemetry import OnRecord
from dsv41_stream.runtime.backends.base import Announce

from .background.callbacks import RecordCallback
from .background.threads import POLL_SECONDS, HelperPool
from .disk.prefix_cache import prepare_folder
from .engine_core import EngineCore, Kept, engine_closed
from .job import Job, Status, Wake
from .request import STALLED_SECONDS, Request
from .reservations import Reservations
from .sequence import SequenceState


class Callbacks(NamedTuple):
    """The callbacks that are given when an engine is opened."""

    progress: Progress
    on_record: OnRecord | None
    announce: Announce


class Sleep(Job):
    """Ends once the memory is back. Earlier jobs finish first, and later ones wait for it."""

    def __init__(self) -> None:
        super().__init__(())


class Replan(Sleep):
    """Sleeps, and wakes at once with a plan for other options."""

    def __init__(self, config: EngineConfig) -> None:
        super().__init__()
        self.config = config


class WakeUp(Job):
    """Ends once the engine can run requests or, with `warm`, once its hot experts are loaded."""

    def __init__(self, warm: bool) -> None:
        super().__init__(())
        self.warm = warm


class Lifecycle:
    """Opens the engine. On its thread, call `receive` for each message, and `step` in a loop.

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
        self.core: EngineCore | None = None
        self.is_asleep = False  # from when the memory is back until the next core is ready
        self.idle_seconds: float | None = None  # after this long without work, it sleeps
        self.failure: str | None = None  # why the engine has stopped for good
        self.stopped_by: BaseException | None = None
        self.stopped = threading.Event()
        self.answers = rank_of_process(config) == 0  # the other ranks only run their layers
        self._closing = closing
        self._pending: deque[Job] = deque()  # not given to a core yet, in their order of arrival
        self._stalled: list[Job] = []  # asleep: chats that wait for their readers
        self._warming: list[Job] = []  # each `WakeUp` that waits for the hot experts
        try:
            self._open(path, config, callbacks, wake)
        except DraftFailed as error:
            callbacks.announce(str(error))
            self._open(path, replace(config, draft="copy"), callbacks, wake)
        self._worked_at = monotonic()

    def _open(self, path: FilePath, config: EngineConfig, callbacks: Callbacks, wake: Wake) -> None:
        progress, on_record, announce = callbacks
        state = None
        if config.state_dir and self.answers:
            state = prepare_folder(config.state_dir, config.state_size)
        with ExitStack() as stack:
            helpers = HelperPool(wake)
            stack.callback(helpers.close)
            if on_record:
                on_record = RecordCallback(on_record, helpers, self._closing)
            self.opened = opened = OpenModel(path, config, on_record, announce, self._poll, wake)
            stack.push(opened)
            reservations = Reservations(opened.plan.contexts)
            self.kept = Kept(opened, helpers, reservations, state, self._closing, wake)
            stack.callback(self.kept.close)
            self.core = EngineCore(self.kept, progress)
            opened.plan = self.core.plan
            self._stack = stack.pop_all()

    def _poll(self, *progress: int) -> None:
        if self._closing():
            raise engine_closed()

    @property
    def num_waiting(self) -> int:
        """Requests that wait for the engine to fall asleep or to wake. Safe on any thread."""
        return sum(isinstance(job, Request) for job in self._pending.copy())

    def receive(self, message: Job | SequenceState) -> None:
        """Take a new job, a job that has been aborted, or a context that has been closed."""
        if isinstance(message, SequenceState):
            self.kept.discard_parked(message)
            if self.core:
                self.core.receive(message)
        elif message.aborted:
            for held in (self._pending, self._stalled, self._warming):
                if message in held:
                    held.remove(message)
            if self.core:
                self.core.receive(message)
            else:
                message.finish(Cancelled("The step was cancelled."))
        elif not message.finished:
            self._pending.append(message)

    def step(self) -> bool:
        """One turn of the loop. Returns False if there was nothing to do."""
        if not self.answers:
            return self._follow()
        self._queue_what_is_due()
        self._start_pending()
        core = self.core
        if not core:
            self.opened.peers.check()
            return any(chat.needs_polling for chat in self._stalled)  # read while it fell asleep
        had_work = core.jobs.has_work
        is_busy = core.step()
        if had_work:
            self._worked_at = monotonic()
        while self._warming and not core.warm_start.loading:
            _complete(self._warming.pop())
        return is_busy

    def sleep_seconds(self) -> float | None:
        """How long the engine thread may block after an idle turn. None means until woken."""
        if not self.core:
            return None
        if self._pending:
            return POLL_SECONDS
        waits = [self.core.sleep_seconds()]
        if self.idle_seconds:
            waits.append(max(self._worked_at + self.idle_seconds - monotonic(), POLL_SECONDS))
        return min(filter(None, waits), default=None)

    def _queue_what_is_due(self) -> None:
        """Queue a sleep once the engine has been idle, or a stalled chat once it has been read."""
        if not self.core:
            self._pending += [chat for chat in self._stalled if chat.needs_polling]
            self._stalled = [chat for chat in self._stalled if chat not in self._pending]
        elif self.idle_seconds and monotonic() - self._worked_at >= self.idle_seconds:
            is_idle = not (self._pending or self._warming or self.core.jobs.has_work)
            if is_idle:
                self._pending.append(Sleep())

    def _start_pending(self) -> None:
        """A job stays in `_pending` while it is handled, so that a fatal error fails it too."""
        while self._pending:
            job = self._pending[0]
            if isinstance(job, Sleep):
                if self._has_jobs_to_finish():
                    return
                self._sleep(job)
                _complete(self._pending.popleft())
            elif job.is_abandoned and not self.core:
                self._pending.popleft().finish(Cancelled("The step was cancelled."))
            elif not self.core:
                self._wake_for_pending()
            elif not isinstance(job, WakeUp):
                self.core.receive(self._pending.popleft())
            elif job.warm:
                self._warming.append(self._pending.popleft())
            else:
                _complete(self._pending.popleft())
            self._worked_at = monotonic()

    def _has_jobs_to_finish(self) -> bool:
        """A request whose reader has stalled does not count: that reader may wait for the sleep."""
        if not (self.core and self.core.jobs):
            return False
        return self.core.jobs.needs_polling or monotonic() - self._worked_at < STALLED_SECONDS

    def _sleep(self, job: Sleep) -> None:
        """The job fails, and the engine stays awake, if the open contexts cannot be saved."""
        if self.core:
            self._stalled += self.core.jobs.take_stalled()
            with job.contained():
                self.core.park_contexts()
            if job.error:
                self.opened.announce(f"The engine stays awake. {job.error}")
                self.kept.discard_parked(*self.kept.parked)
                self._resume_stalled(self.core)
                return
            self._fall_asleep()
        if isinstance(job, Replan):
            with job.contained():
                self._wake_up(job.config)

    def _fall_asleep(self) -> None:
        while self._warming:
            _complete(self._warming.pop())
        if self.core:
            self.kept.hot = self.core.hot_experts()
            self.core.close(save=True)
        self.core = None
        self.opened.note_sleep()
        with self.opened.peers.falling_asleep():
            self.kept.helpers.stop_idle()
            _return_free_memory()
        self.is_asleep = True

    def _wake_for_pending(self) -> None:
        """If the engine cannot wake, the jobs that wait for that fail, and later ones try again."""
        try:
            self._wake_up(self.opened.config)
        except WakeError as error:
            while self._pending and not isinstance(self._pending[0], Sleep):
                self._pending.popleft().finish(WakeError(str(error)))

    def _wake_up(self, config: EngineConfig, least_contexts: int = 1) -> None:
        """Raises WakeError, and stays asleep, if this rank or another cannot load."""
        opened = self.opened
        if self.kept.reservations.sequences:  # a program that opens contexts relies on their number
            least_contexts = opened.plan.contexts
        try:
            with ExitStack() as unless_awake:
                unless_awake.callback(_return_free_memory)
                with opened.peers.waking(least_contexts):
                    opened.plan_again(config, least_contexts)
                    core = EngineCore(self.kept, self._poll)
                    unless_awake.callback(core.close, save=False)
                unless_awake.pop_all()
        except (PeerError, AssertionError):
            raise
        except Exception as error:
            self._poll()
            reason = str(error) or repr(error)
            raise WakeError(f"The engine is asleep, and cannot wake. {reason}") from error
        opened.recorder.note("wake")
        for note in core.plan.notes:
            if note not in opened.plan.notes:
                opened.announce(note)
        opened.config = config
        opened.plan = core.plan
        self.core = core
        self.is_asleep = False
        core.unpark_contexts()
        self._resume_stalled(core)

    def _resume_stalled(self, core: EngineCore) -> None:
        while self._stalled:
            core.receive(self._stalled.pop(0))

    def _follow(self) -> bool:
        """One turn of a rank other than 0, which sleeps and wakes when rank 0 does."""
        switch = self.opened.peers.take_switch()
        if not switch:
            return bool(self.core and self.core.step())
        if switch.asleep:
            self._fall_asleep()
            return True
        try:
            self._wake_up(self.opened.config, switch.least_contexts)
        except WakeError as error:
            self.opened.announce(str(error))
        return True

    def stop(self, error: BaseException) -> None:
        """Fail every job, for good: after a fatal error, no state can be trusted."""
        if isinstance(error, Cancelled) and self._closing():  # while it fell asleep, or woke
            return
        cause = error if isinstance(error, StreamError) else f"It met an internal error: {error!r}."
        self.failure = f"The engine has stopped. {cause} Close it, and open another."

        def failure() -> StreamError:
            stopped = StreamError(self.failure)
            stopped.__cause__ = error
            return stopped

        if self.core:
            self.core.jobs.fail_all(failure, keep_saves=False)
        self._fail_held(failure)
        self.opened.peers.hang_up(error)
        self.stopped_by = error
        self.stopped.set()

    def close(self) -> None:
        """Cancel the jobs, save what is in memory, and free everything."""
        with self._stack:
            self._fail_held(engine_closed)
            core, self.core = self.core, None
            if core:
                core.close(save=not self.failure)

    def _fail_held(self, error: Callable[[], BaseException]) -> None:
        for held in (self._pending, self._stalled, self._warming):
            while held:
                held.pop().finish(error())


def _complete(job: Job) -> None:
    if not job.error:
        job.move_to(Status.STARTING)
        job.move_to(Status.COMPLETE)
    job.finish()


def _return_free_memory() -> None:
    """Python and malloc both keep freed memory for later, unless they are asked for it."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # only glibc has it, or needs it
        trim(0)
