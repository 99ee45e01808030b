"""Saves and loads a context. These functions run on a helper thread, while no job uses it.

The helper does the file's reads and writes, and asks the engine thread for each piece of the KV
cache. `kv_cache/serialization.py` has the format.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO, TypeVar

from dsv41_stream.common.folders import cache_folder
from dsv41_stream.common.types import Bytes, FilePath
from dsv41_stream.core.background.threads import ignore, on_engine_thread
from dsv41_stream.core.sequence import SequenceState
from dsv41_stream.errors import InputError, StreamError
from dsv41_stream.executor import Executor
from dsv41_stream.kv_cache import serialization
from dsv41_stream.kv_cache.checkpoints import Checkpoint
from dsv41_stream.kv_cache.serialization import Cache, Saved, SavedImage
from dsv41_stream.runtime.graph.views import View
from dsv41_stream.vision.images import ImageReader
from dsv41_stream.vision.placement import Placed, PlacedImage, cut, match_tokens

T = TypeVar("T")


def save_context(executor: Executor, sequence: SequenceState, path: FilePath) -> None:
    tokens = sequence.tokens[:]
    _truncate(executor, sequence, len(tokens))
    images = [
        SavedImage(start, end, image.low_detail, image.data)
        for image, start, end in cut(sequence.images, len(tokens))
    ]
    saved = Saved(tokens, sequence.prompt_end, images)
    serialization.write(path, saved, _CacheProxy(executor, sequence.kv_id))


def load_context(
    executor: Executor, sequence: SequenceState, path: FilePath, reader: ImageReader | None
) -> None:
    """Fill an empty context from a file, with its images. On an error, it stays empty."""
    saved = _read(executor, sequence, path, reader.limits.total_bytes if reader else 0)
    try:
        images = _read_images(saved, reader)
    except InputError as error:
        _truncate(executor, sequence, 0)
        raise InputError(f"{path} cannot be loaded. {error}") from error
    _set_tokens(sequence, saved, images)


def load_conversation(executor: Executor, sequence: SequenceState, path: FilePath) -> None:
    """Like `load_context`, without images: a chat's next prompt brings them again."""
    _set_tokens(sequence, _read(executor, sequence, path, max_image_bytes=0), images=())


def park_context(executor: Executor, sequence: SequenceState) -> BinaryIO:
    """Save the KV cache for a sleep. The file has no name, so it cannot outlive the process.

    Prefilling the tokens again would not do: that may round differently from decoding them.
    """
    tokens = sequence.tokens[:]
    _truncate(executor, sequence, len(tokens))
    saved = Saved(tokens, sequence.prompt_end)
    folder = cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="sleep-", dir=folder) as private:
            path = Path(private, "context")
            serialization.write(path, saved, _CacheProxy(executor, sequence.kv_id))
            return path.open("rb")
    except OSError as error:
        raise StreamError(
            f"An open context cannot be kept in {folder}: {error.strerror}. Close the context, or "
            "set XDG_CACHE_HOME to a folder that can be written."
        ) from error


def unpark_context(executor: Executor, sequence: SequenceState, file: BinaryIO) -> None:
    """Fill the context's new, empty KV cache from `park_context`'s file."""
    serialization.read(f"/proc/self/fd/{file.fileno()}", _CacheProxy(executor, sequence.kv_id))


def _read(
    executor: Executor, sequence: SequenceState, path: FilePath, max_image_bytes: int
) -> Saved:
    if sequence.tokens:
        raise InputError("Only an empty context can load. Reset it, or open another.")
    _truncate(executor, sequence, 0)
    return serialization.read(path, _CacheProxy(executor, sequence.kv_id), max_image_bytes)


def _truncate(executor: Executor, sequence: SequenceState, length: int) -> None:
    on_engine_thread(lambda: executor.truncate(sequence.kv_id, length))


def _set_tokens(sequence: SequenceState, saved: Saved, images: Placed) -> None:
    def assign() -> None:
        sequence.tokens = saved.tokens
        sequence.images = images
        sequence.prompt_end = saved.prompt_end
        sequence.prompt_logits = None

    on_engine_thread(assign)  # which raises instead if the load was cancelled


def _read_images(saved: Saved, reader: ImageReader | None) -> Placed:
    images: Placed = ()
    if reader:
        images = tuple(
            PlacedImage(reader.read(each.data, each.low_detail), each.start, each.end)
            for each in saved.images
        )
    if match_tokens(images, saved.tokens):
        return images
    if not saved.images:
        raise InputError("It is a chat's, which keeps no image files. Send the chat again.")
    raise InputError("Its images are another encoder's. Open the engine with that --vision file.")


class _CacheProxy:
    """A `serialization.Cache` whose every call runs on the engine thread."""

    def __init__(self, executor: Executor, kv_id: int) -> None:
        self._executor = executor
        self._kv_id = kv_id
        self.network, self.length = self._call(lambda cache: (cache.network, cache.length))

    def _call(self, function: Callable[[Cache], T]) -> T:
        def call() -> T:
            with self._executor.stored(self._kv_id) as cache:
                return function(cache)

        return on_engine_thread(call)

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
