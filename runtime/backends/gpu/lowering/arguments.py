"""Turns views into kernel arguments, and lays out the backend's own part of the workspace."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from dsv41_stream.errors import InputError
from dsv41_stream.expert_store.memory import round_up
from dsv41_stream.runtime.backends.gpu.kernels.codebooks import codebooks as codebooks
from dsv41_stream.runtime.backends.gpu.launch import Argument, Launch, Shape, bind
from dsv41_stream.runtime.backends.gpu.targets import SCRATCH_BYTES, Target
from dsv41_stream.runtime.graph.batch import MAX_DECODE_ROWS
from dsv41_stream.runtime.graph.views import (
    BLOCKS,
    DType,
    Layout,
    Space,
    View,
    fp8_channels,
    row_bytes,
)

CACHE_LINE = 128
MAX_EXPERTS = 1 << 15
MAX_ROUTES = 1 << 15  # in one batch of a prompt
_WITH_LOW = (DType.Q2_K, DType.Q3_K, DType.Q4_K, DType.Q5_K, DType.Q6_K, DType.IQ1_S)
_BY_QUARTERS = (DType.Q4_K, DType.Q5_K, DType.Q6_K)
_POINTERS = {DType.F32: "*fp32", DType.F16: "*fp16", DType.I32: "*i32"}


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def divide_up(size: int, unit: int) -> int:
    return -(-size // unit)


def _pitch(size: int) -> int:
    """A row stride of an odd number of cache lines, which spreads rows over memory channels."""
    if size % (2 * CACHE_LINE) == 0:
        return size + CACHE_LINE
    return round_up(size, 16)


class Reserved(Layout):
    """The backend's tables and scratch, after the network's `work` bytes. I32 pairs are int64."""

    def __init__(self, work: int) -> None:
        super().__init__(Space.WORK)
        self.size = round_up(work, 256)
        self.step = self.add(MAX_DECODE_ROWS, 4, DType.I32)  # [rows, (state address, position)]
        self.codebooks = self.add(1, codebooks()[0].size // 4, DType.I32)
        self.offsets = self.add(MAX_EXPERTS, 6, DType.I32)  # [experts, (gate, up, down)]
        self.routes = self.add(1, MAX_ROUTES, DType.I32)
        self.scratch = self.add(1, SCRATCH_BYTES // 4)

    def scratch_views(self, *shapes: tuple[int, DType], multiple: int = 1) -> list[View]:
        """Splits the scratch into one view for each (columns, type), with as many rows as fit."""
        strides = [_pitch(row_bytes(dtype, cols)) if cols > 1 else 4 for cols, dtype in shapes]
        rows = min(SCRATCH_BYTES // sum(strides), MAX_ROUTES) // multiple * multiple
        if not rows:
            raise InputError(
                "This model's rows or its attention window are too long for the triton backend. "
                "Lower the context length, or use the cpu backend."
            )
        views = []
        offset = self.scratch.offset
        for (cols, dtype), stride in zip(shapes, strides, strict=True):
            views.append(View(Space.WORK, dtype, offset, rows, cols, stride))
            offset += rows * stride
        return views


class Binder:
    """Binds views to a kernel's parameters, which gives a `Launch`.

    `bases` holds each space's address. `slot_alignment` divides every offset of an expert.
    """

    def __init__(
        self, target: Target, reserved: Reserved, bases: Mapping[Space, int], slot_alignment: int
    ) -> None:
        self.target = target
        self.tiles = target.tiles
        self.reserved = reserved
        self._bases = bases
        self._slot_alignment = slot_alignment

    def launch(self, kernel: Any, grid: tuple[int, ...], warps: int, **values: object) -> Launch:
        """Binds `values` by name. It also supplies the parameters `step` and `codebooks`."""
        if "step" in kernel.arg_names:
            values["step"] = self.reserved.step
            values["last_entry"] = self.reserved.step.rows - 1
        if "codebooks" in kernel.arg_names:
            values["codebooks"] = self.reserved.codebooks
        for name, value in values.items():
            if isinstance(value, View):
                values[name] = self._pointer(value)
        return bind(kernel, grid, values, warps, self.tiles.stages)

    def warps(self, elements: int) -> int:
        """The number of warps that gives each thread four elements."""
        return min(max(elements // (4 * self.target.warp_size), 1), 8)

    def fence(self) -> dict[str, int]:
        """The constants of `kernels.gemm.operand`, for kernels that use the matrix units."""
        return {"fence": self.target.amd_intrinsics, "stages": self.tiles.stages}

    def _alignment(self, view: View, *, of_expert: bool = False) -> int:
        """The alignment that every row has, so that the batch's size cannot change the binary."""
        offset = self._slot_alignment if of_expert else view.offset
        return math.gcd(16, offset, view.stride)

    def _pointer(self, view: View) -> Argument:
        shape = Shape(
            cols=view.cols if view.rows else 0,
            stride=view.stride // row_bytes(view.dtype, 1),
            alignment=self._alignment(view),
        )
        return Argument(_POINTERS[view.dtype], self._bases[view.space] + view.offset, shape)

    def matrix(self, view: View) -> Argument:
        return Argument("*u8", self._bases[view.space] + view.offset, self.shape_of(view))

    def shape_of(self, view: View) -> Shape:
        """What a kernel knows of a matrix."""
        block_values, block_bytes = BLOCKS[view.dtype]
        alignment = self._alignment(view, of_expert=view.space is Space.SLOTS)
        return Shape(
            view.cols,
            view.stride,
            view.dtype.name,
            # Triton would spread aligned bytes over the lanes in its own way.
            alignment=alignment if block_values == 1 else 1,
            rows=view.rows,
            parts=block_values // 16,
            run=4 if view.dtype in _BY_QUARTERS else 1,
            block_bytes=block_bytes,
            has_low=view.dtype in _WITH_LOW,
            whole_words=self.target.amd_intrinsics or math.gcd(alignment, block_bytes) >= 4,
            codebook=codebooks()[1].get(view.dtype, 0),
        )

    def cache(self, view: View) -> Argument:
        """A KV cache argument. In a context's state it is an offset, which the kernel resolves."""
        in_state = view.space is Space.STATE
        base = 0 if in_state else self._bases[view.space]
        shape = Shape(
            view.cols, view.stride, view.dtype.name, self._alignment(view), view.ratio, in_state
        )
        if view.dtype is DType.FP8_ROPE:
            shape = shape._replace(fp8_cols=fp8_channels(view.cols, view.stride))
        return Argument("i64", base + view.offset, shape)
