"""Accepts only as many connections as there are memory and file descriptors for.

The others wait in the kernel's backlog, where they cost this process nothing.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import resource
import socket
import time
from collections.abc import Callable
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from dsv41_stream import InputError
from dsv41_stream.server.http.response import SLICE_BYTES, WRITE_SECONDS

BACKLOG = 4096
MAX_HEADERS = 128  # as objects, short ones take 50 times their size
IDLE_SECONDS = 1.0  # after this long an idle connection may be closed for a new one
RESERVED_DESCRIPTORS = 24  # for the engine's state folder, hot set and telemetry
_RETRY_SECONDS = 0.02


def listen(host: str, port: int) -> socket.socket:
    """Open the listening socket. Raises InputError if the address cannot be used."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=BACKLOG)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"Cannot listen on {host}, port {port}: {getattr(error, 'strerror', error)}. "
            "Choose another --host or --port."
        ) from error
    # Connections inherit the first two. With the third, one is accepted only when it has sent data.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * WRITE_SECONDS)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, WRITE_SECONDS)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Connection(H11Protocol, asyncio.BufferedProtocol):
    """uvicorn's HTTP/1.1 connection with small buffers. asyncio would read 256 KiB at a time."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.was_answered = False
        self._last_active = time.monotonic()
        self._incoming = bytearray()

    @property
    def idle_seconds(self) -> float:
        """How long it has waited for its client to send something. 0 while it owes a reply."""
        cycle = self.cycle
        answering = cycle and not cycle.more_body and not cycle.response_complete
        if answering or self.transport.get_write_buffer_size():
            return 0
        return time.monotonic() - self._last_active

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        transport.set_write_buffer_limits(SLICE_BYTES)
        super().connection_made(transport)

    def get_buffer(self, sizehint: int) -> bytearray:
        self._incoming = bytearray(SLICE_BYTES)
        return self._incoming

    def buffer_updated(self, nbytes: int) -> None:
        data, self._incoming = bytes(self._incoming[:nbytes]), bytearray()
        self.data_received(data)
        if self.cycle and not self.cycle.response_complete:  # headers that trickle in do not count
            self._last_active = time.monotonic()

    def handle_events(self) -> None:
        super().handle_events()
        if len(self.headers or ()) > MAX_HEADERS:
            self.headers.clear()
            self.cycle.disconnected = True
            self.send_400_response(f"The request has over {MAX_HEADERS} headers. Send fewer.")

    def on_response_complete(self) -> None:
        self.was_answered = True
        self._last_active = time.monotonic()
        super().on_response_complete()


class Acceptor:
    """Keeps at most `limit` connections open."""

    def __init__(self, limit: int) -> None:
        self.connections: set[Any] = set()  # each `Connection` adds and removes itself
        self._limit = limit
        self._last_full = -math.inf  # when a client last had to wait

    async def run(self, listener: socket.socket, connect: Callable[[], Connection]) -> None:
        """Accepts until it is cancelled."""
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        descriptors = len(os.listdir("/proc/self/fd")) + RESERVED_DESCRIPTORS
        while True:
            await _client_waiting(listener)
            allowed, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
            if len(self.connections) >= max(min(self._limit, allowed - descriptors), 1):
                self._last_full = time.monotonic()
                await asyncio.sleep(0 if self._drop_an_idle_one() else _RETRY_SECONDS)
                continue
            try:
                client, _ = listener.accept()
            except OSError:  # the client has left, or the whole system is short of descriptors
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            with contextlib.suppress(OSError):
                await loop.connect_accepted_socket(connect, client)

    def closing_when_full(self, app: ASGIApp) -> ASGIApp:
        """Wrap `app`, so that a reply closes its connection while other clients wait for one."""

        async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
            async def send_closing(message: Message) -> None:
                crowded = time.monotonic() - self._last_full < IDLE_SECONDS
                if crowded and message["type"] == "http.response.start":
                    message["headers"] = [*message["headers"], (b"connection", b"close")]
                await send(message)

            await app(scope, receive, send_closing)

        return wrapped

    def _drop_an_idle_one(self) -> bool:
        """Returns whether one was closed. Those that were never answered go first."""
        idle = [each for each in self.connections if each.idle_seconds >= IDLE_SECONDS]
        if idle:
            chosen = min(idle, key=lambda each: (each.was_answered, -each.idle_seconds))
            chosen.transport.abort()
        return bool(idle)


async def _client_waiting(listener: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    readable = asyncio.Event()
    loop.add_reader(listener, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(listener)
