"""The parts of benchmarks/machine on which its estimates rest."""

import importlib
import math
import subprocess
import sys
from pathlib import Path

import kernel_cases as cases
import numpy as np
import pytest
from emulator import counting

from dsv41_stream.runtime.backends.gpu.lowering import lower
from dsv41_stream.runtime.backends.gpu.lowering.arguments import Reserved
from dsv41_stream.runtime.backends.gpu.profiling import cost_model
from dsv41_stream.runtime.backends.gpu.profiling.cost_model import (
    Conditions,
    DescribingBinder,
    Work,
)
from dsv41_stream.runtime.backends.gpu.targets import Target
from dsv41_stream.runtime.graph.views import DType, Space

FOLDER = Path(__file__).parents[4] / "benchmarks" / "machine"


@pytest.fixture
def part(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return importlib.import_module


def test_the_routing_gives_the_published_hit_rates(part):
    routing = part("routing")
    assert routing.fitted_hit_rates() == pytest.approx(routing.PUBLISHED_HIT_RATES, abs=0.02)


def test_a_dry_run_counts_a_matmuls_matrix_instructions_and_stores_nothing(found, hip, monkeypatch):
    monkeypatch.setenv("EMULATOR_KERNELS", "skip")
    trial = cases.matmul(DType.Q8_0, decoding=False)
    [op] = trial.ops
    with trial.opened(found.backend) as (backend, _):
        backend.write(op.out, np.ones((1, op.out.cols), np.float32))
        *_, gemm = lower(backend.binder, trial.ops, decoding=False)
        counts = counting.count(lambda: backend.device.launch([gemm]))
        assert (backend.read(op.out).view(np.float32) == 1).all()
    tile = dict(gemm.variant.constants)
    assert counts.matrix == tile["m"] * tile["n"] * op.weight.cols / 16**3
    assert counts.vector > 0


@pytest.mark.parametrize(
    "work, microseconds",
    [
        (Work(), 2.5),
        (Work(size=220e6), 1002.5),
        (Work(aliased_size=80e6), 1002.5),
        (Work(matrix_flops=25e9, lane_instructions=1e9), 1000),
        (Work(lane_instructions=3.7e9, waves=8), 10_000),
        (Work(matrix_flops=25e9, waves=120), 1333.33),  # the second round is half empty
        (Work(size=219.45e6, matrix_flops=25e9), 1000 * 2**0.25),
    ],
)
def test_a_launch_costs_what_the_rule_says(work, microseconds):
    assert cost_model.price(work).seconds * 1e6 == pytest.approx(microseconds, rel=1e-5)


def traffic_of(trial, position):
    reserved = Reserved(trial.layouts[Space.WORK].size)
    binder = DescribingBinder(Target.named("gfx1151"), reserved, dict.fromkeys(Space, 0), 16)
    launch = next(lower(binder, trial.ops, decoding=trial.decoding))
    return cost_model.traffic(launch, reserved, Conditions(position))


def test_a_launch_pays_for_an_aliasing_pitch_and_for_the_kv_cache():
    assert traffic_of(cases.matmul(DType.F16, True, cols=2048), 0).aliased_size == 42 * 4096
    assert traffic_of(cases.matmul(DType.F16, True, cols=2112), 0).aliased_size == 0
    scoring = cases.index_scores(DType.F16)  # 2 rows; a key of 192 bytes for every 2 positions
    assert traffic_of(scoring, 121).size - traffic_of(scoring, 101).size == 10 * (192 + 2 * 4)


def test_every_release_of_the_gil_is_counted_and_no_other_call():
    program = """
import ctypes, gil
gil.preload()
count = gil.counter()
for library in (ctypes.CDLL(None), ctypes.PyDLL(None)):
    call = library.getpid
    before = count()
    for _ in range(7):
        call()
    print(count() - before)
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=FOLDER, capture_output=True)
    assert result.stdout.split() == [b"7", b"0"], result.stderr


def test_a_busy_thread_gets_5_ms_for_each_release_and_each_5_ms_of_polling(part, monkeypatch):
    clock = part("clock")
    monkeypatch.setattr(clock, "thread_time", lambda: 0.0)
    releases = [0]
    time = clock.Clock(lambda: releases[0])
    time.has_busy_thread = True
    releases[0] = 3
    assert time.read() == pytest.approx(0.015)
    time.poll_until(0.019)
    time.poll_until(0.021)
    assert time.read() == pytest.approx(0.026)
    time.sleep_until(0.027)
    assert time.read() == pytest.approx(0.032)


@pytest.fixture
def pool_of(part, monkeypatch):
    """A pool on a clock that only waits move."""
    clock = part("clock")
    monkeypatch.setattr(clock, "thread_time", lambda: 0.0)

    def pool_of(drives):
        time = clock.Clock()
        return part("drive").Pool(time, drives), time

    return pool_of


@pytest.mark.parametrize(
    "drives, reads, size, seconds",
    [(1, 1, 7_000_000, 0.0011), (1, 1000, 7_000_000, 1), (2, 1000, 7_000_000, 0.5)],
)
def test_the_drives_keep_to_their_constants(pool_of, drives, reads, size, seconds):
    pool, clock = pool_of(drives)
    for task in [pool.submit(pool.note_read, size, n % drives) for n in range(reads)]:
        task.result()
    assert math.isclose(clock.read(), seconds, rel_tol=0.001)


def test_an_urgent_read_overtakes_those_in_the_background(pool_of):
    pool, clock = pool_of(1)
    pool.priority.in_background = True
    ahead = [pool.submit(pool.note_read, 7_000_000) for _ in range(100)]
    pool.priority.in_background = False
    pool.submit(pool.note_read, 7_000_000).result()
    assert clock.read() < 0.02
    assert ahead[0].done() and not ahead[-1].done()
