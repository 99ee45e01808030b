"""The readers' threads, on the queue of csrc/queue.c. A read that goes well never takes the GIL."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any

from . import _store
from .pool import THREAD_NAME, THREADS, DirectRead, Priority, Read

BACKGROUND_DEPTH = 8  # enough to keep a drive busy; the other threads are free for urgent reads
WAIT_SECONDS = 0.25  # at a time, so that Ctrl-C gets through


class Task(_store.Job):
    """A `Read`. Its `work` runs unless the C side has done the same."""

    _result: Any = None
    _error: BaseException | None = None

    def __init__(self, work: Callable[..., object], arguments: tuple[object, ...]) -> None:
        self._work = work
        self._arguments = arguments
        self._callbacks: list[Callable[[Any], object]] = []

    def run(self, was_read: bool) -> None:
        try:
            if not was_read:
                self._result = self._work(*self._arguments)
        except BaseException as error:
            self._error = error
        self._arguments = ()
        self.finish()
        self._call_back()
        del self  # an error's traceback holds this frame

    def exception(self, timeout: float | None = None) -> BaseException | None:
        left = math.inf if timeout is None else timeout
        while not self.wait(min(left, WAIT_SECONDS)):
            left -= WAIT_SECONDS
            if left <= 0:
                raise TimeoutError
        if self.cancelled():
            raise CancelledError
        return self._error

    def result(self, timeout: float | None = None) -> Any:
        if error := self.exception(timeout):
            try:
                raise error
            finally:
                del self, error  # as in `run`
        return self._result

    def cancel(self) -> bool:
        if not self.withdraw():
            return False
        self._call_back()
        return True

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        self._callbacks.append(fn)
        if not self.ask_for_callback():
            self._call_back()

    def _call_back(self) -> None:
        while self._callbacks:
            with suppress(IndexError):  # two threads may be here, and only one gets each
                self._callbacks.pop()(self)


class ReadPool:
    """Urgent work goes before background work, and each in the order that it came."""

    def __init__(self) -> None:
        self.priority = Priority()
        self._queue = _store.Queue(BACKGROUND_DEPTH)
        self._threads: list[threading.Thread] = []
        self._starting = threading.Lock()
        self.count = self._queue.count
        self.check_at = self._queue.check_at

    def submit(
        self, work: Callable[..., object], *arguments: object, direct: DirectRead | None = None
    ) -> Read:
        """`direct` is a read that does what `work` would, if nothing goes wrong."""
        if len(self._threads) < THREADS:
            self._start()
        task = Task(work, arguments)
        task.submit(self._queue, self.priority.in_background, *(direct or ()))
        return task

    def _start(self) -> None:
        with self._starting:
            while len(self._threads) < THREADS:
                name = f"{THREAD_NAME}_{len(self._threads)}"
                thread = threading.Thread(target=_serve, args=[self._queue], name=name, daemon=True)
                thread.start()
                self._threads.append(thread)

    def close(self) -> None:
        """Cancels what has not started, and waits for the rest."""
        self._queue.close()
        for thread in self._threads:
            thread.join()
        self._queue.close()  # lets go of those that ended meanwhile


def _serve(queue: _store.Queue) -> None:
    while turn := queue.serve():
        Task.run(*turn)
        del turn  # an idle thread keeps no buffer alive
