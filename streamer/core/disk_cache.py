"""Conversations on disk, under a size cap.

A file is a saved context. Its name is the whole index: `v1-LENGTH_DIGEST-...context` lists the
prompt's checkpoints and its stem, each with a digest of the tokens up to there.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from dsv41_stream.chat.prompts import Ids, Prompt
from dsv41_stream.errors import DeviceError, InputError, StreamError
from dsv41_stream.executor.base import Executor, FilePath
from dsv41_stream.kv_cache.serialization import DamagedFile
from dsv41_stream.memory.sizes import parse_size

from .sequence import SequenceState

_NAME = re.compile(r"v1(-\d{1,9}_[0-9a-f]{16})+\.context")
_Mark = tuple[int, str]  # a length, and the digest of that many tokens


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


class DiskPrefixCache:
    """`owner` tells apart the models that share a folder. A disk fault costs only the reuse."""

    def __init__(
        self, executor: Executor, folder: Path, cap: int, owner: str, warn: Callable[[str], object]
    ) -> None:
        self._executor = executor
        self._folder = folder
        self._cap = cap
        self._owner = owner
        self._warn = warn
        self._unusable: set[Path] = set()  # by this engine; one with a longer context may use them
        with contextlib.suppress(OSError):  # the next save reports it
            self._trim()

    def find(self, tokens: Ids, longer_than: int) -> Path | None:
        """The file that is known to share the most tokens, if that is more than `longer_than`."""
        files = {path: marks for path, marks in self._files().items() if path not in self._unusable}
        known = self._marks(tokens, (length for marks in files.values() for length, _ in marks))
        hits = [(mark[0], path) for path, marks in files.items() for mark in marks if mark in known]
        length, path = max(hits, default=(0, None))
        return path if length > longer_than else None

    def load(self, path: Path, sequence: SequenceState) -> bool:
        try:
            sequence.load(self._executor, path)
        except InputError as error:
            self._unusable.add(path)
            if isinstance(error, DamagedFile):
                self._warn(f"A saved conversation is dropped, and will be read again. {error}")
                with contextlib.suppress(OSError):
                    path.unlink()
            else:
                self._warn(f"A saved conversation is kept, but cannot be used now. {error}")
            return False
        with contextlib.suppress(OSError):
            path.touch()
        return True

    def save(self, sequence: SequenceState, prompt: Prompt) -> None:
        held = prompt.tokens[: len(sequence.tokens)]  # a cancelled prompt was read only in part
        if not len(held):
            return
        marks = sorted(self._marks(held, [*prompt.checkpoints, min(prompt.stem, len(held))]))
        name = "-".join(["v1", *(f"{length}_{digest}" for length, digest in marks)])
        path = self._folder / f"{name}.context"
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # it may have been deleted
            self._write(sequence, path)
            self._unusable.discard(path)
            if path.stat().st_size > self._cap:
                path.unlink()
                self._warn("A conversation was not saved: it is larger than the size cap.")
                return
            self._delete_earlier_turns(held, path)
            self._trim()
        except DeviceError:
            raise
        except (StreamError, OSError) as error:
            self._warn(f"A conversation was not saved. {error}")

    def _write(self, sequence: SequenceState, path: Path) -> None:
        """On a drive that is smaller than the cap, the oldest make room, if that can be enough."""
        while True:
            try:
                return sequence.save(self._executor, path)
            except StreamError as error:
                files = self._newest_first()
                room = shutil.disk_usage(self._folder).free + sum(size for _, size in files)
                is_full = getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
                if not (is_full and files and room >= self._executor.num_bytes(sequence.kv_id)):
                    raise
                oldest, _ = files[-1]
                oldest.unlink(missing_ok=True)

    def _delete_earlier_turns(self, tokens: Ids, newest: Path) -> None:
        stems = {path: marks[-1] for path, marks in self._files().items() if path != newest}
        known = self._marks(tokens, (length for length, _ in stems.values()))
        for path, stem in stems.items():
            if stem in known:
                path.unlink(missing_ok=True)

    def _files(self) -> dict[Path, list[_Mark]]:
        files = {}
        for path in self._folder.glob("*.context"):
            if _NAME.fullmatch(path.name):
                pairs = re.findall(r"(\d+)_(\w+)", path.stem)
                files[path] = [(int(length), digest) for length, digest in pairs]
        return files

    def _marks(self, tokens: Ids, lengths: Iterable[int]) -> set[_Mark]:
        digest = hashlib.sha256(os.fsencode(self._owner))
        marks = set()
        done = 0
        for length in sorted({length for length in lengths if length <= len(tokens)}):
            digest.update(tokens[done:length].tobytes())
            marks.add((length, digest.hexdigest()[:16]))
            done = length
        return marks

    def _newest_first(self) -> list[tuple[Path, int]]:
        """Each file, and its size."""
        found = {path: path.stat() for path in self._files()}
        order = sorted(found, key=lambda path: found[path].st_mtime_ns, reverse=True)
        return [(path, found[path].st_size) for path in order]

    def _trim(self) -> None:
        total = 0
        for path, size in self._newest_first():
            total += size
            if total > self._cap:
                path.unlink(missing_ok=True)
