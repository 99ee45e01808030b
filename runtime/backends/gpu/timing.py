"""Times kernels on a device, and searches for faster tiles."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from time import perf_counter
from typing import NamedTuple

import numpy as np

from dsv41_stream.errors import StreamError
from dsv41_stream.runtime.ops import Op, RoutedFfn
from dsv41_stream.runtime.views import Space

from . import products
from .arguments import Binder, Reserved, codebooks
from .discovery import Found
from .launch import Launch, Shape, Variant
from .lowering import lower
from .targets import Target
from .transfers import RING_BYTES, Ring

POOL_BYTES = 1 << 30  # weights rotate through it, so that no cache holds them
REPEATS = 16
POSITION = 8000
ROUTES = 256  # about what one lease of a long prompt has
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


class Workload(NamedTuple):
    """Stretches of operations, each with whether it decodes, and the bytes that they address.

    Dense views start at 0, since a rig has room for only a few matrices at a time.
    """

    stretches: Sequence[tuple[Sequence[Op], bool]]
    work: int
    state: int

    def launches(self, b: Binder) -> Iterator[Launch]:
        for stretch, decoding in self.stretches:
            if isinstance(op := stretch[0], RoutedFfn) and not decoding:
                yield from products.ffn_batch(b, op, ROUTES)
            else:
                yield from lower(b, stretch, decoding=decoding)

    def variants(self, target: Target) -> list[Variant]:
        b = Binder(target, Reserved(self.work), dict.fromkeys(Space, 0), 16)
        return list(dict.fromkeys(launch.variant for launch in self.launches(b)))


class Timing(NamedTuple):
    seconds: float
    weight_bytes: int
    uses: int  # in the workload


class Rig:
    """A device with room for a workload. All weights lie in one pool of random bytes."""

    def __init__(self, found: Found, load: Workload, stack: ExitStack, pool_bytes: int) -> None:
        self._device, self._load = found.open(found.target), load
        stack.callback(self._device.close)
        self._own, self._ring = Reserved(load.work), Ring(self._device)
        buffers = [self._device.allocate(n) for n in (self._own.size, load.state + 4, pool_bytes)]
        self._work, state, self._pool = buffers
        for buffer in filter(None, (*buffers, self._ring.pinned)):
            stack.callback(buffer.free)
        stack.callback(self._device.wait)
        noise = np.random.default_rng(0).integers(0, 256, RING_BYTES, np.uint8) & 0xBB  # no NaN
        for at in range(0, pool_bytes, RING_BYTES):
            self._ring.write(self._pool.address + at, noise[: pool_bytes - at])
        self._write(self._own.books.offset, codebooks()[0])
        step = self._own.step
        self._write(step.offset, np.tile(np.array([state.address, POSITION], np.int64), step.rows))

    def _write(self, offset: int, values: np.typing.NDArray[np.generic]) -> None:
        self._ring.write(self._work.address + offset, values.reshape(-1).view(np.uint8))

    def read_speed(self) -> float:
        return self._device.read_speed(self._pool.address, self._pool.size)

    def timings(self, target: Target) -> dict[Variant, Timing]:
        bases = dict.fromkeys(Space, self._pool.address) | {Space.WORK: self._work.address}
        timings: dict[Variant, Timing] = {}
        for launch in self._load.launches(Binder(target, self._own, bases, 16)):
            known = timings.get(launch.variant) or self._time(launch, target)
            timings[launch.variant] = known._replace(uses=known.uses + 1)
        return timings

    def _time(self, launch: Launch, target: Target) -> Timing:
        variant = launch.variant
        constants = dict(variant.constants)
        named = dict(zip(variant.kernel.arg_names, launch.arguments, strict=False))
        shapes = {name: s for name, s in constants.items() if isinstance(s, Shape) and s.cols}
        sizes = {name: s.rows * s.stride for name, s in shapes.items() if s.rows}
        step, experts = -(-sum(sizes.values()) // 256) * 256, 1
        if "offsets" in shapes:  # each route, or each tile of them, gets an expert of its own
            experts = named["rows"] // (1 if "experts" in shapes else target.tiles.routed_m)
            self._write(self._own.offsets.offset, np.repeat(np.arange(experts) * step, 3))
        for name in {"experts", "routes"}.intersection(shapes):
            count = named.get("rows", launch.grid[0])
            self._write(named[name] - self._work.address, np.arange(count, dtype=np.int32))
        launches, places = [], max((self._pool.size - 4) // max(step * experts, 1), 1)
        for repeat in range(REPEATS):
            at = self._pool.address + repeat % places * step * experts
            own = {}
            for name, size in sizes.items():
                own[name], at = at, at + size
            launches.append(launch._replace(arguments=tuple((named | own).values())))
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
def rigged(found: Found, load: Workload, pool_bytes: int = POOL_BYTES) -> Iterator[Rig]:
    with ExitStack() as stack:
        yield Rig(found, load, stack, pool_bytes)


def total(timings: dict[Variant, Timing]) -> float:
    return sum(timing.seconds * timing.uses for timing in timings.values())


def fastest(target: Target, seconds: Callable[[Target], float]) -> Target:
    """Varies one tile at a time."""
    best = seconds(target)
    for name, choices in CHOICES.items():
        for choice in set(choices) - {getattr(target.tiles, name)}:
            other = target._replace(tiles=target.tiles._replace(**{name: choice}))
            try:
                taken = seconds(other)
            except StreamError:  # too large for this device
                continue
            if taken < WORTHWHILE * best:
                target, best = other, taken
    return target
