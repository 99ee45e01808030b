"""Downloads a published file or set of shards, resumably, and verifies each hash."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from dsv41_stream.common.atomic import settle
from dsv41_stream.common.published import Published, partial_path, shard_paths
from dsv41_stream.common.sizes import format_size
from dsv41_stream.errors import InputError, StreamError
from dsv41_stream.tools.common.console import Progress, notice

from .hub_stream import HubStream, pinned_by_hub
from .records import damaged_path, link_from_cache, lock, mark_downloaded, mark_verified

HASH_BYTES = 16 << 20  # read at once
SAMPLES = 16  # places at which another tool's partial file is compared with the published one
SAMPLE_BYTES = 16 << 10
_LEFT_ALONE = "It is left as it is. Move it away, or name another folder with --dir."
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def fetch(published: Published, first: Path) -> None:
    """Put each of its files in place, the first at `first`. Those already there are checked."""
    if not published.sha256:
        published = pinned_by_hub(published)
    files = dict(zip(shard_paths(published, first), published.files(), strict=True))

    def remember_folder() -> None:
        link_from_cache(published, first)

    try:
        first.parent.mkdir(parents=True, exist_ok=True)
        _check_room(first, sum(_missing_bytes(file, path) for path, file in files.items()))
        for path, file in files.items():
            if path.exists() and path.stat().st_size >= file.size:
                _verify_existing(file, path)
            else:
                _download(file, path, on_start=remember_folder)
                mark_downloaded(path)
            mark_verified(path)
        remember_folder()
    except OSError as error:
        remedy = "Name a folder that you can write to with --dir."
        if error.errno in _NO_ROOM:
            remedy = "What has arrived is kept: make room, and the same command continues."
        raise StreamError(f"{error.filename or first}: {error.strerror}. {remedy}") from error


def _missing_bytes(published: Published, path: Path) -> int:
    sizes = [each.stat().st_size for each in (path, partial_path(path)) if each.exists()]
    return max(published.size - max(sizes, default=0), 0)


def _verify_existing(published: Published, path: Path) -> None:
    notice(f"{path} is there already. Checking it.")
    with path.open("rb") as file:
        found = _hash(file).hexdigest()
    if found != published.sha256:
        raise StreamError(f"{_wrong_hash(published, path, found)} {_LEFT_ALONE}")


def _download(published: Published, path: Path, on_start: Callable[[], None]) -> None:
    """Download or resume `path`. It has a `.partial` name until its hash is right."""
    partial = partial_path(path)
    if path.exists() and partial.exists():
        raise InputError(f"{path} and {partial.name} are both unfinished. Delete the shorter one.")
    begun = path if path.exists() else partial  # another tool may have begun it, under its own name
    have = begun.stat().st_size if begun.exists() else 0
    stream = HubStream(published, warn=notice)
    if have < published.size:
        stream.check()

    with begun.open("a+b") as file:
        lock(file, begun)
        if begun == path:
            if not _is_prefix(file, have, stream.read):
                raise InputError(
                    f"{path} exists and is not a part of the published file. {_LEFT_ALONE}"
                )
            path.rename(partial)
        on_start()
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
            damaged = partial.rename(damaged_path(path))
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
