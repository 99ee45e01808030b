"""`dsv41-stream pull`: download a published file, resumably, and verify its hash."""

from __future__ import annotations

import argparse
import contextlib
import errno
import fcntl
import hashlib
import os
import shlex
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from dsv41_stream.common.atomic import settle
from dsv41_stream.common.published import (
    PUBLISHED,
    Published,
    default_path,
    partial_path,
    pulled_path,
)
from dsv41_stream.common.sizes import format_size
from dsv41_stream.errors import InputError, StreamError
from dsv41_stream.tools.common.console import Progress, notice
from dsv41_stream.tools.published import pulled_model

HASH_BYTES = 16 << 20  # read at once
SAMPLES = 16  # places at which another tool's partial file is compared with the published one
SAMPLE_BYTES = 16 << 10
_LEFT_ALONE = "It is left as it is. Move it away, or name another folder with --dir."
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name",
        nargs="?",
        metavar="NAME",
        type=str.lower,
        choices=PUBLISHED,
        help="q2, draft, vision or another published file (default: list them)",
    )
    parser.add_argument(
        "--dir",
        metavar="FOLDER",
        help="where to download to (default: the last folder, or ~/.cache/dsv41-stream/models)",
    )


def run(args: argparse.Namespace) -> None:
    if args.name is None:
        _list_files()
        return
    published = PUBLISHED[args.name]
    path = _destination(published, args.dir)
    try:
        if path.exists() and path.stat().st_size >= published.size:
            _verify_existing(published, path)
        else:
            _download(published, path)
        _remember(published, path)
        _mark_verified(path)
    except OSError as error:
        remedy = "Name a folder that you can write to with --dir."
        if error.errno in _NO_ROOM:
            remedy = "What has arrived is kept: make room, and the same command continues."
        raise StreamError(f"{error.filename or path}: {error.strerror}. {remedy}") from error

    print(path)
    if published.role == "model":
        named = "" if pulled_model() == path else f" {shlex.quote(str(path))}"
        notice(f"The sha256 matches. Now: dsv41-stream run{named}")
    elif published.role == "draft":
        notice(f"The sha256 matches. Now: dsv41-stream run --draft {shlex.quote(str(path))}")
    else:
        notice("The sha256 matches.")


def _list_files() -> None:
    for name, published in PUBLISHED.items():
        path = pulled_path(published)
        partial = partial_path(path)
        print(f"{name:<15}{format_size(published.size):>10}  {published.summary}")
        print(f"{'':<27}{published.repository.name}: {published.file_name}")
        if path.is_file():
            print(f"{'':<27}pulled: {path}")
        elif partial.is_file():
            print(f"{'':<27}{100 * partial.stat().st_size // published.size}% pulled: {partial}")
    print("\nTo fetch one: dsv41-stream pull NAME [--dir FOLDER]")


def _destination(published: Published, folder: str | None) -> Path:
    """The path to download to, given --dir."""
    if folder == "":
        raise InputError("--dir is empty. Name a folder, or leave it out.")
    if folder is not None:
        path = Path(os.path.expanduser(folder)).absolute() / published.file_name
        if path.parent.resolve() != default_path(published).parent.resolve():
            return path
        if path.is_symlink():  # the user wants the file itself here now
            path.unlink()
    path = pulled_path(published)
    if default_path(published).is_symlink() and not path.parent.is_dir():
        raise InputError(
            f"This file was pulled to {path.parent}, which is not there now. Mount its drive, or "
            "name another folder with --dir."
        )
    return path


def _remember(published: Published, path: Path) -> None:
    """Link a file in another folder into the cache folder, so that commands find it."""
    link = default_path(published)
    if path == pulled_path(published):
        return
    if os.path.exists(link) and not (link.is_symlink() and path.exists()):
        return  # keep a complete copy, unless it is only a link and this one is complete too
    try:
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(path)
    except OSError as error:
        notice(f"{link.parent}: {error.strerror}. Commands will find the file only if you name it.")


