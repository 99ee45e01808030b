"""Choosing the backend, and its self-check."""

import json
import os
import subprocess
import sys

import pytest

from dsv41_stream import Engine
from dsv41_stream.errors import InputError
from dsv41_stream.runtime.backends.gpu import cases, discovery, selfcheck, targets
from dsv41_stream.runtime.backends.gpu.device import Interpreter
from dsv41_stream.runtime.backends.gpu.spec import backend_spec


class Broken(Interpreter):
    """Skips the router's kernel, always or only while intrinsics are on."""

    always, opened = False, 0

    def launch(self, launches):
        Broken.opened += 1
        if not (self.always or self.target.intrinsics):
            super().launch(launches)


@pytest.fixture
def device(interpreted, monkeypatch):
    found = discovery.Found("Test GPU", targets.Target.named("gfx1151"), True, Broken)
    monkeypatch.setattr(selfcheck, "CASES", {"route": cases.route})
    monkeypatch.setattr(discovery, "find", lambda: found)
    monkeypatch.setattr(discovery, "interpreting", lambda: False)
    monkeypatch.setattr(discovery, "DEVICE_NODES", (os.devnull,))
    return found


def test_without_a_device_node_torch_is_not_imported():
    code = (
        "import sys; from dsv41_stream.runtime.backends.gpu import discovery;"
        "discovery.DEVICE_NODES = ();"
        "from dsv41_stream.runtime.backends.gpu.spec import backend_spec;"
        "assert backend_spec(False) is None; assert not {'torch', 'triton'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_interpreter_is_used_only_when_asked_for(interpreted):
    assert backend_spec(required=False) is None
    assert backend_spec(required=True).name == "triton"


def test_no_gpu_is_refused_with_a_remedy(interpreted, monkeypatch, narrow_granite):
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setattr(discovery, "DEVICE_NODES", ("/no/such/node",))
    with pytest.raises(InputError, match=r"needs a GPU.*cpu backend"):
        Engine.open(narrow_granite, backend="triton")


def test_a_gpu_that_torch_cannot_see_gives_a_note(interpreted, monkeypatch, narrow_granite):
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setattr(discovery, "DEVICE_NODES", (os.devnull,))
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with Engine.open(narrow_granite) as engine:
        assert engine.plan.backend == "cpu"
        assert "sees no GPU" in engine.plan.notes[0]


def test_plain_variants_take_over_and_are_remembered(device, private_cache):
    said = []
    assert "Slower kernels" in backend_spec(False, said.append).notes[0]
    before = Broken.opened
    assert not selfcheck.trusted(device, said.append).target.intrinsics
    assert Broken.opened == before
    assert len(said) == 1 and "Checking the kernels on Test GPU" in said[0]
    selfcheck.trusted(device._replace(name="Another GPU"))
    assert Broken.opened > before


def test_a_failed_check_falls_to_the_cpu_and_names_the_kernel(device, monkeypatch, narrow_granite):
    monkeypatch.setattr(Broken, "always", True)
    with Engine.open(narrow_granite) as engine:
        assert engine.plan.backend == "cpu"
        assert "On Test GPU, the kernel `route` failed" in engine.plan.notes[0]
    with pytest.raises(discovery.Unusable, match="`route`"):
        Engine.open(narrow_granite, backend="triton")


def test_the_record_is_read_back_unless_it_is_damaged(device, private_cache, request):
    selfcheck.check(device)
    [path] = private_cache.rglob("gfx1151-*.json")
    sample = json.loads((request.path.parents[3] / "samples" / "gpu-check-v1.json").read_text())
    path.write_text(json.dumps(sample))
    assert selfcheck.remembered(device).target.tiles.gemv_depth == 8
    for damaged in (
        "{",
        "[]",
        json.dumps(sample | {"version": 2}),
        json.dumps(sample | {"tiles": sample["tiles"] | {"keys": 48}}),
    ):
        path.write_text(damaged)
        assert selfcheck.remembered(device) is None
