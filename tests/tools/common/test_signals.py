"""A signal that ends a command lets its engine save first."""

import signal
import subprocess
import sys

import pytest

# `run`, which signals itself in mid-answer, and again as the last save begins.
COMMAND = """
import os, sys
from dsv41_stream import Engine
from dsv41_stream.tools import cli
from dsv41_stream.tools.run.display import Display

first, second = map(int, sys.argv[1:3])
show, close = Display.show, Engine.close
Display.show = lambda *given: (os.kill(os.getpid(), first), show(*given))
Engine.close = lambda engine: (os.kill(os.getpid(), second), close(engine), print("closed"))
sys.exit(cli.main(sys.argv[3:]))
"""


@pytest.mark.parametrize(
    ("first", "second", "status"),
    [
        (signal.SIGHUP, signal.SIGHUP, 129),
        pytest.param(signal.SIGTERM, signal.SIGINT, 130, marks=pytest.mark.slow),
        pytest.param(signal.SIGQUIT, 0, 131, marks=pytest.mark.slow),
        pytest.param(0, signal.SIGTERM, 143, marks=pytest.mark.slow),
    ],
)
def test_run_saves_its_conversation_and_hot_set(
    small, tmp_path, private_cache, first, second, status
):
    done = run(small, tmp_path, first, second, signal.SIG_DFL)
    assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stderr
    assert done.stdout.endswith("closed\n")
    assert list(tmp_path.glob("*.context")) and list(private_cache.glob("*/warm/*"))


@pytest.mark.slow
def test_under_nohup_a_hang_up_changes_nothing(small, tmp_path):
    assert run(small, tmp_path, signal.SIGHUP, signal.SIGHUP, signal.SIG_IGN).returncode == 0


def run(model, state, first, second, on_hang_up):
    def as_a_shell_starts_it():
        signal.signal(signal.SIGHUP, on_hang_up)
        signal.signal(signal.SIGQUIT, signal.SIG_DFL)

    flags = "-p", "1 2 " * 200, "-n", 20, "--ignore-eos", "--cache-slots", 20, "--state-dir", state
    arguments = int(first), int(second), "run", model, "--threads", 1, *flags
    return subprocess.run(
        [sys.executable, "-c", COMMAND, *map(str, arguments)],
        preexec_fn=as_a_shell_starts_it,
        capture_output=True,
        text=True,
    )
