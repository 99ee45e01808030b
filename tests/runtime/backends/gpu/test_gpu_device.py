"""Launch counts, graphs, events and the arena, driven through the `Device` seam."""

import ctypes
import gc
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from tiny_trials import experts

from dsv41_stream import Engine, StreamError
from dsv41_stream.expert_store.files import Extent
from dsv41_stream.expert_store.read_pool import THREADS
from dsv41_stream.runtime.backends.gpu import discovery, selfcheck
from dsv41_stream.runtime.backends.gpu.device import transfers
from dsv41_stream.runtime.backends.gpu.device.driver import Gpu, loaded_runtime
from dsv41_stream.runtime.backends.gpu.device.pinning import Pin
from dsv41_stream.runtime.backends.gpu.selfcheck import process
from dsv41_stream.runtime.backends.gpu.selfcheck.trial import Trial
from dsv41_stream.runtime.backends.gpu.targets import Target
from dsv41_stream.tools.synth import write_model

pytestmark = pytest.mark.usefixtures("hip")
TARGET = Target.named("gfx1151")


class Lazy(Gpu):
    """The slowest device there can be: it does nothing until someone waits for it."""

    shares_memory = True

    def __init__(self):
        super().__init__(TARGET, self.shares_memory, loaded_runtime(amd=True))
        self.log = []
        self.buffers = []
        self.variants = set()
        self._pending = deque()
        self._running = threading.Lock()

    def pin(self, memory):
        return Pin()

    def allocate(self, size):
        buffer = super().allocate(size)
        self.buffers.append(buffer.free)
        return buffer

    def register(self, memory, **how):
        buffer = super().register(memory, **how)
        self.buffers.append(buffer.free)
        return buffer

    def copy(self, *arguments):
        self.log.append("copy")
        self._pending.append(partial(super().copy, *arguments))

    def upload(self, *arguments):
        self.log.append("upload")
        super().upload(*arguments)

    def launch(self, launches, how="eager"):
        self.log += [how] * len(launches)
        self.variants.update(launch.variant for launch in launches)
        self._pending.append(partial(self.execute, launches))

    def execute(self, launches):
        super().launch(launches)

    def capture(self, launches):
        self.log.append("capture")
        return partial(self.launch, launches, "replayed")

    def _run_until(self, reached):
        with self._running:
            while self._pending and not reached():
                self._pending.popleft()()

    def record_event(self):
        event = threading.Event()
        self._pending.append(event.set)
        return partial(self._run_until, event.is_set)

    def record_polled_event(self):
        reached = self.record_event()

        def wait():
            self.log.append("wait")
            reached()

        return wait

    def wait(self):
        self.log.append("wait")
        self._run_until(lambda: False)


class Routing(Lazy):
    """Runs only the router, which is all that the model runner needs to go through a model."""

    def execute(self, launches):
        super().execute([launch for launch in launches if launch.variant.name == "route"])


class Discrete(Lazy):
    shares_memory = False


class Unregistering(Lazy):
    def register(self, memory, **how):
        return None


class SlowMapping(Lazy):
    def register(self, memory, **how):
        buffer = super().register(memory, **how)
        self.mapped = buffer.address
        return buffer

    def read_speed(self, address, size, passes=1):
        return 60e9 if address == self.mapped else 240e9


def on(device):
    return discovery.Found("a test device", TARGET, device.shares_memory, lambda target: device)


@pytest.fixture
def engine_on(monkeypatch, unmeasured):
    def open_engine(device, path, **options):
        monkeypatch.setattr(discovery, "find", lambda: on(device))
        monkeypatch.setattr(process, "first_failure", lambda *_: None)
        return Engine.open(path, backend="triton", **{"context_length": 64} | options)

    return open_engine


def step_logs(engine, device, steps):
    """From one step's logits to the next's. A processor runs on the engine thread, in between."""
    logs = []

    def cut_the_log(generated_ids, logits):
        logs.append(list(device.log))
        device.log.clear()
        return logits

    context = engine.context()
    context.feed([5])
    list(context.generate(max_tokens=steps + 1, ignore_eos=True, logits_processors=[cut_the_log]))
    return logs[1:]


@pytest.mark.slow
def test_a_decoded_layer_has_26_launches_and_one_wait(engine_on, deep):
    device = Routing()
    with engine_on(device, deep) as engine:
        first, second, third = step_logs(engine, device, 3)
    assert first.count("capture") == 2  # programs that layers share have run before
    assert "eager" not in second
    assert second.count("capture") <= 2 * 40 + 4
    assert set(third) == {"copy", "replayed", "wait"}
    # Piece `n` runs from the routes of layer `n - 1` to those of layer `n`.
    pieces = " ".join(third).split("wait")[1:]  # after the commit of the step before
    assert len(pieces) == 40 + 2  # and the logits, and nothing after them
    special = {0, 1, 14, *range(20, 40, 4), 2, 8}  # the start, Engram, compressors and indexers
    for layer in set(range(40)) - special:
        assert pieces[layer].count("replayed") == 26
        assert pieces[layer].count("copy") == 2  # expert offsets in, expert ids out


