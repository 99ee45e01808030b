"""These tests run on the GPU where there is one, and otherwise under Triton's interpreter."""

import importlib
import importlib.util

import pytest
import torch

from dsv41_stream.runtime.backends.gpu import offer

ON_GPU = torch.cuda.is_available() and not offer.interpreting()

if not importlib.util.find_spec("triton"):
    collect_ignore_glob = ["*.py"]
elif not ON_GPU:
    with pytest.MonkeyPatch.context() as patch:  # Triton reads it as each kernel is defined
        patch.setenv("TRITON_INTERPRET", "1")
        importlib.import_module("dsv41_stream.runtime.backends.gpu.backend")


@pytest.fixture(autouse=True)
def interpreter_without_a_gpu(monkeypatch):
    if not ON_GPU:
        monkeypatch.setenv("TRITON_INTERPRET", "1")


@pytest.fixture
def found():
    return offer.find()


@pytest.fixture
def gpu(found):
    if not ON_GPU:
        pytest.skip("needs a GPU")
    return found


@pytest.fixture
def interpreted():
    if ON_GPU:
        pytest.skip("needs TRITON_INTERPRET=1")


@pytest.fixture(scope="session")
def checked_once(tmp_path_factory):
    return tmp_path_factory.mktemp("checked")


@pytest.fixture
def remembered_check(private_cache, checked_once, monkeypatch):
    """A GPU's self-check then runs once, not in every test."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(checked_once))
