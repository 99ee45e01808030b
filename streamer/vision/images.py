"""`Image`, and the reader that checks image files against the memory limits."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from dsv41_stream.common.sizes import format_size
from dsv41_stream.errors import InputError
from dsv41_stream.memory.image_limits import MAX_COUNT, MOST_TOTAL_BYTES, ImageLimits
from dsv41_stream.runtime.models.encoder import Canvas, ImageSizing, Pixels

LOW_DETAIL_SIDE = 512
_REMEMBERED = 4 * MAX_COUNT  # images that are known to decode


@dataclass(frozen=True, eq=False)
class Image:
    """An image to put among the tokens given to `feed`. `len` is its number of positions."""

    data: bytes = field(repr=False)
    low_detail: bool
    canvas: tuple[int, int]  # width and height, in pixels
    positions: int
    encoder: bytes = field(repr=False)  # the fingerprint of the encoder that it is sized for
    digest: bytes = field(repr=False)  # SHA-256 of the encoder, the canvas and the file

    def __len__(self) -> int:
        return self.positions

    @property
    def ids(self) -> NDArray[np.int32]:
        """The token ids of its positions: negative, and each with 31 bits of the digest.

        So prefix caching, which compares and hashes ids, tells two images apart.
        """
        bits = hashlib.shake_128(self.digest).digest(4 * self.positions)
        ids: NDArray[np.int32] = (np.frombuffer(bits, "<u4") | 1 << 31).astype(np.int32)
        return ids


def no_encoder() -> InputError:
    return InputError(
        "The model was opened without an image encoder. Name one with --vision FILE (`vision=`), "
        "or leave the image out."
    )


class ImageReader:
    """Checks and decodes image files, one at a time on its own thread. It is thread-safe."""

    def __init__(self, sizing: ImageSizing, fingerprint: bytes, limits: ImageLimits) -> None:
        from . import decoding  # Pillow, which an engine without an encoder has no room for

        self.limits = limits
        self._decoding = decoding
        self._sizing = sizing
        self._fingerprint = fingerprint
        self._decoder = ThreadPoolExecutor(1, "dsv41-images")
        self._checked: dict[
            bytes, None
        ] = {}  # digests, oldest first; only the decoder's thread adds

    def read(self, data: bytes, low_detail: bool = False) -> Image:
        """Make an `Image` from the file's header alone. Raises InputError past a limit."""
        limits = self.limits
        if len(data) > limits.file_bytes:
            raise InputError(
                f"An image file is larger than the limit of {format_size(limits.file_bytes)}. "
                f"Make it smaller{self._or_raise_the_budget}."
            )
        header = self._decoding.read_header(data)
        width, height = header.size
        canvas, positions = self._layout(width, height, low_detail)
        resized_width, _ = self._decoding.fitted(header.size, canvas)
        needed = header.decoded_bytes + 4 * min(resized_width, width) * height
        if needed > limits.decoded_bytes:
            raise InputError(
                f"An image of {width:,} x {height:,} pixels takes {format_size(needed)} to decode, "
                f"and the limit is {format_size(limits.decoded_bytes)}. "
                f"Make it smaller{self._or_raise_the_budget}."
            )
        digest = hashlib.sha256(self._fingerprint + repr(canvas).encode())
        digest.update(data)
        return Image(data, low_detail, canvas, positions, self._fingerprint, digest.digest())

    def _layout(self, width: int, height: int, low_detail: bool) -> Canvas:
        if low_detail and max(width, height) > LOW_DETAIL_SIDE:
            width, height = self._decoding.fitted((width, height), (LOW_DETAIL_SIDE,) * 2)
        return self._sizing.canvas(width, height)

    @property
    def _or_raise_the_budget(self) -> str:
        return ", or raise --mem-budget" if self.limits.total_bytes < MOST_TOTAL_BYTES else ""

    def check_amount(self, images: Sequence[Image]) -> None:
        """Raise InputError if these are too many or too large for one conversation."""
        if any(image.encoder != self._fingerprint for image in images):
            raise InputError("An image was made for another encoder. Call `encode_image` again.")
        file_sizes = [len(image.data) for image in images]
        limits = self.limits
        if len(file_sizes) > limits.count:
            raise InputError(
                f"The conversation has {len(file_sizes):,} images, and the limit is "
                f"{limits.count}. Leave out the earlier ones."
            )
        if sum(file_sizes) > limits.total_bytes:
            raise InputError(
                f"The conversation's images have {format_size(sum(file_sizes))}, and the limit is "
                f"{format_size(limits.total_bytes)}. Leave some out{self._or_raise_the_budget}."
            )

    def check(self, images: Sequence[Image]) -> None:
        """`check_amount`, then decode each new image, so that a damaged one is refused early."""
        self.check_amount(images)
        for image in images:
            if image.digest not in self._checked:
                try:
                    self._decoder.submit(self._check_decodes, image).result()
                except (RuntimeError, CancelledError) as error:
                    raise InputError("The engine is closed. Open another.") from error

    def _check_decodes(self, image: Image) -> None:
        self._decoding.check_decodes(image.data)
        self._checked[image.digest] = None
        if len(self._checked) > _REMEMBERED:
            del self._checked[next(iter(self._checked))]

    def decode(self, image: Image) -> Future[Pixels]:
        return self._decoder.submit(self._decoding.decode, image.data, image.canvas)

    def close(self) -> None:
        self._decoder.shutdown(cancel_futures=True)