@pytest.mark.slow
def test_every_binary_that_runs_was_checked(engine_on, small, narrow_granite, tmp_path):
    draft = tmp_path / "draft.gguf"
    write_model(draft, "small", draft=True)
    for path, options in [(small, {"draft": draft}), (narrow_granite, {"draft": "copy"})]:
        device = Routing()
        with engine_on(device, path, context_length=512, wave=300, **options) as engine:
            context = engine.context()
            context.feed([5, 6] * 170, all_logits=True)
            context.feed([7] * 11)
            list(context.generate(max_tokens=12, temperature=0, ignore_eos=True))
        launched = {variant.key for variant in device.variants}
        assert len(launched) > 15
        assert launched <= selfcheck.read_record(on(device)).passed


def test_a_failed_capture_leaves_eager_launches(engine_on, narrow_granite):
    class Uncapturing(Routing):
        def capture(self, launches):
            self.log.append("capture")

    device = Uncapturing()
    with engine_on(device, narrow_granite) as engine:
        first, second, third = step_logs(engine, device, 3)
    assert (first + second).count("capture") == 1
    assert "capture" not in third
    assert first.count("eager") == second.count("eager") == third.count("eager") > 0


def test_graphs_can_be_turned_off(engine_on, narrow_granite, monkeypatch):
    monkeypatch.setenv("DSV41_GRAPHS", "0")
    device = Routing()
    with engine_on(device, narrow_granite) as engine:
        assert not any("capture" in log for log in step_logs(engine, device, 2))


@pytest.mark.parametrize("decoding", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", [Lazy, Discrete, Unregistering, SlowMapping])
def test_a_slot_is_not_refilled_until_the_device_has_read_it(kind, decoding):
    device = kind()
    trial = experts(decoding)
    assert trial.mismatch(on(device).backend, times=2) is None
    assert ("upload" in device.log) == (kind is not Lazy)  # staged, unless the arena is good
    assert ("replayed" in device.log) == decoding
    assert not any(free.alive for free in device.buffers)


@pytest.mark.parametrize("kind", [Lazy, Discrete])
def test_that_check_fails_without_events(kind):
    device = kind()
    device.record_event = lambda: lambda: None
    assert "relative error" in experts().mismatch(on(device).backend)


@pytest.mark.slow
def test_transfers_larger_than_their_pinned_buffers(monkeypatch):
    monkeypatch.setattr(transfers, "RING_BYTES", 1024)
    monkeypatch.setattr(transfers, "STAGE_BYTES", 8192)
    assert experts(width=70).mismatch(on(Discrete()).backend) is None


def test_reads_that_hang_do_not_use_up_the_staging_buffers(tmp_path):
    hanging = threading.Barrier(THREADS + 1)
    drive_is_back = threading.Event()

    def read(part, room):
        if part.offset:
            hanging.wait()
            drive_is_back.wait()
        room[:] = 7

    with closing(Discrete()) as device, ThreadPoolExecutor(THREADS + 1) as pool:
        staging = transfers.Staging(device, SimpleNamespace(read=read))
        memory = device.allocate(8192)
        try:
            for _ in range(THREADS):
                pool.submit(staging.read, Extent(None, 4096, 64), memory.address + 4096)
            hanging.wait()
            pool.submit(staging.read, Extent(None, 0, 64), memory.address).result(timeout=30)
        finally:
            drive_is_back.set()
        assert ctypes.string_at(memory.address, 64) == bytes([7] * 64)


def test_a_strided_view_is_read_and_written_alone():
    trial = Trial()
    whole = trial.normal(3, 8)
    with trial.opened(on(Lazy()).backend) as (backend, _):
        backend.write(whole.columns(2, 3), np.array([[1, 2, 3]], np.float32))
        assert backend.read(whole).view(np.float32).tolist() == [[0, 0, 1, 2, 3, 0, 0, 0]] * 3
        assert backend.read(whole.columns(3, 1)).view(np.float32).tolist() == [[2]] * 3


def test_a_failed_step_leaves_no_trace_and_closing_frees_everything(engine_on, narrow_granite):
    class Faulty(Routing):
        failures = 0

        def execute(self, launches):
            if self.failures:
                self.failures -= 1
                raise StreamError("The GPU failed.")
            super().execute(launches)

    device = Faulty()
    with engine_on(device, narrow_granite, cache_slots=3) as engine:
        context = engine.context()
        context.feed([1, 2])
        device.failures = 1
        with pytest.raises(StreamError, match="The GPU failed"):
            context.feed([3])
        assert list(context.tokens) == [1, 2]
        context.feed([3])
        held = sum(free.alive for free in device.buffers)
        context.close()
        gc.collect()
        assert sum(free.alive for free in device.buffers) == held - 1
        engine.context().feed([1])
    assert not any(free.alive for free in device.buffers)


def test_a_refused_allocation_frees_the_earlier_ones(engine_on, narrow_granite):
    class Full(Unregistering):
        def allocate(self, size):
            if len(self.buffers) == 2:
                raise StreamError("The GPU refused.")
            return super().allocate(size)

    device = Full()
    with pytest.raises(StreamError, match="refused") as _kept:
        engine_on(device, narrow_granite)
    assert len(device.buffers) == 2
    assert not any(free.alive for free in device.buffers)
