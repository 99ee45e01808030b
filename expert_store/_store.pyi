from typing import Any

from numpy.typing import NDArray

from .files import Source

class Queue:
    def __new__(cls, background_depth: int, /) -> Queue: ...
    def serve(self) -> tuple[Any, bool] | None:
        """Does direct reads until a job needs Python. Returns it, and whether its read is done."""
    def reading(self) -> list[tuple[Any, float]]:
        """The jobs that are in a read, each with the seconds since that read made progress."""
    def avoid(self, fd: int, /) -> None:
        """Sends the queued reads of this descriptor to Python."""
    def count(self, size: int, /) -> int:
        """Adds to the bytes read, and returns their total."""
    def check_at(self, total: int, /) -> None: ...
    def close(self) -> None: ...

class Job:
    def read_extent(self, *extent_read: object) -> None:
        """Before `submit`: the fields of an `ExtentRead`, from `source` on."""
    def read_rows(self, *rows_read: object) -> None:
        """Before `submit`: the fields of a `RowsRead`, from `source` on."""
    def submit(self, queue: Queue, in_background: bool, /) -> None: ...
    def set_reading(self, is_reading: bool, /) -> None:
        """Starts or stops the clock of a read in Python."""
    def give_up(self) -> bool:
        """Ends the job for its waiters, if it is in a read."""
    def timed_out(self) -> bool:
        """Whether it was given up."""
    def is_hung(self) -> bool:
        """Whether it was given up, and its thread is still in it."""
    def wait(self, seconds: float, /) -> bool:
        """Whether it has ended. Waiting makes a background job urgent."""
    def done(self) -> bool: ...
    def cancelled(self) -> bool: ...
    def withdraw(self) -> bool: ...
    def finish(self) -> bool: ...
    def ask_for_callback(self) -> bool:
        """Makes `serve` return with this job. False if it is too late."""

class Rows:
    def __new__(
        cls,
        offset: int,
        table_rows: int,
        row_bytes: int,
        page: int,
        batch_bytes: int,
        rows: NDArray[Any],
        tags: NDArray[Any],
        /,
    ) -> Rows: ...
    def gather(
        self, source: Source, ids: NDArray[Any], order: NDArray[Any], out: NDArray[Any], /
    ) -> int | None:
        """The bytes read, or None if a read went wrong."""
    def copy_if_cached(self, ids: NDArray[Any], out: NDArray[Any], /) -> bool:
        """Whether all were cached. It keeps the GIL."""
    def counts(self) -> tuple[int, int]:
        """Hits and misses."""

class Policy:
    def __new__(cls, heat: object, changed: bytearray, /, *of_frequency: object) -> Policy: ...
    def use(self, layer: int, experts: object, /) -> None: ...
    def victim(self, barred: object, class_of_layer: object, layer: int, /) -> int: ...

class Visits:
    def __new__(
        cls,
        policy: Policy,
        queue: Queue,
        jobs: tuple[Job, ...],
        page: int,
        ways: int,
        arrays: object,
        /,
    ) -> Visits: ...
    def interface(self) -> object:
        """The capsule of csrc/visits.h. It is valid while this object lives."""
    def outcome(self) -> tuple[int, int, float, int, int, int, int]:
        """Visits done, their misses, seconds waited and evictions.

        Then the layer of a visit that is still open, or -1, and how many of its misses have run.
        Last, the number of a guessed expert whose read has stalled, or -1.
        """
    def hand_over(self) -> None:
        """Makes the unfinished jobs ordinary ones, which do their `work` if the read fails."""

def decode_rows(
    row_bytes: int,
    runs: int,
    codes: tuple[int, int],
    scale: tuple[int, int],
    codebook: NDArray[Any],
    scales: NDArray[Any],
    raw: NDArray[Any],
    out: NDArray[Any],
    /,
) -> None: ...
