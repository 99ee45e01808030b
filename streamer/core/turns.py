"""A lock that serves threads in the order in which they asked, so that none of them starves."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from dsv41_stream.errors import InputError

POLL_SECONDS = 0.05


class Turns:
    def __init__(self) -> None:
        self._queue: deque[int] = deque()
        self._changed = threading.Condition()

    @contextmanager
    def take(self, poll: Callable[[], object] = lambda: None) -> Iterator[None]:
        """`poll` is called while waiting, and may raise to give up."""
        me = threading.get_ident()
        if me in self._queue:
            raise InputError("A callback cannot run the engine. Call it once the step has ended.")
        try:
            self._queue.append(me)
            while self._queue[0] != me:
                poll()
                with self._changed:
                    self._changed.wait_for(lambda: self._queue[0] == me, POLL_SECONDS)
            yield
        finally:
            with self._changed:
                if me in self._queue:
                    self._queue.remove(me)
                self._changed.notify_all()
