"""Atomic file writes: a full disk or a kill never leaves a half-written file."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from dsv41_stream.errors import InputError, StreamError


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], mode: int = 0o666) -> Iterator[BinaryIO]:
    """Open a temporary file, which replaces `path` once the block ends and it is on disk.

    Where the file system has O_TMPFILE, a kill leaves nothing behind. This replaces any file: for a
    path that a user named, use `outputs.writing_output`.
    """
    target = Path(os.path.realpath(os.path.expanduser(path)))  # write through a link, as open does
    partial = f".{target.name[:48]}.{os.urandom(6).hex()}.partial"
    with contextlib.ExitStack() as cleanup:
        try:
            if target.exists():
                if not target.is_file():
                    raise OSError(errno.EISDIR, "It is not a regular file")
                mode = stat.S_IMODE(target.stat().st_mode)
            folder = os.open(target.parent, os.O_RDONLY | os.O_DIRECTORY)
            cleanup.callback(os.close, folder)
            cleanup.callback(_remove, partial, folder)
            fd, named = _create(partial, folder, mode)
        except OSError as error:
            raise write_failure(path, error, InputError) from error
        try:
            with open(fd, "wb") as file:
                yield file
                settle(file)
                if not named:
                    os.link(f"/proc/self/fd/{fd}", partial, dst_dir_fd=folder)
            os.replace(partial, target.name, src_dir_fd=folder, dst_dir_fd=folder)
        except OSError as error:
            raise write_failure(path, error, StreamError) from error
        with contextlib.suppress(OSError):  # not every file system can sync a folder
            os.fsync(folder)


def settle(file: BinaryIO) -> None:
    """Flush the file to disk and drop it from the page cache, which counts in the budget."""
    file.flush()
    os.fdatasync(file.fileno())
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _create(name: str, folder: int, mode: int) -> tuple[int, bool]:
    """Create the temporary file. Returns its descriptor, and whether it has `name` yet."""
    if os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            return os.open(".", os.O_WRONLY | os.O_TMPFILE, mode, dir_fd=folder), False
    return os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=folder), True


def _remove(name: str, folder: int) -> None:
    with contextlib.suppress(OSError):
        os.unlink(name, dir_fd=folder)


def write_failure(path: object, error: OSError, kind: type[StreamError]) -> StreamError:
    """The error to raise for a failed write: a `kind`, or a StreamError if the disk is full."""
    cause = f"{path} could not be written: {error.strerror or error}."
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return StreamError(f"{cause} Make room on that drive or choose another, then retry.")
    return kind(f"{cause} Name a file in a folder that exists and that you can write to.")
