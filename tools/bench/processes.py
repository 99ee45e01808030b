"""Runs each side of a benchmark as a child process, under a memory cap if there is one."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dsv41_stream import InputError, StreamError
from dsv41_stream.memory import host
from dsv41_stream.runtime.gguf.files import ModelFiles


class MemoryCap:
    """A child cgroup with a memory limit, which covers the page cache.

    A `size` of None is no limit.
    """

    def __init__(self, size: int | None, models: Sequence[Path] = ()) -> None:
        self.folder: Path | None = None
        self._models = models
        if not size:
            return
        try:
            folder = next(host.cgroup_folders()) / f"dsv41-bench-{os.getpid()}"
            folder.mkdir()
            self.folder = folder
            limits = [folder / name for name in ("memory.max", "memory.limit_in_bytes")]
            next(limit for limit in limits if limit.exists()).write_text(str(size))
        except (OSError, StopIteration) as error:
            self.close()
            raise InputError(
                "No child cgroup with a memory limit can be made here. Leave out --mem-budget and "
                "cap the whole benchmark: systemd-run --user --scope -p MemoryMax=SIZE ..."
            ) from error

    def wrap(self, command: list[str]) -> list[str]:
        """Return `command`, changed to run in the cgroup.

        This also drops the models from the page cache, where they would not count.
        """
        if not self.folder:
            return command
        for model in self._models:
            with contextlib.closing(ModelFiles(model)) as files:
                for file in files.files:
                    file.drop_pages(0, file.size)
        return [
            "sh",
            "-c",
            'echo $$ > "$0" && exec "$@"',
            str(self.folder / "cgroup.procs"),
            *command,
        ]

    def close(self) -> None:
        if self.folder:
            with contextlib.suppress(OSError):
                self.folder.rmdir()


def run_own(job: dict[str, Any], cap: MemoryCap | None = None) -> dict[str, Any]:
    """Run the engine's side of the benchmark: in a child process if there is a `cap`."""
    from .trial import measure

    if cap is None:
        return measure(job)
    command = [sys.executable, "-m", f"{__package__}.trial", json.dumps(job)]
    report: dict[str, Any] = json.loads(output_of("The engine", cap.wrap(command)))
    return report


def output_of(name: str, command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, errors="replace", check=False)
    if done.returncode:
        last = " ".join(done.stderr.strip().splitlines()[-2:])
        if done.returncode == -signal.SIGKILL:
            last = "Out of memory? llama-bench needs less with --peer-args='--repack 0'."
        raise StreamError(f"{name} ended with status {done.returncode}. {last}")
    return done.stdout
