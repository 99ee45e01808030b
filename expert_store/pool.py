"""The readers' threads: what they offer, and the plain pool of an install without a compiler."""

from __future__ import annotations

import importlib.util
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Protocol

from .files import Source
from .memory import Bytes

HAS_C = importlib.util.find_spec(f"{__package__}._store") is not None
THREADS = 12
THREAD_NAME = "dsv41-read"
NEVER = 2**63 - 1

DirectRead = tuple[Source, int, int, int, Bytes]  # offset, bytes needed, bytes counted, room


class Read(Protocol):
    """Work under way. These methods are a `Future`'s, but `futures.wait` is `wait_all` here."""

    def result(self, timeout: float | None = None) -> Any: ...
    def exception(self, timeout: float | None = None) -> BaseException | None: ...
    def done(self) -> bool: ...
    def cancel(self) -> bool: ...
    def cancelled(self) -> bool: ...
    def add_done_callback(self, fn: Callable[[Any], object]) -> None: ...


def wait_all(reads: Iterable[Read]) -> None:
    """Until each has ended, however it ends."""
    for read in reads:
        with suppress(CancelledError):
            read.exception()


class Priority(threading.local):
    in_background = False


class PlainPool:
    """First come, first served, and every read runs in Python. `ReadPool` has the same methods."""

    def __init__(self) -> None:
        self.priority = Priority()
        self._executor = ThreadPoolExecutor(THREADS, thread_name_prefix=THREAD_NAME)
        self._counting = threading.Lock()
        self._bytes_read = 0

    def submit(
        self, work: Callable[..., object], *arguments: object, direct: DirectRead | None = None
    ) -> Read:
        return self._executor.submit(work, *arguments)

    def count(self, size: int) -> int:
        with self._counting:
            self._bytes_read += size
            return self._bytes_read

    def check_at(self, total: int) -> None:
        pass

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)
