"""Writing a file that a user named. It may replace only an earlier output of the same kind.

The package's own files, in the cache folder, use `atomic.replacing` directly.
"""

import contextlib
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from dsv41_stream.errors import InputError, StreamError

from .atomic import replacing, settle, write_failure
from .types import FilePath

SIGNATURE_BYTES = 4096


class OutputKind(NamedTuple):
    """A kind of file that a command writes, and how to recognize one."""

    name: str  # completes "FILE exists and is not ..."
    recognizes: Callable[[Path], bool]  # given a regular file that is not empty
    has_force_flag: bool = True  # whether a refusal may suggest --force


def starting_with(pattern: bytes) -> Callable[[Path], bool]:
    """An `OutputKind.recognizes` for files whose first bytes match this regular expression."""

    def recognizes(path: Path) -> bool:
        with path.open("rb") as file:
            return re.match(pattern, file.read(SIGNATURE_BYTES)) is not None

    return recognizes


def check_output(
    path: FilePath, kind: OutputKind, *, force: bool = False, inputs: Iterable[FilePath] = ()
) -> None:
    """Raise InputError unless `path` may be written. A symlink is judged by its target.

    `force` allows any regular file except the command's own `inputs`.
    """
    target = Path(os.path.realpath(os.path.expanduser(path)))
    try:
        status = target.stat()
    except FileNotFoundError as error:
        if not target.parent.is_dir():
            raise write_failure(path, error, InputError) from error
        return
    except OSError as error:
        raise write_failure(path, error, InputError) from error
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{path} could not be written: it is not a regular file. Name a file.")
    if any(_is_same_file(status, each) for each in inputs):
        raise InputError(f"{path} is an input of this command. Name another file to write.")
    if force:
        return
    remedy = "replace it with --force" if kind.has_force_flag else "remove this one first"
    if status.st_size and not _is_of_kind(target, kind):
        raise InputError(f"{path} exists and is not {kind.name}. Name another file, or {remedy}.")
    if not status.st_mode & stat.S_IWUSR:  # a rename would ignore the permission
        raise InputError(f"{path} is read-only. Name another file, or {remedy}.")


@contextlib.contextmanager
def writing_output(
    path: FilePath,
    kind: OutputKind,
    *,
    force: bool = False,
    inputs: Iterable[FilePath] = (),
    mode: int = 0o666,
) -> Iterator[BinaryIO]:
    """Open `path` for an atomic write, if it passes `check_output`."""
    check_output(path, kind, force=force, inputs=inputs)
    with replacing(path, mode) as file:
        yield file
        settle(file)
        check_output(path, kind, force=force)  # another file may have come during a long write


def _is_same_file(status: os.stat_result, path: FilePath) -> bool:
    try:
        return os.path.samestat(status, os.stat(os.path.expanduser(path)))
    except OSError:
        return False


def _is_of_kind(path: Path, kind: OutputKind) -> bool:
    try:
        return kind.recognizes(path)
    except (OSError, StreamError):  # what cannot be read is not known to be ours
        return False
