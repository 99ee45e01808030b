"""Where a sequence's images lie among its tokens."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from .images import Image


class PlacedImage(NamedTuple):
    """It has the positions from `start` to `end`: fewer than its own, if a rewind has cut it."""

    image: Image
    start: int
    end: int


Placed = tuple[PlacedImage, ...]  # ascending


def locate(images: Iterable[Image], tokens: array[int]) -> Placed:
    """`tokens` has the ids of all these images, whole and in order."""
    positions = np.flatnonzero(np.array(tokens, np.int32) < 0)
    placed = []
    passed = 0
    for image in images:
        start = int(positions[passed])
        placed.append(PlacedImage(image, start, start + len(image)))
        passed += len(image)
    return tuple(placed)


def shifted(images: Placed, distance: int) -> Placed:
    return tuple(PlacedImage(image, at + distance, end + distance) for image, at, end in images)


def cut(images: Placed, length: int) -> Placed:
    """Those that the first `length` tokens have."""
    return tuple(each._replace(end=min(each.end, length)) for each in images if each.start < length)


def overlapping(images: Placed, start: int, end: int) -> Placed:
    return tuple(each for each in images if each.start < end and start < each.end)


def agree(images: Placed, tokens: Sequence[int]) -> bool:
    """Whether the image positions of `tokens` are exactly these images'."""
    ids = np.array(tokens, np.int32)
    if sum(end - start for _, start, end in images) != np.count_nonzero(ids < 0):
        return False
    return all(np.array_equal(ids[at:end], image.ids[: end - at]) for image, at, end in images)
