"""A context as the engine sees it: its tokens, and how far its KV cache can be trusted."""

from __future__ import annotations

import itertools
from array import array

from dsv41_stream.common.options import whole_number
from dsv41_stream.common.types import FilePath, Floats
from dsv41_stream.errors import InputError
from dsv41_stream.executor import Executor
from dsv41_stream.kv_cache.serialization import Saved, SavedImage
from dsv41_stream.vision.images import ImageReader
from dsv41_stream.vision.placement import Placed, PlacedImage, agree, cut

from .background.threads import on_engine_thread
from .disk.context_files import Storage


class SequenceState:
    """The KV cache may lag behind the tokens, or run ahead. Each request first lines it up.

    The engine thread never changes a caller's `tokens` in place: it puts a new array there. So the
    reader of `generate`, who alone appends, can tell that another call has come between.
    """

    def __init__(self, kv_ids: itertools.count[int]) -> None:
        self.kv_id = next(kv_ids)
        self.tokens = array("i")
        self.images: Placed = ()  # of a host's context: going back may need their rows again
        self.prompt_end = 0  # later tokens were generated
        self.prompt_logits: Floats | None = None  # [vocab], of the prompt's last token
        self.closed = False

    @property
    def last_logits(self) -> Floats | None:
        return self.prompt_logits if len(self.tokens) == self.prompt_end else None

    def check_open(self) -> None:
        if self.closed:
            raise InputError("The context is closed. Open another.")

    def reusable(self, executor: Executor, length: int) -> int:
        return executor.reusable(self.kv_id, min(length, len(self.tokens)))

    def rewind(self, executor: Executor, length: int) -> None:
        length = whole_number("The length to rewind to", length, 0, len(self.tokens))
        executor.truncate(self.kv_id, length)
        if length < len(self.tokens):
            self.tokens = self.tokens[:length]
            self.images = cut(self.images, length)
            self.prompt_end = min(self.prompt_end, length)
            self.prompt_logits = None

    def rewind_bounded(self, executor: Executor, length: int, tail_window: int) -> None:
        """Rewind under a bounded tail: the next step reads the tokens as a new prompt would.

        Going on from the rings would give other logits, and how far back they reach depends on
        timing and on drafts.
        """
        before = len(self.tokens)
        self.rewind(executor, length)
        if len(self.tokens) < before:
            self.prompt_end = len(self.tokens)
            executor.truncate(self.kv_id, max(self.prompt_end - tail_window, 0))

    def copy_from(self, executor: Executor, source: SequenceState, length: int) -> None:
        executor.copy(source.kv_id, self.kv_id, length)
        self.tokens = source.tokens[:length]
        self.images = cut(source.images, length)
        self.prompt_end = min(source.prompt_end, length)
        self.prompt_logits = source.prompt_logits if length >= source.prompt_end else None

    # On a helper thread, while no other job has this context.

    def save(self, storage: Storage, path: FilePath) -> None:
        tokens = self.tokens[:]
        storage.truncate(self.kv_id, len(tokens))
        images = [
            SavedImage(start, end, image.low_detail, image.data)
            for image, start, end in cut(self.images, len(tokens))
        ]
        storage.save(self.kv_id, path, tokens, self.prompt_end, images)

    def load(self, storage: Storage, path: FilePath) -> None:
        """For a chat, whose next prompt brings its images again."""
        self._check_empty()
        self._take(storage.load(self.kv_id, path), images=())

    def load_for_host(self, storage: Storage, path: FilePath, reader: ImageReader | None) -> None:
        self._check_empty()
        saved = storage.load(self.kv_id, path, reader.limits.total_bytes if reader else 0)
        try:
            images = _read_images(saved, reader)
        except InputError as error:
            storage.truncate(self.kv_id, 0)
            raise InputError(f"{path} cannot be loaded. {error}") from error
        on_engine_thread(lambda: self._take(saved, images))  # unless the load was given up

    def _check_empty(self) -> None:
        if self.tokens:
            raise InputError("Only an empty context can load. Reset it, or open another.")

    def _take(self, saved: Saved, images: Placed) -> None:
        self.tokens = saved.tokens
        self.images = images
        self.prompt_end = saved.prompt_end
        self.prompt_logits = None


def _read_images(saved: Saved, reader: ImageReader | None) -> Placed:
    images: Placed = ()
    if reader:
        images = tuple(
            PlacedImage(reader.read(each.data, each.low_detail), each.start, each.end)
            for each in saved.images
        )
    if agree(images, saved.tokens):
        return images
    if not saved.images:
        raise InputError("It is a chat's, which keeps no image files. Send the chat again.")
    raise InputError("Its images are another encoder's. Open the engine with that --vision file.")
