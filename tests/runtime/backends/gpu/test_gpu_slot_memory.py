"""Where the slots lie, through the stand-in HIP library. Linux's own pins and limits are real."""

import argparse
import ctypes
import os
import re
import resource
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
from hosts import GIB, HOSTS, write_tree
from tiny_trials import experts

from dsv41_stream import Engine, StreamError
from dsv41_stream.config import EngineConfig
from dsv41_stream.expert_store.memory import PAGE, allocate
from dsv41_stream.memory import host
from dsv41_stream.memory.plan import make_plan
from dsv41_stream.runtime.backends import choose_backend
from dsv41_stream.runtime.backends.gpu import selfcheck
from dsv41_stream.runtime.backends.gpu.device import driver, pinning
from dsv41_stream.tools.startup import add_engine_options
from dsv41_stream.tools.startup import open_engine as open_from_flags
from dsv41_stream.tools.synth.published_geometry import published_model

pytestmark = pytest.mark.usefixtures("hip", "unmeasured")
CAP_IPC_LOCK = 1 << 14


def pinned_bytes():
    """Of io_uring's fixed buffers. Linux leaves them out of a privileged process's VmPin."""
    total = 0
    for descriptor in Path("/proc/self/fdinfo").iterdir():
        with suppress(FileNotFoundError):
            sizes = re.findall(r"^ +\d+: 0x\w+/(\d+)$", descriptor.read_text(), re.M)
            total += sum(map(int, sizes))
    return total


def mapping(address):
    """The resident bytes and the flags of the mapping that holds `address`."""
    pattern = r"^(\w+)-(\w+) .*?^Rss:\s*(\d+).*?^VmFlags:(.*?)$"
    smaps = Path("/proc/self/smaps").read_text()
    for start, end, resident, flags in re.findall(pattern, smaps, re.M | re.S):
        if int(start, 16) <= address < int(end, 16):
            return int(resident) << 10, flags.split()


@pytest.fixture
def pins_allowed():
    pin = pinning.LongTermPin(allocate(2 * pinning.PINNED_BYTES))
    pin.release()
    if pin.remedies:
        pytest.skip(f"this host forbids pins: {pin.remedies}")


@pytest.fixture
def pins_refused():
    """As for an ordinary user with a low `ulimit -l`."""
    libc = ctypes.CDLL(None)
    header = (ctypes.c_uint32 * 2)(0x20080522, 0)
    capabilities = (ctypes.c_uint32 * 6)()
    assert libc.capget(header, capabilities) == 0
    effective = capabilities[0]
    limits = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    capabilities[0] &= ~CAP_IPC_LOCK
    assert libc.capset(header, capabilities) == 0
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (min(PAGE, limits[0]), limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_MEMLOCK, limits)
    capabilities[0] = effective
    libc.capset(header, capabilities)


@pytest.fixture
def registered(monkeypatch):
    """The arena as it was at the moment of its registration."""
    seen = {}
    register = driver.Gpu.register

    def spy(self, memory, for_kernels=False):
        if for_kernels:
            seen["size"] = memory.size
            seen["resident"], seen["flags"] = mapping(memory.ctypes.data)
            seen["pinned"] = pinned_bytes()
        return register(self, memory, for_kernels=for_kernels)

    monkeypatch.setattr(driver.Gpu, "register", spy)
    return seen


@pytest.fixture
def open_engine(small, monkeypatch):
    """Unchecked, since no kernel runs. `tight` makes GTT too small for the slots."""
    monkeypatch.setattr(selfcheck, "check", lambda found, load, announce: found)

    def opened(tight=False, **options):
        options |= {"context_length": 64, "contexts": 1, "wave": 32, "backend": "triton"}
        machine = host.of_size(64 * GIB, gpu=True)
        monkeypatch.setattr(host, "probe", lambda gpu: machine)
        if tight:
            with Engine.open(small, **options | {"slot_memory": "device"}) as roomy:
                gtt = replace(machine.limits[1], bytes=roomy.plan.total_bytes - 1)
            machine = replace(machine, limits=(machine.limits[0], gtt))
        return Engine.open(small, **options)

    return opened


def test_the_arena_is_resident_locked_and_pinned_before_it_is_registered(
    open_engine, pins_allowed, registered, hip
):
    descriptors = len(os.listdir("/proc/self/fd"))
    before = pinned_bytes()
    with open_engine() as engine:
        assert (engine.plan.slot_memory, engine.plan.notes) == ("host", ())
    assert registered["resident"] >= registered["size"] > engine.plan.parts["slots"]
    assert {"lo", "dc"} <= set(registered["flags"])  # locked, and not copied by a fork
    assert registered["pinned"] - before >= registered["size"] + pinning.PINNED_BYTES
    assert pinned_bytes() == before
    assert len(os.listdir("/proc/self/fd")) == descriptors


