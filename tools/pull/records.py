"""What `pull` writes down about its files, and removing those that it downloaded."""

import contextlib
import fcntl
import hashlib
import os
import shlex
from pathlib import Path
from typing import BinaryIO

from dsv41_stream.common.folders import cache_folder
from dsv41_stream.common.published import (
    Published,
    default_path,
    is_pulled,
    partial_path,
    pulled_path,
    shard_paths,
)
from dsv41_stream.errors import InputError
from dsv41_stream.tools.common.console import notice


def damaged_path(path: Path) -> Path:
    """The name of a download whose hash was wrong."""
    return path.with_name(f"{path.name}.damaged")


def link_from_cache(published: Published, path: Path) -> None:
    """Link a file in another folder into the cache folder, so that commands find it."""
    link = default_path(published)
    if path == pulled_path(published):
        return
    is_complete = all(map(os.path.isfile, shard_paths(published, path)))
    if is_pulled(published) and not (link.is_symlink() and is_complete):
        return  # keep a complete copy, unless it is only a link and this one is complete too
    try:
        link.parent.mkdir(parents=True, exist_ok=True)
        if link.is_symlink():
            link.unlink()
        link.symlink_to(path)
    except OSError as error:
        notice(f"{link.parent}: {error.strerror}. Commands will find the file only if you name it.")


def mark_verified(path: Path) -> None:
    """Mark a verified file that has holes, so that the engine accepts it.

    ZFS stores real zeros as holes, which otherwise mean an unfinished download.
    """
    with path.open("rb") as file:
        has_holes = os.lseek(file.fileno(), 0, os.SEEK_HOLE) < os.fstat(file.fileno()).st_size
    if has_holes:
        with contextlib.suppress(OSError):  # then the engine's refusal says what to do
            Path(f"{path}.verified").touch()


def lock(file: BinaryIO, path: Path) -> None:
    """Keep any other `pull` from the file while it is open. Raises InputError if one has it."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(f"Another `pull` is writing {path}. Wait for it, or stop it.") from None
    except OSError:
        pass  # a file system without locks: the hash check still catches two writers


def _receipt(path: Path) -> Path:
    """An empty file that shows that `pull` downloaded `path`, by having its modification time."""
    name = hashlib.sha256(os.fsencode(path.parent.resolve() / path.name)).hexdigest()
    return cache_folder() / "downloaded" / name


def mark_downloaded(path: Path) -> None:
    """Record that `pull` wrote this file. A copy that it only checked stays the user's."""
    receipt = _receipt(path)
    written = path.stat().st_mtime_ns
    with contextlib.suppress(OSError):  # then --remove leaves the file alone
        receipt.parent.mkdir(parents=True, exist_ok=True)
        receipt.touch()
        os.utime(receipt, ns=(written, written))


def _was_downloaded(path: Path) -> bool:
    try:
        return _receipt(path).stat().st_mtime_ns == path.lstat().st_mtime_ns
    except OSError:
        return False


def remove(published: Published, first: Path) -> bool:
    """Delete what `pull` wrote for the file at `first`. Returns whether there was anything."""
    paths = shard_paths(published, first)
    unfinished = [name(path) for path in paths for name in (partial_path, damaged_path)]
    ours = list(filter(os.path.isfile, unfinished))
    with contextlib.ExitStack() as locks:
        for path in ours:
            lock(locks.enter_context(path.open("rb")), path)
        for path in paths:
            if _was_downloaded(path):
                ours += filter(os.path.isfile, [path, Path(f"{path}.verified")])
            elif path.exists():
                notice(
                    f"{path} is left as it is: there is no record that `pull` downloaded it as it "
                    f"is now. To delete it: rm {shlex.quote(str(path))}"
                )
        link = default_path(published)
        if link.is_symlink() and pulled_path(published).resolve() == first.resolve():
            ours.append(link)
        for path in ours:
            path.unlink()
            _receipt(path).unlink(missing_ok=True)
            notice(f"Removed {path}.")
    return bool(ours)
