"""uvicorn, with a bound on connections, and a shutdown that lets the engine save its state."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import socket
import time
from collections.abc import Generator
from types import FrameType

import uvicorn

from dsv41_stream import Engine
from dsv41_stream.server import App
from dsv41_stream.tools.common.signals import stopping_by

from .connections import Acceptor, Connection, url_of

_log = logging.getLogger("dsv41_stream.server")
_GRACE_SECONDS = 5  # after the drain, for cancelled requests to send their errors


class HttpServer(uvicorn.Server):
    """At a signal it stops listening and drains its requests. A second signal cancels them.

    It also stops when the engine dies.
    """

    def __init__(self, app: App, engine: Engine, drain: float) -> None:
        self._app = app
        self._engine = engine
        self._drain = drain
        self._acceptor = Acceptor(app.limits.connections)
        self._deadline = 0.0  # on the monotonic clock: when draining gives up
        self._accepting: list[asyncio.Task[None]] = []
        config = uvicorn.Config(
            self._acceptor.closing_when_full(app),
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

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])  # uvicorn would accept without a limit
        connect = functools.partial(
            Connection, config=self.config, server_state=self.server_state, app_state={}
        )
        for listener in sockets or ():
            self._accepting.append(asyncio.create_task(self._acceptor.run(listener, connect)))
            contexts, queue = self._engine.plan.contexts, self._app.limits.queue
            _log.info(
                f"Serving {self._engine.name} at {url_of(listener)}/v1: "
                f"{contexts} at a time, with up to {queue} waiting."
            )

    async def on_tick(self, counter: int) -> bool:
        stopped = self._engine.failure or any(task.done() for task in self._accepting)
        return await super().on_tick(counter) or bool(stopped)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for task in self._accepting:
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task
        watcher = asyncio.create_task(self._cancel_at_deadline())
        await super().shutdown(sockets)
        watcher.cancel()

    async def _cancel_at_deadline(self) -> None:
        while time.monotonic() < self._deadline:  # a second signal moves it
            await asyncio.sleep(0.05)
        self._app.cancel_requests()

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        with stopping_by(self.handle_exit):
            yield

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, this does not raise the signal again: the engine has yet to close."""
        drain = 0 if self.should_exit else self._drain
        self._deadline = time.monotonic() + drain
        self.should_exit = True
