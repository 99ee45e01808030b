"""Conversations on disk, under a size cap.

A file is a saved context. Its name is the whole index: `v1-LENGTH_DIGEST-...context` lists the
prompt's checkpoints and its stem, each with a digest of the tokens up to there.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from dsv41_stream.chat.prompts import Ids, Prompt
from dsv41_stream.errors import StreamError

if TYPE_CHECKING:
    from dsv41_stream.api.context import Context

_NAME = re.compile(r"v1(-\d{1,9}_[0-9a-f]{16})+\.context")
_Mark = tuple[int, str]


class DiskPrefixCache:
    """`owner` tells apart the models that share a folder. A disk fault costs only the reuse."""

    def __init__(self, folder: Path, cap: int, owner: str, warn: Callable[[str], None]) -> None:
        self._folder, self._cap, self._owner, self._warn = folder, cap, owner, warn
        with contextlib.suppress(OSError):  # the next save reports it
            self._trim()

    def find(self, tokens: Ids) -> tuple[int, Path | None]:
        """The file that is known to share the most tokens, and how many."""
        files = self._files()
        known = self._marks(tokens, (length for marks in files.values() for length, _ in marks))
        hits = [(mark[0], path) for path, marks in files.items() for mark in marks if mark in known]
        return max(hits) if hits else (0, None)

    def load(self, path: Path, context: Context) -> None:
        """Leaves the context empty if the file cannot be used."""
        try:
            context.load(path)
            path.touch()
        except (StreamError, OSError) as error:
            self._warn(f"A saved conversation is dropped, and will be read again. {error}")
            with contextlib.suppress(OSError):
                path.unlink()

    def save(self, context: Context, prompt: Prompt) -> None:
        held = prompt.tokens[: len(context.tokens)]  # a cancelled prompt was read only in part
        if not len(held):
            return
        marks = sorted(self._marks(held, [*prompt.checkpoints, min(prompt.stem, len(held))]))
        name = "-".join(["v1", *(f"{length}_{digest}" for length, digest in marks)])
        path = self._folder / f"{name}.context"
        try:
            files = self._files()
            context.save(path)
            if path.stat().st_size > self._cap:
                path.unlink()
                self._warn("A conversation was not saved: it is larger than the size cap.")
                return
            known = self._marks(held, (marks[-1][0] for marks in files.values()))
            for other, (*_, stem) in files.items():
                if stem in known and other != path:  # an earlier turn of this conversation
                    other.unlink(missing_ok=True)
            self._trim()
        except (StreamError, OSError) as error:
            self._warn(f"A conversation was not saved. {error}")

    def _files(self) -> dict[Path, list[_Mark]]:
        paths = (path for path in self._folder.glob("*.context") if _NAME.fullmatch(path.name))
        return {
            path: [
                (int(length), digest) for length, digest in re.findall(r"(\d+)_(\w+)", path.stem)
            ]
            for path in paths
        }

    def _marks(self, tokens: Ids, lengths: Iterable[int]) -> set[_Mark]:
        digest, done, marks = hashlib.sha256(os.fsencode(self._owner)), 0, set()
        for length in sorted({length for length in lengths if length <= len(tokens)}):
            digest.update(tokens[done:length].tobytes())
            marks.add((length, digest.hexdigest()[:16]))
            done = length
        return marks

    def _trim(self) -> None:
        found = [(path.stat(), path) for path in self._files()]
        total = 0
        for status, path in sorted(found, key=lambda pair: -pair[0].st_mtime_ns):
            total += status.st_size
            if total > self._cap:
                path.unlink(missing_ok=True)
