"""The prefix cache on disk (`state_dir`): saved contexts under a size cap, named as in index.py.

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
from typing import NamedTuple, TypeVar

from dsv41_stream.chat.prompts import Ids, Prompt
from dsv41_stream.common.sizes import parse_size
from dsv41_stream.common.types import FilePath
from dsv41_stream.core.background.operations import Drive, DriveStalled, Operation
from dsv41_stream.core.background.threads import HelperPool, on_engine_thread
from dsv41_stream.core.sequence import SequenceState
from dsv41_stream.errors import Cancelled, DeviceError, InputError, StreamError
from dsv41_stream.executor import Executor
from dsv41_stream.kv_cache.serialization import DamagedFile, UnreadableFile
from dsv41_stream.runtime.models.base import Model

from .context_files import load_conversation, save_context
from .index import FolderIndex, PrefixHash, file_name, parse_name

T = TypeVar("T")
VERSION = 2


class CacheKey(NamedTuple):
    """What is hashed with the tokens, so that engines that share a folder never mix up state."""

    identity: str
    settings: str  # the options that change the state
    file: str  # the name and the size of the model's file, for version 1
    revision: str | None


def cache_key(model: Model, kv: str, backend: str) -> CacheKey:
    settings = f"{kv} {backend}"
    if model.weights.dense_format != "file":
        settings += f" {model.weights.dense_format}"
    if model.tail_window:
        settings += " bounded"
    files = model.files
    file = f"{files.path.name} {files.files[0].size}"
    return CacheKey(files.identity, settings, file, model.revision)


def prepare_folder(name: FilePath, size: str | int) -> tuple[Path, int]:
    """Create and check the folder before the model loads. Returns it, and its cap in bytes."""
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
    """Finds, loads and saves conversations. Its methods block, so `StateFolder` calls them."""

    def __init__(
        self,
        executor: Executor,
        folder: Path,
        cap: int,
        key: CacheKey,
        warn: Callable[[str], object],
    ) -> None:
        self._executor = executor
        self._folder = folder
        self._cap = cap
        self._key = key
        self._warn = warn
        self._index = FolderIndex()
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
        hashes = self._known_hashes(tokens, salt, longer_than)
        for _, name in self._index.matches(hashes):
            if name not in self._unusable and name not in self._unreadable:
                _, its_hashes = parse_name(name) or (0, [])
                self._match = _Match(name, its_hashes[-1] in hashes)
                return self._folder / name
        self._unreadable.clear()
        return None

    def load(self, path: Path, sequence: SequenceState) -> bool:
        """Load what `find` returned. Returns whether that worked."""
        match = self._match
        self._match = None
        try:
            load_conversation(self._executor, sequence, path)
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
            self._warn(f"A saved conversation is dropped, and will be computed again. {error}")
            return
        will_last = isinstance(error, InputError) and not isinstance(error, UnreadableFile)
        (self._unusable if will_last else self._unreadable).add(name)
        self._warn(f"A saved conversation is kept, but cannot be used now. {error}")

    def save(self, sequence: SequenceState, prompt: Prompt) -> bool:
        """Returns whether the conversation is now on disk."""
        held = prompt.tokens[: len(sequence.tokens)]  # a cancelled prefill got only this far
        if not len(held):
            return False
        lengths = sorted({*prompt.checkpoints, min(prompt.reusable_length, len(held))})
        hashes = _prefix_hashes(self._seed(VERSION, prompt.salt), held, lengths)
        path = self._folder / file_name(VERSION, hashes)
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
        """If the drive is full, delete the oldest files, provided that this can make room."""
        while True:
            try:
                return save_context(self._executor, sequence, path)
            except StreamError as error:
                if getattr(error.__cause__, "errno", None) not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                names = (entry.name for entry in self._index.oldest_first())
                oldest = next((name for name in names if name != self._matched_name), None)
                room = shutil.disk_usage(self._folder).free + self._index.total_bytes(
                    self._matched_name
                )
                needed = on_engine_thread(lambda: self._executor.num_bytes(sequence.kv_id))
                if not oldest or room < needed:
                    raise
                self._delete(oldest)

    @property
    def _matched_name(self) -> str | None:
        return self._match.name if self._match else None

    def _delete_earlier_turns(self, tokens: Ids, salt: bytes, newest: str) -> None:
        for _, name in self._index.matches(self._known_hashes(tokens, salt), stems_only=True):
            if name not in (newest, self._matched_name):
                self._delete(name)

    def _trim(self, newest: str | None = None) -> None:
        """Delete the oldest files past the cap. One that is about to be loaded does not count."""
        excess = self._index.total_bytes(without=self._matched_name) - self._cap
        if excess <= 0:
            return
        deleted = []
        for name, size, used_ns in self._index.oldest_first():
            if name not in (newest, self._matched_name) and self._delete_if_unused(name, used_ns):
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
        """Update the index. It lists the folder only if another process has changed that."""
        try:
            stamp = self._stamp()
        except (FileNotFoundError, NotADirectoryError):
            self._index = FolderIndex()
            self._indexed = None
            raise
        if stamp != self._indexed:
            self._index.scan(self._folder)
            self._reads_version_1 = self._index.has_version(1) and self._claim_version_1()
            self._indexed = stamp

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """Wraps our own changes, which update the index. After an error, it is scanned again."""
        self._catch_up()
        self._indexed = None
        yield
        self._indexed = self._stamp()

    def _claim_version_1(self) -> bool:
        """Whether the version 1 files for this file's name and size belong to these weights."""
        prefix = f"v1-{hashlib.sha256(os.fsencode(self._key.file)).hexdigest()[:16]}-"
        own = self._folder / f"{prefix}{self._key.identity[:32]}.claim"
        if own.exists():
            return True
        with os.scandir(self._folder) as entries:
            if any(entry.name.startswith(prefix) for entry in entries):
                return False
        with contextlib.suppress(OSError):  # a full drive must not cost the old conversations
            own.touch(mode=0o600)
        return True

    def _seed(self, version: int, salt: bytes) -> bytes:
        identity, settings, file, revision = self._key
        if version == 1:
            return os.fsencode(f"{file} {settings}")
        return f"{identity} {revision} {settings} {salt.hex()}\n".encode()

    def _known_hashes(self, tokens: Ids, salt: bytes, longer_than: int = -1) -> list[PrefixHash]:
        """The prefix hashes of `tokens`, at each length where some file has one."""
        versions = (1, VERSION) if self._reads_version_1 and not salt else (VERSION,)
        hashes = []
        for version in versions:
            lengths = self._index.lengths(version, longer_than, up_to=len(tokens))
            hashes += _prefix_hashes(self._seed(version, salt), tokens, lengths)
        return hashes


