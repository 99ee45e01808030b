"""The engine thread's side of the state folder. Any trouble with it costs only reuse."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from dsv41_stream.chat.prompts import Prompt

from .background.threads import HelperPool
from .disk.context_files import Drive, DriveStalled, Operation
from .disk.prefix_cache import DiskPrefixCache
from .sequence import SequenceState

T = TypeVar("T")


class StateFolder:
    """Runs a `DiskPrefixCache` on helper threads."""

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
        """None if the function fails or hangs."""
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
