"""Claims a file's tensors one by one, checking each and placing the dense ones in memory."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Collection
from typing import NamedTuple

from dsv41_stream.engram.tables import MXFP8, RowTable
from dsv41_stream.errors import InputError
from dsv41_stream.expert_store.files import Extent
from dsv41_stream.expert_store.memory import PAGE, round_up
from dsv41_stream.runtime.graph.views import (
    BLOCKS,
    NOTHING,
    WEIGHT_DTYPES,
    DType,
    Space,
    View,
    row_bytes,
    unaliased_pitch,
)

from .files import ModelFiles
from .header import Tensor

_WEIGHT_TYPES = tuple(dtype.name for dtype in WEIGHT_DTYPES)
LONGEST_PADDED_ROW = 1 << 19  # bytes. It must fit a buffer of weights/converted.py
DENSE_FORMATS = {"file": None, "q6_k": DType.Q6_K, "q5_k": DType.Q5_K}


class Converted(NamedTuple):
    """A matrix that is converted as it loads: from `source`, of `source_dtype`, into `view`.

    It is quantized, or widened to float32, or else it keeps its type and its rows are padded.
    """

    source: Extent
    source_dtype: DType
    view: View

    @property
    def size(self) -> int:
        return self.view.rows * self.view.stride

    @property
    def is_padded(self) -> bool:
        return self.source_dtype is self.view.dtype

    @property
    def is_quantized(self) -> bool:
        return not self.is_padded and self.view.dtype is not DType.F32


class Weights:
    """Where each of a file's tensors will be. Dense ones are placed after those of `after`.

    An architecture claims every tensor that it expects, then calls `finish`. `dense_format` is one
    of DENSE_FORMATS.
    """

    def __init__(
        self, files: ModelFiles, after: Weights | None = None, dense_format: str = "file"
    ) -> None:
        self._files = files
        self._unclaimed = dict(files.tensors)
        self.dense_format = dense_format
        self.bare_names: Collection[str] = ()  # tensors whose names do not end in `.weight`
        self.sources: list[ModelFiles] = [*after.sources, files] if after else [files]
        # Each tensor that is loaded as it is, with the page-aligned offset of its room.
        self.dense: list[tuple[Extent, int]] = list(after.dense) if after else []
        self.converted: list[Converted] = list(after.converted) if after else []
        self.dense_bytes: int = after.dense_bytes if after else 0
        self.expert_tensors: list[list[Extent]] = []

    def claim(self, name: str, types: tuple[str, ...], *shapes: tuple[int, ...]) -> Tensor:
        """Take the tensor `name.weight`, checking its type and shape. A `.bias` keeps its name."""
        name = name if name.endswith(".bias") or name in self.bare_names else f"{name}.weight"
        return self.claim_exactly(name, types, *shapes)

    def claim_exactly(self, name: str, types: tuple[str, ...], *shapes: tuple[int, ...]) -> Tensor:
        tensor = self._unclaimed.pop(name, None)
        if tensor is None:
            raise self._files.invalid(f"the tensor {name} is missing")
        if _squeezed(tensor.shape) not in map(_squeezed, shapes):
            raise self._files.invalid(
                f"the tensor {name} has the shape {tensor.shape}, but the metadata says {shapes[0]}"
            )
        if tensor.type not in types:
            raise InputError(
                f"{self._files.path}: the tensor {name} has the weight type {tensor.type}. "
                f"Use a file that stores it as one of {', '.join(types)}."
            )
        return tensor

    def place(self, tensor: Tensor, rows: int, cols: int) -> View:
        """Give a tensor its place in dense memory.

        Rows a multiple of 4 KiB apart are padded: a GPU reads those at a third of its speed.
        """
        dtype = DType[tensor.type]
        size = row_bytes(dtype, cols)
        if rows > 1 and size < unaliased_pitch(size) <= LONGEST_PADDED_ROW:
            view = View(Space.DENSE, dtype, 0, rows, cols, unaliased_pitch(size))
            return self._place_converted(tensor.extent, dtype, view)
        offset = self.dense_bytes + tensor.extent.lead
        self.dense.append((tensor.extent, self.dense_bytes))
        self.dense_bytes += tensor.extent.room
        return View(Space.DENSE, dtype, offset, rows, cols, size)

    def _place_converted(self, source: Extent, source_dtype: DType, view: View) -> View:
        matrix = Converted(source, source_dtype, view._replace(offset=self.dense_bytes))
        self.converted.append(matrix)
        self.dense_bytes += round_up(matrix.size, PAGE)
        return matrix.view

    def matrix(self, name: str, rows: int, cols: int, groups: int = 1, exact: bool = False) -> View:
        """Claim and place a matrix. An `exact` one is never quantized by the dense format."""
        grouped = (groups, rows // groups, cols)  # the same bytes, as some writers shape them
        tensor = self.claim(name, _WEIGHT_TYPES, (rows, cols), grouped)
        stored = DType[tensor.type]
        target = DENSE_FORMATS[self.dense_format]
        if exact or target is None or not _shrinks(stored, target, cols):
            return self.place(tensor, rows, cols)
        view = View(Space.DENSE, target, 0, rows, cols, row_bytes(target, cols))
        return self._place_converted(tensor.extent, stored, view)

    def floats(self, name: str, rows: int, cols: int) -> View:
        """Claim a small matrix of any type, which is float32 once loaded."""
        tensor = self.claim(name, _WEIGHT_TYPES, (rows, cols))
        if tensor.type == "F32":
            return self.place(tensor, rows, cols)
        view = View(Space.DENSE, DType.F32, 0, rows, cols, row_bytes(DType.F32, cols))
        return self._place_converted(tensor.extent, DType[tensor.type], view)

    def vector(self, name: str, *shape: int) -> View:
        return self.place(self.claim(name, ("F32",), shape), 1, math.prod(shape))

    def experts(self, prefix: str, count: int, width: int, hidden: int) -> tuple[View, View, View]:
        """The next layer's routed experts, which stay on disk."""
        shapes = {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
        views = []
        extents = []
        for part, (rows, cols) in shapes.items():
            tensor = self.claim(f"{prefix}ffn_{part}_exps", _WEIGHT_TYPES, (count, rows, cols))
            dtype = DType[tensor.type]
            views.append(View(Space.SLOTS, dtype, 0, rows, cols, row_bytes(dtype, cols)))
            extents.append(tensor.extent)
            self._files.expert_counts[tensor.name] = count
        self.expert_tensors.append(extents)
        gate, up, down = views
        return gate, up, down

    def table(self, name: str, rows: int, width: int) -> RowTable:
        tensor = self.claim_table(name, (*_WEIGHT_TYPES, MXFP8), (rows, width))
        return RowTable(tensor.extent, rows, width, tensor.type)

    def claim_table(self, name: str, types: tuple[str, ...], shape: tuple[int, int]) -> Tensor:
        """A tensor that stays on disk, and is read a row at a time."""
        tensor = self.claim(name, types, shape)
        self._files.tables.add(tensor.name)
        return tensor

    def optional_bias(self, name: str, size: int) -> View:
        """NOTHING if the file lacks it, or holds it in a type that a bias cannot have."""
        if name not in self._unclaimed:
            return NOTHING
        tensor = self.claim(name, _WEIGHT_TYPES, (size,))
        return self.place(tensor, 1, size) if tensor.type == "F32" else NOTHING

    def subset(
        self, keep: Callable[[int, int], bool]
    ) -> tuple[Weights, list[tuple[int, int, int]]]:
        """The tensors whose room `keep(start, end)` accepts, packed together.

        Also the (start, end, new start) of each, in ascending order.
        """
        packed = copy.copy(self)
        packed.dense = []
        packed.converted = []
        packed.dense_bytes = 0
        moves = []
        for extent, start in self.dense:
            if keep(start, start + extent.room):
                moves.append((start, start + extent.room, packed.dense_bytes))
                packed.dense.append((extent, packed.dense_bytes))
                packed.dense_bytes += extent.room
        for matrix in self.converted:
            start = matrix.view.offset
            end = start + round_up(matrix.size, PAGE)
            if keep(start, end):
                moves.append((start, end, packed._place_converted(*matrix).offset))
        return packed, sorted(moves)

    def finish(self) -> None:
        """Refuse a file that has tensors which nothing claimed."""
        for name in self._unclaimed:
            raise self._files.invalid(f"the tensor {name} is extra: the metadata has no use for it")


def _shrinks(stored: DType, target: DType, cols: int) -> bool:
    block_values, _ = BLOCKS[target]
    return cols % block_values == 0 and row_bytes(target, cols) < row_bytes(stored, cols)


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """GGML drops leading dimensions of one."""
    while len(shape) > 1 and shape[0] == 1:
        shape = shape[1:]
    return shape
