"""The bytes of a batch that cross a cut: its rows of the workspace, then its mirrored rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from dsv41_stream.common.types import Bytes
from dsv41_stream.kv_cache.cache import COPY_BYTES
from dsv41_stream.kv_cache.checkpoints import MAX_CHECKPOINTS, checkpoint_bytes
from dsv41_stream.runtime.graph.batch import MAX_DECODE_ROWS, Batch
from dsv41_stream.runtime.graph.views import View
from dsv41_stream.runtime.graph.wave import Tile, Wave
from dsv41_stream.runtime.models.base import Network

from .dataflow import Cut

PIECE_ROWS = 32  # copied to or from the backend at once
_PACKED = "features"  # the draft's: its rows are not the wave's, so all of them cross


def buffer_spans(network: Network, cut: Cut, wave: Wave) -> Iterator[tuple[str, View]]:
    """Only the rows that the next layer takes: under the tail skip, few or none."""
    for name in cut.buffers:
        buffer: View = getattr(network, name)
        ranges = wave.rows[cut.layer]
        if name == _PACKED:
            ranges = (Tile(0, min(wave.size, buffer.rows)),)
        for rows in ranges:
            for piece in rows.split(PIECE_ROWS):
                yield name, piece.of(buffer)


def mirror_spans(network: Network, cut: Cut, batch: Batch) -> Iterator[tuple[int, View]]:
    """By `kv_id`, for every position: later tokens attend to those that the tail skip drops."""
    for segment in batch.segments:
        for number in cut.mirrors:
            cache = network.caches[number].view
            first = segment.position // cache.ratio
            if count := segment.end // cache.ratio - first:
                yield segment.kv_id, cache.span(first, count)


def size_of(views: Sequence[View]) -> int:
    return sum(view.rows * view.stride for view in views)


def split_by(payload: Bytes, views: Sequence[View]) -> Iterator[Bytes]:
    """Each view's part, as [rows, row bytes]. They lie end to end."""
    at = 0
    for view in views:
        size = view.rows * view.stride
        yield payload[at : at + size].reshape(view.rows, view.stride)
        at += size


def row_bytes(network: Network, cut: Cut) -> tuple[int, int]:
    """For each row that the next layer takes, and at most for each position."""
    buffers = sum(getattr(network, name).stride for name in cut.buffers)
    return buffers, sum(network.caches[number].view.stride for number in cut.mirrors)


def max_payload(network: Network, cuts: Sequence[Cut]) -> int:
    """Of a wave, or of a piece of a saved context."""
    rows = max(network.sizes.wave, MAX_DECODE_ROWS)
    wave_bytes = rows * max((sum(row_bytes(network, cut)) for cut in cuts), default=0)
    widest_row = max(cache.view.stride for cache in network.caches)
    return max(wave_bytes, checkpoint_bytes(network), COPY_BYTES, widest_row)


def link_bytes(network: Network, payload_bytes: int, num_ranks: int) -> int:
    """What a rank may hold at once. As many waves as ranks are under way, and a few decode steps.

    One more payload is being sent, and a save gathers a context's checkpoints on rank 0. Each of
    two links has a frame coming in and one going out.
    """
    saving = (MAX_CHECKPOINTS + 2) * checkpoint_bytes(network)
    return (num_ranks + 1) * payload_bytes + saving + 4 * COPY_BYTES
