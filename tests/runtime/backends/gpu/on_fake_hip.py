"""The real-device code and Triton's real launcher, on `fake_hip.c`.

`test_gpu_compiled.py` runs this in a process of its own, away from the interpreter.
"""

import argparse
import ctypes
import os
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.amd.driver import HIPDriver

from dsv41_stream.errors import BudgetError, StreamError
from dsv41_stream.runtime import ops
from dsv41_stream.runtime.backends.gpu import cases, discovery, selfcheck, timing
from dsv41_stream.runtime.backends.gpu.lowering import lower
from dsv41_stream.runtime.backends.gpu.spec import backend_spec
from dsv41_stream.runtime.views import DType
from dsv41_stream.tools import doctor_gpu

HIP = ctypes.CDLL(os.environ["TRITON_LIBHIP_PATH"])
HOOK = ctypes.CFUNCTYPE(None, ctypes.c_char_p, *[ctypes.c_int] * 4, ctypes.POINTER(ctypes.c_void_p))


def counter(name):
    return ctypes.c_int.in_dll(HIP, name).value


def fail(name):
    (ctypes.c_char * 64).in_dll(HIP, "failing").value = name.encode()


@pytest.fixture
def found(monkeypatch):
    gpu = SimpleNamespace(name="Radeon", gcnArchName="gfx1151:xnack-", is_integrated=1)
    monkeypatch.setattr(discovery, "DEVICE_NODES", (os.devnull,))
    monkeypatch.setattr(discovery, "_torch_is_for_cpus", lambda: False)
    monkeypatch.setattr(torch.version, "hip", "7.1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: gpu)
    triton.runtime.driver.set_active(HIPDriver())
    yield discovery.find()
    fail("")
    assert counter("live") == counter("last_error") == 0


def experts():
    return cases.routed_ffn(True, (DType.F32,) * 3, width=16)


def test_kernels_get_their_arguments_and_the_second_run_is_captured(found):
    t = cases.compressor()
    seen = []

    @HOOK
    def record(name, x, y, z, captured, params):
        types = expected[len(seen) % 2].variant.types
        sized = [ctypes.c_int32 if type_ == "i32" else ctypes.c_int64 for type_ in types]
        values = tuple(type_.from_address(params[i]).value for i, type_ in enumerate(sized))
        seen.append((name.decode(), (x, y, z), values, captured))

    with t.opened(found.backend) as (backend, _):
        expected = list(lower(backend.binder, t.ops, decoding=True))
        program, before = backend.compile(t.ops, decoding=True), counter("graph_launches")
        hook = ctypes.c_void_p.in_dll(HIP, "on_launch")
        hook.value = ctypes.cast(record, ctypes.c_void_p).value
        for _ in range(3):
            program()
        hook.value = None
    named = list(zip(("pool", "store"), expected, strict=True))
    assert seen == [(name, e.grid, e.arguments, how) for how in (0, 1) for name, e in named]
    assert counter("graph_launches") == before + 2


@pytest.mark.parametrize(
    "call", ["StreamBeginCapture", "StreamEndCapture", "GraphInstantiateWithFlags"]
)
def test_a_failed_capture(found, call):
    fail(f"hip{call}")
    before = counter("graph_launches")
    experts().run(found.backend, times=2)
    assert counter("graph_launches") == before


@pytest.mark.parametrize("call", ["", "hipHostRegister", "hipHostGetDevicePointer"])
def test_the_arena_is_shared_unless_registration_fails(found, call, monkeypatch):
    monkeypatch.setattr("dsv41_stream.runtime.backends.gpu.transfers.POOR_SPEED", 0)
    fail(call)
    with experts().opened(found.backend) as (backend, _):
        assert (backend.slots.host is None) == bool(call)
        assert call or counter("last_register_flags") == 0xA


@pytest.mark.parametrize(
    "call, error, words",
    [
        ("hipMalloc", BudgetError, "Lower the memory budget"),
        ("hipStreamSynchronize", StreamError, "hipStreamSynchronize: illegal address"),
        ("hipModuleLaunchKernel", StreamError, "could not run a kernel"),
    ],
)
def test_failures_are_stream_errors_and_free_everything(found, call, error, words):
    fail(call)
    with pytest.raises(error, match=words):
        experts().run(found.backend)


def test_a_gpu_that_computes_nothing_is_unusable(found):
    with pytest.raises(discovery.Unusable, match="On Radeon, the kernel `gemv F32` failed"):
        backend_spec(required=False)
    report = doctor_gpu.report(argparse.Namespace(target=None, tune=False))
    assert "`gemv F32` failed" in "".join(doctor_gpu.describe(report))


def test_doctor_times_kernels_and_remembers_tuned_tiles(found, monkeypatch):
    whole = doctor_gpu.workload

    def few(**options):
        load = whole(**options)
        first = {(type(s[0]), phase): (s[:1], phase) for s, phase in load.stretches}
        kept = [s for (kind, _), s in first.items() if kind in (ops.RoutedFfn, ops.Accumulate)]
        return load._replace(stretches=kept)

    monkeypatch.setattr(doctor_gpu, "workload", few)
    monkeypatch.setattr(selfcheck, "CASES", {})
    monkeypatch.setattr(timing, "CHOICES", {"gemv_depth": (2, 4)})
    monkeypatch.setattr(timing, "WORTHWHILE", 1e9)  # so the other tile always wins
    report = doctor_gpu.report(argparse.Namespace(target=None, tune=True))
    assert report["gpu"]["tiles"]["gemv_depth"] == 2
    assert selfcheck.trusted(found).target.tiles.gemv_depth == 2
    assert all("gb_s" in k for k in report["kernels"] if "gem" in k["name"])
    assert any("GB/s" in line for line in doctor_gpu.describe(report))
