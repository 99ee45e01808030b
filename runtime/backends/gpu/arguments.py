"""Views as kernel arguments, and the backend's own part of the workspace."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import gguf.quants
import numpy as np

from dsv41_stream.errors import InputError
from dsv41_stream.expert_store.memory import Bytes, round_up
from dsv41_stream.runtime.views import BLOCKS, DType, Layout, Space, View, row_bytes

from .launch import Argument, Launch, Shape, bind
from .targets import SCRATCH_BYTES, Target

MAX_EXPERTS = 1 << 15
MAX_ROUTES = 1 << 15  # in one batch of a prompt
_GRIDS = (DType.IQ1_S, DType.IQ2_XXS, DType.IQ2_XS, DType.IQ2_S, DType.IQ3_XXS, DType.IQ3_S)
_NIBBLES = (DType.IQ4_NL, DType.IQ4_XS, DType.MXFP4)
_WITH_LOW = (DType.Q2_K, DType.Q3_K, DType.Q4_K, DType.Q5_K, DType.Q6_K, DType.IQ1_S)
_POINTERS = {DType.F32: ("*fp32", 4), DType.F16: ("*fp16", 2), DType.I32: ("*i32", 4)}


@cache
def codebooks() -> tuple[Bytes, dict[DType, int]]:
    """The types' tables of signed bytes, end to end, and the word at which each starts."""
    tables = {}
    for dtype in _GRIDS:
        quant = getattr(gguf.quants, dtype.name)
        quant.init_grid()
        tables[dtype] = quant.grid.astype(np.int8).ravel()
    for dtype in _NIBBLES:
        values = np.array(
            (gguf.quants.MXFP4 if dtype is DType.MXFP4 else gguf.quants.IQ4_NL).kvalues
        )
        pairs, zeros = np.arange(256), np.zeros(256)
        tables[dtype] = np.stack([values[pairs & 15], values[pairs >> 4], zeros, zeros], 1).ravel()
    starts = np.cumsum([0, *(table.size // 4 for table in tables.values())]).tolist()
    joined = np.concatenate(list(tables.values())).astype(np.int8).view(np.uint8)
    return joined, dict(zip(tables, starts, strict=False))


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def divide_up(size: int, unit: int) -> int:
    return -(-size // unit)


class Reserved(Layout):
    """What follows the network's `work` bytes. Pairs of I32 hold 64-bit numbers."""

    def __init__(self, work: int) -> None:
        super().__init__(Space.WORK)
        self.size = round_up(work, 256)
        self.step = self.add(1, 4, DType.I32)  # the state's address, then the position
        self.books = self.add(1, codebooks()[0].size // 4, DType.I32)
        self.offsets = self.add(MAX_EXPERTS, 6, DType.I32)
        self.routes = self.add(1, MAX_ROUTES, DType.I32)
        self.scratch = self.add(1, SCRATCH_BYTES // 4)

    def carve(self, *shapes: tuple[int, DType], multiple: int = 1) -> list[View]:
        """Scratch buffers of these columns, with as many rows as fit."""
        strides = [
            round_up(row_bytes(dtype, cols), 16) if cols > 1 else 4 for cols, dtype in shapes
        ]
        rows = min(SCRATCH_BYTES // sum(strides), MAX_ROUTES) // multiple * multiple
        if not rows:
            raise InputError(
                "This model's rows or its attention window are too long for the triton backend. "
                "Lower the context length, or use the cpu backend."
            )
        starts = np.cumsum([0, *strides]).tolist()
        return [
            View(Space.WORK, dtype, self.scratch.offset + rows * start, rows, cols, stride)
            for (cols, dtype), start, stride in zip(shapes, starts, strides, strict=False)
        ]


class Binder:
    """`bases` holds each space's address. `slot_alignment` divides every offset of an expert."""

    def __init__(
        self, target: Target, own: Reserved, bases: Mapping[Space, int], slot_alignment: int
    ) -> None:
        self.target, self.tiles, self.own = target, target.tiles, own
        self._bases, self._slot_alignment = bases, slot_alignment

    def launch(self, kernel: Any, grid: tuple[int, ...], warps: int, **values: object) -> Launch:
        values |= {"step": self.own.step} if "step" in kernel.arg_names else {}
        values |= {"books": self.own.books} if "books" in kernel.arg_names else {}
        bound = {k: self._pointer(v) if isinstance(v, View) else v for k, v in values.items()}
        return bind(kernel, grid, bound, warps, self.tiles.stages)

    def warps(self, elements: int) -> int:
        """Four elements to a thread."""
        return min(max(elements // (4 * self.target.warp_size), 1), 8)

    def _alignment(self, view: View) -> int:
        """The same for every span of rows, or a wave's size could choose the binary."""
        offset = self._slot_alignment if view.space is Space.SLOTS else view.offset
        return math.gcd(16, offset, view.stride)

    def _pointer(self, view: View) -> Argument:
        type_, size = _POINTERS[view.dtype]
        shape = Shape(view.cols if view.rows else 0, view.stride // size)
        shape = shape._replace(alignment=self._alignment(view))
        return Argument(type_, self._bases[view.space] + view.offset, shape)

    def matrix(self, view: View) -> Argument:
        (values, size), alignment = BLOCKS[view.dtype], self._alignment(view)
        shape = Shape(
            view.cols,
            view.stride,
            view.dtype.name,
            # Triton would spread aligned bytes over the lanes in its own way.
            alignment if values == 1 else 1,
            rows=view.rows,
            parts=values // 16,
            block_bytes=size,
            has_low=view.dtype in _WITH_LOW,
            whole_words=self.target.amd_intrinsics or math.gcd(alignment, size) >= 4,
            book=codebooks()[1].get(view.dtype, 0),
        )
        return Argument("*u8", self._bases[view.space] + view.offset, shape)

    def cache(self, view: View) -> Argument:
        in_state = view.space is Space.STATE
        shape = Shape(
            view.cols, view.stride, view.dtype.name, self._alignment(view), view.ratio, in_state
        )
        return Argument("i64", view.offset + (0 if in_state else self._bases[view.space]), shape)
