"""Runs callers' callbacks on helper threads, so that one that hangs stops no other request."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any

from dsv41_stream.expert_store.telemetry import OnRecord

from .threads import STALL_SECONDS, HelperPool, Task

WAIT_SECONDS = 1.5  # the engine waits this long for a callback, and then goes on without it
RECORDS_AT_ONCE = 256


class CallbackQueue:
    """One job's callbacks, run in order. Each `then` gets its result on the engine thread."""

    def __init__(self) -> None:
        self._calls: deque[tuple[Callable[[], Any], Callable[[Any], object]]] = deque()
        self._task: Task[Any] | None = None  # the first call, once it has started
        self._was_slow = False

    def __len__(self) -> int:
        return len(self._calls)

    def add(self, function: Callable[[], Any], then: Callable[[Any], object]) -> None:
        self._calls.append((function, then))

    def advance(self, helpers: HelperPool, should_stop: Callable[[], bool]) -> None:
        """Run the callbacks, until one takes too long. Raises what a callback raised."""
        while self._calls:
            function, then = self._calls[0]
            if not self._task:
                self._task = helpers.start(function)
                self._task.wait(0 if self._was_slow else WAIT_SECONDS, should_stop)
            task = self._task
            if not task.done:
                return
            self._task = None
            self._calls.popleft()
            self._was_slow = task.seconds > WAIT_SECONDS
            then(task.result())

    def clear(self) -> None:
        self._calls.clear()
        self._task = None


class RecordCallback:
    """Wraps `on_record`. If that fails or hangs, this raises, and the recorder drops it."""

    def __init__(
        self, on_record: OnRecord, helpers: HelperPool, closing: Callable[[], bool]
    ) -> None:
        self._on_record = on_record
        self._helpers = helpers
        self._closing = closing
        self._records: list[dict[str, Any]] = []
        self._last_return = 0.0

    def __call__(self, record: dict[str, Any]) -> None:
        self._records.append(record)
        # Route records are many, so they are batched. One of another type always follows them.
        if record["type"] != "route" or len(self._records) >= RECORDS_AT_ONCE:
            self._flush()

    def _flush(self) -> None:
        records, self._records = self._records, []

        def deliver() -> None:
            for record in records:
                if has_hung:
                    return
                self._on_record(record)
                self._last_return = monotonic()

        def is_late() -> bool:
            limit = WAIT_SECONDS if self._closing() else STALL_SECONDS
            return monotonic() - self._last_return > limit

        has_hung = False
        self._last_return = monotonic()
        task = self._helpers.start(deliver)
        if has_hung := not task.wait(float("inf"), is_late):
            raise TimeoutError("it did not return")
        try:
            task.result()
        except Exception:
            raise
        except BaseException as error:  # such as SystemExit, which the recorder would let through
            raise RuntimeError(repr(error)) from error
