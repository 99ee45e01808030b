"""Runs the self-check in a child process, and watches it.

A GPU fault aborts a process and a hang cannot be interrupted, so only a parent can report either.
"""

from __future__ import annotations

import contextlib
import math
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from multiprocessing.connection import Pipe
from typing import IO, NamedTuple

from dsv41_stream.errors import InputError
from dsv41_stream.runtime.backends.gpu.targets import Target
from dsv41_stream.runtime.backends.gpu.workload import Workload

SECONDS = 120.0  # for the child's start, and then for each kernel
SECONDS_TO_DIE = 10  # a process that is stuck in the driver may never
_STARTING = "the check's start"
COMPILING = "compiling the kernels"
_SENT_BY_OTHERS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Failure(NamedTuple):
    reason: str
    lasting: bool = True  # False if it says nothing of the kernels: a full disk, say
    passed: int = 0  # how many of the wanted units passed ahead of it
    hung: bool = False


def _time_limit() -> float:
    typed = os.environ.get("DSV41_CHECK_SECONDS") or str(SECONDS)
    with contextlib.suppress(ValueError):
        if 0 < float(typed) < math.inf:
            return min(float(typed), 86400)
    raise InputError(f"DSV41_CHECK_SECONDS is {typed[:40]!r}. Give a number of seconds.")


def first_failure(load: Workload, target: Target, wanted: Sequence[int]) -> Failure | None:
    """Tests the `wanted` indices of `load.units(target)` in order. None if all pass."""
    failure = _run_child(load, target, wanted, compile_ahead=True)
    if failure and failure.lasting and failure.reason.startswith(COMPILING):
        # Several compile at once. One at a time, the compiler's crash has a kernel's name.
        failure = _run_child(load, target, wanted, compile_ahead=False)
    return failure


def _run_child(
    load: Workload, target: Target, wanted: Sequence[int], compile_ahead: bool
) -> Failure | None:
    seconds = _time_limit()
    paths = [os.environ.get("PYTHONPATH"), *sys.path]  # a host application may have added some
    connection, childs_end = Pipe()
    with connection, childs_end, tempfile.TemporaryFile() as output:
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.child", str(childs_end.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[childs_end.fileno()],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))},
        )
        childs_end.close()
        doing = _STARTING
        passed = 0
        try:
            with contextlib.suppress(EOFError, ConnectionError):  # then the child has ended
                while connection.poll(seconds):
                    message = connection.recv()
                    if message is None:
                        connection.send((load, target, wanted, compile_ahead))
                    elif isinstance(message, str):
                        doing = message
                    elif isinstance(message, int):
                        passed = message
                    else:
                        return Failure(*message)._replace(passed=passed)
                raise subprocess.TimeoutExpired(child.args, seconds)
            status = child.wait(seconds)
        except subprocess.TimeoutExpired:
            reason = f"{doing} did not finish in {seconds:g} seconds"
            return Failure(reason, doing != _STARTING, passed, hung=True)
        finally:
            child.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(SECONDS_TO_DIE)
        return _crash(doing, status, output)._replace(passed=passed) if status else None


def _crash(doing: str, status: int, output: IO[bytes]) -> Failure:
    how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    output.seek(max(output.seek(0, os.SEEK_END) - 300, 0))
    last_lines = output.read().decode(errors="replace").strip().splitlines()[-1:]
    reason = f"{doing} ended its process ({': '.join([str(how), *last_lines])})"
    return Failure(reason, lasting=doing != _STARTING and -status not in _SENT_BY_OTHERS)
