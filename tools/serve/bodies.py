"""Request bodies: received and parsed inside a fixed amount of memory."""

from __future__ import annotations

import asyncio
import contextlib
import json
import re
import time
from collections.abc import Iterator

from starlette.requests import Request

from dsv41_stream.chat.messages.checks import Json, count_values, plain
from dsv41_stream.errors import InputError
from dsv41_stream.memory.sizes import format_size

from .options import Options
from .refusals import Refusal, busy

UPLOAD_SECONDS = 60
STALL_SECONDS = 1  # an upload that is silent for this long gives way, if its room is needed
IMAGE_BYTES = 32 << 20  # of a body, beyond its limit: they are dropped as they arrive
_CONNECTIONS_PER_BODY = 16  # what an open connection is counted as, before any of its body is in
# An image's data, as each API carries it. A quote that is not escaped cannot be inside a text.
_IMAGE = re.compile(
    rb'("(?:url|image_url|data)"\s*:\s*"(?:data:image/[\w.+-]+;base64,|iVBORw0KGgo|/9j/|R0lGOD'
    rb"|UklGR))[A-Za-z0-9+/=]*"
)


class Body:
    def __init__(self) -> None:
        self.raw = bytearray()
        self.cost = 0  # in bytes: what it counts for, until its request ends
        self.last_heard = time.monotonic()
        self.arriving: asyncio.Timeout | None = None


class Bodies:
    """Used from the event loop alone, apart from `parse`."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._bodies: set[Body] = set()

    @contextlib.contextmanager
    def hold(self) -> Iterator[Body]:
        body = Body()
        self._bodies.add(body)
        try:
            yield body
        finally:
            self._bodies.discard(body)

    async def receive(self, request: Request, body: Body) -> None:
        limit = self._options.max_body
        if int(request.headers.get("content-length", 0)) > limit + IMAGE_BYTES:
            raise self._too_large()
        received = 0
        try:
            async with asyncio.timeout(UPLOAD_SECONDS) as body.arriving:
                self.charge(body, limit // _CONNECTIONS_PER_BODY)
                async for chunk in request.stream():
                    body.last_heard = time.monotonic()
                    body.raw += chunk
                    received += len(chunk)
                    if len(body.raw) > limit:  # the model would see only a note in their place
                        body.raw = bytearray(_IMAGE.sub(rb"\1", body.raw))
                    if len(body.raw) > limit or received > limit + IMAGE_BYTES:
                        raise self._too_large()
                    self.charge(body, max(body.cost, len(body.raw)))
        except TimeoutError:
            raise Refusal(408, "The body stopped arriving. Send the request again.") from None
        finally:
            body.arriving = None
        self.charge(body, len(body.raw))

    def charge(self, body: Body, cost: int) -> None:
        """Makes room by ending uploads that have stalled. Failing that, the server is busy."""
        body.cost = cost
        while sum(other.cost for other in self._bodies) > self._options.room:
            uploads = [other for other in self._bodies if other.arriving and other is not body]
            quietest = min(uploads, key=lambda other: other.last_heard, default=None)
            if quietest is None or time.monotonic() - quietest.last_heard < STALL_SECONDS:
                raise busy()
            self._end(quietest)

    def check_values(self, body: Body, bytes_per_value: int) -> None:
        """Many small values take more memory than their text, and count for more."""
        most = self._options.max_body // bytes_per_value
        values = count_values(body.raw)
        if values > most:
            message = f"The body has over {most:,} values. Send fewer, or raise --max-body."
            raise Refusal(413, message)
        self.charge(body, max(body.cost, values * bytes_per_value))

    @staticmethod
    def parse(body: Body) -> Json:
        try:
            value = json.loads(body.raw)
        except (ValueError, RecursionError) as error:
            raise InputError(f"The body is not valid JSON: {error}.") from error
        finally:
            body.raw = bytearray()
        if not isinstance(value, dict):
            raise InputError("The body must be a JSON object.")
        checked: Json = plain(value)
        return checked

    def _end(self, upload: Body) -> None:
        if upload.arriving and not upload.arriving.expired():
            upload.arriving.reschedule(0)
        self._bodies.discard(upload)

    def _too_large(self) -> Refusal:
        limit = format_size(self._options.max_body)
        return Refusal(413, f"The body is over {limit}. Send less text, or raise --max-body.")
