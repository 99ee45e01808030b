"""The file that telemetry goes to: whole lines only, bounded in memory and in page cache."""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat
import threading
from pathlib import Path

import zstandard

from dsv41_stream.errors import InputError

SIGNATURE = b'{"type":"header","format":"dsv41-stream telemetry"'
ZSTD_MAGIC = zstandard.MAGIC_NUMBER.to_bytes(4, "little")
FLUSH_SECONDS = 0.25  # what a kill can lose
PENDING_BYTES = 256 << 10  # beyond this, the step waits for the drive
SETTLE_BYTES = 1 << 20  # page cache that the file may hold


class RecordFile:
    """A thread writes the lines in batches. Compressed, each batch is a frame of its own."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(os.path.expanduser(path))
        self.error: str | None = None
        self._fd = _open(self._path)
        self._regular = stat.S_ISREG(os.fstat(self._fd).st_mode)
        compressed = self._path.name.lower().endswith(".zst")
        self._compressor = zstandard.ZstdCompressor(level=1) if compressed else None
        self._pending: list[str] = []
        self._pending_bytes = self._size = self._settled = 0
        self._writing, self._closing = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._keep_flushing, name="dsv41-record")
        self._thread.daemon = True
        self._thread.start()

    def write(self, lines: str) -> None:
        self._pending.append(lines)
        self._pending_bytes += len(lines)
        if self._pending_bytes > PENDING_BYTES:
            self.flush()

    def _keep_flushing(self) -> None:
        while not self._closing.wait(FLUSH_SECONDS):
            self.flush()

    def flush(self) -> None:
        with self._writing:
            batch, self._pending_bytes = self._pending[:], 0
            del self._pending[: len(batch)]  # `write` takes no lock, and only appends
            if self.error or not batch:
                return
            data = "".join(batch).encode()
            try:
                self._append(self._compressor.compress(data) if self._compressor else data)
            except OSError as error:
                self._stop(error)

    def _append(self, data: bytes) -> None:
        done = 0
        while done < len(data):
            done += os.write(self._fd, data[done:])
        self._size += done
        if self._size - self._settled >= SETTLE_BYTES:
            self._settle()

    def _settle(self) -> None:
        self._settled = self._size
        if self._regular:
            os.fdatasync(self._fd)  # only clean pages can be dropped
            os.posix_fadvise(self._fd, 0, 0, os.POSIX_FADV_DONTNEED)

    def _stop(self, error: OSError) -> None:
        self.error = self.error or (
            f"Recording to {self._path} stopped early: {error.strerror}. What it holds can be "
            "read. Make room on that drive, or choose another."
        )
        with contextlib.suppress(OSError):
            os.ftruncate(self._fd, self._size)  # half a line would spoil the file for others

    def close(self) -> None:
        self._closing.set()
        if self._thread is threading.current_thread():  # the garbage collector may call this
            threading.Thread(target=self.close, name="dsv41-record").start()
            return
        self._thread.join()
        self.flush()
        try:
            self._settle()
        except OSError as error:
            self._stop(error)
        with contextlib.suppress(OSError):
            os.close(self._fd)


def _open(path: Path) -> int:
    """An earlier recording is replaced. Any other file is left alone."""
    with contextlib.ExitStack() as cleanup:
        try:
            fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK, 0o666)  # a pipe may hang
            cleanup.callback(os.close, fd)
            os.set_blocking(fd, True)
            if stat.S_ISREG((status := os.fstat(fd)).st_mode):
                _lock(path, fd)
                if status.st_size and not _is_recording(path):
                    raise InputError(
                        f"{path} exists and is not a recording. Remove it, or name another "
                        "telemetry file."
                    )
                os.ftruncate(fd, 0)
        except OSError as error:
            raise InputError(
                f"{path} could not be written: {error.strerror}. Name a telemetry file in a "
                "folder that exists and that you can write to."
            ) from error
        cleanup.pop_all()
        return fd


def _lock(path: Path, fd: int) -> None:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(f"Another engine is recording to {path}. Name another file.") from None
    except OSError:
        pass  # a file system without locks


def _is_recording(path: Path) -> bool:
    with path.open("rb") as file, contextlib.suppress(zstandard.ZstdError):
        if file.peek(len(ZSTD_MAGIC)).startswith(ZSTD_MAGIC):
            frames = zstandard.ZstdDecompressor().stream_reader(file)
            return frames.read(len(SIGNATURE)) == SIGNATURE
        return file.read(len(SIGNATURE)) == SIGNATURE
    return False
