"""Work that a caller posts to the engine thread, and the way that its results come back."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any

from dsv41_stream.errors import Cancelled, InputError
from dsv41_stream.executor import Executor

from .background.callbacks import CallQueue
from .background.threads import FATAL, POLL_SECONDS, HelperPool, ignore
from .disk.context_files import Operation, Storage
from .sequence import SequenceState
from .status import ENDED, Status, check_transition

Cancel = threading.Event | Callable[[], object] | None
Wake = Callable[[], object]  # tells whoever waits to look again; safe from any thread


def check_cancel(cancel: Cancel) -> None:
    if cancel is not None and (cancel() if callable(cancel) else cancel.is_set()):
        raise Cancelled("The step was cancelled.")


class Job:
    """The caller sets `wake` and `aborted`, and takes `outputs`. The rest is the engine's."""

    # Set when the engine receives the job.
    helpers: HelperPool
    closing: Callable[[], bool]

    def __init__(self, sequences: tuple[SequenceState, ...], cancel: Cancel = None) -> None:
        if not (cancel is None or callable(cancel) or hasattr(cancel, "is_set")):
            raise InputError("cancel must be a threading.Event or a function.")
        self.sequences = sequences  # it starts once it has these to itself
        self.cancel = cancel
        self.wake: Wake = ignore
        self.aborted = False
        self.outputs: deque[Any] = deque()
        self.status = Status.WAITING
        self.error: BaseException | None = None
        self.operation: Operation[None] | None = None  # while it is STARTING
        self.calls = CallQueue()  # it neither decodes nor finishes while one is late
        self._cancel_calls = CallQueue()  # it does not wait for these
        self._cancel_asked_at = -POLL_SECONDS

    @property
    def finished(self) -> bool:
        return self.status is Status.FINISHED

    @property
    def has_ended(self) -> bool:
        return self.status in ENDED

    @property
    def is_active(self) -> bool:
        """False while it only waits for its reader, who looks at `cancel` too."""
        return True

    @property
    def is_withdrawn(self) -> bool:
        """Whether its caller has left, or has closed its context. For any thread."""
        return self.aborted or any(sequence.closed for sequence in self.sequences)

    def move_to(self, status: Status) -> None:
        check_transition(self.status, status)
        self.status = status

    def fail(self, error: BaseException) -> None:
        """The first error is the one that the caller gets."""
        if self.error is None and not self.finished:
            self.error = error
            in_prefill = self.status is Status.PREFILLING and isinstance(error, Cancelled)
            self.move_to(Status.CANCELLED_IN_PREFILL if in_prefill else Status.FAILED)

    @contextlib.contextmanager
    def contained(self, fatal: tuple[type[BaseException], ...] = FATAL) -> Iterator[None]:
        """The boundary around all that is done for this job: an error fails this job alone.

        Only `fatal` errors pass, and they stop the engine. Code that touches no shared state, such
        as a sampler or a callback, has none.
        """
        try:
            yield
        except fatal:
            raise
        except BaseException as error:
            self.fail(error)

    def call(self, function: Callable[[], Any], then: Callable[[Any], object] = ignore) -> None:
        """Run the caller's code on a helper thread, and give its result to `then`.

        If the code is slow, this returns first, and a later `collect` calls `then`.
        """
        self.calls.add(function, then)
        self._advance(self.calls)

    def collect(self) -> None:
        """Take the results of late calls. Only between two steps."""
        self._advance(self.calls)

    def _advance(self, calls: CallQueue) -> None:
        if self.error is None:
            with self.contained(fatal=()):
                calls.advance(self.helpers, lambda: self.is_withdrawn or self.closing())

    def has_failed(self, eager: bool = True) -> bool:
        """Also asks `cancel`. A function costs a hand-over, so it is seldom asked if not eager."""
        if self.error is None:
            cancel = self.cancel
            if self.is_withdrawn or (type(cancel) is threading.Event and cancel.is_set()):
                self.fail(Cancelled("The step was cancelled."))
            elif cancel is not None and type(cancel) is not threading.Event:
                is_due = eager or monotonic() - self._cancel_asked_at >= POLL_SECONDS
                if is_due and not self._cancel_calls:
                    self._cancel_asked_at = monotonic()
                    self._cancel_calls.add(lambda: check_cancel(cancel), ignore)
                self._advance(self._cancel_calls)
        return self.error is not None

    def notify(self) -> None:
        """Wake the caller. That fails if its event loop has closed, and then so does the job."""
        with self.contained(fatal=()):
            self.wake()

    def finish(self, error: BaseException | None = None) -> None:
        if self.finished:
            return
        if error:
            self.fail(error)
        self.calls.clear()
        self._cancel_calls.clear()
        self.move_to(Status.FINISHED)
        self.notify()


class Command(Job):
    """A function that runs on the engine thread between two batches, such as a fork."""

    def __init__(self, function: Callable[[Executor], object], *sequences: SequenceState) -> None:
        super().__init__(sequences)
        self.function = function


class FileCommand(Job):
    """A save or a load. It runs on a helper thread, and has its context to itself meanwhile."""

    def __init__(self, function: Callable[[Storage], object], sequence: SequenceState) -> None:
        super().__init__((sequence,))
        self.function = function


class BackgroundSave(Job):
    """The engine's own save of a conversation or of the hot set. Nobody waits for it."""

    def __init__(self, operation: Operation[None]) -> None:
        super().__init__(())
        self.move_to(Status.STARTING)
        self.operation = operation