def _prefix_hashes(seed: bytes, tokens: Ids, lengths: Iterable[int]) -> list[PrefixHash]:
    """A hash of `tokens` up to each of `lengths`, which ascend. Longer ones are skipped."""
    digest = hashlib.sha256(seed)
    hashes = []
    done = 0
    for length in lengths:
        if length <= len(tokens):
            digest.update(tokens[done:length].tobytes())
            hashes.append(PrefixHash(length, int.from_bytes(digest.digest()[:8])))
            done = length
    return hashes


class StateFolder:
    """A `DiskPrefixCache` as the engine thread uses it. An error or a hang costs only reuse."""

    def __init__(
        self, disk: DiskPrefixCache, helpers: HelperPool, warn: Callable[[str], object]
    ) -> None:
        self._disk = disk
        self._drive = Drive(helpers)
        self._warn = warn
        self._is_stalled = False

    def find(self, prompt: Prompt, longer_than: int) -> Operation[Path | None]:
        """The file that shares the most tokens with the prompt, if more than `longer_than`."""
        return self._run(lambda: self._disk.find(prompt.tokens[:-1], longer_than, prompt.salt))

    def load(self, path: Path, sequence: SequenceState) -> Operation[bool | None]:
        return self._run(lambda: self._disk.load(path, sequence))

    def save(self, sequence: SequenceState, prompt: Prompt) -> Operation[object]:
        return self._run(lambda: self._disk.save(sequence, prompt))

    def _run(self, function: Callable[[], T]) -> Operation[T | None]:
        """Run `function` on a helper thread. Returns None if it fails or hangs."""
        try:
            result = yield from self._drive.run(function)
        except Exception as error:
            is_stalled = isinstance(error, DriveStalled)
            if not (is_stalled and self._is_stalled):  # one warning for each hang
                with contextlib.suppress(Exception):
                    self._warn(f"The state folder was skipped. {error}")
            self._is_stalled = is_stalled
            return None
        self._is_stalled = False
        return result
