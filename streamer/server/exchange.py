"""One request from its first byte to its last. The engine decides when it runs."""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.requests import Request
from starlette.types import Receive, Send

from dsv41_stream.api.async_engine import AsyncEngine
from dsv41_stream.chat.events import Finished
from dsv41_stream.chat.messages import ImageSet
from dsv41_stream.common.json_data import count_values
from dsv41_stream.common.sizes import format_size
from dsv41_stream.common.validation import Json

from .access import Access
from .bodies import Bodies
from .encoding import append_json
from .options import Options
from .refusals import Refusal, as_refusal, busy
from .replies import Reply
from .request_metrics import RequestMetrics
from .wire import Wire

T = TypeVar("T")

_SMALL_REPLY = 1 << 16  # bytes: such a reply goes on, whatever the others hold
_LOGGED_NAMES = 12
_PR_SET_TIMERSLACK = 29
_PATIENCE_NANOSECONDS = 2_000_000


def _give_way() -> None:
    """Keeps this thread from interrupting the engine's Python code.

    A thread takes the GIL as soon as it is free, and demands it when a timer runs out. This lets
    the kernel run that timer late.
    """
    ctypes.CDLL(None).prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(_PATIENCE_NANOSECONDS))


class Exchanges:
    """Used from the event loop alone."""

    def __init__(self, engine: AsyncEngine, options: Options, log: Callable[[str], None]) -> None:
        self.engine = engine
        self.frontend = engine.engine._frontend
        self.options = options
        self.access = Access(options)
        self.log = log
        self.metrics = RequestMetrics(engine.engine)
        self.active = 0  # requests whose bodies are in
        self.cancel = threading.Event()  # ends every request, when draining gives up
        self._bodies = Bodies(options, keeps_images=self.frontend.image_reader is not None)
        self._held: dict[Wire, int] = {}  # bytes of each reply that its client has yet to get
        # Tokenizing and compiling would stall every stream. One at a time bounds their memory.
        self._reader = ThreadPoolExecutor(1, "request", initializer=_give_way)

    def close(self) -> None:
        self.cancel.set()
        self._reader.shutdown(cancel_futures=True)

    async def off_loop(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._reader.submit(work))

    @contextlib.asynccontextmanager
    async def admit(
        self, request: Request, bytes_per_value: int, read: Callable[[Json, ImageSet], T]
    ) -> AsyncIterator[T]:
        """Yields what `read` makes of the body. An upload has no place in the queue until then."""
        with self._bodies.hold() as body:
            await self._bodies.receive(request, body)
            if self.active >= self.options.workers + self.options.queue:
                raise busy()
            self.active += 1
            try:
                values = await self.off_loop(lambda: count_values(body.raw))
                self._bodies.check_values(body, values, bytes_per_value)
                images = self.frontend.new_image_set()
                yield await self.off_loop(lambda: self._bodies.read(body, images, read))
            finally:
                self.active -= 1

    @contextlib.contextmanager
    def holding(self, wire: Wire) -> Iterator[None]:
        try:
            yield
        finally:
            self._held.pop(wire, None)

    def charge(self, wire: Wire, more: int = 0) -> None:
        """Ends a request whose reply has outgrown the room that all replies share."""
        size = len(wire.unsent) + more
        self._held[wire] = size
        room = self.options.room
        if size > room:
            raise Refusal(
                413,
                f"The reply would hold over {format_size(room)} of memory. Ask for fewer "
                "logprobs, answers or tokens, stream it, or raise --max-body.",
            )
        if size > _SMALL_REPLY and sum(self._held.values()) > room:
            raise busy()

    async def answer(self, reply: Reply, receive: Receive, send: Send) -> None:
        """Raises only while nothing has been sent."""
        if reply.ignored:
            names = ", ".join(name[:40] for name in reply.ignored[:_LOGGED_NAMES])
            self.log(f"{reply.id}: ignored {names!a}")
        for notice in reply.notices[:_LOGGED_NAMES]:
            self.log(f"{reply.id}: {notice}")
        began = time.monotonic()
        wire = Wire(send, reply.streamed, reply.notices)
        with self.holding(wire):
            outcome = await _Exchange(self, reply, wire).run(receive)
        self.log(f"{reply.id}: {outcome}, {time.monotonic() - began:.1f} s")


