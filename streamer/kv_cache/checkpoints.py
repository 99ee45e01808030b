"""Checkpoints: copies of the sliding windows' ring buffers, so that a context can rewind far."""

from __future__ import annotations

from dataclasses import dataclass, replace

from dsv41_stream.common.types import Bytes
from dsv41_stream.runtime.graph.views import View
from dsv41_stream.runtime.graph.wave import SPARE_ROWS
from dsv41_stream.runtime.models.base import Network

MAX_CHECKPOINTS = 8


@dataclass(frozen=True)
class Checkpoint:
    """The rings as they were at `end`. They are valid for any length from `floor` to `top`."""

    end: int
    floor: int
    top: int
    rings: list[Bytes]  # each is [rows, row bytes], oldest first
    is_whole: bool = True  # False inside a `tail=bounded` prefill: late layers' rings are empty


def rings(network: Network, end: int) -> list[tuple[View, int]]:
    """Each ring, and how many of its rows a checkpoint at `end` holds."""
    return [
        (cache.view, min(cache.window + SPARE_ROWS, end))
        for cache in network.caches
        if cache.window
    ]


def checkpoint_bytes(network: Network) -> int:
    return sum(rows * view.stride for view, rows in rings(network, 1 << 62))


def unwrapped(ring: View, rows: int, end: int) -> list[View]:
    """The ring's last `rows` before the position `end`, oldest first."""
    first = (end - rows) % ring.rows
    before_wrap = min(rows, ring.rows - first)
    spans = [ring.span(first, before_wrap)]
    if rows > before_wrap:
        spans.append(ring.first(rows - before_wrap))
    return spans


def up_to(checkpoints: list[Checkpoint], length: int) -> list[Checkpoint]:
    """The checkpoints that stay valid after a rewind to `length`."""
    kept: list[Checkpoint] = []
    for checkpoint in checkpoints:
        top = min(checkpoint.top, length)
        if checkpoint.floor <= length and top > (kept[-1].top if kept else 0):
            kept.append(replace(checkpoint, top=top))
    return kept


def make_room(checkpoints: list[Checkpoint], count: int) -> None:
    """Make room for `count` more. Drops those with the closest neighbours, but not the ends."""

    def gap_without(index: int) -> int:
        return checkpoints[index + 1].top - checkpoints[index - 1].top

    while len(checkpoints) + count > MAX_CHECKPOINTS:
        del checkpoints[min(range(1, len(checkpoints) - 2), key=gap_without)]
