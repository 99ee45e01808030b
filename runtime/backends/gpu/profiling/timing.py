"""Times kernels on a device, and searches for faster tiles."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from time import perf_counter
from typing import NamedTuple

import numpy as np

from dsv41_stream.errors import StreamError
from dsv41_stream.expert_store.memory import round_up
from dsv41_stream.runtime.backends.gpu.device.pinning import RING_BYTES
from dsv41_stream.runtime.backends.gpu.device.transfers import CopyRing
from dsv41_stream.runtime.backends.gpu.discovery import Found
from dsv41_stream.runtime.backends.gpu.kernels.codebooks import codebooks
from dsv41_stream.runtime.backends.gpu.launch import Launch, Shape, Variant, read_probe
from dsv41_stream.runtime.backends.gpu.lowering.arguments import Binder, Reserved
from dsv41_stream.runtime.backends.gpu.targets import Target
from dsv41_stream.runtime.backends.gpu.workload import Workload
from dsv41_stream.runtime.graph.views import Space

POOL_BYTES = 1 << 30  # weights rotate through it, so that no cache holds them
REPEATS = 16
LAUNCHES = 20  # as in a decoded layer
POSITION = 8000
CHOICES = {
    "gemv_lanes": (32, 64, 128, 256),
    "gemv_depth": (2, 4, 8),
    "gemm_m": (64, 128),
    "routed_m": (32, 64),
    "gemm_n": (64, 128),
    "gemm_k": (32, 64, 128),
    "gemm_warps": (4, 8),
    "stages": (1, 2),
    "heads": (16, 32, 64),
    "keys": (32, 64),
}
WORTHWHILE = 0.97  # a smaller gain is noise


class Timing(NamedTuple):
    seconds: float
    weight_bytes: int
    uses: int  # in the workload


class Bench:
    """A device set up to time a workload's kernels.

    All weights lie in one pool of random bytes, so the workload's dense views must start at 0.
    """

    def __init__(self, found: Found, load: Workload, stack: ExitStack, pool_bytes: int) -> None:
        self._load = load
        self._device = found.open(found.target)
        stack.callback(self._device.close)
        self._reserved = Reserved(load.work)
        self._ring = CopyRing(self._device)
        self._work = self._device.allocate(self._reserved.size)
        self._pool = self._device.allocate(pool_bytes)
        state = self._device.allocate(load.state + 4)
        for buffer in filter(None, (self._work, self._pool, state, self._ring.pinned)):
            stack.callback(buffer.free)
        stack.callback(self._device.wait)
        noise = np.random.default_rng(0).integers(0, 256, RING_BYTES, np.uint8) & 0xBB  # no NaN
        for at in range(0, pool_bytes, RING_BYTES):
            self._ring.write(self._pool.address + at, noise[: pool_bytes - at])
        self._write(self._reserved.codebooks.offset, codebooks()[0])
        step = self._reserved.step
        self._write(step.offset, np.tile(np.array([state.address, POSITION], np.int64), step.rows))

    def _write(self, offset: int, values: np.typing.NDArray[np.generic]) -> None:
        self._ring.write(self._work.address + offset, values.reshape(-1).view(np.uint8))

    def latencies(self) -> dict[str, float | None]:
        """Launch and wait overheads in seconds, with a tiny kernel. `wait` includes a launch."""
        launch, _ = read_probe(self._work.address, self._pool.address, 4096)
        launches = [launch] * LAUNCHES
        self._device.launch(launches[:1])
        graph = self._device.capture(launches)
        return {
            "wait": self._best(lambda: self._device.launch(launches[:1])),
            "event_wait": self._best(lambda: self._device.record_event()()),
            "launch": self._best(lambda: self._device.launch(launches)) / LAUNCHES,
            "launch_in_graph": self._best(graph) / LAUNCHES if graph else None,
        }

    def read_speed(self) -> float:
        return self._device.read_speed(self._pool.address, self._pool.size)

    def timings(self, target: Target) -> dict[Variant, Timing]:
        bases = dict.fromkeys(Space, self._pool.address) | {Space.WORK: self._work.address}
        timings: dict[Variant, Timing] = {}
        for launch in self._load.launches(Binder(target, self._reserved, bases, 16)):
            known = timings.get(launch.variant) or self._time(launch, target)
            timings[launch.variant] = known._replace(uses=known.uses + 1)
        return timings

    def _time(self, launch: Launch, target: Target) -> Timing:
        variant = launch.variant
        constants = dict(variant.constants)
        named = dict(zip(variant.kernel.arg_names, launch.arguments, strict=False))
        shapes = {name: s for name, s in constants.items() if isinstance(s, Shape) and s.cols}
        sizes = {name: s.rows * s.stride for name, s in shapes.items() if s.rows}
        step = round_up(sum(sizes.values()), 256)
        experts = 1
        if "offsets" in shapes:  # each route, or each tile of them, gets an expert of its own
            experts = named["rows"] // (1 if "experts" in shapes else target.tiles.routed_m)
            self._write(self._reserved.offsets.offset, np.repeat(np.arange(experts) * step, 3))
        for name in {"experts", "routes"}.intersection(shapes):
            count = named.get("rows", launch.grid[0])
            self._write(named[name] - self._work.address, np.arange(count, dtype=np.int32))
        launches = []
        places = max((self._pool.size - 4) // max(step * experts, 1), 1)
        for repeat in range(REPEATS):
            at = self._pool.address + repeat % places * step * experts
            addresses = {}
            for name, size in sizes.items():
                addresses[name] = at
                at += size
            launches.append(launch._replace(arguments=tuple((named | addresses).values())))
        self._device.launch(launches[:1])
        run = self._device.capture(launches) or (lambda: self._device.launch(launches))
        return Timing(self._best(run) / REPEATS, sum(sizes.values()) * experts, 0)

    def _best(self, run: Callable[[], None]) -> float:
        best = math.inf
        for _ in range(3):
            self._ring.wait()
            began = perf_counter()
            run()
            self._ring.wait()
            best = min(best, perf_counter() - began)
        return best


@contextmanager
def open_bench(found: Found, load: Workload, pool_bytes: int = POOL_BYTES) -> Iterator[Bench]:
    with ExitStack() as stack:
        yield Bench(found, load, stack, pool_bytes)


def total(timings: dict[Variant, Timing]) -> float:
    return sum(timing.seconds * timing.uses for timing in timings.values())


def fastest(target: Target, seconds: Callable[[Target], float]) -> Target:
    """The target with the fastest tiles, found by varying one tile size at a time."""
    best = seconds(target)
    for name, choices in CHOICES.items():
        for choice in set(choices) - {getattr(target.tiles, name)}:
            other = target._replace(tiles=target.tiles._replace(**{name: choice}))
            try:
                taken = seconds(other)
            except StreamError:  # too large for this device
                continue
            if taken < WORTHWHILE * best:
                target = other
                best = taken
    return target
