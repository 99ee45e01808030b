"""Helper threads, for what may hang: callers' code and file operations.

The engine thread never waits long for one. A helper that hangs is left behind, and is a daemon.
"""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from time import monotonic
from typing import Any, Generic, TypeVar

from dsv41_stream.errors import Cancelled, DeviceError

T = TypeVar("T")

POLL_SECONDS = 0.05  # how often a waiting thread looks at `cancel` and at time limits
STALL_SECONDS = 5.0  # a task that shows no progress for this long has hung
MAX_IDLE_THREADS = 2
JOIN_SECONDS = 0.25  # for a task that was given up to notice, and clean up

# What stops the engine when it is raised on the engine thread. Any other error fails one job.
FATAL = (DeviceError, AssertionError)


def ignore(*arguments: object) -> None:
    pass


class Task(Generic[T]):
    """One call of a function on a helper thread. Its methods are for the thread that started it."""

    def __init__(self, function: Callable[[], T], wake: Callable[[], object]) -> None:
        self.done = False
        self.seconds = 0.0  # how long it ran, once it is done
        self._function: Callable[[], T] | None = function
        self._wake = wake
        self._outcome: tuple[Any, BaseException | None] = (None, None)
        # To the starting thread: a function to run there, or None at the end. And the replies.
        self._errands: queue.SimpleQueue[Callable[[], Any] | None] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self._is_attended = True
        self._is_abandoned = False
        self._last_progress = monotonic()

    @property
    def has_stalled(self) -> bool:
        quiet = monotonic() - self._last_progress
        return not self.done and self._errands.empty() and quiet > STALL_SECONDS

    def attend(self, patience: float, deadline: float = float("inf")) -> bool:
        """Run the task's errands. Returns whether it is done.

        Stops once the task has been quiet for `patience` seconds, or at `deadline`. From then on,
        the task calls `wake` when it has news.
        """
        self._is_attended = True
        try:
            while not self.done:
                timeout = min(self._last_progress + patience, deadline) - monotonic()
                if errand := self._errands.get(timeout=max(timeout, 0)):
                    self._run_errand(errand)
                if monotonic() > deadline:
                    break
        except queue.Empty:
            pass
        self._is_attended = False
        if not (self.done or self._errands.empty()):
            self._wake()
        return self.done

    def wait(self, seconds: float, gives_up: Callable[[], bool] = bool) -> bool:
        """Wait for up to `seconds`, or until `gives_up`. Returns whether the task is done."""
        deadline = monotonic() + seconds
        while not self.attend(float("inf"), min(monotonic() + POLL_SECONDS, deadline)):
            if monotonic() >= deadline or gives_up():
                return False
        return True

    def result(self) -> T:
        value, error = self._outcome
        self._outcome = (None, None)  # an idle helper keeps nothing alive
        if error:
            raise error
        return value  # type: ignore[no-any-return]

    def abandon(self) -> None:
        """From now on, each of its errands raises `Cancelled`."""
        self._is_abandoned = True
        self._replies.put((None, _given_up()))

    def _run_errand(self, errand: Callable[[], Any]) -> None:
        try:
            self._replies.put((errand(), None))
        except FATAL:
            raise
        except Exception as error:
            self._replies.put((None, error))
        self._last_progress = monotonic()

    # On the helper thread

    def _run(self) -> None:
        function, self._function = self._function, None
        assert function
        began = monotonic()
        try:
            self._outcome = (function(), None)
        except BaseException as error:
            self._outcome = (None, error)
        self.seconds = monotonic() - began

    def _end(self) -> None:
        self.done = True
        self._post(None)

    def _ask(self, errand: Callable[[], T]) -> Any:
        if self._is_abandoned:
            raise _given_up()
        self._post(errand)
        value, error = self._replies.get()
        if error:
            raise error
        return value

    def _post(self, errand: Callable[[], Any] | None) -> None:
        self._errands.put(errand)
        if not self._is_attended:
            self._wake()


def _given_up() -> Cancelled:
    return Cancelled("The file operation was given up.")


def on_engine_thread(function: Callable[[], T]) -> T:
    """From inside a task: have the engine thread run `function` between two steps."""
    thread = threading.current_thread()
    assert isinstance(thread, _Helper) and thread.task
    return thread.task._ask(function)  # type: ignore[no-any-return]


class _Helper(threading.Thread):
    def __init__(self, pool: HelperPool) -> None:
        super().__init__(name="dsv41-helper", daemon=True)
        self.pool = pool
        self.task: Task[Any] | None = None
        self.inbox: queue.SimpleQueue[Task[Any] | None] = queue.SimpleQueue()

    def run(self) -> None:
        stays = True
        while stays and (task := self.inbox.get()):
            self.task = task
            task._run()
            self.task = None
            stays = self.pool._take_back(self)  # first, so that the next task finds this thread
            task._end()
            del task


class HelperPool:
    """A pool of threads that grows only while tasks overlap. One thread at a time starts tasks.

    `wake` is called when a task that nobody attends has news.
    """

    def __init__(self, wake: Callable[[], object] = ignore) -> None:
        self._wake = wake
        self._idle: list[_Helper] = []
        self._threads: list[_Helper] = []
        self._closed = False

    @property
    def is_current(self) -> bool:
        """Whether the calling thread is one of these."""
        thread = threading.current_thread()
        return isinstance(thread, _Helper) and thread.pool is self

    def start(self, function: Callable[[], T]) -> Task[T]:
        task = Task(function, self._wake)
        thread = self._idle.pop() if self._idle else None
        if self._closed or not (thread and thread.is_alive()):  # none survives a fork
            thread = _Helper(self)
            thread.start()
            self._threads = [*(each for each in self._threads if each.is_alive()), thread]
        thread.inbox.put(task)
        return task

    def close(self) -> None:
        self._closed = True
        deadline = monotonic() + JOIN_SECONDS
        for thread in self._threads:
            thread.inbox.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(deadline - monotonic(), 0))

    def _take_back(self, thread: _Helper) -> bool:
        stays = not self._closed and len(self._idle) < MAX_IDLE_THREADS
        if stays:
            self._idle.append(thread)
        return stays
