"""Sends responses in small slices, and bounds the memory of all that are still unsent."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Iterator, Sequence

from starlette.responses import Response
from starlette.types import Send

from dsv41_stream import RequestLimits
from dsv41_stream.common.sizes import format_size

from ..errors import HttpError, busy
from .json_writer import to_json

NOTICE_HEADER = "x-dsv41-notice"
WRITE_SECONDS = 60  # a client that reads nothing for this long has gone
SLICE_BYTES = 1 << 14  # sent or received at a time, since every layer copies what it is given
_MAX_NOTICE_BYTES = 1024
_SMALL_RESPONSE_BYTES = 1 << 16  # such a response goes on, whatever the others hold


def json_response(
    value: object, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    """A small response that is sent in one piece."""
    return Response(to_json(value), status, headers, "application/json")


def response_headers(streamed: bool) -> list[tuple[bytes, bytes]]:
    """The headers of a response that is sent as it is made."""
    content_type = b"text/event-stream; charset=utf-8" if streamed else b"application/json"
    return [
        (b"content-type", content_type),
        (b"cache-control", b"no-store"),
        (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
    ]


class ResponsePool:
    """The open responses, which share `limits.buffer_bytes` of memory."""

    def __init__(self, limits: RequestLimits) -> None:
        self._limit = limits.buffer_bytes
        self._sizes: dict[ResponseWriter, int] = {}

    @contextlib.contextmanager
    def open(
        self, send: Send, streamed: bool, notices: Sequence[str] = ()
    ) -> Iterator[ResponseWriter]:
        response = ResponseWriter(self, send, streamed, notices)
        try:
            yield response
        finally:
            self._sizes.pop(response, None)

    def resize(self, response: ResponseWriter, size: int) -> None:
        """Record what a response holds. Raises 413 if it alone is too much, or 429 if all are."""
        self._sizes[response] = size
        if size > self._limit:
            raise HttpError(
                413,
                f"The reply would hold over {format_size(self._limit)} of memory. Ask for fewer "
                "logprobs, answers or tokens, stream it, or raise --max-body.",
            )
        if size > _SMALL_RESPONSE_BYTES and sum(self._sizes.values()) > self._limit:
            raise busy()


class ResponseWriter:
    """A response with status 200. Append to `unsent`, then `flush`.

    The headers wait for the first flush, so that an early error can still have its own status.
    """

    def __init__(
        self, pool: ResponsePool, send: Send, streamed: bool, notices: Sequence[str]
    ) -> None:
        self.unsent = bytearray()
        self.started = False
        self.last_written = time.monotonic()
        self._pool = pool
        self._send = send
        self._headers = response_headers(streamed)
        if notices:
            text = "; ".join(notices).encode("unicode_escape")[:_MAX_NOTICE_BYTES].strip()
            self._headers.append((NOTICE_HEADER.encode(), text))

    def check_size(self, held_elsewhere: int = 0) -> None:
        """Raise if `unsent`, and these other bytes of the reply, take too much memory."""
        self._pool.resize(self, len(self.unsent) + held_elsewhere)

    async def flush(self, last: bool = False) -> None:
        """Send `unsent`. Raises TimeoutError if the client has stopped reading."""
        if not self.started:
            self.started = True
            headers = self._headers
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        while True:
            data = bytes(self.unsent[:SLICE_BYTES])
            del self.unsent[:SLICE_BYTES]
            more = bool(self.unsent) or not last
            async with asyncio.timeout(WRITE_SECONDS):
                await self._send({"type": "http.response.body", "body": data, "more_body": more})
            self.last_written = time.monotonic()
            if not self.unsent:
                return
