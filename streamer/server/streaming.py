"""Runs one request on the engine, and sends its reply as the events arrive."""

from __future__ import annotations

import asyncio
import contextlib
import threading
import time
from collections.abc import AsyncGenerator, Callable, Iterable
from functools import partial
from typing import Protocol, TypeVar

from starlette.types import Receive

from dsv41_stream import AsyncEngine, Event, Finished
from dsv41_stream.common.validation import Json

from .apis.base import Reply
from .config import ServerConfig
from .errors import HttpError, as_http_error
from .http.json_writer import append_json
from .http.response import ResponseWriter
from .metrics import Metrics
from .request_log import RequestLog

T = TypeVar("T")
_MAX_LOGGED = 12  # of a request's ignored fields, and of its notices


class Handler(Protocol):
    """What a `ReplyRunner` needs of the `RequestHandler`."""

    engine: AsyncEngine
    config: ServerConfig
    metrics: Metrics
    cancel: threading.Event
    spare_choices: int

    async def in_thread(self, work: Callable[[], T]) -> T: ...


class _Answer:
    """A choice's events. It asks for the first at once, which is what submits the request."""

    def __init__(self, events: AsyncGenerator[Event, None]) -> None:
        self._events = events
        self._first: asyncio.Future[Event] | None = asyncio.ensure_future(anext(events))

    async def next_event(self) -> Event | None:
        if not self._first:
            return await anext(self._events, None)
        event = await self._first
        self._first = None
        return event

    async def close(self) -> None:
        if self._first:
            self._first.cancel()
            await asyncio.gather(self._first, return_exceptions=True)
        await self._events.aclose()


class ReplyRunner:
    """One task turns events into bytes, and another sends them, so a slow client is noticed."""

    def __init__(
        self, handler: Handler, reply: Reply, response: ResponseWriter, entry: RequestLog
    ) -> None:
        self._entry = entry
        self._handler = handler
        self._reply = reply
        self._response = response
        self._wake = asyncio.Event()  # there are bytes to send, or generation has ended
        self._is_generating = False  # a choice has started, and not finished
        self._finished_choices = 0

    async def run(self, receive: Receive) -> None:
        """Send the whole reply, and note how it went. It raises only if nothing has been sent."""
        reply, entry, engine = self._reply, self._entry, self._handler.engine
        before = engine.stats()
        try:
            await self._run(receive)
        finally:
            entry.add_hit_rate(before, engine.stats())
            entry.fields["reply"] = reply.id
            if names := reply.ignored_fields[:_MAX_LOGGED]:
                entry.fields["ignored"] = ",".join(name[:40] for name in names)
            if reply.notices:
                entry.fields["notices"] = "; ".join(reply.notices[:_MAX_LOGGED])

    async def _run(self, receive: Receive) -> None:
        metrics = self._handler.metrics
        generating = asyncio.create_task(self._generate())
        generating.add_done_callback(lambda _: self._wake.set())
        watching = asyncio.create_task(_cancel_at_disconnect(receive, generating))
        try:
            await self._send_until_done(generating)
            if not generating.cancelled():
                if error := generating.exception():
                    return await self._fail(as_http_error(error))
                await self._finish()
            elif self._finished_choices < self._reply.num_choices:  # Codex leaves at the last event
                metrics.count("hung_up")
                self._entry.fields["finish_reason"] = "hung_up"
                return
        except TimeoutError:
            metrics.count("hung_up")
            self._entry.fields["finish_reason"] = "stopped_reading"
            return
        finally:
            self._is_generating = False
            generating.cancel()
            watching.cancel()
        metrics.count("answered")

    # The generating task

    async def _generate(self) -> None:
        handler, reply = self._handler, self._reply
        if handler.engine.is_sleeping:  # before the first event, so that a failure is status 503
            began = time.monotonic()
            await handler.engine.wake_up(warm=False)
            self._entry.load_seconds += time.monotonic() - began
        while (first := self._finished_choices) < reply.num_choices:
            wanted = min(reply.max_together(), reply.num_choices - first)
            extra = min(wanted - 1, handler.spare_choices)
            handler.spare_choices -= extra
            try:
                await self._run_together(range(first, first + 1 + extra))
            finally:
                handler.spare_choices += extra

    async def _run_together(self, choices: range) -> None:
        """The engine gets them all at once. Each one's events wait there for those before it."""
        handler, reply = self._handler, self._reply
        loop = asyncio.get_running_loop()

        def report(choice: int, done: int, total: int) -> None:
            loop.call_soon_threadsafe(self._on_progress, choice, done, total)

        requests = [
            await handler.in_thread(partial(reply.prepare_choice, n)) if n else reply.request
            for n in choices
        ]
        async with contextlib.AsyncExitStack() as stack:
            answers = []
            for choice, request in zip(choices, requests, strict=True):
                progress = partial(report, choice)
                events = handler.engine.run(request, cancel=handler.cancel, progress=progress)
                answers.append(_Answer(events))
                stack.push_async_callback(answers[-1].close)
            for choice, request, answer in zip(choices, requests, answers, strict=True):
                if choice:
                    await handler.in_thread(partial(reply.next_choice, request))
                self._start_choice()
                while (event := await answer.next_event()) is not None:
                    await self._add(event)

    async def _add(self, event: Event) -> None:
        reply = self._reply
        if reply.after_prefill:
            await self._handler.in_thread(reply.after_prefill)
            reply.after_prefill = None
        self._emit(reply.add(event))
        if isinstance(event, Finished):
            self._finish_choice(event)
        else:
            self._response.check_size(reply.size)

    def _emit(self, messages: Iterable[Json]) -> None:
        self._reply.write_events(messages, self._response.unsent)
        if self._response.unsent:
            self._wake.set()

    def _start_choice(self) -> None:
        self._is_generating = True
        self._emit(self._reply.start())
        self._response.check_size(self._reply.size)

    def _on_progress(self, choice: int, done: int, total: int) -> None:
        if self._is_generating and choice == self._finished_choices:
            self._emit(self._reply.progress(done, total))

    def _finish_choice(self, end: Finished) -> None:
        self._is_generating = False
        self._finished_choices += 1
        self._entry.add_answer(self._reply.request, end)
        self._handler.metrics.observe(self._reply.request, end)

    # The sending task

    async def _send_until_done(self, generating: asyncio.Task[None]) -> None:
        response = self._response
        while not generating.done():
            silence = time.monotonic() - response.last_written
            try:
                async with asyncio.timeout(self._handler.config.keep_alive - silence):
                    await self._wake.wait()
            except TimeoutError:
                if self._reply.streamed and self._is_generating:
                    self._emit(self._reply.keep_alive())
                else:
                    response.unsent += b"\n"  # both JSON and an event stream allow a blank line
            self._wake.clear()
            if response.unsent and not generating.done():
                await response.flush()

    async def _finish(self) -> None:
        if self._reply.streamed:
            self._response.unsent += self._reply.stream_end
        else:
            append_json(self._response.unsent, self._reply.body())
        await self._response.flush(last=True)

    async def _fail(self, error: HttpError) -> None:
        if not self._response.started:
            raise error
        self._handler.metrics.count_error(error)
        self._entry.add_error(error)
        if self._reply.streamed:
            self._emit([self._reply.error_event(error)])
        else:  # status 200 has gone out, so only an unfinished body can say that it failed
            append_json(self._response.unsent, self._reply.error_body(error))
        await self._response.flush(last=self._reply.streamed)


async def _cancel_at_disconnect(receive: Receive, task: asyncio.Task[None]) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    task.cancel()
