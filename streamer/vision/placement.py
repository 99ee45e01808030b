"""Where a sequence's images lie among its tokens."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dsv41_stream.config import checked_tokens

from .images import Image


class PlacedImage(NamedTuple):
    """An image at the positions `start` to `end`. A rewind may have cut off its last ones."""

    image: Image
    start: int
    end: int


Placed = tuple[PlacedImage, ...]  # ascending


def expand(items: Iterable[Any], vocab_size: int) -> tuple[array[int], Placed]:
    """Turn `feed`'s mix of token ids and images into ids alone, and the images' positions."""
    if isinstance(items, Image):
        items = [items]
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        return checked_tokens(items, vocab_size), ()  # which refuses it
    tokens = array("i")
    placed = []
    for is_image, run in itertools.groupby(items, lambda item: isinstance(item, Image)):
        if not is_image:
            tokens += checked_tokens(run, vocab_size)
            continue
        for image in run:
            placed.append(PlacedImage(image, len(tokens), len(tokens) + len(image)))
            tokens.frombytes(image.ids.tobytes())
    return tokens, tuple(placed)


def locate(images: Iterable[Image], tokens: array[int]) -> Placed:
    """The positions of `images` in `tokens`, which has all their ids in order."""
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
    """The images, or parts of images, within the first `length` tokens."""
    return tuple(each._replace(end=min(each.end, length)) for each in images if each.start < length)


def overlapping(images: Placed, start: int, end: int) -> Placed:
    return tuple(each for each in images if each.start < end and start < each.end)


def match_tokens(images: Placed, tokens: Sequence[int]) -> bool:
    """Whether the image positions of `tokens` are exactly these images'."""
    ids = np.array(tokens, np.int32)
    if sum(end - start for _, start, end in images) != np.count_nonzero(ids < 0):
        return False
    return all(np.array_equal(ids[at:end], image.ids[: end - at]) for image, at, end in images)
