"""The stand-in for HIP refuses what AMD's runtime refuses, and ignores what it ignores."""

import mmap
import threading
from ctypes import addressof, byref, c_char, c_float, c_size_t, c_void_p
from types import SimpleNamespace

import pytest
from emulator import hip

THREAD_LOCAL = 1
DEFAULT_DIRECTION = 4
PAGE = c_size_t(4096)


def created(call, *arguments):
    handle = c_void_p()
    assert call(byref(handle), *arguments) == 0
    return handle


@pytest.fixture
def gpu():
    """The library, with a stream, an event, a page of device memory and a registered one."""
    api = hip.load()
    pages = mmap.mmap(-1, PAGE.value)
    host = c_void_p(addressof(c_char.from_buffer(pages)))
    assert api.hipHostRegister(host, PAGE, 2) == 0
    stream = created(api.hipStreamCreateWithFlags, 1)
    event = created(api.hipEventCreateWithFlags, 2)
    memory = created(api.hipMalloc, PAGE)
    yield SimpleNamespace(api=api, stream=stream, event=event, memory=memory, host=host)
    assert api.hipStreamDestroy(stream) == api.hipEventDestroy(event) == 0
    assert api.hipFree(memory) == api.hipHostUnregister(host) == 0
    api.hipGetLastError()


def copy(gpu, target, source, size=64, direction=DEFAULT_DIRECTION):
    return gpu.api.hipMemcpyAsync(target, source, c_size_t(size), direction, gpu.stream)


REFUSALS = {
    "a copy past an allocation": (1, lambda g: copy(g, g.memory, g.host, 4097)),
    "an unknown direction": (21, lambda g: copy(g, g.memory, g.host, direction=9)),
    "a second registration": (712, lambda g: g.api.hipHostRegister(g.host, PAGE, 2)),
    "an unknown flag": (1, lambda g: g.api.hipHostRegister(byref(c_char()), PAGE, 64)),
    "unregistering an allocation": (713, lambda g: g.api.hipHostUnregister(g.memory)),
    "freeing a registration": (1, lambda g: g.api.hipFree(g.host)),
    "two ways to wait": (1, lambda g: g.api.hipSetDeviceFlags(5)),
    "a shared event with timing": (1, lambda g: g.api.hipEventCreateWithFlags(byref(g.event), 4)),
    "no stream": (709, lambda g: g.api.hipEventRecord(g.event, g.event)),
    "no timing": (400, lambda g: g.api.hipEventElapsedTime(byref(c_float()), g.event, g.event)),
    "no capture to end": (401, lambda g: g.api.hipStreamEndCapture(g.stream, byref(c_void_p()))),
}
DURING_A_CAPTURE = {
    "allocating": lambda g: g.api.hipMalloc(byref(c_void_p()), PAGE),
    "freeing": lambda g: g.api.hipFree(g.memory),
    "polling": lambda g: g.api.hipStreamQuery(g.stream),
    "waiting": lambda g: g.api.hipEventSynchronize(g.event),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_it_refuses(gpu, findings, name):
    error, call = REFUSALS[name]
    assert call(gpu) == gpu.api.hipGetLastError() == error
    assert f"was refused with error {error}" in findings.read_text()


@pytest.mark.parametrize("name", DURING_A_CAPTURE)
def test_an_unsafe_call_spoils_a_capture(gpu, name):
    assert gpu.api.hipEventRecord(gpu.event, gpu.stream) == 0
    assert gpu.api.hipStreamBeginCapture(gpu.stream, THREAD_LOCAL) == 0
    assert DURING_A_CAPTURE[name](gpu) == 900
    assert gpu.api.hipStreamEndCapture(gpu.stream, byref(c_void_p())) == 901


def test_errors_and_captures_belong_to_their_thread(gpu):
    def end():
        statuses.append(gpu.api.hipStreamEndCapture(gpu.stream, byref(c_void_p())))

    statuses = []
    assert gpu.api.hipStreamBeginCapture(gpu.stream, THREAD_LOCAL) == 0
    other = threading.Thread(target=end)
    other.start()
    other.join()
    assert statuses == [908] and gpu.api.hipGetLastError() == 0


@pytest.mark.parametrize(("flags", "sleeps"), [(1, 1), (3, 0), (0, 0)])
def test_an_event_sleeps_only_with_that_flag_alone(gpu, flags, sleeps):
    event = created(gpu.api.hipEventCreateWithFlags, flags)
    with hip.counting("sleeping_waits", "spinning_waits") as counts:
        assert gpu.api.hipEventSynchronize(event) == 0  # never recorded, so it is done
        gpu.api.hipEventRecord(event, gpu.stream)
        assert (gpu.api.hipEventQuery(event), gpu.api.hipGetLastError()) == (600, 0)
        gpu.api.hipEventSynchronize(event)
    gpu.api.hipEventDestroy(event)
    assert counts == {"sleeping_waits": sleeps, "spinning_waits": 1 - sleeps}


def test_a_copy_is_asynchronous_only_between_device_and_registered_memory(gpu):
    pairs = [(gpu.memory, gpu.host), (gpu.host, gpu.host), (gpu.memory, bytes(64))]
    for (target, source), waits in zip(pairs, [0, 1, 1], strict=True):
        with hip.counting("hidden_waits") as counts:
            assert copy(gpu, target, source) == 0
        assert counts == {"hidden_waits": waits}
