"""A few operations with their inputs, run on the triton backend and on `reference`."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from dsv41_stream.expert_store.arena import ExpertFiles, ExpertId, SlotLayout
from dsv41_stream.expert_store.cache import ExpertCache
from dsv41_stream.expert_store.files import Extent, ModelFile
from dsv41_stream.expert_store.memory import Bytes
from dsv41_stream.expert_store.policies import Lru
from dsv41_stream.expert_store.readers import FileReader
from dsv41_stream.runtime.backends.base import Backend, BoundSegment, Spaces
from dsv41_stream.runtime.backends.reference import ReferenceBackend
from dsv41_stream.runtime.ops import Op, RoutedFfn
from dsv41_stream.runtime.views import BLOCKS, DType, Layout, Space, View, row_bytes

Open = Callable[[Spaces, FileReader], Backend]
EXPERTS, SLOTS = 5, 3  # so that slots are filled again


@cache
def _sane_blocks(dtype: DType) -> Bytes:
    """Random bytes, less the blocks whose scales came out tiny, huge or not finite."""
    type_, rng = gguf.GGMLQuantizationType(dtype), np.random.default_rng(int(dtype))
    if BLOCKS[dtype][0] == 1:
        return gguf.quantize(rng.normal(0, 0.1, (4096, 1)).astype(np.float32), type_).view(np.uint8)
    blocks = rng.integers(0, 256, (8192, BLOCKS[dtype][1]), np.uint8)
    with np.errstate(all="ignore"):
        tops = np.abs(gguf.dequantize(blocks, type_)).max(1)
        return blocks.compress((tops > 0.05) & (tops < 0.5), axis=0)


class Trial:
    def __init__(self, *, decoding: bool = False, position: int = 0) -> None:
        self.decoding, self.position = decoding, position
        self.ops: list[Op] = []
        self.rng = np.random.default_rng(0)
        self.layouts = {space: Layout(space) for space in (Space.WORK, Space.DENSE, Space.STATE)}
        self.inputs: list[tuple[View, NDArray[Any]]] = []
        self._tolerances: dict[View, float] = {}
        self._experts = [np.zeros(EXPERTS, np.uint8)] * 3

    def given(self, rows: NDArray[Any], space: Space = Space.WORK) -> View:
        dtype = DType.I32 if rows.dtype.kind == "i" else DType.F32
        view = self.layouts[space].add(len(rows), rows.shape[1], dtype)
        self.inputs.append((view, rows.astype(np.int32 if dtype is DType.I32 else np.float32)))
        return view

    def normal(self, rows: int, cols: int, space: Space = Space.WORK) -> View:
        return self.given(self.rng.normal(size=(rows, cols)), space)

    def _blocks(self, dtype: DType, rows: int, cols: int) -> Bytes:
        blocks = self.rng.choice(_sane_blocks(dtype), rows * cols // BLOCKS[dtype][0])
        return blocks.reshape(rows, -1)

    def matrix(self, dtype: DType, rows: int, cols: int) -> View:
        view = self.layouts[Space.DENSE].add(rows, cols, dtype)
        self.inputs.append((view, self._blocks(dtype, rows, cols)))
        return view

    def experts(
        self, dtypes: tuple[DType, ...], width: int, hidden: int
    ) -> tuple[View, View, View]:
        shapes = list(zip(dtypes, (hidden, hidden, width), (width, width, hidden), strict=True))
        self._experts = [self._blocks(dtype, EXPERTS * rows, cols) for dtype, rows, cols in shapes]
        gate, up, down = (View(Space.SLOTS, k, 0, r, c, row_bytes(k, c)) for k, r, c in shapes)
        return gate, up, down

    def result(self, view: View, tolerance: float) -> View:
        """Allow each row this relative error. Every other byte must equal the reference's."""
        self._tolerances[view] = tolerance
        return view

    @contextmanager
    def opened(self, open_backend: Open) -> Iterator[tuple[Backend, ExpertCache]]:
        with ExitStack() as stack:
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "experts")
            padded = [part.tobytes() + bytes(-part.size % 32) for part in self._experts]
            path.write_bytes(b"".join(padded))
            file, reader = ModelFile(path), FileReader()
            stack.callback(file.close)
            starts = np.cumsum([0, *map(len, padded)]).tolist()
            tensors = [
                Extent(file, at, p.size) for at, p in zip(starts, self._experts, strict=False)
            ]
            files = ExpertFiles([tensors], EXPERTS, SLOTS)
            slots = SlotLayout.of([files.slot_bytes(0)], EXPERTS, SLOTS, SLOTS)
            work, dense, state = (layout.size for layout in self.layouts.values())
            backend = open_backend(Spaces(work, dense, state, slots, files), reader)
            stack.callback(backend.close)
            stack.callback(reader.close)
            backend.bind([BoundSegment(backend.new_state(), self.position)])
            yield backend, ExpertCache(slots, EXPERTS, Lru(EXPERTS, EXPERTS), backend.fill)

    def run(self, open_backend: Open, times: int = 1) -> dict[Space, Bytes]:
        """The bytes of each space afterwards. A second run of a decoding program is a replay."""
        with self.opened(open_backend) as (backend, cache):
            program, op = backend.compile(self.ops, decoding=self.decoding), self.ops[0]
            for _ in range(times if self.decoding else 1):
                for view, rows in self.inputs:
                    backend.write(view, rows)
                if not isinstance(op, RoutedFfn):
                    program()
                    continue
                for experts in ([0, 1, 3], [4]):  # the routes of expert 2 must be left alone
                    lease = cache.lease(0, list(map(ExpertId, experts)))
                    assert lease
                    lease.wait()
                    backend.run_experts(program, op.slot_of, lease)
                    lease.release()
            return {
                space: backend.read(View(space, DType.I32, 0, 1, layout.size // 4, layout.size))[0]
                for space, layout in self.layouts.items()
                if layout.size
            }

    def mismatch(self, open_backend: Open, times: int = 1) -> str | None:
        got, want = self.run(open_backend, times), self.run(ReferenceBackend)
        for view, tolerance in self._tolerances.items():
            own, right = rows_of(view, got), rows_of(view, want)
            error = np.linalg.norm(own - right.astype(np.float64), axis=1)
            error /= np.maximum(np.linalg.norm(right.astype(np.float64), axis=1), 1e-30)
            if not error.max() <= tolerance:
                return f"a relative error of {error.max():.2g}, where {tolerance:g} is allowed"
            own[...] = right
        differing = sum(int(np.count_nonzero(got[space] != want[space])) for space in want)
        return f"{differing} bytes that should be exact differ" if differing else None


def rows_of(view: View, spaces: dict[Space, Bytes]) -> NDArray[Any]:
    dtype = np.dtype({DType.F32: "f4", DType.F16: "f2", DType.I32: "i4"}[view.dtype])
    strides = view.stride, dtype.itemsize
    return np.ndarray((view.rows, view.cols), dtype, spaces[view.space], view.offset, strides)
