"""Request bodies: received and parsed inside a fixed amount of memory."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from starlette.requests import Request

from dsv41_stream.chat.messages.images import ImageSet
from dsv41_stream.common.json_data import plain
from dsv41_stream.common.sizes import format_size
from dsv41_stream.common.validation import Json
from dsv41_stream.errors import InputError

from .inline_images import KEPT_BYTES, drop_images, image_data, image_spans
from .json_reader import load_json
from .options import Options
from .refusals import Refusal, busy

T = TypeVar("T")

UPLOAD_SECONDS = 60
STALL_SECONDS = 1  # an upload that is silent for this long gives way, if its room is needed
# Of base64 images, beyond a body's limit. With an encoder, all open requests share this much.
# Without one, they are dropped as they arrive.
IMAGE_BYTES = 32 << 20
_CONNECTIONS_PER_BODY = 16  # what an open connection is counted as, before any of its body is in


class Body:
    def __init__(self) -> None:
        self.raw = bytearray()
        self.received = 0  # bytes, dropped ones included
        self.cost = 0  # in bytes: what it counts for, until its request ends
        self.image_cost = 0  # and what it has beyond its limit, which must be images
        self.last_heard = time.monotonic()
        self.arriving: asyncio.Timeout | None = None


class Bodies:
    """Used from the event loop alone, apart from `read`."""

    def __init__(self, options: Options, keeps_images: bool) -> None:
        self._keeps_images = keeps_images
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
        searched = 0  # for images to drop
        try:
            async with asyncio.timeout(UPLOAD_SECONDS) as body.arriving:
                self.charge(body, limit // _CONNECTIONS_PER_BODY)
                async for chunk in request.stream():
                    body.last_heard = time.monotonic()
                    body.raw += chunk
                    body.received += len(chunk)
                    if len(body.raw) > limit and not self._keeps_images:
                        searched = drop_images(body.raw, searched)
                        if len(body.raw) > limit:
                            raise self._too_large()
                    if body.received > limit + IMAGE_BYTES:
                        raise self._too_large()
                    body.image_cost = max(len(body.raw) - limit, 0)
                    self.charge(body, max(body.cost, len(body.raw) - body.image_cost))
        except TimeoutError:
            raise Refusal(408, "The body stopped arriving. Send the request again.") from None
        finally:
            body.arriving = None
        self.charge(body, len(body.raw) - body.image_cost)

    def charge(self, body: Body, cost: int) -> None:
        """Makes room by ending uploads that have stalled. Failing that, the server is busy."""
        body.cost = cost
        while self._is_full():
            uploads = [other for other in self._bodies if other.arriving and other is not body]
            quietest = min(uploads, key=lambda other: other.last_heard, default=None)
            if quietest is None or time.monotonic() - quietest.last_heard < STALL_SECONDS:
                raise busy()
            self._end(quietest)

    def _is_full(self) -> bool:
        if sum(body.image_cost for body in self._bodies) > IMAGE_BYTES:
            return True
        return sum(body.cost for body in self._bodies) > self._options.room

    def check_values(self, body: Body, values: int, bytes_per_value: int) -> None:
        """Many small values take more memory than their text, and count for more."""
        most = self._options.max_body // bytes_per_value
        if values > most:
            message = f"The body has over {most:,} values. Send fewer, or raise --max-body."
            raise Refusal(413, message)
        self.charge(body, max(body.cost, values * bytes_per_value))

    def read(self, body: Body, images: ImageSet, convert: Callable[[Json, ImageSet], T]) -> T:
        """What `convert` makes of the body. Parsing would copy its images several times."""
        try:
            if body.received > self._options.max_body:
                body.raw = self._without_images(body.raw, images.set_aside)
            result = convert(self._parse(body), images)
            if images.set_aside:  # no image took it, so it was text
                raise self._too_large()
            return result
        finally:
            images.set_aside.clear()

    def _without_images(
        self, raw: bytearray, set_aside: dict[str, bytes | memoryview]
    ) -> bytearray:
        view = memoryview(raw)
        pieces: list[bytes | memoryview] = []
        done = 0
        for start, end in image_spans(raw):
            if end - start >= KEPT_BYTES:
                key = secrets.token_hex(16)
                set_aside[key] = image_data(raw, start, end)
                pieces += [view[done:start], key.encode()]
                done = end
        pieces.append(view[done:])
        if sum(map(len, pieces)) > self._options.max_body:
            raise self._too_large()
        return bytearray().join(pieces)

    @staticmethod
    def _parse(body: Body) -> Json:
        try:
            value = load_json(body.raw)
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
        return Refusal(
            413,
            f"The body is over {limit}, beside up to {format_size(IMAGE_BYTES)} of images in "
            "base64. Send less, or raise --max-body for more text.",
        )
