"""One request from its first byte to its last, and the queue that it waits in."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from starlette.requests import Request
from starlette.types import Receive, Send

from dsv41_stream import Engine
from dsv41_stream.chat.events import Event, Finished
from dsv41_stream.chat.prompts import PromptTooLong
from dsv41_stream.errors import Cancelled, InputError, StreamError
from dsv41_stream.memory.sizes import format_size

from .replies import Refusal, Reply, parse_body, to_json

UPLOAD_SECONDS = 60
BODIES_HELD = 8  # all requests together may hold this many bodies of the largest size


@dataclass(frozen=True)
class Options:
    model: str
    workers: int
    queue: int
    max_body: int
    keep_alive: float
    drain: float
    api_key: str | None = None
    think: str | None = None
    reuse: bool = True


def as_refusal(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case PromptTooLong():
            return Refusal(400, str(error), "context_length_exceeded")
        case InputError():
            return Refusal(400, str(error))
        case Cancelled():
            return Refusal(503, "The server is shutting down. Send the request again later.")
        case StreamError():
            return Refusal(500, str(error))
    return Refusal(500, f"The server met an internal error: {error!r}")


class Exchanges:
    """Used from the event loop alone. The engine runs in worker threads, one for each context."""

    def __init__(self, engine: Engine, options: Options, log: Callable[[str], None]) -> None:
        self._engine, self._options, self._log = engine, options, log
        self._workers = ThreadPoolExecutor(options.workers, "answer")
        self._reader = ThreadPoolExecutor(1, "request")  # one at a time bounds their memory
        self.active = self._held_bytes = 0
        self.deadline = math.inf  # on the monotonic clock: when draining gives up

    def close(self) -> None:
        self.deadline = 0
        self._reader.shutdown(cancel_futures=True)
        self._workers.shutdown(cancel_futures=True)

    @contextlib.contextmanager
    def admit(self, request: Request) -> Iterator[int]:
        """Yields the most bytes that the body may have."""
        options = self._options
        size = int(request.headers.get("content-length", options.max_body))
        if size > options.max_body:
            raise self._too_large()
        if (
            self.active >= options.workers + options.queue
            or self._held_bytes + size > BODIES_HELD * options.max_body
        ):
            message = "The server's queue is full. Send the request again shortly."
            raise Refusal(429, message, "rate_limit_exceeded")
        self.active += 1
        self._held_bytes += size
        try:
            yield size
        finally:
            self.active -= 1
            self._held_bytes -= size

    async def read(self, request: Request, size: int, kind: type[Reply]) -> Reply:
        raw, options = bytearray(), self._options
        try:
            async with asyncio.timeout(UPLOAD_SECONDS):
                async for chunk in request.stream():
                    raw += chunk
                    if len(raw) > size:
                        raise self._too_large()
        except TimeoutError:
            raise Refusal(408, f"The body took over {UPLOAD_SECONDS} s to arrive.") from None

        def prepare() -> Reply:
            body = parse_body(raw, options.max_body // kind.bytes_per_value)
            return kind(body, self._engine._frontend, options.model, options.think, options.reuse)

        return await asyncio.wrap_future(self._reader.submit(prepare))

    async def answer(self, reply: Reply, receive: Receive, send: Send) -> None:
        """Raises only while nothing has been sent."""
        loop, gone = asyncio.get_running_loop(), False
        events: asyncio.Queue[Event | Exception | None] = asyncio.Queue()

        def work() -> None:
            def cancelled() -> bool:
                return gone or time.monotonic() > self.deadline

            try:
                answer = self._engine._answer(reply.generation, cancelled)
                with contextlib.closing(answer):
                    for event in answer:
                        loop.call_soon_threadsafe(events.put_nowait, event)
            except Exception as error:
                loop.call_soon_threadsafe(events.put_nowait, as_refusal(error))

        async def watch() -> None:
            nonlocal gone
            while (await receive())["type"] != "http.disconnect":
                pass
            gone = True
            events.put_nowait(None)

        job, watcher = self._workers.submit(work), asyncio.create_task(watch())
        started = time.monotonic()
        try:
            outcome = await self._relay(reply, events, _Wire(send, reply.streamed))
            self._log(f"{reply.id}: {outcome}, {time.monotonic() - started:.1f} s")
        finally:
            gone = True
            job.cancel()
            watcher.cancel()

    async def _relay(
        self, reply: Reply, events: asyncio.Queue[Event | Exception | None], wire: _Wire
    ) -> str:
        if reply.streamed:
            await wire.write(b"".join(map(reply.frame, reply.start())))
        while True:
            try:
                async with asyncio.timeout(
                    wire.written + self._options.keep_alive - time.monotonic()
                ):
                    event = await events.get()
            except TimeoutError:  # JSON may start with blank lines
                await wire.write(reply.keep_alive if reply.streamed else b"\n")
                continue
            if event is None:
                return "the client hung up"
            if isinstance(event, Exception):
                refusal = as_refusal(event)
                if not wire.started:
                    raise refusal
                if reply.streamed:
                    await wire.write(reply.frame(reply.failure(refusal)), last=True)
                else:  # status 200 has gone out, so only an unfinished body can say that it failed
                    await wire.write(to_json(reply.error(refusal)))
                return refusal.message
            frames = b"".join(map(reply.frame, reply.add(event)))
            if isinstance(event, Finished):
                body = frames + reply.last_frame if reply.streamed else to_json(reply.whole())
                await wire.write(body, last=True)
                return (
                    f"{event.prompt_tokens:,} prompt tokens ({event.cached_tokens:,} reused), "
                    f"{len(event.tokens):,} generated"
                )
            if reply.streamed:
                await wire.write(frames)

    def _too_large(self) -> Refusal:
        return Refusal(
            413,
            f"The body is over {format_size(self._options.max_body)}. Send less text and no "
            "images, or raise --max-body.",
        )


class _Wire:
    """A response with status 200, whose headers wait for the first bytes of its body."""

    def __init__(self, send: Send, streamed: bool) -> None:
        self._send, self.started, self.written = send, False, time.monotonic()
        kind = b"text/event-stream; charset=utf-8" if streamed else b"application/json"
        self._headers = [
            (b"content-type", kind),
            (b"cache-control", b"no-store"),
            (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
        ]

    async def write(self, data: bytes, last: bool = False) -> None:
        if not self.started:
            self.started = True
            await self._send(
                {"type": "http.response.start", "status": 200, "headers": self._headers}
            )
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})
        self.written = time.monotonic()
