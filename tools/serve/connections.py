"""Accepts only as many connections as there are memory and file descriptors for.

The others wait in the kernel's backlog, where they cost this process nothing.
"""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import math
import os
import resource
import socket
import time
from collections.abc import Callable
from email.utils import formatdate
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
    return listener


def is_local(listener: socket.socket) -> bool:
    """Whether only programs of this machine can connect to it."""
    if listener.family == socket.AF_UNIX:
        return True
    is_ip = listener.family in (socket.AF_INET, socket.AF_INET6)
    return is_ip and ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def address_of(listener: socket.socket) -> str:
    """The address in words. It is not a URL, since scripts take a URL to mean "ready"."""
    address = listener.getsockname()
    return f"{address[0]}, port {address[1]}" if isinstance(address, tuple) else ascii(address)


def url_of(listener: socket.socket) -> str:
    if listener.family == socket.AF_UNIX:
        return "http://localhost"  # as curl --unix-socket takes it
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _tune(listener: socket.socket) -> None:
    listener.setblocking(False)
    if listener.family in (socket.AF_INET, socket.AF_INET6):
        # Connections inherit the first two. With the third, one is accepted once it has sent data.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * WRITE_SECONDS)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, WRITE_SECONDS)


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
        self._last_full = -math.inf  # when a client last had to wait
        self.set_limit(limit)

    def set_limit(self, limit: int) -> None:
        """Call it again once the engine has opened its files."""
        self._limit = limit
        in_use = len(os.listdir("/proc/self/fd")) - len(self.connections)
        self._other_descriptors = in_use + RESERVED_DESCRIPTORS

    async def run(self, listener: socket.socket, connect: Callable[[], Connection]) -> None:
        """Accepts until it is cancelled."""
        loop = asyncio.get_running_loop()
        _tune(listener)
        while True:
            await _client_waiting(listener)
            allowed, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
            if len(self.connections) >= max(min(self._limit, allowed - self._other_descriptors), 1):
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

    def with_headers(self, app: ASGIApp) -> ASGIApp:
        """Wrap `app`, so that a reply has a date, and closes its connection if others wait."""

        async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
            async def send_more(message: Message) -> None:
                if message["type"] == "http.response.start":
                    date = (b"date", formatdate(usegmt=True).encode())  # uvicorn's needs a timer
                    message["headers"] = [*message["headers"], date]
                    if time.monotonic() - self._last_full < IDLE_SECONDS:
                        message["headers"].append((b"connection", b"close"))
                await send(message)

            await app(scope, receive, send_more)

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
