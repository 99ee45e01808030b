"""A context's attention state: how far it has got, and how it goes back."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from dsv41_stream.expert_store.memory import Bytes
from dsv41_stream.runtime.backends.base import Backend, BoundSegment
from dsv41_stream.runtime.network import SPARE_ROWS, Network
from dsv41_stream.runtime.views import View

MAX_CHECKPOINTS = 8
# Logits after a rewind come from running the last token again, so state goes one further back.
REACH = SPARE_ROWS + 1
COPY_BYTES = 1 << 20


@dataclass(frozen=True)
class Checkpoint:
    """The rings as they were at `end`. They serve any length from `floor` to `top`."""

    end: int
    floor: int
    top: int
    rings: list[Bytes]


def checkpoint_bytes(network: Network) -> int:
    return sum(rows * view.stride for view, rows in rings(network, 1 << 62))


def rings(network: Network, end: int) -> list[tuple[View, int]]:
    """Each ring, and how many of its rows a checkpoint at `end` holds."""
    return [(c.view, min(c.window + SPARE_ROWS, end)) for c in network.caches if c.window]


def _unwrapped(ring: View, rows: int, end: int) -> list[View]:
    """The last `rows` before `end`, oldest first."""
    first = (end - rows) % ring.rows
    before_wrap = min(rows, ring.rows - first)
    return [ring.span(first, before_wrap), ring.first(rows - before_wrap)][
        : 1 + (rows > before_wrap)
    ]


def history_spans(network: Network, end: int) -> Iterator[View]:
    """The append-only rows of the first `end` positions, in pieces that are cheap to copy."""
    for cache in network.caches:
        if not cache.window:
            rows, step = end // cache.view.ratio, max(COPY_BYTES // cache.view.stride, 1)
            yield from (cache.view.span(at, min(step, rows - at)) for at in range(0, rows, step))


class KVCache:
    """Valid for `length` positions, and at once for any shorter length down to `floor`."""

    def __init__(self, network: Network, backend: Backend) -> None:
        self.network, self._backend = network, backend
        self.memory = backend.new_state()
        self.length = self.floor = 0
        self.checkpoints: list[Checkpoint] = []
        self.has_rings = any(cache.window for cache in network.caches)

    def read(self, view: View) -> Bytes:
        self._backend.bind([BoundSegment(self.memory)])
        return self._backend.read(view)

    def write(self, view: View, rows: Bytes) -> None:
        self._backend.bind([BoundSegment(self.memory)])
        self._backend.write(view, rows)

    def snapshot(self) -> Checkpoint:
        held = [
            np.concatenate([self.read(span) for span in _unwrapped(view, rows, self.length)])
            for view, rows in rings(self.network, self.length)
        ]
        floor = max(self.floor, self.length - REACH) if self.has_rings else 0
        return Checkpoint(self.length, floor, self.length, held)

    def restore(self, checkpoint: Checkpoint) -> None:
        self.length = self.floor = 0  # should this fail half-way, everything is replayed
        for (view, rows), held in zip(
            rings(self.network, checkpoint.end), checkpoint.rings, strict=True
        ):
            for span in _unwrapped(view, rows, checkpoint.end):
                self.write(span, held[: span.rows])
                held = held[span.rows :]
        self.length, self.floor = checkpoint.top, checkpoint.floor

    def keep_checkpoint(self) -> None:
        """At the limit, drop the one whose neighbours are closest: never the first or last two."""
        kept = self.checkpoints
        if not self.has_rings or not self.length or (kept and kept[-1].top == self.length):
            return
        if len(kept) == MAX_CHECKPOINTS:
            del kept[min(range(1, len(kept) - 2), key=lambda i: kept[i + 1].top - kept[i - 1].top)]
        kept.append(self.snapshot())

    def nearest(self, length: int) -> int:
        """The most positions, up to `length`, that need not be run again."""
        spans = [(self.floor, self.length), *((c.floor, c.top) for c in self.checkpoints)]
        return max((min(top, length) for floor, top in spans if floor <= length), default=0)

    def go_back(self, length: int) -> None:
        """To `nearest(length)`."""
        target = self.nearest(length)
        usable = [replace(c, top=min(c.top, target)) for c in self.checkpoints if c.floor <= target]
        if target < self.floor or target > self.length:
            if target:
                self.restore(next(c for c in usable if c.top == target))
            else:
                self.floor = 0
        self.length = target
        self.checkpoints = [
            c for i, c in enumerate(usable) if c.top > (usable[i - 1].top if i else 0)
        ]

    def begin(self, end: int) -> None:
        """Before a step to `end`. Whatever becomes of it, `go_back(length)` is then right."""
        if not self.has_rings:
            return
        if end - self.length <= SPARE_ROWS:
            self.floor = max(self.floor, end - SPARE_ROWS - REACH)
        else:
            self.keep_checkpoint()
            self.floor = end - REACH

    def copy_from(self, other: KVCache) -> None:
        for view in history_spans(self.network, other.length):
            self.write(view, other.read(view))
        if other.length:
            self.restore(other.snapshot())
        self.checkpoints = list(other.checkpoints)
