"""Saves and loads a KV cache that is spread over stages, in the format that one machine writes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from dsv41_stream.common.types import Bytes
from dsv41_stream.kv_cache.cache import KVCache
from dsv41_stream.kv_cache.checkpoints import MAX_CHECKPOINTS, Checkpoint, rings
from dsv41_stream.runtime.graph.views import View
from dsv41_stream.runtime.models.base import Network

from .boundary import size_of, split_by
from .messages import (
    NO_PAYLOAD,
    CacheTransfer,
    ReadCheckpoint,
    ReadRows,
    WriteCheckpoint,
    WriteRows,
    require,
)


class GatheredCache:
    """Rank 0's side: a `serialization.Cache` over all stages. `first` is the first stage's part.

    `ask(kind, *fields)` sends such a command through the stages, and returns its payload.
    """

    def __init__(self, network: Network, first: KVCache, ask: Callable[..., Bytes]) -> None:
        self.network = network
        self.length = first.length
        self._first = first
        self._ask = ask

    def poll(self) -> None:
        """Nothing to do: each call here already ends once a rank is lost."""

    def read(self, view: View) -> Bytes:
        rows = self._ask(ReadRows, *self._locate(view))
        require(len(rows) == size_of([view]), "sizes")
        return rows

    def write(self, view: View, rows: Bytes) -> None:
        self._ask(WriteRows, *self._locate(view), rows.reshape(-1))

    def all_checkpoints(self) -> list[Checkpoint]:
        gathered = []
        for index, part in enumerate(self._first.all_checkpoints()):
            views = _checkpoint_views(self.network, part.end)
            payload = self._ask(ReadCheckpoint, index, np.zeros(size_of(views), np.uint8))
            require(len(payload) == size_of(views), "sizes")
            held = list(split_by(payload, views))
            gathered.append(Checkpoint(part.end, part.floor, part.top, held, part.is_whole))
        return gathered

    def adopt(self, checkpoints: Sequence[Checkpoint]) -> None:
        for each in checkpoints:
            payload = np.concatenate([NO_PAYLOAD, *(ring.ravel() for ring in each.rings)])
            fields: Any = (each.end, each.floor, each.top, each.is_whole, each is checkpoints[-1])
            self._ask(WriteCheckpoint, *fields, payload)

    def _locate(self, view: View) -> tuple[int, int, int]:
        """Return the index of a view's cache, its first row there, and its number of rows."""
        for index, cache in enumerate(self.network.caches):
            first = (view.offset - cache.view.offset) // cache.view.stride
            if 0 <= first < cache.view.rows:
                return index, first, view.rows
        raise AssertionError(view)


def transfer(command: CacheTransfer, cache: KVCache, whole: Network) -> None:
    """A stage's side: move its part of a `GatheredCache`'s command to or from `cache`."""
    match command:
        case WriteRows():
            if view := _own_rows(command, cache, whole):
                require(len(command.payload) == size_of([view]), "sizes")
                cache.write(view, command.payload.reshape(view.rows, -1))
        case ReadRows():
            view = _own_rows(command, cache, whole)
            if view and not len(command.payload):
                command.payload = cache.read(view).reshape(-1)
        case ReadCheckpoint():
            require(cache.length and command.index <= len(cache.checkpoints), "checkpoints")
            checkpoint = cache.all_checkpoints()[command.index]
            parts = _own_parts(command.payload, cache, whole, checkpoint.end)
            for part, held in zip(parts, checkpoint.rings, strict=True):
                part[...] = held
        case WriteCheckpoint(end=end, floor=floor, top=top):
            require(floor <= top <= min(end, whole.sizes.context_length), "checkpoints")
            require(not cache.length and len(cache.checkpoints) <= MAX_CHECKPOINTS, "checkpoints")
            copies = [part.copy() for part in _own_parts(command.payload, cache, whole, end)]
            cache.checkpoints.append(Checkpoint(end, floor, top, copies, command.is_whole))
            if command.is_last:
                cache.adopt(cache.checkpoints)


def _checkpoint_views(network: Network, end: int) -> list[View]:
    return [ring.first(rows) for ring, rows in rings(network, end)]


def _own_rows(command: ReadRows, cache: KVCache, whole: Network) -> View | None:
    """Return the rows that the command names, or None if the stage has no such cache."""
    require(command.cache < len(whole.caches), "cache")
    wanted = whole.caches[command.cache]
    require(0 < command.count <= wanted.view.rows - command.first and not wanted.window, "rows")
    is_own = wanted in cache.network.caches
    return wanted.view.span(command.first, command.count) if is_own else None


def _own_parts(payload: Bytes, cache: KVCache, whole: Network, end: int) -> Iterator[Bytes]:
    """Yield the stage's parts of a payload that holds a whole checkpoint."""
    views = _checkpoint_views(whole, end)
    require(len(payload) == size_of(views), "sizes")
    parts = dict(zip(views, split_by(payload, views), strict=True))
    return (parts[view] for view in _checkpoint_views(cache.network, end))
