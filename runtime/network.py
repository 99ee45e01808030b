"""What every architecture gives the driver and the planner."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dsv41_stream.engram.tables import Engram, Floats, RowTable
from dsv41_stream.errors import InputError
from dsv41_stream.expert_store.arena import ExpertFiles

from .model_files import ModelFiles
from .ops import Handoff, Logits, Matmul, Op
from .views import BLOCKS, DType, Layout, Space, View
from .weights import Weights

KV_FORMATS = ("native", "q8_0", "f16", "f32")
SPARE_ROWS = 8  # how far back a context can go at once, and its most rows in a decode step
MAX_DECODE_ROWS = 16  # of all the contexts in a decode step
MAX_TILE = 256
MAX_HEAD_DIM = 1024
LOGIT_ROWS = 16

Steps = Iterator[Op | Handoff]


class Sizes(NamedTuple):
    kv: str
    context_length: int
    wave: int


class Tile(NamedTuple):
    """Adjacent rows of a wave."""

    at: int
    size: int

    def of(self, view: View) -> View:
        """Its rows of a buffer that is as long as the wave."""
        return view.span(self.at, self.size) if view.rows else view

    def scratch(self, view: View) -> View:
        """Its rows of a buffer that every tile reuses."""
        return view.first(self.size)

    def split(self, size: int) -> Iterator[Tile]:
        end = self.at + self.size
        return (Tile(at, min(size, end - at)) for at in range(self.at, end, size))


class Wave(NamedTuple):
    """`size` tokens. Layer `l` takes rows from `first[l]` on, and gives from `first[l + 1]` on."""

    size: int
    first: tuple[int, ...]
    first_logits: int

    def rows_from(self, row: int) -> Tile:
        return Tile(row, self.size - row)


@dataclass(frozen=True)
class Cache:
    """Part of a context's state. A ring keeps only `window` live rows; the others only grow."""

    view: View
    window: int | None
    for_draft: bool = False  # a wrong row in it costs only speed


@dataclass(frozen=True)
class Rope:
    """The angles of position `p - lag`."""

    frequencies: tuple[float, ...]
    lag: int = 0

    def angles(self, start: int, count: int) -> Floats:
        positions = np.arange(start - self.lag, start - self.lag + count, dtype=np.float32)
        turns = np.outer(positions, np.array(self.frequencies, np.float32)).astype(np.float64)
        return np.concatenate([np.cos(turns), np.sin(turns)], axis=1, dtype=np.float32)


def rope_frequencies(channels: int, theta: float) -> Floats:
    exponents = np.arange(0, channels, 2, dtype=np.float32) / np.float32(channels)
    return np.float32(1) / (float(theta) ** exponents.astype(np.float64)).astype(np.float32)


class Model(ABC):
    """A validated file: its geometry, and where each tensor lies."""

    architecture: str
    revision: str | None = None  # which of DeepSeek's revisions a V4.1 file holds
    notices: Sequence[str] = ()  # what the user should hear about the files
    files: ModelFiles
    weights: Weights
    experts: ExpertFiles
    vocab_size: int
    width: int
    max_context: int
    embedding: RowTable
    tied_embedding: View | None = None  # resident anyway, as the output matrix
    output: View
    logit_scale = 1.0
    engrams: Sequence[Engram] = ()

    @abstractmethod
    def network(self, sizes: Sizes) -> Network: ...

    def close(self) -> None:
        self.files.close()


class Network(ABC):
    """A model with its workspace and state laid out. It holds no memory."""

    def __init__(self, model: Model, sizes: Sizes, beside: Network | None = None) -> None:
        self.model, self.sizes = model, sizes
        self.tile = min(sizes.wave, MAX_TILE)
        self.work, self.state = Layout(Space.WORK), Layout(Space.STATE)
        if beside:
            self.work, self.state = beside.work, beside.state
        self.caches: list[Cache] = []
        self.ropes: dict[Rope, View] = {}
        wave, routes = sizes.wave, model.experts.per_token
        self.x = self.work.add(wave, model.width)
        self.router_logits = self.work.add(self.tile, model.experts.counts[0])
        self.chosen = self.work.add(wave, routes, DType.I32)
        self.route_weights = self.work.add(wave, routes)
        self.route_outputs = self.work.add(wave * routes, model.width)
        self.slot_of = self.work.add(1, model.experts.counts[0], DType.I32)
        self.logits = self.work.add(min(wave, LOGIT_ROWS), model.vocab_size)

    @abstractmethod
    def inputs(self, tile: Tile, embedded: Floats) -> Iterator[tuple[View, Floats]]:
        """What the host writes for these tokens before the first layer."""

    @abstractmethod
    def tails(self) -> list[int | None]:
        """How many positions ahead of the first wanted logits each layer needs; None for all."""

    @abstractmethod
    def forward(self, wave: Wave) -> Steps: ...

    def angles(self, rope: Rope) -> View:
        if rope not in self.ropes:
            width = 2 * len(rope.frequencies)
            self.ropes[rope] = self.work.add(self.sizes.wave, width, part="positions")
        return self.ropes[rope]

    def window_cache(self, part: str, dtype: DType, width: int, window: int) -> View:
        """Room for a whole tile beyond the window, since a tile is stored before it attends."""
        return self._cache(
            part, dtype, width, window + SPARE_ROWS + max(self.tile, SPARE_ROWS), window
        )

    def full_cache(self, part: str, dtype: DType, width: int, ratio: int = 1) -> View:
        return self._cache(
            part, dtype, width, max(self.sizes.context_length // ratio, 1), None, ratio
        )

    def _cache(
        self, part: str, dtype: DType, width: int, rows: int, window: int | None, ratio: int = 1
    ) -> View:
        self.check_packs(dtype, width)
        view = self.state.add(rows, width, dtype, part)._replace(ratio=ratio)
        self.caches.append(Cache(view, window))
        return view

    def check_packs(self, dtype: DType, width: int) -> None:
        if width % BLOCKS[dtype][0]:
            raise InputError(
                f"The {self.sizes.kv} cache packs runs of 32 values, and this model's heads have "
                f"{width}. Use the f16 or f32 cache."
            )

    def routes_of(self, tile: Tile) -> View:
        routes = self.model.experts.per_token
        return self.route_outputs.span(tile.at * routes, tile.size * routes)

    def project(self, rows: Tile) -> Steps:
        """Logits of the normed rows in `x`."""
        for tile in rows.split(LOGIT_ROWS):
            yield Matmul(tile.scratch(self.logits), tile.of(self.x), self.model.output)
            yield Logits(tile.scratch(self.logits))
