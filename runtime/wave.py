"""The rows that go through the layers together, and which of them each layer has to run."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from .views import View

SPARE_ROWS = 8  # how far back a context can go at once, and its most rows in a decode step
MAX_WAVE_CHECKPOINTS = 3  # inside one wave, apart from its end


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


class Wave(NamedTuple):
    """Layer `l` takes `rows[l]` and gives `rows[l + 1]`. What the last gives become logits."""

    size: int
    rows: tuple[Ranges, ...]
    checkpoints: tuple[int, ...] = ()  # after this many rows, the rings are copied

    @classmethod
    def whole(cls, size: int, layers: int) -> Wave:
        """Every row through every layer, as in decoding."""
        return cls(size, ((Tile(0, size),),) * (layers + 1))

    @classmethod
    def of_prompt(
        cls, size: int, tails: Sequence[int | None], logits_from: int, checkpoints: Sequence[int]
    ) -> Wave:
        """The tail skip: each layer runs what the wanted logits and the checkpoints depend on.

        Numbers count from the wave's first row, and may lie beyond it. The last checkpoint is the
        prompt's end. Each has a row of logits, so that a NaN is seen before it is kept.
        """
        wanted = [(end - 1, end) for end in checkpoints]
        wanted.append((logits_from, checkpoints[-1]))
        # From a checkpoint, a context can go back by SPARE_ROWS and run its last token again.
        exact = [(min(start, end - 1 - SPARE_ROWS), end) for start, end in wanted]
        rows = []
        for tail in tails:
            spans = [(0 if tail is None else start - tail, end) for start, end in exact]
            rows.append(ranges_within(spans, size))
        rows.append(ranges_within(wanted, size))
        return cls(size, tuple(rows), tuple(end for end in checkpoints if 0 < end < size))

    def tiles(self, layer: int, size: int) -> Iterator[tuple[Tile, bool]]:
        """What a layer takes, in order, and whether it also gives that tile."""
        given = self.rows[layer + 1]
        cuts = list(self.checkpoints)
        for rows in given:
            cuts += [rows.at, rows.end]
        for taken in self.rows[layer]:
            for tile in taken.split(size, cuts):
                yield tile, any(rows.at <= tile.at < rows.end for rows in given)
