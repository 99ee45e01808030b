"""Opening the file that a recording goes to, without losing the one that is there."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import re
import stat
from pathlib import Path

import zstandard

from dsv41_stream.common.outputs import OutputKind, check_output
from dsv41_stream.errors import InputError

SIGNATURE = b'{"type":"header","format":"dsv41-stream telemetry"'
ZSTD_MAGIC = zstandard.MAGIC_NUMBER.to_bytes(4, "little")
MAX_HEADER_BYTES = 1 << 16
OWNER_ONLY = 0o600  # routes depend on the text of a conversation


def _first_bytes(path: Path, count: int) -> bytes:
    """Decompressed, if the file is."""
    with path.open("rb") as file, contextlib.suppress(zstandard.ZstdError):
        if file.peek(len(ZSTD_MAGIC)).startswith(ZSTD_MAGIC):
            frames = zstandard.ZstdDecompressor().stream_reader(file)
            return frames.read(count)
        return file.read(count)
    return b""


def _is_recording(path: Path) -> bool:
    return _first_bytes(path, len(SIGNATURE)) == SIGNATURE


def _was_made_with_a_limit(path: Path) -> bool:
    with contextlib.suppress(OSError):
        if path.is_file() and not path.is_symlink():
            header = _first_bytes(path, MAX_HEADER_BYTES).partition(b"\n")[0]
            return header.startswith(SIGNATURE) and bool(re.search(rb'"size_limit":\d', header))
    return False


RECORDING = OutputKind("a recording", _is_recording, has_force_flag=False)


class RecordTarget:
    """A locked descriptor, `fd`. While `holds_earlier`, it must not be written to.

    A pipe or a device is written as it is. Raises InputError for a file that is no recording.
    """

    def __init__(self, path: Path) -> None:
        self._path = Path(os.path.realpath(path))  # the link stays, and so does a change of folder
        with contextlib.ExitStack() as cleanup:
            try:
                flags = os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK  # opening a pipe may hang
                self.fd = os.open(path, flags, OWNER_ONLY)
                cleanup.callback(os.close, self.fd)
                os.set_blocking(self.fd, True)
                self.holds_earlier = self._claim(path)
            except BlockingIOError:
                raise InputError(
                    f"Another engine is recording to {path}. Name another file."
                ) from None
            except OSError as error:
                raise InputError(
                    f"{path} could not be written: {error.strerror}. Name a telemetry file in a "
                    "folder that exists and that you can write to."
                ) from error
            cleanup.pop_all()

    def _claim(self, path: Path) -> bool:
        """Whether an earlier recording is there."""
        if not stat.S_ISREG(os.fstat(self.fd).st_mode):
            return False
        _lock(self.fd)
        check_output(path, RECORDING)
        with contextlib.suppress(OSError):  # another user's file, or a drive without permissions
            os.fchmod(self.fd, OWNER_ONLY)
        holds_earlier = os.fstat(self.fd).st_size > 0
        if holds_earlier and not os.access(self._path.parent, os.W_OK):
            raise OSError(errno.EACCES, "The earlier recording cannot be renamed")
        return holds_earlier

    def move_earlier_aside(self) -> None:
        """`run.jsonl` becomes `run.1.jsonl`, or the next number, and `fd` a new `run.jsonl`."""
        with contextlib.suppress(FileNotFoundError):  # its owner has moved it meanwhile
            self._path.stat()
            numbered = _next_numbered(self._path)
            os.close(_create(numbered))  # takes the name, so that the rename replaces nothing else
            os.replace(self._path, numbered)
        earlier = self.fd
        self.fd = _create(self._path)
        os.close(earlier)
        _lock(self.fd)
        self.holds_earlier = False

    def delete_oldest(self, keep_bytes: int) -> None:
        """Delete numbered files, until the others take at most `keep_bytes`.

        Only recordings that were made with a size limit count, so no other file is ever lost.
        """
        for path in filter(_was_made_with_a_limit, reversed(_numbered(self._path).values())):
            with contextlib.suppress(FileNotFoundError):
                keep_bytes -= path.stat().st_size
                if keep_bytes < 0:
                    path.unlink()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            os.close(self.fd)


def _split(path: Path) -> tuple[str, str]:
    """A number goes between these two: ahead of the suffixes, by which tools know the format."""
    stem = re.sub(r"(\.jsonl?)?(\.zst)?$", "", path.name, count=1, flags=re.IGNORECASE)
    return stem, path.name[len(stem) :]


def _numbered(path: Path) -> dict[int, Path]:
    """The earlier files of `path` by their numbers, the oldest first."""
    stem, suffixes = _split(path)
    numbered = re.compile(rf"{re.escape(stem)}\.([0-9]+){re.escape(suffixes)}")
    matches = filter(None, map(numbered.fullmatch, os.listdir(path.parent)))
    return dict(sorted((int(found[1]), path.with_name(found[0])) for found in matches))


def _next_numbered(path: Path) -> Path:
    stem, suffixes = _split(path)
    return path.with_name(f"{stem}.{max(_numbered(path), default=0) + 1}{suffixes}")


def _create(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, OWNER_ONLY)


def _lock(fd: int) -> None:
    """Raises BlockingIOError if another engine has the file."""
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        pass  # a file system without locks
