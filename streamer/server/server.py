"""The HTTP server, and the ways it stops."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import socket
import time
from collections.abc import Callable, Generator
from types import FrameType

import uvicorn

from dsv41_stream.api.async_engine import AsyncEngine
from dsv41_stream.api.engine import Engine
from dsv41_stream.memory.requests import max_connections
from dsv41_stream.tools.common.signals import stopping_by

from .app import make_app
from .connections import Acceptor, Connection, url_of
from .exchange import Exchanges
from .options import Options

_LAST_WORDS_SECONDS = 5  # after the drain, for cancelled requests to send their errors


class Server(uvicorn.Server):
    """On a signal it stops listening and finishes what it has taken. A second one cancels that.

    It also stops when the engine dies.
    """

    def __init__(self, engine: Engine, options: Options, log: Callable[[str], None]) -> None:
        self._engine = engine
        self._options = options
        self._log = log
        self._exchanges = Exchanges(AsyncEngine(engine), options, log)
        self._acceptor = Acceptor(max_connections(options.workers, options.queue))
        self._deadline = 0.0  # on the monotonic clock: when draining gives up
        self._accepting: list[asyncio.Task[None]] = []
        config = uvicorn.Config(
            self._acceptor.taking_turns(make_app(self._exchanges)),
            loop="asyncio",
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=75,  # longer than clients keep a connection, so that they close it
            timeout_graceful_shutdown=int(options.drain) + _LAST_WORDS_SECONDS,
        )
        super().__init__(config)
        self.server_state.connections = self._acceptor.connections

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        try:
            super().run(sockets)
        finally:
            self._exchanges.close()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])  # uvicorn would accept without a limit
        options = self._options
        connect = functools.partial(
            Connection, config=self.config, server_state=self.server_state, app_state={}
        )
        for listener in sockets or ():
            self._accepting.append(asyncio.create_task(self._acceptor.run(listener, connect)))
            self._log(
                f"Serving {options.model} at {url_of(listener)}/v1: {options.workers} at a time, "
                f"with up to {options.queue} waiting."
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
        self._exchanges.cancel.set()

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        with stopping_by(self.handle_exit):
            yield

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, this does not raise the signal again: the engine has yet to close."""
        drain = 0 if self.should_exit else self._options.drain
        self._deadline = time.monotonic() + drain
        self.should_exit = True
