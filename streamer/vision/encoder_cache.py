"""Runs the image encoder in short time slices, and caches the embeddings for prefill."""

from __future__ import annotations

from collections.abc import Callable, Generator
from concurrent import futures
from time import perf_counter
from typing import NamedTuple

import numpy as np

from dsv41_stream.common.types import Floats
from dsv41_stream.errors import DeviceError, StreamError
from dsv41_stream.memory.image_limits import FILES_PART, ImageLimits, held_rows
from dsv41_stream.memory.plan import Plan
from dsv41_stream.runtime.backends.base import Backend
from dsv41_stream.runtime.models.encoder import EncoderNetwork

from .images import Image, ImageReader
from .placement import Placed, overlapping

SLICE_SECONDS = 0.05  # then the engine thread serves other requests


class _Encoding(NamedTuple):
    image: Image
    steps: Generator[None, None, Floats]
    is_abandoned: Callable[[], bool]  # by the request that began it


class EncoderCache:
    """An LRU cache of image embeddings. Only the engine thread uses it.

    A request calls `prepare` before each prefill step, so the images that it needs stay cached.
    After a sleep, give it the earlier cache's `reader`. The caller closes that.
    """

    def __init__(
        self, network: EncoderNetwork, backend: Backend, plan: Plan, reader: ImageReader | None
    ) -> None:
        encoder = network.encoder
        self.num_encoded = 0
        self._runner = network.runner(backend)
        limits = ImageLimits.within(plan.parts[FILES_PART], plan.contexts)
        self.reader = reader or ImageReader(encoder.sizing, self._runner.fingerprint, limits)
        self.reader.limits = limits
        self._capacity = held_rows(encoder.max_positions, plan.wave, plan.contexts)
        self._embeddings: dict[bytes, Floats] = {}  # by digest: [positions, hidden]
        self._encoding: _Encoding | None = None  # it holds the encoder's workspace

    def prepare(
        self, images: Placed, start: int, end: int, is_abandoned: Callable[[], bool]
    ) -> bool:
        """Whether the images from `start` to `end` are cached. If not, encode for one slice."""
        missing = []
        for image, _, _ in overlapping(images, start, end):
            if image.digest in self._embeddings:
                self._embeddings[image.digest] = self._embeddings.pop(image.digest)
            else:
                missing.append(image)
        if not missing:
            return True

        wanted = missing[0]
        encoding = self._encoding
        if encoding and encoding.is_abandoned():
            is_retry = encoding.image.digest == wanted.digest
            encoding = encoding._replace(is_abandoned=is_abandoned) if is_retry else None
        encoding = encoding or _Encoding(wanted, self._encode(wanted), is_abandoned)
        try:
            self._advance(encoding)  # an image that another request began is finished first
        except StreamError as error:
            if isinstance(error, DeviceError) or encoding.image.digest == wanted.digest:
                raise
        return False

    def rows(self, images: Placed, start: int, end: int) -> list[Floats]:
        """The embedding, [hidden], of each image position from `start` to `end`."""
        rows: list[Floats] = []
        for placed in overlapping(images, start, end):
            embedding = self._embeddings[placed.image.digest]
            rows.extend(
                embedding[max(start - placed.start, 0) : min(end, placed.end) - placed.start]
            )
        return rows

    def close(self) -> None:
        self._encoding = None
        self._embeddings.clear()
        del self._runner

    def _advance(self, encoding: _Encoding) -> None:
        self._encoding = None  # it stays None if a step raises
        deadline = perf_counter() + SLICE_SECONDS
        try:
            next(encoding.steps)
            while perf_counter() < deadline:
                next(encoding.steps)
        except StopIteration as finished:
            self._embeddings[encoding.image.digest] = finished.value
            self.num_encoded += 1
        else:
            self._encoding = encoding

    def _encode(self, image: Image) -> Generator[None, None, Floats]:
        decoding = self.reader.decode(image)
        try:
            while not futures.wait([decoding], SLICE_SECONDS).done:
                yield
        finally:
            decoding.cancel()
        while sum(map(len, self._embeddings.values())) + len(image) > self._capacity:
            del self._embeddings[next(iter(self._embeddings))]
        embedding = yield from self._runner.encode(decoding.result())
        if not np.isfinite(embedding.sum()):
            raise StreamError(
                "The image encoder gave values that are not finite. Its file may be damaged: "
                "download it again."
            )
        return embedding
