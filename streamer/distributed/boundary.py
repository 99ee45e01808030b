"""The data that one stage sends the next: a batch's activations, and its new shared KV rows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dsv41_stream.common.types import Bytes
from dsv41_stream.runtime.backends.base import Backend, BoundSegment
from dsv41_stream.runtime.graph.views import View
from dsv41_stream.runtime.graph.wave import Tile, Wave
from dsv41_stream.runtime.models.base import Network

from .messages import require

PIECE_ROWS = 32  # copied to or from the backend at once


@dataclass(frozen=True)
class Boundary:
    """What is written before `layer`, and read in it or later."""

    layer: int
    buffers: tuple[str, ...]  # of the workspace, by their attribute's name in the network
    shared_caches: tuple[int, ...]  # append-only ones, as indexes into `Network.caches`
    # For a buffer of ids: the cache that they index, and how many of its rows one id covers.
    indexed: Mapping[str, tuple[int, int]]

    def row_bytes(self, network: Network) -> tuple[int, int]:
        """The bytes of activations for each row, and at most of shared KV for each position."""
        buffers = sum(getattr(network, name).stride for name in self.buffers)
        return buffers, sum(network.caches[index].view.stride for index in self.shared_caches)

    def pack(
        self, backend: Backend, network: Network, wave: Wave, segments: Sequence[BoundSegment]
    ) -> Bytes:
        """Read the data out of a stage that has run a batch."""
        pieces = list(self._pieces(network, wave, segments))
        views = [view for _, view in pieces]
        payload = np.empty(size_of(views), np.uint8)
        for (owner, view), rows in zip(pieces, split_by(payload, views), strict=True):
            if isinstance(owner, BoundSegment):
                backend.bind([BoundSegment(owner.state)])
            rows[...] = backend.read(view)
        return payload

    def unpack(
        self,
        payload: Bytes,
        backend: Backend,
        network: Network,
        wave: Wave,
        segments: Sequence[BoundSegment],
    ) -> None:
        """Write what `pack` returned into the next stage."""
        pieces = list(self._pieces(network, wave, segments))
        views = [view for _, view in pieces]
        require(len(payload) == size_of(views), "sizes")
        for (owner, view), rows in zip(pieces, split_by(payload, views), strict=True):
            if isinstance(owner, BoundSegment):
                backend.bind([BoundSegment(owner.state)])
            elif owner in self.indexed:  # a kernel would read wherever a wrong id points
                cache, block = self.indexed[owner]
                ids = rows.view(np.int32)
                is_inside = int(ids.max()) * block < network.caches[cache].view.rows
                require(ids.min() >= -1 and is_inside, f"ids of {owner}")
            backend.write(view, rows)

    def _pieces(
        self, network: Network, wave: Wave, segments: Sequence[BoundSegment]
    ) -> Iterator[tuple[str | BoundSegment, View]]:
        """The views in a payload's order, each with its buffer's name or its context."""
        for name in self.buffers:
            buffer: View = getattr(network, name)
            ranges = wave.rows[self.layer]  # few or none, for a layer that prefill mostly skips
            if name in network.packed_buffers:
                ranges = (Tile(0, min(wave.size, buffer.rows)),)
            for rows in ranges:
                yield from ((name, piece.of(buffer)) for piece in rows.split(PIECE_ROWS))
        for segment in segments:  # every position, since later tokens attend to skipped ones too
            for index in self.shared_caches:
                cache = network.caches[index].view
                first = segment.position // cache.ratio
                if count := (segment.position + segment.rows) // cache.ratio - first:
                    yield segment, cache.span(first, count)


def size_of(views: Sequence[View]) -> int:
    return sum(view.rows * view.stride for view in views)


def split_by(payload: Bytes, views: Sequence[View]) -> Iterator[Bytes]:
    """Yield each view's part of a payload, as [rows, row bytes]. They lie end to end."""
    at = 0
    for view in views:
        size = view.rows * view.stride
        yield payload[at : at + size].reshape(view.rows, view.stride)
        at += size
