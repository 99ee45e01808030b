"""The caller's side of a job: waiting for the engine thread, by blocking or in an event loop.

Code that yields results is written once, as a `Stream`: a generator that never blocks, and yields
WAIT when it has nothing yet. `blocking` makes it an iterator, and `awaiting` an async iterator.
"""

from __future__ import annotations

import asyncio
import contextlib
import enum
import queue
from collections.abc import AsyncGenerator, Callable, Generator
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from dsv41_stream.core.engine_thread import EngineThread
from dsv41_stream.core.job import Job, Wake, check_cancel
from dsv41_stream.errors import Cancelled

T = TypeVar("T")

# The engine thread may be stuck in a read. So a caller that hears nothing checks `cancel` itself,
# and waits only so long for an aborted job to finish.
CHECK_SECONDS = 0.25
ABORT_SECONDS = 1.0


class Wait(enum.Enum):
    WAIT = enum.auto()


WAIT = Wait.WAIT
Stream = Generator[T | Wait, None, None]


def outputs_of(thread: EngineThread, job: Job, wake: Wake) -> Stream[Any]:
    """Submits the job, and yields its outputs. Closing or dropping the stream aborts it."""
    job.wake = wake
    try:
        thread.submit(job)
        heard_at = monotonic()
        while True:
            finished = job.finished  # first: its last outputs come before that
            num_read = 0
            while job.outputs:
                check_cancel(job.cancel)  # the engine may be ahead of the reader
                num_read += 1
                yield job.outputs.popleft()
            if finished:
                break
            if num_read >= job.backlog_limit:
                thread.wake()  # the job may be waiting for this reader
            if num_read:
                heard_at = monotonic()
            elif monotonic() - heard_at >= CHECK_SECONDS:
                check_cancel(job.cancel)
                if job.is_abandoned:
                    raise Cancelled("The context was closed.")
            yield WAIT
    finally:
        if not job.finished:
            thread.abort(job)
    if job.error:
        raise job.error


def _end_of(job: Job, wake: Wake) -> Stream[None]:
    """Waits a little for an aborted job. The engine changes no token for it after that."""
    job.wake = wake
    deadline = monotonic() + ABORT_SECONDS
    while not job.finished and monotonic() < deadline:
        yield WAIT


def blocking(thread: EngineThread, start: Callable[[Wake], Stream[T]]) -> Generator[T, None, None]:
    signals: queue.SimpleQueue[None] = queue.SimpleQueue()
    thread.check_may_wait()
    with contextlib.closing(start(partial(signals.put, None))) as stream:
        for item in stream:
            if isinstance(item, Wait):
                thread.check_may_wait()
                with contextlib.suppress(queue.Empty):
                    signals.get(timeout=CHECK_SECONDS)
            else:
                yield item


async def awaiting(start: Callable[[Wake], Stream[T]]) -> AsyncGenerator[T, None]:
    loop = asyncio.get_running_loop()
    woken = asyncio.Event()
    with contextlib.closing(start(partial(loop.call_soon_threadsafe, woken.set))) as stream:
        for item in stream:
            if isinstance(item, Wait):
                timer = loop.call_later(CHECK_SECONDS, woken.set)
                try:
                    await woken.wait()
                finally:
                    timer.cancel()
                woken.clear()
            else:
                yield item


def run(thread: EngineThread, job: Job) -> None:
    """Run a job that has no outputs. Any exception, Ctrl-C included, aborts it."""
    thread.check_may_wait()
    try:
        list(blocking(thread, partial(outputs_of, thread, job)))
    except BaseException:
        thread.abort(job)
        list(blocking(thread, partial(_end_of, job)))
        raise


async def run_async(thread: EngineThread, job: Job) -> None:
    try:
        await anext(awaiting(partial(outputs_of, thread, job)), None)
    except (Exception, asyncio.CancelledError):
        await anext(awaiting(partial(_end_of, job)), None)
        raise
