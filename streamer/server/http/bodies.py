"""Request bodies: received and parsed inside a fixed amount of memory."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from starlette.requests import Request

from dsv41_stream import InputError, RequestLimits
from dsv41_stream.common.json_data import sanitize
from dsv41_stream.common.sizes import format_size
from dsv41_stream.common.validation import Json

from ..errors import HttpError, busy
from .inline_images import KEPT_BYTES, drop_images, image_data, image_spans
from .json_reader import load_json

T = TypeVar("T")
ImageData = dict[str, bytes | memoryview]  # base64 cut out of a body, by the key left in its place

UPLOAD_SECONDS = 60
STALL_SECONDS = 1  # an upload that is silent for this long is aborted, if its memory is needed
# Of base64 images, beyond a body's limit. With an encoder, all open requests share this much.
# Without one, they are dropped as they arrive.
IMAGE_BYTES = 32 << 20
_CONNECTIONS_PER_BODY = 16  # an upload counts as at least this fraction of a full body


def stalled() -> HttpError:
    return HttpError(408, "The body stopped arriving. Send the request again.")


class Body:
    def __init__(self) -> None:
        self.raw = bytearray()
        self.received = 0  # bytes, dropped ones included
        self.cost = 0  # the bytes that it counts as, until its request ends
        self.image_cost = 0  # its bytes beyond `max_body`, which must be images
        self.last_received = time.monotonic()
        self.upload: asyncio.Timeout | None = None  # its time limit, while it is arriving


class BodyPool:
    """The open requests' bodies, which share `limits.buffer_bytes` of memory.

    Only `parse` may be called off the event loop.
    """

    def __init__(self, limits: RequestLimits, keeps_images: bool) -> None:
        self._keeps_images = keeps_images
        self._limits = limits
        self._bodies: set[Body] = set()

    @contextlib.contextmanager
    def open(self) -> Iterator[Body]:
        body = Body()
        self._bodies.add(body)
        try:
            yield body
        finally:
            self._bodies.discard(body)

    async def receive(self, request: Request, body: Body) -> None:
        """Read the request into `body.raw`. Raises 413, 408 or 429 if it is past a limit."""
        limit = self._limits.max_body
        if int(request.headers.get("content-length", 0)) > limit + IMAGE_BYTES:
            raise self._too_large()
        searched = 0  # for images to drop
        try:
            async with asyncio.timeout(UPLOAD_SECONDS) as body.upload:
                self._resize(body, limit // _CONNECTIONS_PER_BODY)
                async for chunk in request.stream():
                    body.last_received = time.monotonic()
                    body.raw += chunk
                    body.received += len(chunk)
                    if len(body.raw) > limit and not self._keeps_images:
                        searched = drop_images(body.raw, searched)
                        if len(body.raw) > limit:
                            raise self._too_large()
                    if body.received > limit + IMAGE_BYTES:
                        raise self._too_large()
                    body.image_cost = max(len(body.raw) - limit, 0)
                    self._resize(body, max(body.cost, len(body.raw) - body.image_cost))
        except TimeoutError:
            raise stalled() from None
        finally:
            body.upload = None
        self._resize(body, len(body.raw) - body.image_cost)

    def _resize(self, body: Body, cost: int) -> None:
        """Set a body's cost. If the pool is then full, abort stalled uploads, or raise 429."""
        body.cost = cost
        while self._is_full():
            uploads = [other for other in self._bodies if other.upload and other is not body]
            quietest = min(uploads, key=lambda other: other.last_received, default=None)
            if quietest is None or time.monotonic() - quietest.last_received < STALL_SECONDS:
                raise busy()
            self._abort(quietest)

    def _is_full(self) -> bool:
        if sum(body.image_cost for body in self._bodies) > IMAGE_BYTES:
            return True
        return sum(body.cost for body in self._bodies) > self._limits.buffer_bytes

    def check_values(self, body: Body, values: int, bytes_per_value: int) -> None:
        """Count a body by its JSON values too: as objects, they take more than their text."""
        most = self._limits.max_body // bytes_per_value
        if values > most:
            message = f"The body has over {most:,} values. Send fewer, or raise --max-body."
            raise HttpError(413, message)
        self._resize(body, max(body.cost, values * bytes_per_value))

    def parse(self, body: Body, convert: Callable[[Json, ImageData], T]) -> T:
        """Return `convert` of the parsed body.

        Large images are cut out first, since parsing would copy them several times.
        """
        images: ImageData = {}
        try:
            if body.received > self._limits.max_body:
                body.raw = self._without_images(body.raw, images)
            result = convert(self._load(body), images)
            if images:  # no image used this data, so it was text, and counts towards the limit
                raise self._too_large()
            return result
        finally:
            images.clear()

    def _without_images(self, raw: bytearray, images: ImageData) -> bytearray:
        view = memoryview(raw)
        pieces: list[bytes | memoryview] = []
        done = 0
        for start, end in image_spans(raw):
            if end - start >= KEPT_BYTES:
                key = secrets.token_hex(16)
                images[key] = image_data(raw, start, end)
                pieces += [view[done:start], key.encode()]
                done = end
        pieces.append(view[done:])
        if sum(map(len, pieces)) > self._limits.max_body:
            raise self._too_large()
        return bytearray().join(pieces)

    @staticmethod
    def _load(body: Body) -> Json:
        try:
            value = load_json(body.raw)
        except (ValueError, RecursionError) as error:
            raise InputError(f"The body is not valid JSON: {error}.") from error
        finally:
            body.raw = bytearray()
        if not isinstance(value, dict):
            raise InputError("The body must be a JSON object.")
        checked: Json = sanitize(value)
        return checked

    def _abort(self, upload: Body) -> None:
        if upload.upload and not upload.upload.expired():
            upload.upload.reschedule(0)
        self._bodies.discard(upload)

    def _too_large(self) -> HttpError:
        limit = format_size(self._limits.max_body)
        return HttpError(
            413,
            f"The body is over {limit}, beside up to {format_size(IMAGE_BYTES)} of images in "
            "base64. Send less, or raise --max-body for more text.",
        )
