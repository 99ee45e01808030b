from typing import Any

from numpy.typing import NDArray

from .files import Source

class Queue:
    def __new__(cls, background_depth: int, /) -> Queue: ...
    def serve(self) -> tuple[Any, bool] | None:
        """Does direct reads until a job needs Python. Gives it, and whether its read is done."""
    def count(self, size: int, /) -> int:
        """Adds to the bytes read, and gives their total."""
    def check_at(self, total: int, /) -> None: ...
    def close(self) -> None: ...

class Job:
    def submit(self, queue: Queue, in_background: bool, /, *direct_read: object) -> None: ...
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
    ) -> tuple[int, int] | None:
        """The hits and the bytes read, or None if a read went wrong."""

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
