"""Saving and loading contexts while the engine goes on with other requests.

The file is read or written on a helper thread, which asks the engine thread for each piece of the
KV cache. The engine's side is an `Operation`: a generator that yields the task that it waits for.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

from dsv41_stream.common.types import Bytes, FilePath
from dsv41_stream.core.background.threads import (
    STALL_SECONDS,
    HelperPool,
    Task,
    ignore,
    on_engine_thread,
)
from dsv41_stream.errors import StreamError
from dsv41_stream.executor import Executor
from dsv41_stream.kv_cache import serialization
from dsv41_stream.kv_cache.checkpoints import Checkpoint
from dsv41_stream.kv_cache.serialization import Cache, Saved, SavedImage
from dsv41_stream.runtime.graph.views import View

T = TypeVar("T")
Operation = Generator[Task[Any], None, T]


class DriveStalled(StreamError):
    def __init__(self) -> None:
        super().__init__(f"The drive has not answered for {STALL_SECONDS:g} s. Check it.")


def result_of(task: Task[T], may_give_up: Callable[[], bool] = lambda: True) -> Operation[T]:
    """Wait for the task. Raises `DriveStalled` if it has hung and `may_give_up`."""
    try:
        while not task.done:
            if task.has_stalled and may_give_up():
                raise DriveStalled
            yield task
    finally:
        task.abandon()
    return task.result()


class Drive:
    """Runs one folder's operations, one at a time. While one hangs, the others fail at once."""

    def __init__(self, helpers: HelperPool) -> None:
        self._helpers = helpers
        self._task: Task[Any] | None = None

    def run(self, function: Callable[[], T]) -> Operation[T]:
        while self._task and not self._task.done:
            if self._task.has_stalled:
                raise DriveStalled
            yield self._task
        self._task = task = self._helpers.start(function)
        return (yield from result_of(task))


class Storage:
    """The executor, as a helper thread may use it."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor

    def truncate(self, kv_id: int, length: int) -> int:
        return on_engine_thread(lambda: self._executor.truncate(kv_id, length))

    def num_bytes(self, kv_id: int) -> int:
        return on_engine_thread(lambda: self._executor.num_bytes(kv_id))

    def save(
        self,
        kv_id: int,
        path: FilePath,
        tokens: array[int],
        prompt_end: int,
        images: Sequence[SavedImage] = (),
    ) -> None:
        cache = _RemoteCache(self._executor, kv_id)
        serialization.write(path, "", Saved(tokens, prompt_end, images), cache)

    def load(self, kv_id: int, path: FilePath, image_room: int = 0) -> Saved:
        """Fill an empty cache. The files of its images may take `image_room` bytes."""
        self.truncate(kv_id, 0)
        cache = _RemoteCache(self._executor, kv_id)
        return serialization.read(path, "", cache, image_room)


class _RemoteCache:
    """A `serialization.Cache` whose every call runs on the engine thread."""

    def __init__(self, executor: Executor, kv_id: int) -> None:
        self._executor = executor
        self._kv_id = kv_id
        self.network, self.length = self._call(lambda cache: (cache.network, cache.length))

    def _call(self, function: Callable[[Cache], T]) -> T:
        def errand() -> T:
            with self._executor.stored(self._kv_id) as cache:
                return function(cache)

        return on_engine_thread(errand)

    def poll(self) -> None:
        on_engine_thread(ignore)

    def read(self, view: View) -> Bytes:
        return self._call(lambda cache: cache.read(view).copy())  # the backend may reuse its own

    def write(self, view: View, rows: Bytes) -> None:
        self._call(lambda cache: cache.write(view, rows))

    def all_checkpoints(self) -> list[Checkpoint]:
        return self._call(lambda cache: cache.all_checkpoints())

    def adopt(self, checkpoints: Sequence[Checkpoint]) -> None:
        self._call(lambda cache: cache.adopt(checkpoints))
