"""The `cpu` backend: packs operations into programs for the C kernels."""

from __future__ import annotations

import os
import struct
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from operator import itemgetter
from typing import Any, NamedTuple, cast, get_args, get_type_hints

import gguf.quants
import numpy as np
from numpy.typing import NDArray

from dsv41_stream.errors import InputError
from dsv41_stream.expert_store.memory import allocate
from dsv41_stream.expert_store.readers import FileReader
from dsv41_stream.runtime.graph.ops import Op
from dsv41_stream.runtime.graph.views import NOTHING, Space, View

from . import _kernels
from .base import BackendSpec, HostBackend, LoopProgram, Moe, OperationTimes, Program, Spaces

VECTOR_PATHS = ("avx512", "avx512bw", "avx2", "portable")  # fastest first
THREAD_SCRATCH = 1 << 20
SHARED_SCRATCH = 16 << 20


class _Packer(NamedTuple):
    """How an operation is laid out as its struct of kernels.h, after its code."""

    code: int
    layout: struct.Struct
    views: int
    fields: Callable[[Any], Sequence[Any]]  # of an operation, with its views first


def _packer(code: int, op: type) -> _Packer:
    formats = {View: "7q", float: "d"}
    field_types = list(get_type_hints(op).values())
    order = sorted(range(len(field_types)), key=lambda field: field_types[field] is not View)
    layout = "=q" + "".join(formats.get(field_types[field], "q") for field in order)
    return _Packer(code, struct.Struct(layout), field_types.count(View), itemgetter(*order))


_PACKERS = {op: _packer(code, op) for code, op in enumerate(get_args(Op))}


def _pack(op: Op) -> bytes:
    packer = _PACKERS[type(op)]
    fields = packer.fields(op)
    view_numbers = [number for view in fields[: packer.views] for number in view]
    return packer.layout.pack(packer.code, *view_numbers, *fields[packer.views :])


@dataclass(frozen=True, slots=True)
class _Program:
    run: Callable[[bytes], None]
    code: bytes

    def __call__(self) -> None:
        self.run(self.code)


def _code_of(programs: Sequence[Program]) -> bytes:
    return b"".join(cast(_Program, program).code for program in programs)


def _pack_stage(stage: Program | Moe) -> bytes:
    """`Stage` of decode_loop.c, and its programs."""
    if not isinstance(stage, Moe):
        stage = Moe(-1, (), [NOTHING], shared=[stage], routed=[], slot_of=NOTHING)
    shared = _code_of(stage.shared)
    routed = _code_of(stage.routed)
    views = (stage.routes[0], stage.slot_of, *(stage.guesses or (NOTHING, NOTHING)))
    numbers = (stage.layer, *(n for view in views for n in view), len(shared), len(routed))
    return array("q", numbers).tobytes() + shared + routed


def _level_numbers(name: str) -> NDArray[np.intp]:
    """A codebook, `[entries, 4 or 8]`, with each value's place among the levels."""
    quant = getattr(gguf.quants, name)
    quant.init_grid()
    return np.asarray(np.searchsorted(quant.grid_map, quant.grid.reshape(quant.grid_shape)))


@cache
def _grids() -> bytes:
    """`Grids` of kernels.h."""
    tables = []
    for name in ("IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ1_S"):
        levels = _level_numbers(name)
        if levels.shape[1] == 8:
            levels = levels[:, :4] | levels[:, 4:] << 4
        tables.append(levels)
    values = _level_numbers("IQ2_XXS")[:, [[0, 1, 4, 5], [2, 3, 6, 7]]]  # [256, planes, 4]
    words = (values << [0, 2, 4, 6]).sum(axis=2)  # [256, planes]
    planes = words.T
    steps = planes.reshape(4, 8, 16).copy()  # [planes * halves, sixteens, 16]
    steps[:, 1:] ^= steps[:, :-1].copy()
    tables += [planes, steps, words]
    return b"".join(table.astype(np.uint8).tobytes() for table in tables)


def vector_path() -> str:
    usable = [path for path in VECTOR_PATHS if _kernels.supports(path)]
    wanted = os.environ.get("DSV41_VECTOR_PATH", "").lower() or usable[0]
    if wanted not in usable:
        raise InputError(f"DSV41_VECTOR_PATH is {wanted!r}. Here it can be {' or '.join(usable)}.")
    return wanted


class CpuBackend(HostBackend):
    def __init__(self, spaces: Spaces, reader: FileReader, threads: int, path: str) -> None:
        super().__init__(spaces, reader)
        scratch = allocate(threads * THREAD_SCRATCH + SHARED_SCRATCH)
        work = self.memory[Space.WORK]
        dense = self.memory[Space.DENSE]
        slots = self.memory[Space.SLOTS]
        self._runner = _kernels.create(
            path, threads, work, dense, slots, self.slot_table, _grids(), scratch
        )

    def compile(self, ops: Sequence[Op], *, decoding: bool) -> Program:
        return _Program(self._run, b"".join(map(_pack, ops)))

    def _run(self, program: bytes) -> None:
        _kernels.run(self._runner, program, self.segments)

    def compile_loop(self, stages: Sequence[Program | Moe]) -> LoopProgram:
        return partial(self._run_loop, b"".join(map(_pack_stage, stages)))

    def _run_loop(self, stages: bytes, visits: object, first: int) -> tuple[int, bool]:
        return _kernels.decode_loop(self._runner, stages, self.segments, visits, first)

    def start_timers(self) -> Callable[[], OperationTimes]:
        timers = array("d", [0.0]) * (len(_PACKERS) + 1)
        _kernels.set_timers(self._runner, timers)
        return lambda: OperationTimes(dict(zip(_PACKERS, timers, strict=False)), timers[-1])

    def close(self) -> None:
        self._runner = None  # ends its threads
        super().close()


def backend_spec(threads: int) -> BackendSpec:
    scratch = threads * THREAD_SCRATCH + SHARED_SCRATCH
    backend = partial(CpuBackend, threads=threads, path=vector_path())
    return BackendSpec("cpu", backend, {"workspace": scratch})
