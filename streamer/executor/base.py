"""The seam between the engine and the machines that compute. Only ids and host arrays cross it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from dsv41_stream.kv_cache.serialization import Cache
from dsv41_stream.runtime.graph.batch import Batch
from dsv41_stream.runtime.models.base import Block
from dsv41_stream.runtime.runner.draft_runner import Anchor
from dsv41_stream.runtime.runner.model_runner import Poll, TakeLogits


class Executor(ABC):
    """Holds one KV cache for each `kv_id`. Only `reusable` may be called off the engine thread."""

    depth = 1  # how many batches can be under way at once: one for each machine

    def start(self, batch: Batch) -> None:  # noqa: B027
        """Set a decode batch going. Others may start before `execute` is called to finish it."""

    def is_back(self, batch: Batch) -> bool:
        """Whether `execute` could finish a started batch without waiting for another machine."""
        return True

    def wait(self) -> None:  # noqa: B027
        """Briefly, for a started batch to come back."""

    def follow(self) -> bool:
        """One turn of a rank other than 0. False if there was nothing to do."""
        return False

    def advance(self) -> bool:
        """A little of the work that nobody waits for. False if there is none."""
        return False

    @abstractmethod
    def execute(self, batch: Batch, poll: Poll, take_logits: TakeLogits) -> float:
        """Run a batch, and say what share of it is done. Once that is 1, call `commit`.

        A batch that can pause returns early, and goes on when it is given again. It is dropped if
        another such batch comes first, or if its cache is changed. An error leaves no trace.
        """

    @abstractmethod
    def drop_paused_wave(self) -> None:
        """Give back the paused wave's workspace. Its prompt keeps the waves that had finished."""

    @abstractmethod
    def commit(self, lengths: Sequence[int | None]) -> None:
        """End the batch that is done: each segment's new length, or None to keep none of it."""

    @abstractmethod
    def draft(self, anchors: Sequence[Anchor]) -> list[Block]:
        """The draft model's guesses at what follows each anchor."""

    @abstractmethod
    def allocate(self, kv_id: int) -> None: ...

    @abstractmethod
    def free(self, kv_id: int) -> None: ...

    @abstractmethod
    def reusable(self, kv_id: int, length: int) -> int:
        """The most positions, up to `length`, that the cache could go on from."""

    @abstractmethod
    def is_whole(self, kv_id: int) -> bool:
        """False inside a bounded prompt, from where only another bounded prompt can go on."""

    @abstractmethod
    def truncate(self, kv_id: int, length: int) -> int:
        """Go back to `reusable(length)`, and return that."""

    @abstractmethod
    def copy(self, source_id: int, kv_id: int, length: int) -> None:
        """Take `reusable(length)` positions of the source, which is left as it is."""

    @abstractmethod
    def checkpoint(self, kv_id: int) -> None:
        """Let the cache come back to its present length later."""

    @abstractmethod
    def num_bytes(self, kv_id: int) -> int:
        """The most that a save writes of the cache."""

    @abstractmethod
    def stored(self, kv_id: int) -> AbstractContextManager[Cache]:
        """The whole cache, for one call that saves or loads a piece of it."""

    def preload(self, own: Callable[[], object], poll: Poll) -> None:
        """Read every expert. `own` reads those of this machine."""
        own()

    @abstractmethod
    def close(self) -> None: ...
