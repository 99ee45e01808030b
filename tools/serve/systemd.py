"""systemd's two protocols: sockets that it opens for us, and what we tell it about our state.

See sd_listen_fds(3) and sd_notify(3). Their variables are removed, so that no child inherits them.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket

from dsv41_stream import InputError
from dsv41_stream.common.validation import Json
from dsv41_stream.server.loading import LoadingApp

FIRST_DESCRIPTOR = 3
LOADING_SECONDS = 0.5  # between reports while the model loads
STATUS_SECONDS = 10.0  # the longest between two afterwards
_MORE_TIME = "EXTEND_TIMEOUT_USEC=60000000"


def activated_sockets() -> list[socket.socket]:
    """The listening sockets of socket activation, if this process was started so."""
    pid = os.environ.pop("LISTEN_PID", "")
    count = os.environ.pop("LISTEN_FDS", "")
    if pid != str(os.getpid()) or not count.isdecimal():
        return []
    return [_listener(FIRST_DESCRIPTOR + i) for i in range(int(count))]


def _listener(descriptor: int) -> socket.socket:
    with contextlib.suppress(OSError):
        listener = socket.socket(fileno=descriptor)
        listener.set_inheritable(False)
        is_listening = listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        if is_listening and listener.type == socket.SOCK_STREAM:
            return listener
    raise InputError(
        f"Descriptor {descriptor}, from socket activation, is not a listening stream socket. "
        "Use ListenStream= and Accept=no in the socket's unit."
    )


class Notifier:
    """Reports to systemd. Without $NOTIFY_SOCKET it does nothing."""

    def __init__(self) -> None:
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address  # abstract
        microseconds = os.environ.pop("WATCHDOG_USEC", "")
        is_ours = os.environ.pop("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        watchdog = int(microseconds) / 1e6 if is_ours and microseconds.isdecimal() else 0
        self._alive = ["WATCHDOG=1"] if watchdog else []
        self._seconds = min(watchdog / 3, STATUS_SECONDS) or STATUS_SECONDS

    def send(self, *fields: str) -> None:
        if self._address:
            message = "\n".join(fields).encode(errors="replace")
            with (
                contextlib.suppress(OSError),
                socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as s,
            ):
                s.sendto(message, socket.MSG_DONTWAIT, self._address)

    async def report(self, front: LoadingApp) -> None:
        """Report the load, readiness and then the health, until it is cancelled."""
        if not self._address:
            return
        while not front.ended.is_set():
            self.send(_status(await front.health()), _MORE_TIME, *self._alive)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(front.ended.wait(), min(LOADING_SECONDS, self._seconds))
        if front.app:
            self.send("READY=1", "STATUS=Serving")
        while front.app:
            health = await front.health()
            self.send(_status(health), *(self._alive if health["status"] != "error" else []))
            await asyncio.sleep(self._seconds)


def _status(health: Json) -> str:
    if health["status"] == "loading":
        return f"STATUS=Loading: {health['progress']:.0%}"
    if health["status"] == "error":  # on one line, or a file's name could add a field
        return f"STATUS=Failing: {' '.join(health['error'].split())}"
    if health["status"] == "sleeping":
        return "STATUS=Sleeping"
    return f"STATUS=Serving. Open requests: {health['requests']}"
