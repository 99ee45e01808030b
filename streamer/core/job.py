"""Work that a caller posts to the engine thread, and the way that its results come back."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from dsv41_stream.errors import Cancelled
from dsv41_stream.executor.base import Executor

from .sequence import SequenceState

Cancel = threading.Event | Callable[[], object] | None
Wake = Callable[[], object]  # tells whoever waits to look again; safe from any thread


def check_cancel(cancel: Cancel) -> None:
    if cancel is not None and (cancel() if callable(cancel) else cancel.is_set()):
        raise Cancelled("The step was cancelled.")


class Job:
    """The caller sets `wake` and `aborted`, and takes `outputs`. The rest is the engine's."""

    def __init__(self, sequences: tuple[SequenceState, ...], cancel: Cancel = None) -> None:
        self.sequences = sequences  # it starts once it has these to itself
        self.cancel = cancel
        self.wake: Wake = lambda: None
        self.aborted = False
        self.outputs: deque[Any] = deque()
        self.error: BaseException | None = None
        self.finished = False

    @property
    def is_active(self) -> bool:
        """False while it only waits for its reader, who looks at `cancel` too."""
        return True

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Around the caller's code, and whatever else can fail for this job alone."""
        try:
            yield
        except BaseException as error:
            self.error = self.error or error

    def has_failed(self) -> bool:
        """Also asks the caller's `cancel`."""
        if self.error is None:
            if self.aborted or any(sequence.closed for sequence in self.sequences):
                self.error = Cancelled("The step was cancelled.")
            elif self.cancel is not None:
                with self.guarded():
                    check_cancel(self.cancel)
        return self.error is not None

    def finish(self, error: BaseException | None = None) -> None:
        self.error = self.error or error
        self.finished = True
        self.wake()


class Command(Job):
    """A function that runs between two batches, such as a fork or a save."""

    def __init__(self, function: Callable[[Executor], object], *sequences: SequenceState) -> None:
        super().__init__(sequences)
        self.function = function
