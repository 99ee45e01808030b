"""The calls to HIP, through the stand-in library and under Triton's own launcher."""

import sys
from functools import partial

import pytest
from tiny_trials import experts, two_norms

from dsv41_stream.errors import BudgetError, StreamError
from dsv41_stream.runtime.backends.gpu.lowering import lower

BLOCKING_SYNC = 1  # hipEventBlockingSync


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


def test_reader_threads_wait_on_events_that_sleep(found, hip, monkeypatch):
    device = found.open(found.target)
    source = device.allocate(64)
    target = device.allocate(64)
    monkeypatch.setenv("EMULATOR_FAIL", "hipStreamSynchronize")  # which spins
    device.upload(target.address, source.address, 64)
    assert hip.counter("last_event_flags") & BLOCKING_SYNC
    for mark in (device.mark, device.polled_mark):
        mark()()
        assert hip.counter("last_event_flags") & BLOCKING_SYNC
    for release in (source.free, target.free, device.close):
        release()
