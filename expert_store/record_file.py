"""The file that telemetry goes to: whole lines only, bounded in memory and in page cache."""

from __future__ import annotations

import contextlib
import os
import stat
import threading
from collections.abc import Iterator
from pathlib import Path

import zstandard

from .record_target import RecordTarget

FLUSH_SECONDS = 0.25  # what a kill can lose
PENDING_BYTES = 256 << 10  # beyond this, the step waits for the writer
PATIENCE_SECONDS = 2.0  # a longer wait for the writer ends the recording
SETTLE_BYTES = 1 << 20  # page cache that the file may hold
PARTS = 4  # a rotating recording's file has up to this fraction of its size limit
PIECES = 8  # and is written in pieces of up to this fraction of that


class RecordFile:
    """Writes lines in batches, on a thread of its own. In a .zst file, a batch is one frame.

    If `path` holds an earlier recording, lines wait in memory until `start`.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(os.path.expanduser(path))
        self.error: str | None = None
        self._target = RecordTarget(self._path)
        self._regular = stat.S_ISREG(os.fstat(self._target.fd).st_mode)
        compressed = self._path.name.lower().endswith(".zst")
        self._compressor = zstandard.ZstdCompressor(level=1) if compressed else None
        self._size = 0
        self._settled = 0
        self._size_limit = 0  # of all parts together, if it rotates
        self._head = b""  # the first lines of each later part

        self._changed = threading.Condition()  # guards all of the following
        self._pending: list[str] = []
        self._pending_bytes = 0
        self._started = not self._target.holds_earlier
        self._hurry = False
        self._writing = False
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="dsv41-record", daemon=True)
        self._thread.start()

    def rotate_within(self, size_limit: int, head: str) -> None:
        """Call it before the first `write`. A pipe or a device does not rotate."""
        if self._regular:
            self._size_limit = size_limit
            self._head = head.encode()

    def start(self) -> None:
        """The run has really started: an earlier recording now moves to a numbered name."""
        if not self._started:
            with self._changed:
                self._started = True
                self._changed.notify_all()

    def write(self, lines: str) -> None:
        with self._changed:
            if self.error:
                return
            if not self._pending:
                self._changed.notify_all()
            self._pending.append(lines)
            self._pending_bytes += len(lines)
            if self._pending_bytes > PENDING_BYTES:
                self._started = True
                self._hurry = True
                self._changed.notify_all()
                if not self._changed.wait_for(lambda: not self._pending, PATIENCE_SECONDS):
                    self._give_up()

    def flush(self) -> None:
        """Waits a short while for the lines so far to reach the file."""
        with self._changed:
            if self._started:
                self._hurry = True
                self._changed.notify_all()
                self._changed.wait_for(
                    lambda: not (self._pending or self._writing), PATIENCE_SECONDS
                )

    def close(self) -> None:
        """Never waits long: a writer that hangs is left behind, and closes the file if it wakes."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()
            hung = bool(self.error) and self._writing
        if hung or self._thread is threading.current_thread():  # the collector may call this
            return
        self._thread.join(PATIENCE_SECONDS)
        with self._changed:
            if self._started and (self._pending or self._writing):
                self._give_up()

    def _give_up(self) -> None:
        self._stop(
            f"a write took more than {PATIENCE_SECONDS:g} s", "Record to a faster or idler drive"
        )

    def _stop(self, cause: str, remedy: str) -> None:
        with self._changed:
            self.error = self.error or (
                f"Recording to {self._path} stopped early: {cause}. What it holds can be read. "
                f"{remedy}."
            )
            self._pending = []
            self._changed.notify_all()

    # The writer's thread.

    def _run(self) -> None:
        try:
            while batch := self._next_batch():
                if self._target.holds_earlier:
                    self._target.move_earlier_aside()
                lines = "".join(batch).encode()
                if self._size_limit:
                    self._append_rotating(lines)
                else:
                    self._append(self._packed(lines))
            if self._size:
                self._settle()
        except OSError as error:
            if not self._target.holds_earlier:
                with contextlib.suppress(OSError):
                    os.ftruncate(self._target.fd, self._size)  # half a line would spoil the file
            self._stop(str(error.strerror), "Make room on that drive, or choose another")
        finally:
            self._target.close()
            with self._changed:
                self._writing = False
                self._changed.notify_all()

    def _next_batch(self) -> list[str]:
        """Sleeps until there are lines, then lets more gather. Empty when the recording ends."""
        with self._changed:
            self._writing = False
            self._changed.notify_all()
            self._changed.wait_for(
                lambda: self._closing or self.error or (self._started and self._pending)
            )
            self._changed.wait_for(lambda: self._closing or self._hurry, FLUSH_SECONDS)
            batch = self._pending if self._started else []
            self._pending = []
            self._pending_bytes = 0
            self._hurry = False
            self._writing = bool(batch)
            self._changed.notify_all()
            return batch

    def _packed(self, lines: bytes) -> bytes:
        return self._compressor.compress(lines) if self._compressor else lines

    def _append_rotating(self, lines: bytes) -> None:
        part_size = self._size_limit // PARTS
        if not self._size:  # earlier runs count too
            self._target.delete_oldest(keep_bytes=self._size_limit - part_size)
        for data in map(self._packed, _pieces(lines, part_size // PIECES)):
            if self._size and self._size + len(data) > part_size:
                self._settle()
                self._target.move_earlier_aside()
                self._size = self._settled = 0
                self._target.delete_oldest(keep_bytes=self._size_limit - part_size)
                self._append(self._packed(self._head))
            self._append(data)

    def _append(self, data: bytes) -> None:
        done = 0
        while done < len(data):
            done += os.write(self._target.fd, memoryview(data)[done:])
        self._size += done
        if self._size - self._settled >= SETTLE_BYTES:
            self._settle()

    def _settle(self) -> None:
        self._settled = self._size
        if self._regular:
            os.fdatasync(self._target.fd)  # only clean pages can be dropped
            os.posix_fadvise(self._target.fd, 0, 0, os.POSIX_FADV_DONTNEED)


def _pieces(lines: bytes, size: int) -> Iterator[bytes]:
    """Whole lines, about `size` bytes at a time. Where it can, a piece ends with a whole step."""
    start = 0
    while start < len(lines):
        step = lines.rfind(b'{"type":"step"', start, start + size)
        end = lines.find(b"\n", step if step >= 0 else start + size) + 1 or len(lines)
        yield lines[start:end]
        start = end
