"""The caller's side of a job: waiting for the engine thread, by blocking or in an event loop.

What yields results is written once, as a `Stream`: a generator that never blocks, and yields WAIT
when it has nothing yet. `blocking` and `awaiting` turn one into an iterator of either kind.
"""

from __future__ import annotations

import asyncio
import contextlib
import enum
import queue
from collections.abc import AsyncGenerator, Callable, Generator
from functools import partial
from typing import Any, TypeVar

from dsv41_stream.core.engine_thread import EngineThread
from dsv41_stream.core.job import Job, Wake, check_cancel

T = TypeVar("T")


class Wait(enum.Enum):
    WAIT = enum.auto()


WAIT = Wait.WAIT
Stream = Generator[T | Wait, None, None]


def outputs_of(thread: EngineThread, job: Job, wake: Wake) -> Stream[Any]:
    """Submits the job. Closing or dropping the stream aborts it."""
    job.wake = wake
    try:
        thread.submit(job)
        while True:
            finished = job.finished  # first: its last outputs come before that
            while job.outputs:
                check_cancel(job.cancel)  # the engine may be ahead of the reader
                yield job.outputs.popleft()
            if finished:
                break
            yield WAIT
    finally:
        if not job.finished:
            thread.abort(job)
    if job.error:
        raise job.error


def blocking(thread: EngineThread, start: Callable[[Wake], Stream[T]]) -> Generator[T, None, None]:
    signals: queue.SimpleQueue[None] = queue.SimpleQueue()
    thread.check_may_wait()
    with contextlib.closing(start(partial(signals.put, None))) as stream:
        for item in stream:
            if isinstance(item, Wait):
                thread.check_may_wait()
                signals.get()
            else:
                yield item


async def awaiting(start: Callable[[Wake], Stream[T]]) -> AsyncGenerator[T, None]:
    woken = asyncio.Event()
    with contextlib.closing(start(_waker(woken))) as stream:
        for item in stream:
            if isinstance(item, Wait):
                await woken.wait()
                woken.clear()
            else:
                yield item


def run(thread: EngineThread, job: Job) -> None:
    """After any exception, Ctrl-C included, the engine has let go of the job."""
    signals: queue.SimpleQueue[None] = queue.SimpleQueue()
    job.wake = partial(signals.put, None)
    thread.check_may_wait()
    try:
        thread.submit(job)
        while not job.finished:
            signals.get()
    except BaseException:
        thread.abort(job)
        while not job.finished:
            signals.get()
        raise
    if job.error:
        raise job.error


async def run_async(thread: EngineThread, job: Job) -> None:
    finished = asyncio.Event()
    job.wake = _waker(finished)
    thread.submit(job)
    try:
        await finished.wait()
    except asyncio.CancelledError:
        thread.abort(job)
        await finished.wait()
        raise
    if job.error:
        raise job.error


def _waker(event: asyncio.Event) -> Wake:
    loop = asyncio.get_running_loop()

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed, and nobody waits
            loop.call_soon_threadsafe(event.set)

    return wake
