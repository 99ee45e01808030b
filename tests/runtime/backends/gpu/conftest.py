"""These tests run on the GPU where there is one, and otherwise on the emulator."""

import importlib.util

import pytest
import torch
from emulator import disguise
from emulator import hip as emulated_hip

from dsv41_stream.runtime.backends.gpu import discovery
from dsv41_stream.runtime.backends.gpu.device import footprint

ON_GPU = torch.cuda.is_available()

if not importlib.util.find_spec("triton"):
    collect_ignore_glob = ["*.py"]


@pytest.fixture
def findings(tmp_path_factory):
    """A fault fails the test even if the code under test, or a child of it, got over it."""
    path = tmp_path_factory.mktemp("emulator") / "findings"
    path.touch()
    yield path
    assert not path.read_text()


@pytest.fixture(autouse=True)
def emulator_without_a_gpu(monkeypatch, findings):
    monkeypatch.delenv("DSV41_BACKEND")
    if not ON_GPU:
        disguise.for_test(monkeypatch, findings)


@pytest.fixture
def found():
    return discovery.find()


@pytest.fixture
def gpu(found):
    if not ON_GPU:
        pytest.skip("needs a GPU")
    return found


@pytest.fixture
def hip():
    """The stand-in HIP library's counters and recorder."""
    if ON_GPU:
        pytest.skip("needs the emulator")
    return emulated_hip


@pytest.fixture
def unmeasured(monkeypatch):
    """Plans keep the allowance for the runtime, and opening an engine compiles no kernel."""
    monkeypatch.setattr(footprint.Meter, "footprint", lambda *_: footprint.ALLOWANCE)


@pytest.fixture(scope="session")
def checked_once(tmp_path_factory):
    return tmp_path_factory.mktemp("checked")


@pytest.fixture
def remembered_check(private_cache, checked_once, monkeypatch):
    """A binary's self-check then runs once, not in every test."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(checked_once))
