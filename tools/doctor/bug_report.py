"""`doctor --report`: one anonymous file with all that a bug report needs."""

import getpass
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import closing, suppress
from importlib.metadata import version
from pathlib import Path
from time import monotonic
from typing import Any

import psutil

from dsv41_stream.common.outputs import OutputKind, starting_with, writing_output
from dsv41_stream.runtime.models.registry import open_model
from dsv41_stream.tools.common.console import notice

from . import gpu

REPORT_VERSION = 1
SECONDS = 570  # the time limit, apart from `verify`
BENCH_SECONDS = 150  # of those, kept for the benchmark
VERIFY_SECONDS = 300
VERIFY_CASES = 32  # short ones: about 2,000 tokens
BENCH_FLAGS = ("-p", "128", "-n", "16", "-r", "1", "--json")
STAND_IN = "wide"  # the `synth` profile that is benchmarked where no model is named
_LEFT_OUT = ("model", "fix", "remedy")  # a path, and advice that is full of them
REPORT = OutputKind("an earlier report", starting_with(rb'\{\s*"version": \d+,\s*"dsv41_stream": '))

Report = dict[str, Any]


def gpu_part(model: Path | None, budget: str | None, deadline: float) -> Report:
    """Check the GPU in a child process.

    At the deadline it is killed, and its results so far kept.
    """
    command = ["-m", gpu.__name__, str(model or ""), budget or ""]
    report, problem = _run(command, deadline - BENCH_SECONDS)
    report = {"gpu": None, "kernels": []} | report
    if problem:
        report["gpu"] = {"name": None} | (report["gpu"] or {}) | {"problem": problem}
    return report


def bench_part(model: Path | None, options: Sequence[str], deadline: float) -> Report:
    """A short `bench --json` of the model, or of a random-weight one if there is none."""
    notice("Running a short benchmark.")
    name = "named" if model else STAND_IN
    with tempfile.TemporaryDirectory() as folder:
        if not model:
            model = Path(folder, "stand-in.gguf")
            _, problem = _run(["-m", "dsv41_stream", "synth", STAND_IN, str(model)], deadline)
            if problem:
                return {"of": name, "problem": problem}
        flags = [*BENCH_FLAGS, *options]
        report, problem = _run(["-m", "dsv41_stream", "bench", *flags, "--", str(model)], deadline)
    return {"of": name} | ({"problem": problem} if problem else report)


def verify_part(model: Path | None, options: Sequence[str], answers: str | None) -> Report | None:
    """`verify --json` on the first cases. None if there are no answers for this model."""
    if not (model and (answers or _is_trained_deepseek(model))):
        return None
    notice("Verifying the model's answers, for up to five minutes more.")
    flags = ["--json", "--cases", str(VERIFY_CASES), *options]
    flags += [f"--answers={answers}"] if answers else []
    command = ["-m", "dsv41_stream", "verify", *flags, "--", str(model)]
    report, problem = _run(command, monotonic() + VERIFY_SECONDS)
    return report or {"problem": problem}


def _is_trained_deepseek(path: Path) -> bool:
    model = open_model(path)
    with closing(model):
        return model.revision is not None and not model.files.is_random


def _run(arguments: Sequence[str], deadline: float) -> tuple[Report, str | None]:
    """Run Python with these arguments. Returns the last JSON object printed, and any problem."""
    seconds = max(deadline - monotonic(), 0)
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        child = subprocess.Popen(
            [sys.executable, "-P", *arguments], stdin=subprocess.DEVNULL, stdout=out, stderr=err
        )
        try:
            status = child.wait(seconds)
            err.seek(0)
            last_line = err.read().decode(errors="replace").strip().rpartition("\n")[2]
            problem = f"ended with status {status}: {last_line}" if status else None
        except subprocess.TimeoutExpired:
            problem = f"stopped after {seconds:.0f} seconds"
        finally:
            _stop(child)
        out.seek(0)
        objects = [line for line in out if line.startswith(b"{") and line.endswith(b"}\n")]
    return json.loads(objects[-1]) if objects else {}, problem


def _stop(child: subprocess.Popen[bytes]) -> None:
    """Kill a child and its descendants. One that is stuck in the GPU driver is left behind."""
    if child.poll() is not None:
        return
    for process in psutil.Process(child.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    child.kill()
    with suppress(subprocess.TimeoutExpired):
        child.wait(5)


def anonymous(value: Any, model: Path | None) -> Any:
    """Return `value` with paths, host names and user names removed from every string in it."""
    if isinstance(value, dict):
        return {key: anonymous(item, model) for key, item in value.items() if key not in _LEFT_OUT}
    if isinstance(value, list | tuple):
        return [anonymous(item, model) for item in value]
    if not isinstance(value, str):
        return value
    known = [os.path.expanduser("~"), os.getcwd(), tempfile.gettempdir()]  # they may hold spaces
    if model:
        known += [str(model), str(model.absolute().parent), model.name]
    for path in sorted(known, key=len, reverse=True):
        if len(path) > 1:
            value = re.sub(rf"(?<![\w/]){re.escape(path)}(?!\w)", "/path", value)
    value = re.sub(r"""(?<!\w)[~.]*/[^\s'"`,:;)]+""", "[path]", value)
    names = [socket.gethostname(), socket.gethostname().partition(".")[0]]
    with suppress(KeyError, OSError):  # a container's user may have no name
        names.append(getpass.getuser())
    for name in filter(None, names):
        value = re.sub(rf"(?<![a-zA-Z0-9]){re.escape(name)}(?![a-zA-Z0-9])", "[name]", value)
    return value


def write(path: Path, report: Report, model: Path | None, force: bool = False) -> None:
    versions = {"version": REPORT_VERSION, "dsv41_stream": version("dsv41-stream")}
    with writing_output(path, REPORT, force=force) as file:
        file.write(json.dumps(versions | anonymous(report, model), indent=1).encode())
    notice(f"Wrote {path}. It holds no user name, host name or path.")