class _Exchange:
    """One task turns events into bytes and another sends them, so a slow reader is noticed."""

    def __init__(self, exchanges: Exchanges, reply: Reply, wire: Wire) -> None:
        self._exchanges = exchanges
        self._reply = reply
        self._wire = wire
        self._news = asyncio.Event()  # there are bytes to send, or the answer has ended
        self._running = False  # a generation has started, and not finished
        self._finished = 0  # generations
        self._prompt_tokens = 0
        self._cached_tokens = 0
        self._generated_tokens = 0

    async def run(self, receive: Receive) -> str:
        """Returns how it ended, for the log."""
        metrics = self._exchanges.metrics
        self._start()
        work = asyncio.create_task(self._generate())
        work.add_done_callback(lambda _: self._news.set())
        watcher = asyncio.create_task(self._watch(receive, work))
        try:
            await self._relay(work)
            if not work.cancelled():
                if error := work.exception():
                    return await self._fail(as_refusal(error))
                await self._finish()
            elif self._finished < self._reply.choices:  # Codex leaves right at the last event
                metrics.count("hung_up")
                return "the client hung up"
        except TimeoutError:
            metrics.count("hung_up")
            return "the client stopped reading"
        finally:
            self._running = False
            work.cancel()
            watcher.cancel()
        metrics.count("answered")
        return (
            f"{self._prompt_tokens:,} prompt tokens ({self._cached_tokens:,} reused), "
            f"{self._generated_tokens:,} generated"
        )

    async def _watch(self, receive: Receive, work: asyncio.Task[None]) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        work.cancel()

    def _emit(self, messages: Iterable[Json]) -> None:
        self._reply.write_frames(messages, self._wire.unsent)
        if self._wire.unsent:
            self._news.set()

    def _start(self) -> None:
        self._running = True
        self._emit(self._reply.start())
        self._exchanges.charge(self._wire, self._reply.size)

    def _on_progress(self, done: int, total: int) -> None:
        if self._running:
            self._emit(self._reply.progress(done, total))

    async def _generate(self) -> None:
        exchanges = self._exchanges
        reply = self._reply
        loop = asyncio.get_running_loop()

        def progress(done: int, total: int) -> None:
            loop.call_soon_threadsafe(self._on_progress, done, total)

        for choice in range(reply.choices):
            if choice:
                await exchanges.off_loop(reply.advance)
                self._start()
            events = exchanges.engine._answer(reply.generation, exchanges.cancel, progress)
            async with contextlib.aclosing(events):
                async for event in events:
                    self._emit(reply.add(event))
                    if isinstance(event, Finished):
                        self._count(event)
                    else:
                        exchanges.charge(self._wire, reply.size)

    def _count(self, end: Finished) -> None:
        self._running = False
        self._finished += 1
        self._prompt_tokens += end.prompt_tokens
        self._cached_tokens += end.cached_tokens
        self._generated_tokens += len(end.tokens)
        self._exchanges.metrics.observe(self._reply.generation, end)

    async def _relay(self, work: asyncio.Task[None]) -> None:
        wire = self._wire
        while not work.done():
            silence = time.monotonic() - wire.last_written
            try:
                async with asyncio.timeout(self._exchanges.options.keep_alive - silence):
                    await self._news.wait()
            except TimeoutError:
                if self._reply.streamed and self._running:
                    self._emit(self._reply.pulse())
                else:
                    wire.unsent += b"\n"  # neither JSON nor a stream minds a blank line
            self._news.clear()
            if wire.unsent and not work.done():
                await wire.flush()

    async def _finish(self) -> None:
        if self._reply.streamed:
            self._wire.unsent += self._reply.last_frame
        else:
            append_json(self._wire.unsent, self._reply.whole())
        await self._wire.flush(last=True)

    async def _fail(self, refusal: Refusal) -> str:
        if not self._wire.started:
            raise refusal
        self._exchanges.metrics.count_refusal(refusal)
        if self._reply.streamed:
            self._emit([self._reply.failure(refusal)])
        else:  # status 200 has gone out, so only an unfinished body can say that it failed
            append_json(self._wire.unsent, self._reply.error(refusal))
        await self._wire.flush(last=self._reply.streamed)
        return refusal.message
