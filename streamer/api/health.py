"""Checks that an engine can still read its model and run a step."""

from __future__ import annotations

import contextlib
import os
import random
import threading
from collections.abc import Callable
from time import monotonic

from dsv41_stream.errors import StreamError
from dsv41_stream.runtime.models.base import Model

DRIVE_SECONDS = 2.0  # a drive that takes longer to read one page counts as hung
STEP_SECONDS = 0.5  # a slower trial step goes on, and a later check sees its result


class Probe:
    """Runs a check that may hang on a daemon thread. Callers that overlap share one run."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._started = 0.0
        self._problem: str | None = None

    def run(self, check: Callable[[], str | None], seconds: float) -> str | None:
        """Return what `check` returns. Raises TimeoutError once it has run for `seconds`."""

        def target() -> None:
            self._problem = check()

        with self._lock:
            if not (self._thread and self._thread.is_alive()):
                self._started = monotonic()
                self._thread = threading.Thread(target=target, name="dsv41-health", daemon=True)
                self._thread.start()
            thread, started = self._thread, self._started
        thread.join(max(started + seconds - monotonic(), 0))
        if thread.is_alive():
            raise TimeoutError(monotonic() - started)
        return self._problem


class HealthCheck:
    def __init__(self) -> None:
        self._drive = Probe()
        self._step = Probe()

    def drive_problem(self, model: Model) -> str | None:
        """Why the model's files cannot be read, or None if they can."""
        try:
            return self._drive.run(lambda: _read_each_file(model), DRIVE_SECONDS)
        except TimeoutError as timeout:
            return f"The model's drive has not answered a read for {timeout.args[0]:.0f} s."

    def try_step(self, run_prompt: Callable[[list[int]], object]) -> None:
        """Run two random tokens, whose experts are seldom in memory, to clear an old error."""

        def step() -> None:
            with contextlib.suppress(StreamError):
                run_prompt(random.sample(range(256), 2))  # every vocabulary has 256 byte tokens

        with contextlib.suppress(TimeoutError):
            self._step.run(step, STEP_SECONDS)


def _read_each_file(model: Model) -> str | None:
    """Read one byte of each file, at a random offset that no cache is likely to hold."""
    try:
        for file in model.files.files:
            offset = random.randrange(file.size)
            os.pread(file.fd, 1, offset)
            file.drop_pages(offset, 1)
            file.check_unchanged()
    except StreamError as error:
        return str(error)
    except OSError as error:
        return f"The model cannot be read: {error.strerror}. Check the drive and its cable."
    return None
