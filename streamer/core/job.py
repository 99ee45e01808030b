"""`Job`: work that a caller submits to the engine thread. `Status`: where a job is in its life."""

from __future__ import annotations

import contextlib
import enum
import threading
from collections import deque
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any

from dsv41_stream.common.options import UNLIMITED
from dsv41_stream.errors import Cancelled, InputError, StreamError
from dsv41_stream.executor import Executor

from .background.callbacks import CallbackQueue
from .background.operations import Operation
from .background.threads import FATAL, POLL_SECONDS, HelperPool, ignore
from .sequence import SequenceState

Cancel = threading.Event | Callable[[], object] | None
Wake = Callable[[], object]  # wakes a waiting thread or task; safe to call from any thread

STEP_CALLBACK_SECONDS = 15.0


class Status(enum.Enum):
    WAITING = enum.auto()  # for a context
    STARTING = enum.auto()  # a request is getting its context, or a command is running
    PREFILLING = enum.auto()
    DECODING = enum.auto()
    WAITING_FOR_READER = enum.auto()  # a chat has too many unread events, and keeps its context
    PREEMPTED = enum.auto()  # a stalled chat has lost its context to another job
    DRAINING = enum.auto()  # `generate` has made its last token, which its caller has yet to read
    COMPLETE = enum.auto()
    CANCELLED_IN_PREFILL = enum.auto()  # a retry of the chat resumes the prefill
    FAILED = enum.auto()
    FINISHED = enum.auto()  # the engine has dropped the job, and has woken its caller


# Every transition that a job may make. `Job.move_to` allows no other.
_TRANSITIONS = {
    Status.WAITING: {Status.STARTING, Status.FAILED},
    Status.STARTING: {Status.PREFILLING, Status.DECODING, Status.COMPLETE, Status.FAILED},
    Status.PREFILLING: {Status.DECODING, Status.CANCELLED_IN_PREFILL, Status.FAILED},
    Status.DECODING: {
        Status.WAITING_FOR_READER,
        Status.PREEMPTED,
        Status.DRAINING,
        Status.COMPLETE,
        Status.FAILED,
    },
    # A slow logits processor can deliver the last token in either of these two.
    Status.WAITING_FOR_READER: {Status.DECODING, Status.PREEMPTED, Status.COMPLETE, Status.FAILED},
    Status.PREEMPTED: {Status.STARTING, Status.COMPLETE, Status.FAILED},
    Status.DRAINING: {Status.COMPLETE, Status.FAILED},
    Status.COMPLETE: {Status.FINISHED, Status.FAILED},  # its last callback may still raise
    Status.CANCELLED_IN_PREFILL: {Status.FINISHED},
    Status.FAILED: {Status.FINISHED},
    Status.FINISHED: set(),
}
_ENDED = (Status.COMPLETE, Status.CANCELLED_IN_PREFILL, Status.FAILED)


def check_cancel(cancel: Cancel) -> None:
    if cancel is not None and (cancel() if callable(cancel) else cancel.is_set()):
        raise Cancelled("The step was cancelled.")


