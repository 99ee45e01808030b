"""The calls to HIP, through the stand-in library and under Triton's own launcher."""

import sys
from contextlib import closing
from functools import partial

import numpy as np
import pytest
from tiny_trials import experts, two_norms

from dsv41_stream.errors import BudgetError, StreamError
from dsv41_stream.runtime.backends.gpu.device import driver
from dsv41_stream.runtime.backends.gpu.lowering import lower
from dsv41_stream.runtime.graph.views import DType, Space, View

READ_SPEED = driver.Gpu.read_speed  # before the emulator's disguise replaces it


@pytest.fixture(autouse=True)
def nothing_is_left(hip):
    before = hip.counter("live")
    yield
    assert hip.counter("live") <= before
    assert hip.counter("last_error") == 0


def test_kernels_get_their_arguments_and_the_second_run_is_captured(found, hip):
    trial = two_norms()
    before = hip.counter("graph_launches")
    with trial.opened(found.backend) as (backend, _), hip.recording() as seen:
        expected = list(lower(backend.binder, trial.ops, decoding=True))
        program = backend.compile(trial.ops, decoding=True)
        for _ in range(3):
            program()
    assert [(name, grid, arguments[:-2], how) for name, grid, arguments, how in seen] == [
        ("norm", launch.grid, launch.arguments, captured)
        for captured in (False, True)
        for launch in expected
    ]
    assert hip.counter("graph_launches") == before + 2


@pytest.mark.parametrize(
    "call", ["hipStreamBeginCapture", "hipStreamEndCapture", "hipGraphInstantiateWithFlags"]
)
def test_a_failed_capture_is_announced_and_changes_no_result(found, hip, monkeypatch, call):
    monkeypatch.setenv("EMULATOR_FAIL", call)
    before = hip.counter("graph_launches")
    said = []
    assert two_norms().mismatch(partial(found.backend, announce=said.append), times=3) is None
    assert hip.counter("graph_launches") == before
    assert len(said) == 1 and "could not capture a graph" in said[0]


@pytest.mark.parametrize(
    "call, error, words",
    [
        ("hipMalloc", BudgetError, "Lower the memory budget"),
        ("hipStreamSynchronize", StreamError, "hipStreamSynchronize: illegal address"),
        ("hipModuleLaunchKernel", StreamError, "could not run a kernel .*HIP"),
    ],
)
def test_failures_are_stream_errors_and_free_everything(found, monkeypatch, call, error, words):
    monkeypatch.setenv("EMULATOR_FAIL", call)
    with pytest.raises(error, match=words):
        experts().run(found.backend)


def test_a_failed_launch_is_not_lost_in_tritons_launcher(found, monkeypatch):
    trial = two_norms()
    with trial.opened(found.backend) as (backend, _):
        program = backend.compile(trial.ops[:1], decoding=False)
        program()
        monkeypatch.setenv("EMULATOR_FAIL", "hipModuleLaunchKernel")
        for _ in range(20):  # Python runs the same code in other ways as it warms up
            sys._clear_type_cache()
            with pytest.raises(StreamError, match="could not run a kernel"):
                program()


def test_every_long_wait_sleeps_and_lets_other_threads_run(found, hip, monkeypatch):
    monkeypatch.setenv("EMULATOR_BUSY", "1")
    with closing(found.open(found.target)) as device:
        memory = device.allocate(128)
        copy = memory.address, memory.address + 64, 64
        waits = [
            partial(device.upload, *copy),
            lambda: device.record_event()(),
            lambda: device.record_polled_event()(),
            device.wait,
        ]
        for wait in waits:
            device.copy(*copy)
            with hip.counting("sleeping_waits", "spinning_waits", "gil_releases") as counts:
                wait()
            assert counts == {"sleeping_waits": 1, "spinning_waits": 0, "gil_releases": 1}
        memory.free()


def test_the_calls_of_a_decode_step_hold_the_gil(found, hip, monkeypatch):
    monkeypatch.setattr(driver, "POLL_SECONDS", 60)  # however busy this machine is
    trial = experts()
    [ffn] = trial.ops
    with trial.opened(found.backend) as (backend, cache):
        program = backend.compile(trial.ops, decoding=True)
        lease = cache.lease(0, [0, 1])
        lease.wait()
        with hip.counting("gil_releases", "graph_launches") as counts:
            for _ in range(3):
                for view, rows in trial.inputs:
                    backend.write(view, rows)
                backend.start_read(ffn.experts)()
                backend.run_experts(program, ffn.slot_of, lease)
                backend.read(ffn.experts)
                backend.finish()
        lease.release()
    assert counts == {"gil_releases": 0, "graph_launches": 2}


def test_copies_to_and_from_slots_in_host_memory_do_not_wait(found, hip, monkeypatch):
    """That is where a wave's borrowed workspace lies."""
    monkeypatch.setattr(driver, "BOUNCE_BYTES", 1000, raising=False)
    rows = np.arange(1024, dtype=np.int32).reshape(2, 512)
    view = View(Space.SLOTS, DType.I32, 64, 2, 512, 2048)

    def in_host_memory(spaces, reader):
        return found.backend(spaces._replace(slot_memory="host"), reader)

    with experts().opened(in_host_memory) as (backend, _), hip.counting("hidden_waits") as counts:
        backend.write(view, rows)
        np.testing.assert_array_equal(backend.read(view).view(np.int32), rows)
    assert counts == {"hidden_waits": 0}


def test_a_buffer_can_be_freed_in_the_middle_of_a_capture(found, hip, monkeypatch):
    """The garbage collector frees a context's state whenever it likes."""
    trial = two_norms()
    with trial.opened(found.backend) as (backend, _):
        program = backend.compile(trial.ops, decoding=True)
        program()
        state = backend.new_state()
        run = driver._run
        monkeypatch.setattr(driver, "_run", lambda *arguments: (state.free(), run(*arguments)))
        with hip.counting("graph_launches") as counts:
            program()
    assert counts == {"graph_launches": 1}


def test_the_probe_for_caching_rereads_the_same_bytes(found, hip):
    with closing(found.open(found.target)) as device, hip.recording() as seen:
        memory = device.allocate(65536)  # a read past its end would be a fault
        assert READ_SPEED(device, memory.address, memory.size, passes=3) > 0
        memory.free()
    assert {launch.grid for launch in seen} == {(2, 3, 1)}
