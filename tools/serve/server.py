"""The listening socket, and the way the server stops."""

from __future__ import annotations

import socket
import time
from collections.abc import Callable
from types import FrameType

import uvicorn

from dsv41_stream.api.async_engine import AsyncEngine
from dsv41_stream.api.engine import Engine
from dsv41_stream.errors import InputError

from .app import make_app
from .exchange import Exchanges
from .options import Options

_LAST_WORDS_SECONDS = 5  # after the drain, for cancelled requests to send their errors


def listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"Cannot listen on {host}, port {port}: {getattr(error, 'strerror', error)}. "
            "Choose another --host or --port."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    """On a signal it stops listening and finishes what it has taken. A second one cancels that."""

    def __init__(self, engine: Engine, options: Options, log: Callable[[str], None]) -> None:
        self._options = options
        self._log = log
        self._exchanges = Exchanges(AsyncEngine(engine), options, log)
        config = uvicorn.Config(
            make_app(self._exchanges),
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

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        try:
            super().run(sockets)
        finally:
            self._exchanges.close()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        options = self._options
        for listener in sockets or ():
            self._log(
                f"Serving {options.model} at {url_of(listener)}/v1: {options.workers} at a time, "
                f"with up to {options.queue} waiting."
            )

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, this does not raise the signal again: the engine has yet to close."""
        drain = 0 if self.should_exit else self._options.drain
        self._exchanges.deadline = time.monotonic() + drain
        self.should_exit = True
