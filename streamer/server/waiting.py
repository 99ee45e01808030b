"""A request that waits for the model to load. It gets keep-alives, and then its real response."""

from __future__ import annotations

import asyncio
import time

import msgspec
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Send

from .guard import route_path
from .http.response import SLICE_BYTES, response_headers
from .request_log import SCOPE_KEY

_PING = b'event: ping\ndata: {"type":"ping"}\n\n'  # Anthropic's
_COMMENT = b": loading\n\n"


class _StreamField(msgspec.Struct):
    stream: bool | None = None


class WaitingRequest:
    """After a keep-alive, status 200 has gone out, so an error can only be in the body."""

    def __init__(self, request: Request, send: Send) -> None:
        self.body = bytearray()  # its owner receives the request into this
        self._request = request
        self._send = send
        self._is_body_replayed = False
        self._is_started = False
        self._is_streamed = False
        self._has_failed = False

    async def wait(self, ready: asyncio.Event, keep_alive: float) -> bool:
        """Returns True once `ready` is set, or False if the client hangs up first."""
        began = time.monotonic()
        hung_up = asyncio.ensure_future(self._request.receive())  # only a disconnect can come
        ends = [hung_up, asyncio.ensure_future(ready.wait())]
        try:
            while True:
                await asyncio.wait(ends, timeout=keep_alive, return_when=asyncio.FIRST_COMPLETED)
                if hung_up.done() or ready.is_set():
                    return not hung_up.done()
                await self._keep_alive()
        finally:
            self._request.scope[SCOPE_KEY].load_seconds = time.monotonic() - began
            for end in ends:
                end.cancel()

    async def answer_with(self, app: ASGIApp) -> None:
        send = self._send_rest if self._is_started else self._send
        await app(self._request.scope, self._replay, send)

    async def _keep_alive(self) -> None:
        if not self._is_started:
            self._is_started = True
            self._is_streamed = _asks_for_a_stream(self.body)
            headers = response_headers(self._is_streamed)
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        data = b"\n"  # JSON allows a blank line
        if self._is_streamed:
            data = _PING if route_path(self._request.scope) == "/messages" else _COMMENT
        await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def _replay(self) -> Message:
        if self._is_body_replayed:
            return await self._request.receive()
        data = bytes(self.body[:SLICE_BYTES])
        del self.body[:SLICE_BYTES]
        self._is_body_replayed = not self.body
        return {"type": "http.request", "body": data, "more_body": bool(self.body)}

    async def _send_rest(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._has_failed = message["status"] != 200
        elif not self._has_failed:
            await self._send(message)
        elif self._is_streamed:  # an error comes in one piece
            await self._send({**message, "body": b"event: error\ndata: %b\n\n" % message["body"]})
        else:  # only an unfinished body can say that it failed
            await self._send({**message, "more_body": True})


def _asks_for_a_stream(body: bytearray) -> bool:
    try:
        return bool(msgspec.json.decode(body, type=_StreamField).stream)
    except (msgspec.DecodeError, RecursionError):  # the app will say what is wrong with it
        return False
