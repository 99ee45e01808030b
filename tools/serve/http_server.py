"""uvicorn on a thread of its own, with a bound on connections and a shutdown that drains.

The main thread stays free to load the model and to handle signals.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from types import FrameType

import uvicorn

from dsv41_stream import AsyncEngine, Engine, StreamError
from dsv41_stream.server import App
from dsv41_stream.server.errors import shutting_down
from dsv41_stream.server.loading import LoadingApp

from .connections import Acceptor, Connection
from .systemd import Notifier

_GRACE_SECONDS = 5  # after the drain, for cancelled requests to send their errors


class HttpServer(uvicorn.Server):
    """At `handle_exit` it stops listening and drains its requests. A second call cancels them.

    It also stops when the engine dies. It has no timer, so an idle server uses no processor.
    """

    def __init__(self, front: LoadingApp, drain: float) -> None:
        self._front = front
        self._drain = drain
        self._loop = asyncio.new_event_loop()
        self._acceptor = Acceptor(front.max_connections)
        self._notifier = Notifier()
        self._stop = asyncio.Event()
        self._deadline = 0.0  # on the monotonic clock: when draining gives up
        self._tasks: list[asyncio.Task[object]] = []
        config = uvicorn.Config(
            self._acceptor.with_headers(front),
            loop="asyncio",
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=75,  # longer than clients keep a connection, so that they close it
            timeout_graceful_shutdown=int(drain) + _GRACE_SECONDS,
        )
        super().__init__(config)
        self.server_state.connections = self._acceptor.connections

    # For other threads

    @contextlib.contextmanager
    def running(self, listeners: Sequence[socket.socket]) -> Iterator[Future[None]]:
        """Serve during the block. The future that it yields is done when the server has stopped."""

        def run() -> None:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self.serve(list(listeners)))

        with ThreadPoolExecutor(1, "dsv41-http") as thread:
            stopped = thread.submit(run)
            try:
                yield stopped
            except StreamError as error:
                self._call(self._front.fail, f"The model could not be loaded: {error}")
                raise
            finally:
                self._call(self._front.fail, shutting_down().message)
                self.handle_exit(0, None)

    def attach(self, app: App, engine: Engine) -> None:
        """The model has loaded: let `app` answer every connection from now on."""

        def attach() -> None:
            self._acceptor.set_limit(app.limits.connections)
            self._stop_after(asyncio.create_task(AsyncEngine(engine).wait_until_stopped()))
            self._front.finish(app)

        self._call(attach)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        drain = 0 if self.should_exit else self._drain
        self._deadline = time.monotonic() + drain
        self.should_exit = True
        self._call(self._stop.set)

    def _call(self, function: Callable[..., object], *arguments: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has already closed
            self._loop.call_soon_threadsafe(function, *arguments)

    # uvicorn's steps

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        self.config.load()
        self.lifespan = self.config.lifespan_class(self.config)
        await self.startup([])  # with a socket, uvicorn would accept without a limit
        connect = functools.partial(
            Connection, config=self.config, server_state=self.server_state, app_state={}
        )
        for listener in sockets or ():
            self._stop_after(asyncio.create_task(self._acceptor.run(listener, connect)))
        self._tasks.append(asyncio.create_task(self._notifier.report(self._front)))
        await self._stop.wait()
        self._notifier.send("STOPPING=1", "STATUS=Stopping")
        for task in self._tasks:
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task
        watcher = asyncio.create_task(self._cancel_at_deadline())
        await self.shutdown(sockets)
        watcher.cancel()

    def _stop_after(self, task: asyncio.Task[object]) -> None:
        task.add_done_callback(lambda _: self._stop.set())
        self._tasks.append(task)

    async def _cancel_at_deadline(self) -> None:
        while time.monotonic() < self._deadline:  # a second signal moves it
            await asyncio.sleep(0.05)
        if self._front.app:
            self._front.app.cancel_requests()
