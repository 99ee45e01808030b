"""Opens the copies that `mirrors` names, checks them against the model, and times each drive."""

from __future__ import annotations

import hashlib
import os
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from time import perf_counter

import numpy as np

from dsv41_stream.common.folders import cache_folder
from dsv41_stream.common.published import locate
from dsv41_stream.common.types import Bytes, Progress
from dsv41_stream.errors import InputError, ReadError
from dsv41_stream.expert_store.files import Extent, ModelFile
from dsv41_stream.expert_store.memory import allocate
from dsv41_stream.expert_store.mirrors import Drive, MirrorFile, Mirrors, dropped, identity
from dsv41_stream.expert_store.read_pool import THREADS, Read
from dsv41_stream.expert_store.readers import FileReader
from dsv41_stream.runtime.gguf.shards import model_paths

PIECE = 1 << 20
SAMPLES = 128  # pieces of each file that every start compares
TIMED_PIECES = 1024
TIMED_SECONDS = 0.3

Copies = dict[ModelFile, ModelFile]
Notice = Callable[[str], object]


class Unfit(Exception):
    """Why a mirror cannot be used."""


@contextmanager
def mirrored(
    reader: FileReader,
    files: Sequence[ModelFile],
    paths: Sequence[str | os.PathLike[str]],
    progress: Progress,
    notice: Notice | None,
) -> Iterator[tuple[str, ...]]:
    """Lets `reader` use the good copies of `files`, and gives a note for each of the others.

    Enter it before the weights are loaded, whose memory it uses, and close `reader` inside it.
    """
    notice = notice or (lambda text: None)
    with ExitStack() as opened:
        notes = []
        drives: list[Drive] = []
        for path in paths:
            name = os.fspath(path)
            try:
                with ExitStack() as trial:
                    copies = _open_copies(name, files, trial)
                    _refuse_repeats(copies, drives)
                    _verify(name, copies, reader.kind, progress, notice)
                    drives.append(Drive(name, copies, _speed(copies.values(), reader.kind)))
                    opened.push(trial.pop_all())
            except Unfit as why:
                notes.append(dropped(name, why))
        if drives:
            home = Drive("", {file: file for file in files}, _speed(files, reader.kind))
            reader.mirrors = Mirrors(home, drives, notice)
        yield tuple(notes)


def unfit_mirrors(files: Sequence[ModelFile], paths: Sequence[str | os.PathLike[str]]) -> list[str]:
    """For a plan: a note for each mirror that is unfit, as far as names and sizes show."""
    notes = []
    drives: list[Drive] = []
    with ExitStack() as opened:
        for path in paths:
            name = os.fspath(path)
            try:
                copies = _open_copies(name, files, opened)
                _refuse_repeats(copies, drives)
                drives.append(Drive(name, copies, speed=0))
            except Unfit as why:
                notes.append(dropped(name, why))
    return notes


def _open_copies(name: str, files: Sequence[ModelFile], opened: ExitStack) -> Copies:
    copies: Copies = {}
    try:
        for file, copy_path in _find_copies(locate(name), files):
            copy = copies[file] = opened.enter_context(closing(MirrorFile(copy_path)))
            if copy.size != file.size:
                raise Unfit(
                    f"{copy.path} has {copy.size:,} bytes, and {file.path} has {file.size:,}. "
                    "Copy it again."
                )
    except InputError as error:
        raise Unfit(error) from error
    except OSError as error:
        raise Unfit(f"{name}: {error.strerror}. Check the path.") from error
    return copies


def _find_copies(path: Path, files: Sequence[ModelFile]) -> list[tuple[ModelFile, Path]]:
    """Under the model's own names, any of its shards will do. Under others it must be whole."""
    if path.is_dir() or (path.exists() and path.name in (file.path.name for file in files)):
        folder = path if path.is_dir() else path.parent
        found = [(file, folder / file.path.name) for file in files]
        if found := [(file, copy) for file, copy in found if copy.exists()]:
            return found
    paths = model_paths(path)
    if len(paths) != len(files):
        raise Unfit(f"It has {len(paths)} file(s), and the model has {len(files)}. Copy it again.")
    return list(zip(files, paths, strict=True))


