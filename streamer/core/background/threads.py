"""A pool of helper threads for callers' callbacks and for file operations.

Either may hang. A helper that does is left behind, and is a daemon, so that it cannot block exit.
Only the engine thread may touch the KV caches, so a task reaches them with `on_engine_thread`.
"""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from time import monotonic
from typing import Any, Generic, TypeVar

from dsv41_stream.errors import Cancelled, DeviceError

T = TypeVar("T")

POLL_SECONDS = 0.05  # how often a waiting thread checks `cancel` and time limits
STALL_SECONDS = 5.0  # a task that shows no progress for this long has hung
MAX_IDLE_THREADS = 2
JOIN_SECONDS = 0.25  # at close, the time that an abandoned task gets to clean up

# These stop the engine when they are raised on its thread. Any other error fails one job.
FATAL = (DeviceError, AssertionError)


def ignore(*arguments: object) -> None:
    pass


class Task(Generic[T]):
    """One call of a function on a helper thread, like a `Future`.

    The public methods are for the task's owner: the thread that started it.
    """

    def __init__(self, function: Callable[[], T], wake: Callable[[], object]) -> None:
        self.done = False
        self.seconds = 0.0  # how long it ran, once it is done
        self._function: Callable[[], T] | None = function
        self._wake = wake
        self._outcome: tuple[Any, BaseException | None] = (None, None)
        # Functions that the task wants its owner to run, and their results. None marks the end.
        self._owner_calls: queue.SimpleQueue[Callable[[], Any] | None] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self._is_being_served = True
        self._is_abandoned = False
        self._last_progress = monotonic()

    @property
    def has_stalled(self) -> bool:
        quiet = monotonic() - self._last_progress
        return not self.done and self._owner_calls.empty() and quiet > STALL_SECONDS

    def serve(self, quiet_seconds: float, deadline: float = float("inf")) -> bool:
        """Run the task's `on_engine_thread` calls. Returns whether the task is done.

        Stops once it has made no call for `quiet_seconds`, or at `deadline`. After that, the task
        calls `wake` when it needs its owner again.
        """
        self._is_being_served = True
        try:
            while not self.done:
                timeout = min(self._last_progress + quiet_seconds, deadline) - monotonic()
                if call := self._owner_calls.get(timeout=max(timeout, 0)):
                    self._answer(call)
                if monotonic() > deadline:
                    break
        except queue.Empty:
            pass
        self._is_being_served = False
        if not (self.done or self._owner_calls.empty()):
            self._wake()
        return self.done

    def wait(self, seconds: float, should_stop: Callable[[], bool] = bool) -> bool:
        """Wait for up to `seconds`, or until `should_stop()`. Returns whether the task is done."""
        deadline = monotonic() + seconds
        while not self.serve(float("inf"), min(monotonic() + POLL_SECONDS, deadline)):
            if monotonic() >= deadline or should_stop():
                return False
        return True

    def result(self) -> T:
        """Return or raise what the function did. Call it once, when the task is done."""
        value, error = self._outcome
        self._outcome = (None, None)  # an idle helper keeps nothing alive
        if error:
            raise error
        return value  # type: ignore[no-any-return]

    def abandon(self) -> None:
        """From now on, the task's `on_engine_thread` calls raise `Cancelled`."""
        self._is_abandoned = True
        self._replies.put((None, _abandoned()))

    def _answer(self, call: Callable[[], Any]) -> None:
        try:
            self._replies.put((call(), None))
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

    def _call_owner(self, call: Callable[[], T]) -> Any:
        if self._is_abandoned:
            raise _abandoned()
        self._post(call)
        value, error = self._replies.get()
        if error:
            raise error
        return value

    def _post(self, call: Callable[[], Any] | None) -> None:
        self._owner_calls.put(call)
        if not self._is_being_served:
            self._wake()


def _abandoned() -> Cancelled:
    return Cancelled("The file operation was cancelled.")


def on_engine_thread(function: Callable[[], T]) -> T:
    """From inside a task: have the engine thread run `function` between two steps."""
    thread = threading.current_thread()
    assert isinstance(thread, _Helper) and thread.task
    return thread.task._call_owner(function)  # type: ignore[no-any-return]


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

    `wake` is called when a task ends, or needs its owner, while the owner is doing something else.
    """

    def __init__(self, wake: Callable[[], object] = ignore) -> None:
        self._wake = wake
        self._idle: list[_Helper] = []
        self._threads: list[_Helper] = []
        self._closed = False

    @property
    def is_current(self) -> bool:
        """Whether the calling thread belongs to this pool."""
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

    def stop_idle(self) -> None:
        """End the threads that have no task. The next task starts a new one."""
        while self._idle:
            thread = self._idle.pop()
            thread.inbox.put(None)
            thread.join()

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
