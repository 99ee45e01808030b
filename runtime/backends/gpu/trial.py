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
from dsv41_stream.expert_store.cache import SlotCache
from dsv41_stream.expert_store.files import Extent, ModelFile
from dsv41_stream.expert_store.memory import Bytes
from dsv41_stream.expert_store.policies import Lru
from dsv41_stream.expert_store.readers import Reader

from ...ops import Op, RoutedFfn
from ...views import BLOCKS, Kind, Layout, Space, View, row_bytes
from ..base import Backend, Spaces
from ..reference import ReferenceBackend

Open = Callable[[Spaces, Reader], Backend]
EXPERTS, SLOTS = 5, 3  # so that slots are filled again


@cache
def _sane_blocks(kind: Kind) -> Bytes:
    """Random bytes, less the blocks whose scales came out tiny, huge or not finite."""
    type_, rng = gguf.GGMLQuantizationType(kind), np.random.default_rng(int(kind))
    if BLOCKS[kind][0] == 1:
        return gguf.quantize(rng.normal(0, 0.1, (4096, 1)).astype(np.float32), type_).view(np.uint8)
    blocks = rng.integers(0, 256, (8192, BLOCKS[kind][1]), np.uint8)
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
        kind = Kind.I32 if rows.dtype.kind == "i" else Kind.F32
        view = self.layouts[space].add(len(rows), rows.shape[1], kind)
        self.inputs.append((view, rows.astype(np.int32 if kind is Kind.I32 else np.float32)))
        return view

    def normal(self, rows: int, cols: int, space: Space = Space.WORK) -> View:
        return self.given(self.rng.normal(size=(rows, cols)), space)

    def _blocks(self, kind: Kind, rows: int, cols: int) -> Bytes:
        blocks = self.rng.choice(_sane_blocks(kind), rows * cols // BLOCKS[kind][0])
        return blocks.reshape(rows, -1)

    def matrix(self, kind: Kind, rows: int, cols: int) -> View:
        view = self.layouts[Space.DENSE].add(rows, cols, kind)
        self.inputs.append((view, self._blocks(kind, rows, cols)))
        return view

    def experts(self, kinds: tuple[Kind, ...], width: int, hidden: int) -> tuple[View, View, View]:
        shapes = list(zip(kinds, (hidden, hidden, width), (width, width, hidden), strict=True))
        self._experts = [self._blocks(kind, EXPERTS * rows, cols) for kind, rows, cols in shapes]
        gate, up, down = (View(Space.SLOTS, k, 0, r, c, row_bytes(k, c)) for k, r, c in shapes)
        return gate, up, down

    def result(self, view: View, tolerance: float) -> View:
        """Allow each row this relative error. Every other byte must equal the reference's."""
        self._tolerances[view] = tolerance
        return view

    @contextmanager
    def opened(self, open_backend: Open) -> Iterator[tuple[Backend, SlotCache]]:
        with ExitStack() as stack:
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "experts")
            padded = [part.tobytes() + bytes(-part.size % 32) for part in self._experts]
            path.write_bytes(b"".join(padded))
            file, reader = ModelFile(path), Reader()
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
            backend.bind(backend.new_state(), self.position)
            yield backend, SlotCache(slots, EXPERTS, Lru(EXPERTS, EXPERTS), backend.fill)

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
                space: backend.read(View(space, Kind.I32, 0, 1, layout.size // 4, layout.size))[0]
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
    dtype = np.dtype({Kind.F32: "f4", Kind.F16: "f2", Kind.I32: "i4"}[view.kind])
    strides = view.stride, dtype.itemsize
    return np.ndarray((view.rows, view.cols), dtype, spaces[view.space], view.offset, strides)
