"""A context's cache, gathered from all stages. So its file is the one that one machine writes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from dsv41_stream.common.types import Bytes
from dsv41_stream.kv_cache.cache import KVCache
from dsv41_stream.kv_cache.checkpoints import MAX_CHECKPOINTS, Checkpoint, rings
from dsv41_stream.runtime.graph.views import View
from dsv41_stream.runtime.models.base import Network

from .crossing import size_of, split_by
from .messages import NO_PAYLOAD, BadMessage, Message, require

Ask = Callable[[Message], Message]  # sends it through every stage, and gives what comes back


def _held_rings(network: Network, end: int) -> list[View]:
    return [ring.first(rows) for ring, rows in rings(network, end)]


class GatheredCache:
    """What `serialization` needs of a cache. `first` is the first stage's part of it."""

    def __init__(self, network: Network, kv_id: int, first: KVCache, ask: Ask) -> None:
        self.network = network
        self.length = first.length
        self._kv_id = kv_id
        self._first = first
        self._ask = ask

    def _about_rows(self, op: str, view: View, payload: Bytes) -> Message:
        for number, cache in enumerate(self.network.caches):
            at = (view.offset - cache.view.offset) // cache.view.stride
            if 0 <= at < cache.view.rows:
                fields = {"cache": number, "at": at, "rows": view.rows}
                return self._ask(Message.of(op, self._kv_id, payload=payload, **fields))
        raise AssertionError(view)

    def poll(self) -> None:
        """Nothing to do: each call here already ends once a rank is lost."""

    def read(self, view: View) -> Bytes:
        rows = self._about_rows("read_rows", view, NO_PAYLOAD).payload
        require(len(rows) == size_of([view]), "sizes")
        return rows

    def write(self, view: View, rows: Bytes) -> None:
        self._about_rows("write_rows", view, rows.reshape(-1))

    def all_checkpoints(self) -> list[Checkpoint]:
        gathered = []
        for index, part in enumerate(self._first.all_checkpoints()):
            views = _held_rings(self.network, part.end)
            blank = np.zeros(size_of(views), np.uint8)
            asked = Message.of("read_rings", self._kv_id, payload=blank, index=index)
            payload = self._ask(asked).payload
            require(len(payload) == len(blank), "sizes")
            held = list(split_by(payload, views))
            gathered.append(Checkpoint(part.end, part.floor, part.top, held, part.is_whole))
        return gathered

    def adopt(self, checkpoints: Sequence[Checkpoint]) -> None:
        for checkpoint in checkpoints:
            message = Message.of(
                "write_rings",
                self._kv_id,
                payload=np.concatenate([NO_PAYLOAD, *(ring.ravel() for ring in checkpoint.rings)]),
                end=checkpoint.end,
                floor=checkpoint.floor,
                top=checkpoint.top,
                is_whole=checkpoint.is_whole,
                is_live=checkpoint is checkpoints[-1],
            )
            self._ask(message)


def serve(message: Message, cache: KVCache, whole: Network) -> None:
    """One stage's part in a `GatheredCache`'s message."""
    if message.op == "read_rows":
        view = _rows_of(message, cache, whole)
        if view and not len(message.payload):
            message.payload = cache.read(view).reshape(-1)
    elif message.op == "write_rows":
        if view := _rows_of(message, cache, whole):
            require(len(message.payload) == size_of([view]), "sizes")
            cache.write(view, message.payload.reshape(view.rows, -1))
    elif message.op == "read_rings":
        require(cache.length, "checkpoints")
        index = message.number("index", len(cache.checkpoints))
        checkpoint = cache.all_checkpoints()[index]
        rooms = _own_rings(message, cache, whole, checkpoint.end)
        for room, held in zip(rooms, checkpoint.rings, strict=True):
            room[...] = held
    elif message.op == "write_rings":
        _take_checkpoint(message, cache, whole)
    else:
        raise BadMessage("op")


def _rows_of(message: Message, cache: KVCache, whole: Network) -> View | None:
    """None if the stage has no such cache."""
    wanted = whole.caches[message.number("cache", len(whole.caches) - 1)]
    at = message.number("at", wanted.view.rows)
    rows = message.number("rows", wanted.view.rows - at)
    require(rows and not wanted.window, "rows")
    return wanted.view.span(at, rows) if wanted in cache.network.caches else None


def _own_rings(message: Message, cache: KVCache, whole: Network, end: int) -> list[Bytes]:
    """The stage's parts of a payload that holds all the rings of a checkpoint."""
    views = _held_rings(whole, end)
    require(len(message.payload) == size_of(views), "sizes")
    parts = dict(zip(views, split_by(message.payload, views), strict=True))
    return [parts[view] for view in _held_rings(cache.network, end)]


def _take_checkpoint(message: Message, cache: KVCache, whole: Network) -> None:
    end = message.number("end")
    top = message.number("top", min(end, whole.sizes.context_length))
    floor = message.number("floor", top)
    require(not cache.length and len(cache.checkpoints) <= MAX_CHECKPOINTS, "checkpoints")
    held = [part.copy() for part in _own_rings(message, cache, whole, end)]
    is_whole = bool(message.header.get("is_whole"))
    cache.checkpoints.append(Checkpoint(end, floor, top, held, is_whole))
    if message.header.get("is_live"):
        cache.adopt(cache.checkpoints)