def _mark_verified(path: Path) -> None:
    """Mark a verified file that has holes, so that the engine accepts it.

    ZFS stores real zeros as holes, which otherwise mean an unfinished download.
    """
    with path.open("rb") as file:
        has_holes = os.lseek(file.fileno(), 0, os.SEEK_HOLE) < os.fstat(file.fileno()).st_size
    if has_holes:
        with contextlib.suppress(OSError):  # then the engine's refusal says what to do
            Path(f"{path}.verified").touch()


def _verify_existing(published: Published, path: Path) -> None:
    notice(f"{path} is there already. Checking it.")
    with path.open("rb") as file:
        found = _hash(file).hexdigest()
    if found != published.sha256:
        raise StreamError(f"{_wrong_hash(published, path, found)} {_LEFT_ALONE}")


def _download(published: Published, path: Path) -> None:
    """Download or resume `path`. It has a `.partial` name until its hash is right."""
    from .hub_stream import HubStream

    partial = partial_path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists() and partial.exists():
        raise InputError(f"{path} and {partial.name} are both unfinished. Delete the shorter one.")
    begun = path if path.exists() else partial  # another tool may have begun it, under its own name
    have = begun.stat().st_size if begun.exists() else 0
    _check_room(path, published.size - have)
    stream = HubStream(published, warn=notice)
    if have < published.size:
        stream.check()

    with begun.open("a+b") as file:
        _lock(file, begun)
        if begun == path:
            if not _is_prefix(file, have, stream.read):
                raise InputError(
                    f"{path} exists and is not a part of the published file. {_LEFT_ALONE}"
                )
            path.rename(partial)
        _remember(published, path)
        notice(
            f"{'Continuing' if have else 'Downloading'} {published.file_name} "
            f"({format_size(published.size)}) from {published.repository.name} to {path.parent}."
        )
        digest = _hash(file)
        start = file.tell()
        with Progress("Downloading") as bar:
            ranges = stream.ranges(start, lambda done: bar(done - start, published.size - start))
            with contextlib.closing(ranges):
                for data in ranges:
                    file.write(data)  # in order, so the file is always a prefix of the whole
                    settle(file)
                    digest.update(data)

        if path.exists():
            raise InputError(f"{path} has appeared during the download. {_LEFT_ALONE}")
        if digest.hexdigest() != published.sha256:
            if begun == path and have:  # it differs between the samples: restore it
                file.truncate(have)
                partial.rename(path)
                raise StreamError(f"Continuing {path} gave the wrong sha256. {_LEFT_ALONE}")
            damaged = partial.rename(path.with_name(f"{path.name}.damaged"))
            wrong = _wrong_hash(published, damaged, digest.hexdigest())
            raise StreamError(f"{wrong} It will not be used. Delete it, and pull again.")
        partial.rename(path)


def _is_prefix(file: BinaryIO, size: int, read: Callable[[int, int], bytearray]) -> bool:
    """Whether the file is a prefix of the published one, judging by `SAMPLES` places."""
    length = min(SAMPLE_BYTES, size)
    starts = sorted({(size - length) * i // (SAMPLES - 1) for i in range(SAMPLES)})
    return all(os.pread(file.fileno(), length, at) == read(at, length) for at in starts)


def _check_room(path: Path, needed: int) -> None:
    free = shutil.disk_usage(path.parent).free
    if free < needed:
        raise InputError(
            f"{path.name} needs {format_size(needed)} more, and {path.parent} has "
            f"{format_size(free)} free. Make room, or name a folder on another drive with --dir."
        )


def _lock(file: BinaryIO, path: Path) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(f"Another `pull` is writing {path}. Wait for it, or stop it.") from None
    except OSError:
        pass  # a file system without locks: the hash check still catches two writers


def _hash(file: BinaryIO) -> hashlib._Hash:
    """Hash the whole file, leaving nothing in the page cache."""
    digest = hashlib.sha256()
    size = os.fstat(file.fileno()).st_size
    file.seek(0)
    with Progress("Checking") as progress:
        while data := file.read(HASH_BYTES):
            digest.update(data)
            os.posix_fadvise(file.fileno(), 0, file.tell(), os.POSIX_FADV_DONTNEED)
            progress(file.tell(), size)
    return digest


def _wrong_hash(published: Published, path: Path, found: str) -> str:
    return f"{path} has the sha256 {found}, and the published file has {published.sha256}."
