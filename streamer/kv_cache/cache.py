"""One context's KV cache: how many positions it holds, and how it is rewound.

Some of its rows are append-only, so a rewind just ignores the later ones. A sliding window is a
ring buffer ("ring"), whose old rows are overwritten. Rewinding past them needs a checkpoint.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from dsv41_stream.common.types import Bytes
from dsv41_stream.expert_store.memory import discard
from dsv41_stream.runtime.backends.base import Backend, BoundSegment, State
from dsv41_stream.runtime.graph.batch import MAX_DECODE_ROWS, Segment
from dsv41_stream.runtime.graph.views import View
from dsv41_stream.runtime.graph.wave import SPARE_ROWS
from dsv41_stream.runtime.models.base import Network

from .checkpoints import Checkpoint, checkpoint_bytes, make_room, rings, unwrapped, up_to

# Logits after a rewind come from running the last token again, so state goes one further back.
REACH = SPARE_ROWS + 1
RING_SLACK = MAX_DECODE_ROWS + REACH  # how far behind its newest row a ring can be resumed
COPY_BYTES = 1 << 20


def history_spans(network: Network, end: int) -> Iterator[View]:
    """The append-only rows of the first `end` positions, in pieces that are cheap to copy."""
    for cache in network.caches:
        if not cache.window:
            rows = end // cache.view.ratio
            step = max(COPY_BYTES // cache.view.stride, 1)
            yield from (cache.view.span(at, min(step, rows - at)) for at in range(0, rows, step))


def saved_bytes(network: Network, length: int, num_checkpoints: int) -> int:
    """The size of a saved cache, before it is compressed."""
    history = sum(view.rows * view.stride for view in history_spans(network, length))
    return history + (num_checkpoints + 1) * checkpoint_bytes(network)


def _blank(ring: View, rows: int) -> Bytes:
    return np.zeros((rows, ring.stride), np.uint8)


class KVCache:
    """Holds `length` positions, and can be rewound for free to any length down to `floor`.

    In the middle of a long prefill the rings are valid for no length, and only checkpoints are.
    `has_rings` describes the whole model, of which `network` may be a few layers.
    """

    def __init__(self, network: Network, backend: Backend, memory: State, has_rings: bool) -> None:
        self.network = network
        self.memory = memory
        self.length = 0
        self.floor = 0
        self.is_whole = True  # as in `Checkpoint`
        self.checkpoints: list[Checkpoint] = []
        self._backend = backend
        self._has_rings = has_rings
        # During a long prefill:
        self._prompt_floor = 0
        self._wave_start: Checkpoint | None = None  # lets a wave that was dropped run again
        self._saved_rings: dict[int, dict[View, Bytes]] = defaultdict(dict)  # by length

    def read(self, view: View) -> Bytes:
        self._backend.bind([BoundSegment(self.memory)])
        return self._backend.read(view)

    def write(self, view: View, rows: Bytes) -> None:
        self._backend.bind([BoundSegment(self.memory)])
        self._backend.write(view, rows)

    def poll(self) -> None:
        """For `serialization`. Nothing cancels a file that is read on the engine thread."""

    # Going forward

    def begin(self, segment: Segment) -> None:
        """Call before a step. `go_back` and `nearest` then stay right even if the step fails."""
        if not self._has_rings:
            return
        end = max((segment.end, *segment.checkpoints))
        is_short = end - self.length <= SPARE_ROWS and not segment.tail_start
        if segment.position == self.length and is_short:
            self.floor = max(self.floor, segment.end - RING_SLACK)  # no live row is lost
            return
        self._saved_rings.clear()
        if self._wave_start:
            self._write_rings(self._wave_start)
        else:
            if segment.position == self.length:
                self.keep_checkpoint()
                self._prompt_floor = self.floor
            self._wave_start = self.snapshot(segment.position)
        make_room(self.checkpoints, sum(length < segment.end for length in segment.checkpoints))
        self.length = 0
        self.floor = 0

    def save_ring(self, ring: View, end: int) -> None:
        """Copy a ring for a checkpoint inside the running wave, which has this cache bound."""
        rows = dict(rings(self.network, end))[ring]
        spans = unwrapped(ring, rows, end)
        self._saved_rings[end][ring] = np.concatenate([self._backend.read(s) for s in spans])

    def commit(self, segment: Segment, length: int) -> None:
        """Call after a step, to keep its positions before `length`."""
        if not self._wave_start:
            self.length = length
            return
        for end in (end for end in segment.checkpoints if end < segment.end):
            saved = self._saved_rings[end]
            is_whole = segment.is_whole(end)
            held = [
                saved[ring] if is_whole or ring in saved else _blank(ring, rows)
                for ring, rows in rings(self.network, end)
            ]
            floor = self._floor_at(segment, end)
            self.checkpoints.append(Checkpoint(end, floor, end, held, is_whole))
        self._saved_rings.clear()
        self._wave_start = None
        if length in segment.checkpoints:  # at any other length, the late layers have skipped rows
            self.length = length
            self.floor = self._floor_at(segment, length)
            self.is_whole = segment.is_whole(length)

    def _floor_at(self, segment: Segment, length: int) -> int:
        floor = max(self._prompt_floor, length - REACH)
        if segment.tail_start and segment.is_whole(length):
            return max(floor, segment.logits_from)  # earlier rows had less than a window
        return floor

    def keep_checkpoint(self) -> None:
        if not self._has_rings or not self.length:
            return
        if not self.checkpoints or self.checkpoints[-1].top != self.length:
            make_room(self.checkpoints, 1)
            self.checkpoints.append(self.snapshot(self.length))

    # Going back

    def nearest(self, length: int) -> int:
        """The most positions, up to `length`, that need not be run again."""
        spans = [(self.floor, self.length)]
        spans += [(checkpoint.floor, checkpoint.top) for checkpoint in self.checkpoints]
        return max((min(top, length) for floor, top in spans if floor <= length), default=0)

    def go_back(self, length: int) -> None:
        """Rewind to `nearest(length)`. That ends any prefill in progress."""
        target = self.nearest(length)
        self._wave_start = None
        self._saved_rings.clear()
        if not target:
            self.floor = 0
            self.is_whole = True
        elif not self.floor <= target <= self.length:
            self.restore(self._serving(target))
        self.length = target
        self.checkpoints = up_to(self.checkpoints, target)

    def trim(self, length: int) -> None:
        """Give the system back the host memory of the append-only rows after `length` positions."""
        for view in (cache.view for cache in self.network.caches if not cache.window):
            start = view.offset + length // view.ratio * view.stride
            discard(self.memory, start, view.offset + view.rows * view.stride)

    def copy_from(self, source: KVCache, length: int) -> None:
        """Copy `source.nearest(length)` positions. The source may be in mid-prefill."""
        target = source.nearest(length)
        self.go_back(0)
        if not target:
            return
        for view in history_spans(self.network, target):
            self.write(view, source.read(view))
        if source.floor <= target <= source.length:
            self.restore(source.snapshot(target))
        else:
            self.restore(source._serving(target))
        self.length = target
        self.checkpoints = up_to(source.checkpoints, target)

    def snapshot(self, end: int) -> Checkpoint:
        held = [
            np.concatenate([self.read(span) for span in unwrapped(ring, rows, end)])
            for ring, rows in rings(self.network, end)
        ]
        floor = max(self.floor, end - REACH) if self._has_rings else 0
        return Checkpoint(end, floor, end, held, self.is_whole)

    def restore(self, checkpoint: Checkpoint) -> None:
        self.length = 0  # should this fail half-way, everything is replayed
        self.floor = 0
        self._write_rings(checkpoint)
        self.length = checkpoint.top
        self.floor = checkpoint.floor
        self.is_whole = checkpoint.is_whole

    def all_checkpoints(self) -> list[Checkpoint]:
        """The checkpoints to save. The last is the live state."""
        return [*self.checkpoints, self.snapshot(self.length)] if self.length else []

    def adopt(self, checkpoints: Sequence[Checkpoint]) -> None:
        """Restore what `all_checkpoints` returned, after the append-only rows were written."""
        if checkpoints:
            self.restore(checkpoints[-1])
            self.checkpoints = list(checkpoints[:-1])

    def _serving(self, length: int) -> Checkpoint:
        return next(c for c in self.checkpoints if c.floor <= length <= c.top)

    def _write_rings(self, checkpoint: Checkpoint) -> None:
        layout = rings(self.network, checkpoint.end)
        for (ring, rows), held in zip(layout, checkpoint.rings, strict=True):
            for span in unwrapped(ring, rows, checkpoint.end):
                self.write(span, held[: span.rows])
                held = held[span.rows :]