def test_memory_is_pinned_in_pieces(pins_allowed, monkeypatch):
    monkeypatch.setattr(pinning, "_LARGEST_BUFFER", 4 * PAGE)
    before = pinned_bytes()
    pin = pinning.LongTermPin(allocate(10 * PAGE, huge=False))
    assert (pin.remedies, pinned_bytes() - before) == ([], 10 * PAGE)
    del pin
    assert pinned_bytes() == before


def test_a_refused_pin_moves_the_slots_to_the_device_if_they_fit(
    open_engine, pins_refused, registered
):
    with open_engine() as engine:
        [note] = engine.plan.notes
        assert engine.plan.slot_memory == "device"
    assert "in the GPU's memory" in note
    assert pinning.RAISE_MEMLOCK in note or pinning.ALLOW_IO_URING in note
    assert not registered


@pytest.mark.parametrize("options", [{"tight": True}, {"slot_memory": "host"}])
def test_otherwise_it_goes_on_and_names_the_setting(open_engine, pins_refused, registered, options):
    with open_engine(**options) as engine:
        [note] = engine.plan.notes
        assert (engine.plan.slot_memory, engine.plan.slots) == ("host", 96)
    assert "not pinned" in note and "ulimit -l" in note
    assert registered["resident"] >= registered["size"]
    assert "dc" in registered["flags"] and "lo" not in registered["flags"]


def test_forbidden_io_uring_is_named(open_engine, pins_allowed, registered, monkeypatch):
    monkeypatch.setattr(pinning, "_IO_URING_SETUP", -1)  # ENOSYS, as from Docker's seccomp
    with open_engine(slot_memory="host") as engine:
        [note] = engine.plan.notes
    assert "io_uring" in note and "ulimit" not in note
    assert "lo" in registered["flags"]


def test_device_memory_can_be_asked_for(open_engine, registered):
    with open_engine(slot_memory="device") as engine:
        assert (engine.plan.slot_memory, engine.plan.notes, registered) == ("device", (), {})


@pytest.mark.parametrize("call", ["hipHostRegister", "hipHostGetDevicePointer"])
def test_an_arena_that_cannot_be_mapped(open_engine, pins_allowed, found, monkeypatch, call):
    monkeypatch.setenv("EMULATOR_FAIL", call)
    before = pinned_bytes()
    with open_engine() as engine:
        assert engine.plan.slot_memory == "device"
        assert "refused to map" in engine.plan.notes[0]
    with pytest.raises(StreamError, match="--slot-memory device"):
        open_engine(tight=True)
    assert pinned_bytes() == before
    assert experts().mismatch(found.backend) is None


@pytest.mark.parametrize(("wanted", "got"), [("auto", "device"), ("host", "host")])
def test_an_arena_that_reads_slowly(open_engine, pins_allowed, monkeypatch, wanted, got):
    speeds = iter([60e9, 240e9])
    monkeypatch.setattr(driver.Gpu, "read_speed", lambda *_: next(speeds))
    with open_engine(slot_memory=wanted) as engine:
        assert engine.plan.slot_memory == got
        assert "25% of the speed" in engine.plan.notes[0]


@pytest.mark.parametrize(("wanted", "got"), [("auto", "device"), ("host", "host")])
def test_an_arena_that_is_not_cached(open_engine, pins_allowed, monkeypatch, wanted, got):
    monkeypatch.setenv("EMULATOR_UNCACHED", "1")
    with open_engine(slot_memory=wanted) as engine:
        assert engine.plan.slot_memory == got
        assert "does not cache host memory" in engine.plan.notes[0]


def test_stock_gtt_leaves_8900_slots_at_96g(tmp_path):
    machine = host.probe(write_tree(tmp_path, HOSTS["stock GTT"]), gpu=True)
    spec = choose_backend("triton", 1)
    with published_model() as model:
        plan = make_plan(model, EngineConfig(mem_budget="96G"), spec, machine)
        on_device = make_plan(
            model, EngineConfig(mem_budget="96G", slot_memory="device"), spec, machine
        )
    assert plan.slots >= 8900 and (plan.slot_memory, plan.budget_bytes) == ("host", 96 * GIB)
    assert on_device.total_bytes <= 62 * GIB and "ttm.pages_limit" in on_device.notes[-1]


def test_stalls_are_counted_from_the_load_and_announced(
    open_engine, small, monkeypatch, tmp_path, capsys
):
    counter = f"sys/class/kfd/kfd/proc/{os.getpid()}/stats_4711/evicted_ms"
    monkeypatch.setattr(host.evicted_ms, "__defaults__", (write_tree(tmp_path, {counter: 30}),))
    parser = argparse.ArgumentParser()
    add_engine_options(parser, warm_start=False)
    args = parser.parse_args([str(small), "--context-length=64", "--slot-memory=device"])
    with open_from_flags(args) as engine:
        assert engine.stats().evicted_ms == 0
        write_tree(tmp_path, {counter: 17030})
        assert engine.stats().evicted_ms == 17000
    said = capsys.readouterr().err
    assert said.startswith("Device: Emulator. Backend: triton. Slots: 96 in device memory. Budget")
    assert "Context: 64 tokens" in said
    assert said.count("stopped its work for 17.0 s") == 1
