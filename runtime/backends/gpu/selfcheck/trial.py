"""A trial is a test case: a few operations and their inputs, compared with `reference`."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from numpy.typing import NDArray

from dsv41_stream.common.types import Bytes
from dsv41_stream.expert_store.arena import ExpertFiles, ExpertId, SlotLayout
from dsv41_stream.expert_store.cache import ExpertCache
from dsv41_stream.expert_store.files import Extent, ModelFile
from dsv41_stream.expert_store.policies import Lru
from dsv41_stream.expert_store.readers import FileReader
from dsv41_stream.runtime.backends.base import Backend, BoundSegment, Program, Spaces
from dsv41_stream.runtime.backends.reference import ReferenceBackend
from dsv41_stream.runtime.backends.reference_formats import unpack
from dsv41_stream.runtime.graph.ops import Op, RoutedFfn
from dsv41_stream.runtime.graph.views import BLOCKS, DType, Layout, Space, View, row_bytes

Open = Callable[[Spaces, FileReader], Backend]
Memory = dict[Space, Bytes]  # the bytes of each space
EXPERTS = 5
SLOTS = 3  # so that slots are filled again
# Relative errors, by the type that a kernel converts its inputs to.
FLOAT = 1e-5
HALF = 3e-3
INT8 = 2e-2


def matmul_tolerance(decoding: bool, dtype: DType) -> float:
    if not decoding:
        return HALF
    return INT8 if BLOCKS[dtype][0] > 1 else FLOAT


@cache
def _sane_blocks(dtype: DType) -> Bytes:
    """Random GGUF blocks, without those whose values are tiny, huge, not finite or off centre."""
    ggml_type = gguf.GGMLQuantizationType(dtype)
    rng = np.random.default_rng(int(dtype))
    if BLOCKS[dtype][0] == 1:
        values = rng.normal(0, 0.1, (4096, 1)).astype(np.float32)
        return gguf.quantize(values, ggml_type).view(np.uint8)
    blocks = rng.integers(0, 256, (16384, BLOCKS[dtype][1]), np.uint8)
    with np.errstate(all="ignore"):
        values = gguf.dequantize(blocks, ggml_type)
        tops = np.abs(values).max(1)
        is_centred = np.abs(values.mean(1)) < 0.5 * values.std(1)
        return blocks.compress((tops > 0.05) & (tops < 0.5) & is_centred, axis=0)


def typical_weight(dtype: DType) -> float:
    """The standard deviation of the values in `Trial.blocks`."""
    return float(gguf.dequantize(_sane_blocks(dtype), gguf.GGMLQuantizationType(dtype)).std())


class Trial:
    """Add inputs with `given`, `normal` and `matrix`, set `ops`, and call `mismatch`."""

    def __init__(self, *, decoding: bool = False, position: int = 0) -> None:
        self.decoding = decoding
        self.position = position
        self.ops: list[Op] = []
        self.rng = np.random.default_rng(0)
        self.layouts = {space: Layout(space) for space in (Space.WORK, Space.DENSE, Space.STATE)}
        self.compared = tuple(self.layouts)
        self.inputs: list[tuple[View, NDArray[Any]]] = []
        self.slot_alignment = 16  # of the experts in their file
        self.slot_memory = "auto"
        self._tolerances: dict[View, float] = {}
        self._least_norms: dict[View, float] = {}
        self._experts = [np.zeros(16 * EXPERTS, np.uint8)] * 3

    def given(self, rows: NDArray[Any], space: Space = Space.WORK) -> View:
        dtype = DType.I32 if rows.dtype.kind == "i" else DType.F32
        view = self.layouts[space].add(len(rows), rows.shape[1], dtype)
        self.inputs.append((view, rows.astype(np.int32 if dtype is DType.I32 else np.float32)))
        return view

    def normal(self, rows: int, cols: int, space: Space = Space.WORK) -> View:
        return self.given(self.rng.normal(size=(rows, cols)), space)

    def blocks(self, dtype: DType, rows: int, cols: int) -> Bytes:
        """The bytes of a random matrix, `[rows, bytes in a row]`."""
        blocks = self.rng.choice(_sane_blocks(dtype), rows * cols // BLOCKS[dtype][0])
        return blocks.reshape(rows, -1)

    def matrix(self, dtype: DType, rows: int, cols: int) -> View:
        view = self.layouts[Space.DENSE].add(rows, cols, dtype)
        self.inputs.append((view, self.blocks(dtype, rows, cols)))
        return view

    def experts(
        self, dtypes: tuple[DType, ...], width: int, hidden: int
    ) -> tuple[View, View, View]:
        """Adds random experts, and returns the views of their gate, up and down matrices."""
        shapes = (hidden, width), (hidden, width), (width, hidden)
        self._experts = []
        views = []
        for dtype, (rows, cols) in zip(dtypes, shapes, strict=True):
            self._experts.append(self.blocks(dtype, EXPERTS * rows, cols))
            views.append(View(Space.SLOTS, dtype, 0, rows, cols, row_bytes(dtype, cols)))
        return views[0], views[1], views[2]

    def result(self, view: View, tolerance: float, least_norm: float = 1e-30) -> View:
        """Allow each row this relative error. Every other byte must equal the reference's.

        A row of very few values can come out near zero by chance, hence `least_norm`.
        """
        self._tolerances[view] = tolerance
        self._least_norms[view] = least_norm
        return view

    def tolerance(self, view: View) -> float:
        return self._tolerances.get(view, 0.0)

    def _write_experts(self, stack: ExitStack) -> ExpertFiles:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "experts")
        starts = []
        with path.open("wb") as out:
            for tensor in self._experts:
                out.write(bytes((self.slot_alignment - out.tell()) % 32))
                starts.append(out.tell())
                out.write(tensor.data)
        file = ModelFile(path)
        stack.callback(file.close)
        extents = [
            Extent(file, start, tensor.size)
            for start, tensor in zip(starts, self._experts, strict=True)
        ]
        return ExpertFiles([extents], EXPERTS, SLOTS)

    @contextmanager
    def opened(self, open_backend: Open) -> Iterator[tuple[Backend, ExpertCache]]:
        with ExitStack() as stack:
            files = self._write_experts(stack)
            slots = SlotLayout.of([files.slot_bytes(0)], EXPERTS, SLOTS, SLOTS)
            work, dense, state = (layout.size for layout in self.layouts.values())
            reader = FileReader()
            spaces = Spaces(work, dense, state, slots, files, self.slot_memory)
            backend = open_backend(spaces, reader)
            stack.callback(backend.close)
            stack.callback(reader.close)
            backend.bind([BoundSegment(backend.new_state(), self.position)])
            yield backend, ExpertCache(slots, EXPERTS, Lru(EXPERTS, EXPERTS), backend.fill)

    def run(self, open_backend: Open, times: int = 1) -> Memory:
        """Runs the trial and returns each space's bytes. A second decode run replays a graph."""
        with self.opened(open_backend) as (backend, cache):
            program = backend.compile(self.ops, decoding=self.decoding)
            for _ in range(times if self.decoding else 1):
                self.write_inputs(backend)
                self.execute(backend, cache, program)
            return self.memory_of(backend)

    def write_inputs(self, backend: Backend) -> None:
        for view, rows in self.inputs:
            backend.write(view, rows)

    def execute(self, backend: Backend, cache: ExpertCache, program: Program) -> None:
        """Runs a program of this trial's operations, with the leases that a routed one needs."""
        first = self.ops[0]
        if not isinstance(first, RoutedFfn):
            program()
            return
        for experts in ([0, 1, 3], [4]):  # the routes of expert 2 must be left alone
            lease = cache.lease(0, list(map(ExpertId, experts)))
            assert lease
            lease.wait()
            backend.run_experts(program, first.slot_of, lease)
            lease.release()

    def memory_of(self, backend: Backend) -> Memory:
        sizes = {space: self.layouts[space].size for space in self.compared}
        return {
            space: backend.read(View(space, DType.I32, 0, 1, size // 4, size))[0]
            for space, size in sizes.items()
            if size
        }

    def mismatch(self, open_backend: Open, times: int = 1) -> str | None:
        return self.compare(self.run(open_backend, times))

    def compare(self, got: Memory) -> str | None:
        """How `got` differs from what `reference` leaves, or None. Overwrites `got`."""
        want = self.run(ReferenceBackend)
        for view, tolerance in self._tolerances.items():
            if math.isfinite(tolerance):
                right = _values(view, want)
                norms = np.maximum(np.linalg.norm(right, axis=1), self._least_norms[view])
                error = (np.linalg.norm(_values(view, got) - right, axis=1) / norms).max()
                if not error <= tolerance:
                    return f"a relative error of {error:.2g}, where {tolerance:g} is allowed"
            bytes_of(view, got)[...] = bytes_of(view, want)
        differing = sum(int(np.count_nonzero(got[space] != want[space])) for space in want)
        return f"{differing} bytes that should be exact differ" if differing else None


def bytes_of(view: View, spaces: Memory) -> Bytes:
    shape = view.rows, view.row_bytes
    return np.ndarray(shape, np.uint8, spaces[view.space], view.offset, (view.stride, 1))


def _values(view: View, spaces: Memory) -> NDArray[np.float64]:
    if view.dtype is DType.I32:
        return rows_of(view, spaces).astype(np.float64)
    raw = torch.from_numpy(bytes_of(view, spaces).copy())
    return unpack(view.dtype, raw, view.cols).numpy().astype(np.float64)


def rows_of(view: View, spaces: Memory) -> NDArray[Any]:
    dtype = np.dtype({DType.F32: "f4", DType.F16: "f2", DType.I32: "i4"}[view.dtype])
    strides = view.stride, dtype.itemsize
    return np.ndarray((view.rows, view.cols), dtype, spaces[view.space], view.offset, strides)
