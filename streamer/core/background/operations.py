"""Coroutines of the engine thread, so that it goes on with other requests while a file is in use.

An `Operation` is a generator that yields the helper task that it waits for. The job queue resumes
it between steps.
"""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any, TypeVar

from dsv41_stream.errors import StreamError

from .threads import STALL_SECONDS, HelperPool, Task

T = TypeVar("T")
Operation = Generator[Task[Any], None, T]


class DriveStalled(StreamError):
    def __init__(self) -> None:
        super().__init__(f"The drive has not answered for {STALL_SECONDS:g} s. Check it.")


def result_of(task: Task[T], may_time_out: Callable[[], bool] = lambda: True) -> Operation[T]:
    """Wait for the task. Raises `DriveStalled` if it has hung and `may_time_out()`."""
    try:
        while not task.done:
            if task.has_stalled and may_time_out():
                raise DriveStalled
            yield task
    finally:
        task.abandon()
    return task.result()


class Drive:
    """Runs the file operations of one folder in turn. While one hangs, the others fail at once."""

    def __init__(self, helpers: HelperPool) -> None:
        self._helpers = helpers
        self._task: Task[Any] | None = None

    def run(self, function: Callable[[], T]) -> Operation[T]:
        while self._task and not self._task.done:
            if self._task.has_stalled:
                raise DriveStalled
            yield self._task
        self._task = task = self._helpers.start(function)
        return (yield from result_of(task))
