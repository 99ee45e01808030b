"""`python tests/emulator PROGRAM`."""

import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
FAULTY = f"""
import sys
sys.path.append({str(HERE)!r})
import assembly, numpy
try:
    assembly.run("s_trap 2", numpy.zeros(1))
except assembly.Stopped:
    print("got over it")
"""


def emulate(*words, folder=None):
    command = [sys.executable, HERE.parent, *words]
    return subprocess.run(command, capture_output=True, text=True, cwd=folder)


@pytest.fixture(autouse=True)
def findings():
    """The command must set up everything itself."""


@pytest.mark.parametrize("words", [["a folder/program.py"], ["-m", "a folder.program"]])
def test_a_program_gets_its_arguments_and_keeps_its_status(tmp_path, words):
    (tmp_path / "a folder").mkdir()
    program = "import sys; print(__name__, sys.argv[1:], 'torch' in sys.modules); sys.exit(3)"
    (tmp_path / "a folder" / "program.py").write_text(program)
    result = emulate(*words, "-h", "x y", folder=tmp_path)
    assert (result.returncode, result.stdout) == (3, "__main__ ['-h', 'x y'] False\n")


def test_a_command_is_looked_up():
    assert emulate("dsv41-stream", "--help").stdout.startswith("usage: dsv41-stream")
    result = emulate("no-such-command")
    assert result.returncode == 1
    assert result.stderr == "There is no script or command named no-such-command.\n"


@pytest.mark.slow
def test_a_childs_fault_fails_the_command_although_it_was_caught(tmp_path):
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {FAULTY!r}])"
    (tmp_path / "parent.py").write_text(parent)
    result = emulate(tmp_path / "parent.py")
    assert (result.returncode, result.stdout) == (1, "got over it\n")
    assert "emulator: test+0x10 s_trap: the kernel trapped" in result.stderr