def _refuse_repeats(copies: Copies, drives: Sequence[Drive]) -> None:
    for file, copy in copies.items():
        for other in [file, *(drive.copies.get(file, file) for drive in drives)]:
            if os.path.sameopenfile(copy.fd, other.fd):
                raise Unfit(f"It is {other.path} itself. Name a copy on another drive.")


def _verify(name: str, copies: Copies, kind: str, progress: Progress, notice: Notice) -> None:
    """Compares every byte once. While neither file changes, later starts compare only samples."""
    receipts = {file: _receipt(file, copy) for file, copy in copies.items()}
    unproven = [file for file in copies if not os.path.exists(receipts[file])]
    total = sum(file.size for file in unproven)
    done = 0
    if unproven:
        notice(f"Comparing the mirror {name} with the model. This is done once.")
    for file, copy in copies.items():
        starts: Sequence[int] = range(0, file.size, PIECE)
        if file not in unproven:
            starts = random.SystemRandom().sample(starts, min(SAMPLES, len(starts)))
        try:
            for size in _compare(file, copy, starts, kind):
                if file in unproven:
                    done += size
                    progress(done, total)
        except Unfit:
            with suppress(OSError):
                receipts[file].unlink()
            raise
        with suppress(OSError):  # then the next start compares it all again
            receipts[file].parent.mkdir(parents=True, exist_ok=True)
            receipts[file].touch()


def _receipt(file: ModelFile, copy: ModelFile) -> Path:
    """The path of an empty file, which exists once these two files were found equal."""
    pair = repr((identity(file), identity(copy)))
    return cache_folder() / "mirrors" / hashlib.sha256(pair.encode()).hexdigest()[:32]


def _compare(file: ModelFile, copy: ModelFile, starts: Sequence[int], kind: str) -> Iterator[int]:
    """Yields the size of each piece that is the same in both."""
    with closing(FileReader(kind)) as reader:
        ours = _read_pieces(reader, ((file, start) for start in starts), THREADS // 2)
        theirs = _read_pieces(reader, ((copy, start) for start in starts), THREADS // 2)
        for start, expected, found in zip(starts, ours, theirs, strict=True):
            unit = np.uint8 if len(found) % 8 else np.uint64  # words compare faster than bytes
            if not np.array_equal(expected.view(unit), found.view(unit)):
                at = start + int((expected != found).argmax())
                raise Unfit(f"{copy.path} differs from {file.path} at byte {at:,}. Copy it again.")
            yield len(found)


def _speed(files: Iterable[ModelFile], kind: str) -> float:
    """Bytes a second, for pieces in a random order."""
    largest = max(files, key=lambda file: file.size)
    starts = range(0, largest.size, PIECE)
    chosen = random.SystemRandom().sample(starts, min(TIMED_PIECES, len(starts)))
    with closing(FileReader(kind)) as reader:
        began = perf_counter()
        for _ in _read_pieces(reader, ((largest, start) for start in chosen), THREADS):
            if perf_counter() - began > TIMED_SECONDS:
                break
        return reader.bytes_read / (perf_counter() - began)


def _read_pieces(
    reader: FileReader, places: Iterable[tuple[ModelFile, int]], depth: int
) -> Iterator[Bytes]:
    """Each piece's bytes, valid until the next are taken, with `depth` reads in flight."""
    rooms = allocate(depth * PIECE, huge=False).reshape(depth, PIECE)
    reading: deque[tuple[Read, Extent, Bytes]] = deque()

    def take() -> Bytes:
        read, extent, room = reading.popleft()
        try:
            read.result()
        except ReadError as error:
            if isinstance(extent.file, MirrorFile):
                raise Unfit(error) from error
            raise
        return room[: extent.size]

    for number, (file, start) in enumerate(places):
        if len(reading) == depth:
            yield take()
        extent = Extent(file, start, min(PIECE, file.size - start))
        room = rooms[number % depth, : extent.room]
        reading.append((reader.submit(extent, room), extent, room))
    while reading:
        yield take()
