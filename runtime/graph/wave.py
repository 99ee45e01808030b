"""A wave is the rows that go through the layers together: a decode batch, or chunks of prompts.

A layer works through its wave in tiles, so that scratch buffers need only a tile's rows.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from .batch import Segment
from .views import View

SPARE_ROWS = 8  # how far a context can roll back at once, and its most rows in a decode step
MAX_WAVE_CHECKPOINTS = 3  # inside one segment, apart from its end


class Tile(NamedTuple):
    """Adjacent rows of a wave."""

    at: int
    size: int

    @property
    def end(self) -> int:
        return self.at + self.size

    def of(self, view: View) -> View:
        """Its rows of a buffer that is as long as the wave."""
        return view.span(self.at, self.size) if view.rows else view

    def scratch(self, view: View) -> View:
        """Its rows of a buffer that every tile reuses."""
        return view.first(self.size)

    def split(self, size: int, cuts: Iterable[int] = ()) -> Iterator[Tile]:
        """Tiles of at most `size` rows, of which none crosses a cut."""
        inside = sorted({cut for cut in cuts if self.at < cut < self.end})
        for start, end in itertools.pairwise([self.at, *inside, self.end]):
            for at in range(start, end, size):
                yield Tile(at, min(size, end - at))


Ranges = tuple[Tile, ...]  # ascending, and apart


def ranges_within(spans: Iterable[tuple[int, int]], size: int) -> Ranges:
    """The union of these (start, end) pairs, as far as it lies in the first `size` rows."""
    ranges: list[Tile] = []
    for start, end in sorted(spans):
        start = max(start, 0)
        end = min(end, size)
        if start >= end:
            continue
        if ranges and start <= ranges[-1].end:
            previous = ranges.pop()
            start = previous.at
            end = max(end, previous.end)
        ranges.append(Tile(start, end - start))
    return tuple(ranges)


def _image_ranges(token_ids: Sequence[int]) -> Ranges:
    spans = [(row, row + 1) for row, token in enumerate(token_ids) if token < 0]
    return ranges_within(spans, len(token_ids))


def _prompt_rows(segment: Segment, tails: Sequence[int | None]) -> list[Ranges]:
    """`Wave.rows` of one prompt's chunk: each layer skips the rows that nothing depends on.

    What counts is the wanted logits and the checkpoints. A checkpoint gets a row of logits, so that
    a NaN is seen before it is kept.
    """
    size = len(segment.token_ids)
    first = segment.position  # the spans below count from it, and may lie beyond the chunk
    checkpoints = [length - first for length in segment.checkpoints]
    wanted = [(end - 1, end) for end in checkpoints if segment.is_whole(first + end)]
    wanted.append((segment.logits_from - first, checkpoints[-1]))
    # From a checkpoint, a context can go back by SPARE_ROWS and run its last token again.
    exact = [(min(start, end - 1 - SPARE_ROWS), end) for start, end in wanted]
    rows = []
    for tail in tails:
        if tail is None:
            spans = [(0, size)]
        elif segment.tail_start:
            spans = [(segment.tail_start - first, size)]
        else:
            spans = [(start - tail, end) for start, end in exact]
        rows.append(ranges_within(spans, size))
    return [*rows, ranges_within(wanted, size)]


class Wave(NamedTuple):
    """Which rows each layer runs. Layer `l` takes `rows[l]`, and outputs `rows[l + 1]`.

    The last entry is the rows that get logits. In prefill, the segments of several prompts may lie
    end to end. An operation that uses a row's context or position must then stay inside one.
    """

    size: int
    rows: tuple[Ranges, ...]
    checkpoints: tuple[int, ...] = ()  # after this many rows, the window caches are copied
    images: Ranges = ()  # the image positions
    starts: tuple[int, ...] = (0,)  # each prompt's first row
    tail_starts: tuple[int, ...] = (0,)  # each prompt's `Segment.tail_start`
    guesses_routes: bool = False  # a decode batch whose layers each predict the next one's routes

    @classmethod
    def whole(cls, size: int, layers: int) -> Wave:
        """Every row through every layer, as in decoding."""
        return cls(size, ((Tile(0, size),),) * (layers + 1))

    @classmethod
    def of_prompts(cls, segments: Sequence[Segment], tails: Sequence[int | None]) -> Wave:
        """A prefill batch. Each segment runs the rows that it would run alone."""
        *starts, size = itertools.accumulate((len(s.token_ids) for s in segments), initial=0)
        spans: list[list[tuple[int, int]]] = [[] for _ in range(len(tails) + 1)]  # by layer
        checkpoints = []
        for start, segment in zip(starts, segments, strict=True):
            for layer, ranges in enumerate(_prompt_rows(segment, tails)):
                spans[layer] += [(start + rows.at, start + rows.end) for rows in ranges]
            inside = [end for end in segment.checkpoints if segment.position < end < segment.end]
            checkpoints += [start + end - segment.position for end in inside]
        return cls(
            size,
            tuple(ranges_within(each, size) for each in spans),
            tuple(checkpoints),
            _image_ranges([token for segment in segments for token in segment.token_ids]),
            tuple(starts),
            tuple(segment.tail_start for segment in segments),
        )

    @property
    def cuts(self) -> tuple[int, ...]:
        """The rows that no tile may cross: checkpoints, and where a prompt starts."""
        return (*self.checkpoints, *self.starts)

    def segment_of(self, row: int) -> int:
        """The number of the prompt that a row belongs to."""
        return bisect.bisect_right(self.starts, row) - 1

    def tail_start(self, tile: Tile) -> int:
        """The position before which the tile's late layers see nothing."""
        return self.tail_starts[self.segment_of(tile.at)]

    def is_image(self, tile: Tile) -> bool:
        return any(rows.at <= tile.at < rows.end for rows in self.images)

    def text_rows(self, layer: int) -> Iterator[Tile]:
        """A layer's input rows, without the image positions."""
        for taken in self.rows[layer]:
            for rows in taken.split(self.size, _edges(self.images)):
                if not self.is_image(rows):
                    yield rows

    def tiles(self, layer: int, size: int) -> Iterator[tuple[Tile, bool]]:
        """A layer's input as tiles, each with whether the layer must also output it."""
        given = self.rows[layer + 1]
        cuts = [*self.cuts, *_edges(given), *_edges(self.images)]
        for taken in self.rows[layer]:
            for tile in taken.split(size, cuts):
                yield tile, any(rows.at <= tile.at < rows.end for rows in given)


def _edges(ranges: Ranges) -> list[int]:
    return [edge for rows in ranges for edge in (rows.at, rows.end)]
