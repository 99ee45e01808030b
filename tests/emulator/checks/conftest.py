"""The emulator's own tests run assembly, which the LLVM inside Triton assembles."""

import importlib.util

import pytest
from emulator import disguise

if not importlib.util.find_spec("triton"):
    collect_ignore_glob = ["*.py"]


@pytest.fixture(autouse=True)
def findings(monkeypatch, tmp_path):
    path = tmp_path / "findings"
    path.touch()
    for name, value in disguise.environment(path).items():
        monkeypatch.setenv(name, value)
    return path
