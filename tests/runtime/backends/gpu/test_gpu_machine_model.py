"""The parts of benchmarks/machine on which its estimates rest."""

import importlib
import math
from pathlib import Path

import kernel_cases as cases
import numpy as np
import pytest
from emulator import counting

from dsv41_stream.runtime.backends.gpu.lowering import lower
from dsv41_stream.runtime.views import DType


@pytest.fixture
def part(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[4] / "benchmarks" / "machine")
    return importlib.import_module


def test_the_routing_gives_the_published_hit_rates(part):
    routing = part("routing")
    assert routing.fitted_hit_rates() == pytest.approx(routing.PUBLISHED_HIT_RATES, abs=0.02)


def test_a_rehearsal_counts_a_products_matrix_instructions_and_stores_nothing(
    found, hip, monkeypatch
):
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
    for task in [pool.submit(pool.note_read, size) for _ in range(reads)]:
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
