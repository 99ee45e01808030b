"""The limits on images, and the memory that the plan sets aside for them."""

from __future__ import annotations

from dataclasses import dataclass

from dsv41_stream.runtime.graph.batch import MAX_DECODE_ROWS
from dsv41_stream.runtime.models.encoder import Encoder

MIB = 1 << 20
FILES_PART = "image files"
# At their largest, these are the limits of DeepSeek's own service.
MAX_SIDE = 8192
MAX_COUNT = 600
MAX_FILE_BYTES = 32 * MIB
LEAST_TOTAL_BYTES = 4 * MIB
MOST_TOTAL_BYTES = 64 * MIB
# A share is the memory for one conversation's image files. Each context has one. These are extra.
DECODING_SHARES = 6  # for the pixels of the image that is being decoded
COPY_SHARES = 3  # for a chat's files as base64, and their copies while that is decoded
PILLOW_BYTES = 24 * MIB  # the library, and the strips that an image is converted in


@dataclass(frozen=True)
class ImageLimits:
    count: int  # in one conversation
    file_bytes: int
    total_bytes: int  # of one conversation's files
    decoded_bytes: int  # of one image, while it is decoded

    @classmethod
    def within(cls, room: int, contexts: int) -> ImageLimits:
        """Return the limits that fit `room`, the bytes of the plan's FILES_PART."""
        total = room // (contexts + DECODING_SHARES + COPY_SHARES)
        return cls(MAX_COUNT, min(total, MAX_FILE_BYTES), total, DECODING_SHARES * total)


def file_room(contexts: int) -> int:
    """The smallest size of the plan's FILES_PART. The plan multiplies it as the budget allows."""
    return (contexts + DECODING_SHARES + COPY_SHARES) * LEAST_TOTAL_BYTES


def held_rows(max_positions: int, wave: int, contexts: int) -> int:
    """How many image embeddings are kept at once.

    One prompt has a whole wave. Each has its next few rows, and the rest of the two images that
    those begin and end in.
    """
    return wave + contexts * (MAX_DECODE_ROWS + 2 * max_positions)


def image_parts(encoder: Encoder, wave: int, contexts: int) -> dict[str, int]:
    """The least that images take beside the encoder's weights and workspace."""
    rows = held_rows(encoder.max_positions, wave, contexts) * encoder.row_bytes
    return {
        FILES_PART: file_room(contexts),
        "image rows": rows + encoder.host_bytes,
        "process": PILLOW_BYTES,
    }
