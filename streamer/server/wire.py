"""A reply's bytes on their way to the client."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence

from starlette.types import Send

NOTICE_HEADER = "x-dsv41-notice"
WRITE_SECONDS = 60  # a client that reads nothing for this long has gone
SLICE_BYTES = 1 << 14  # sent or received at a time: every layer copies what it is given
_LONGEST_HEADER = 1024


class Wire:
    """A response with status 200, whose headers wait for the first bytes of its body."""

    def __init__(self, send: Send, streamed: bool, notices: Sequence[str] = ()) -> None:
        self.unsent = bytearray()
        self.started = False
        self.last_written = time.monotonic()
        self._send = send
        kind = b"text/event-stream; charset=utf-8" if streamed else b"application/json"
        self._headers = [
            (b"content-type", kind),
            (b"cache-control", b"no-store"),
            (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
        ]
        if notices:
            text = "; ".join(notices).encode("unicode_escape")[:_LONGEST_HEADER].strip()
            self._headers.append((NOTICE_HEADER.encode(), text))

    async def flush(self, last: bool = False) -> None:
        """Raises `TimeoutError` if the client has stopped reading."""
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
