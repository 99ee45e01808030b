"""The interfaces of an image encoder, which turns pixels into embeddings for the text model."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from dsv41_stream.common.types import Floats
from dsv41_stream.runtime.gguf.files import ModelFiles
from dsv41_stream.runtime.graph.device import Device
from dsv41_stream.runtime.graph.ops import Op
from dsv41_stream.runtime.graph.views import Layout

Pixels = NDArray[np.uint8]  # [height, width, 3]


class Canvas(NamedTuple):
    """What an image is resized to."""

    size: tuple[int, int]  # width and height, in pixels
    positions: int  # that it takes in the prompt


class ImageSizing(Protocol):
    def canvas(self, width: int, height: int) -> Canvas:
        """The canvas for an image of this size."""


class Encoder(Protocol):
    """A validated encoder file. Like a `Model`, it holds no memory."""

    files: ModelFiles
    sizing: ImageSizing
    token_id: int  # shown in place of each image position
    max_positions: int  # of one image
    row_bytes: int  # of one position's embedding
    host_bytes: int  # that encoding an image takes outside the workspace

    def network(self, work: Layout) -> EncoderNetwork:
        """Lay out the encoder's buffers in this workspace."""


class EncoderNetwork(Protocol):
    """An encoder with its workspace laid out."""

    @property
    def encoder(self) -> Encoder: ...

    def sample(self, rows: int) -> Iterator[list[Op]]:
        """Every operation of the forward pass, on a few rows, for checking a GPU's kernels."""

    def runner(self, device: Device) -> EncoderRunner:
        """Prepare the weights, which must be loaded. Call it once."""


class EncoderRunner(Protocol):
    """Encodes one image at a time."""

    fingerprint: bytes  # of the encoder's settings and weights

    def encode(self, canvas: Pixels) -> Generator[None, None, Floats]:
        """Returns [positions, hidden]. It can be paused or dropped wherever it yields."""