class Job:
    """A request or a command.

    The caller's thread sets `wake` and `aborted`, and pops `outputs`. Only the engine thread writes
    anything else.
    """

    # Set when the engine receives the job.
    helpers: HelperPool
    closing: Callable[[], bool]

    def __init__(self, sequences: tuple[SequenceState, ...], cancel: Cancel = None) -> None:
        if not (cancel is None or callable(cancel) or hasattr(cancel, "is_set")):
            raise InputError("cancel must be a threading.Event or a function.")
        self.sequences = sequences  # the caller's contexts. It starts once no other job uses them
        self.cancel = cancel
        self.wake: Wake = ignore
        self.aborted = False
        self.outputs: deque[Any] = deque()
        self.backlog_limit = UNLIMITED  # with this many unread outputs, it may wait for its reader
        self.status = Status.WAITING
        self.error: BaseException | None = None
        self.operation: Operation[None] | None = None  # what it does while STARTING
        self.callbacks = CallbackQueue()  # it neither decodes nor finishes until these return
        self._cancel_checks = CallbackQueue()  # it does not wait for these
        self._cancel_checked_at = -POLL_SECONDS

    @property
    def finished(self) -> bool:
        return self.status is Status.FINISHED

    @property
    def has_ended(self) -> bool:
        """Whether its work is over. It gives its context back after the current step."""
        return self.status in _ENDED

    @property
    def needs_polling(self) -> bool:
        """False while it only waits for its reader, who checks `cancel` too."""
        return True

    @property
    def is_abandoned(self) -> bool:
        """Whether its caller has aborted it or closed its context. Safe on any thread."""
        return self.aborted or any(sequence.closed for sequence in self.sequences)

    def move_to(self, status: Status) -> None:
        assert status in _TRANSITIONS[self.status], f"a job went from {self.status} to {status}"
        self.status = status

    def fail(self, error: BaseException) -> None:
        """End the job with an error. The caller gets the first one."""
        if self.error is None and not self.finished:
            self.error = error
            in_prefill = self.status is Status.PREFILLING and isinstance(error, Cancelled)
            self.move_to(Status.CANCELLED_IN_PREFILL if in_prefill else Status.FAILED)

    @contextlib.contextmanager
    def contained(self, fatal: tuple[type[BaseException], ...] = FATAL) -> Iterator[None]:
        """Turns an error in the block into this job's failure, so that other jobs go on.

        Errors of the `fatal` types pass through, and stop the engine. Pass `()` around code that
        touches no shared state, such as a sampler or a callback.
        """
        try:
            yield
        except fatal:
            raise
        except BaseException as error:
            self.fail(error)

    def call(self, function: Callable[[], Any], then: Callable[[Any], object] = ignore) -> None:
        """Run a caller's callback on a helper thread, and give its result to `then`.

        If the callback is slow, this returns first, and a later `poll_callbacks` calls `then`.
        """
        self.callbacks.add(function, then)
        self._advance(self.callbacks)

    def call_and_wait(self, function: Callable[[], object]) -> None:
        """Run a callback that the running step has to wait for. Raises if it fails or hangs."""
        task = self.helpers.start(function)
        if not task.wait(STEP_CALLBACK_SECONDS, self._should_stop_waiting):
            if self._should_stop_waiting():
                raise Cancelled("The step was cancelled.")
            raise StreamError(
                f"A callback has not returned for {STEP_CALLBACK_SECONDS:g} s, and other requests "
                "wait for it. Move its slow work to another thread."
            )
        task.result()

    def _should_stop_waiting(self) -> bool:
        return self.is_abandoned or self.closing()

    def poll_callbacks(self) -> None:
        """Take the results of slow callbacks that have returned. Call it between steps."""
        self._advance(self.callbacks)

    def _advance(self, callbacks: CallbackQueue) -> None:
        if self.error is None:
            with self.contained(fatal=()):
                callbacks.advance(self.helpers, self._should_stop_waiting)

    def poll_cancel(self, every_time: bool = True) -> bool:
        """Fail the job if it was cancelled. Returns whether it has failed, for any reason.

        A `cancel` function runs on a helper thread, which takes time. Without `every_time`, it is
        called at most once in POLL_SECONDS.
        """
        if self.error is None:
            cancel = self.cancel
            if self.is_abandoned or (type(cancel) is threading.Event and cancel.is_set()):
                self.fail(Cancelled("The step was cancelled."))
            elif cancel is not None and type(cancel) is not threading.Event:
                is_due = every_time or monotonic() - self._cancel_checked_at >= POLL_SECONDS
                if is_due and not self._cancel_checks:
                    self._cancel_checked_at = monotonic()
                    self._cancel_checks.add(lambda: check_cancel(cancel), ignore)
                self._advance(self._cancel_checks)
        return self.error is not None

    def notify(self) -> None:
        """Wake the caller. If its event loop has closed, the job fails."""
        with self.contained(fatal=()):
            self.wake()

    def finish(self, error: BaseException | None = None) -> None:
        if self.finished:
            return
        if error:
            self.fail(error)
        self.callbacks.clear()
        self._cancel_checks.clear()
        self.move_to(Status.FINISHED)
        self.notify()


class Command(Job):
    """A function that runs on the engine thread between two steps, such as a fork or a rewind."""

    def __init__(self, function: Callable[[Executor], object], *sequences: SequenceState) -> None:
        super().__init__(sequences)
        self.function = function


class FileCommand(Command):
    """A save or a load. Its function runs on a helper thread, while other jobs go on."""


class BackgroundSave(Job):
    """The engine's own save of a conversation or of the hot experts. No caller waits for it."""

    def __init__(self, operation: Operation[None]) -> None:
        super().__init__(())
        self.move_to(Status.STARTING)
        self.operation = operation
