"""These tests run on the GPU where there is one, and otherwise under Triton's interpreter."""

import importlib
import importlib.util
from dataclasses import replace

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


@pytest.fixture(scope="session", autouse=True)
def quicker_interpreter():
    """Drops what takes most of its time and changes no result.

    It patches all of `triton.language` again at every call of a helper, and repeats each integer
    operation in 64 bits for an overflow check that only debug mode reads.
    """
    from triton.runtime import interpreter

    call, launch, patched = (
        interpreter.InterpretedFunction.__call__,
        interpreter.InterpretedFunction.run,
        set(),
    )

    def call_patched(self, *args, **kwargs):
        if self.fn.__module__ in patched:
            return self.rewrite()(*args, **kwargs)
        patched.add(self.fn.__module__)
        return call(self, *args, **kwargs)

    def launch_afresh(self, *args, **kwargs):
        patched.clear()
        return launch(self, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter.InterpretedFunction, "__call__", call_patched)
        patch.setattr(interpreter.InterpretedFunction, "run", launch_afresh)
        builder = interpreter.interpreter_builder
        patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
        yield


@pytest.fixture(autouse=True)
def interpreter_without_a_gpu(monkeypatch):
    monkeypatch.delenv("DSV41_BACKEND")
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
