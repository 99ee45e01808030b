"""Conversations on disk, under a size cap. Each is a saved context, named as in state_index.py.

Version 2 of the names mixes the model's identity into the digests. Version 1 had only the name and
the size of the model's file. Such files are still reused, but only by the first model that finds
them under that name and size: it claims them with an empty file, `v1-OWNER-IDENTITY.claim`.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from dsv41_stream.chat.prompts import Ids, Prompt
from dsv41_stream.common.sizes import parse_size
from dsv41_stream.common.types import FilePath
from dsv41_stream.core.sequence import SequenceState
from dsv41_stream.errors import Cancelled, DeviceError, InputError, StreamError
from dsv41_stream.kv_cache.serialization import DamagedFile, UnreadableFile
from dsv41_stream.runtime.models.base import Model

from .context_files import Storage
from .index import Mark, StateIndex, file_name, parse_name

VERSION = 2


class Owner(NamedTuple):
    """What tells apart the engines that share a folder."""

    identity: str
    settings: str  # the options that change the state
    file: str  # the name and the size of the model's file, for version 1
    revision: str | None


def owner_of(model: Model, kv: str, backend: str) -> Owner:
    settings = f"{kv} {backend}"
    if model.weights.dense_format != "file":
        settings += f" {model.weights.dense_format}"
    if model.tail_window:
        settings += " bounded"
    files = model.files
    file = f"{files.path.name} {files.files[0].size}"
    return Owner(files.identity, settings, file, model.revision)


def prepare_folder(name: FilePath, size: str | int) -> tuple[Path, int]:
    """The folder and its cap in bytes, so that a bad one is refused before the model is loaded."""
    folder = Path(os.path.expanduser(name)).absolute()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
            raise PermissionError(errno.EACCES, "Permission denied")
        return folder, parse_size(size, shutil.disk_usage(folder).total)
    except OSError as error:
        raise InputError(
            f"Conversations cannot be kept in {folder}: {error.strerror}. Name another folder."
        ) from error


class _Match(NamedTuple):
    name: str
    is_continued: bool  # the prompt is the saved conversation's next turn


class DiskPrefixCache:
    """Trouble with the folder costs only the reuse. Calls come from one thread at a time."""

    def __init__(
        self,
        storage: Storage,
        folder: Path,
        cap: int,
        owner: Owner,
        warn: Callable[[str], object],
    ) -> None:
        self._storage = storage
        self._folder = folder
        self._cap = cap
        self._owner = owner
        self._warn = warn
        self._index = StateIndex()
        self._indexed: tuple[int, int] | None = None  # the folder's stamp when the index was right
        self._reads_version_1 = False
        self._match: _Match | None = None  # found, and not loaded yet
        self._unusable: set[str] = set()  # by this engine; one with a longer context may use them
        self._unreadable: set[str] = set()  # for this prompt; the next one tries them again
        with contextlib.suppress(OSError), self._changing():  # the next save reports it
            self._trim()

    def find(self, tokens: Ids, longer_than: int, salt: bytes = b"") -> Path | None:
        """The file that is known to share the most tokens, if that is more than `longer_than`.

        No `save` deletes that file before the next `load` or `find`.
        """
        self._match = None
        with contextlib.suppress(OSError):  # what is indexed already may still be there
            self._catch_up()
        marks = [mark for mark in self._known_marks(tokens, salt) if mark.length > longer_than]
        for _, name in self._index.matches(marks):
            if name not in self._unusable and name not in self._unreadable:
                _, its_marks = parse_name(name) or (0, [])
                self._match = _Match(name, its_marks[-1] in marks)
                return self._folder / name
        self._unreadable.clear()
        return None

    def load(self, path: Path, sequence: SequenceState) -> bool:
        match = self._match
        self._match = None
        try:
            sequence.load(self._storage, path)
        except (Cancelled, DeviceError):
            raise
        except (StreamError, OSError) as error:
            self._set_aside(path.name, error)
            return False
        self._unreadable.clear()
        with contextlib.suppress(OSError), self._changing():
            # The conversation is in memory again, so its file is the cheapest one to lose.
            if match and match.is_continued and self._index.total_bytes() > self._cap:
                self._delete(path.name)
            else:
                os.utime(path)
                self._index.add(path.name, path.stat())
            self._trim()
        return True

    def _set_aside(self, name: str, error: Exception) -> None:
        if isinstance(error, DamagedFile):
            self._unusable.add(name)
            with contextlib.suppress(OSError), self._changing():
                self._delete(name)
            self._warn(f"A saved conversation is dropped, and will be read again. {error}")
            return
        will_last = isinstance(error, InputError) and not isinstance(error, UnreadableFile)
        (self._unusable if will_last else self._unreadable).add(name)
        self._warn(f"A saved conversation is kept, but cannot be used now. {error}")

    def save(self, sequence: SequenceState, prompt: Prompt) -> bool:
        """Whether the conversation is now on disk."""
        held = prompt.tokens[: len(sequence.tokens)]  # a cancelled prompt was read only in part
        if not len(held):
            return False
        lengths = sorted({*prompt.checkpoints, min(prompt.stem, len(held))})
        marks = _marks(self._seed(VERSION, prompt.salt), held, lengths)
        path = self._folder / file_name(VERSION, marks)
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # it may have been deleted
            with self._changing():
                self._write(sequence, path)
                self._unusable.discard(path.name)
                status = path.stat()
                if status.st_size > self._cap:
                    self._delete(path.name)
                    raise StreamError("It is larger than the size cap.")
                self._index.add(path.name, status)
                with contextlib.suppress(OSError):  # the next save tries again
                    self._delete_earlier_turns(held, prompt.salt, path.name)
                    self._trim(newest=path.name)
        except (Cancelled, DeviceError):
            raise
        except (StreamError, OSError) as error:
            self._warn(f"A conversation was not saved. {error}")
            return False
        return True

    def _write(self, sequence: SequenceState, path: Path) -> None:
        """On a drive that is smaller than the cap, the oldest make room, if that can be enough."""
        while True:
            try:
                return sequence.save(self._storage, path)
            except StreamError as error:
                if getattr(error.__cause__, "errno", None) not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                names = (entry.name for entry in self._index.oldest_first())
                oldest = next((name for name in names if name != self._wanted), None)
                room = shutil.disk_usage(self._folder).free + self._index.total_bytes(self._wanted)
                if not oldest or room < self._storage.num_bytes(sequence.kv_id):
                    raise
                self._delete(oldest)

    @property
    def _wanted(self) -> str | None:
        return self._match.name if self._match else None

    def _delete_earlier_turns(self, tokens: Ids, salt: bytes, newest: str) -> None:
        for _, name in self._index.matches(self._known_marks(tokens, salt), stems_only=True):
            if name not in (newest, self._wanted):
                self._delete(name)

    def _trim(self, newest: str | None = None) -> None:
        """A file that is about to be loaded does not count: `load` trims again."""
        excess = self._index.total_bytes(without=self._wanted) - self._cap
        if excess <= 0:
            return
        deleted = []
        for name, size, used_ns in self._index.oldest_first():
            if name not in (newest, self._wanted) and self._delete_if_unused(name, used_ns):
                deleted.append(name)
                excess -= size
                if excess <= 0:
                    break
        self._index.remove(*deleted)
        self._unusable.difference_update(deleted)

    def _delete_if_unused(self, name: str, since_ns: int) -> bool:
        """Whether the file is gone. One that another engine has just used gets a second chance."""
        path = self._folder / name
        try:
            status = path.stat()
            if status.st_mtime_ns > since_ns:
                self._index.add(name, status)
                return False
            path.unlink()
        except OSError as error:
            return isinstance(error, FileNotFoundError)
        return True

    def _delete(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)
        self._index.remove(name)
        self._unusable.discard(name)

    def _stamp(self) -> tuple[int, int]:
        status = self._folder.stat()
        return status.st_ino, status.st_mtime_ns

    def _catch_up(self) -> None:
        """Lists the folder only if someone else has changed it."""
        try:
            stamp = self._stamp()
        except (FileNotFoundError, NotADirectoryError):
            self._index = StateIndex()
            self._indexed = None
            raise
        if stamp != self._indexed:
            self._index.scan(self._folder)
            self._reads_version_1 = self._index.has_version(1) and self._claim_version_1()
            self._indexed = stamp

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """Around our own changes, which keep the index right. After an error, it is rebuilt."""
        self._catch_up()
        self._indexed = None
        yield
        self._indexed = self._stamp()

    def _claim_version_1(self) -> bool:
        """Whether the version 1 files for this file's name and size belong to these weights."""
        prefix = f"v1-{hashlib.sha256(os.fsencode(self._owner.file)).hexdigest()[:16]}-"
        own = self._folder / f"{prefix}{self._owner.identity[:32]}.claim"
        if own.exists():
            return True
        with os.scandir(self._folder) as entries:
            if any(entry.name.startswith(prefix) for entry in entries):
                return False
        with contextlib.suppress(OSError):  # a full drive must not cost the old conversations
            own.touch(mode=0o600)
        return True

    def _seed(self, version: int, salt: bytes) -> bytes:
        identity, settings, file, revision = self._owner
        if version == 1:
            return os.fsencode(f"{file} {settings}")
        return f"{identity} {revision} {settings} {salt.hex()}\n".encode()

    def _known_marks(self, tokens: Ids, salt: bytes) -> list[Mark]:
        """The marks of `tokens`, at each length where some file has one."""
        versions = (1, VERSION) if self._reads_version_1 and not salt else (VERSION,)
        marks = []
        for version in versions:
            lengths = self._index.lengths(version, up_to=len(tokens))
            marks += _marks(self._seed(version, salt), tokens, lengths)
        return marks


def _marks(seed: bytes, tokens: Ids, lengths: Iterable[int]) -> list[Mark]:
    """`lengths` ascend. Those past the end of `tokens` get no mark."""
    digest = hashlib.sha256(seed)
    marks = []
    done = 0
    for length in lengths:
        if length <= len(tokens):
            digest.update(tokens[done:length].tobytes())
            marks.append(Mark(length, int.from_bytes(digest.digest()[:8])))
            done = length
    return marks
