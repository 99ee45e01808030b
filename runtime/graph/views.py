"""Buffers as the forward pass sees them: shapes and offsets, with no memory behind them."""

from __future__ import annotations

from collections import Counter
from enum import IntEnum
from typing import NamedTuple

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from dsv41_stream.expert_store.memory import round_up

CACHE_LINE = 128  # of a GPU
ALIASING_PITCH = 4096  # rows a multiple of this apart all fall on the same memory channels


class Space(IntEnum):
    """The blocks of memory that a backend holds."""

    WORK = 0  # activations
    DENSE = 1  # dense weights
    STATE = 2  # the KV cache of whichever context is bound, so a program serves all
    SLOTS = 3  # cached experts


class DType(IntEnum):
    """Element types, under GGML's numbers where it has one."""

    F32 = 0
    F16 = 1
    Q4_0 = 2
    Q5_0 = 6
    Q8_0 = 8
    Q2_K = 10
    Q3_K = 11
    Q4_K = 12
    Q5_K = 13
    Q6_K = 14
    IQ2_XXS = 16
    IQ2_XS = 17
    IQ3_XXS = 18
    IQ1_S = 19
    IQ4_NL = 20
    IQ3_S = 21
    IQ2_S = 22
    IQ4_XS = 23
    I32 = 26
    IQ1_M = 29
    BF16 = 30
    MXFP4 = 39
    # Cache rows: the codes of the whole row, then one scale byte for each run. FP4 packs each 32
    # values into 16 bytes, the first 16 values in the low nibbles.
    FP8 = 61
    FP4_16 = 62
    FP4_32 = 63
    # One head: FP8 codes, the RoPE channels as bfloat16, and a scale byte for each 64 codes.
    FP8_ROPE = 64


_CACHE_BLOCKS = {
    DType.FP8: (32, 33),
    DType.FP4_16: (32, 18),
    DType.FP4_32: (32, 17),
    DType.FP8_ROPE: (64, 65),  # before the RoPE channels
}
BLOCKS: dict[DType, tuple[int, int]] = {  # values and bytes
    dtype: _CACHE_BLOCKS.get(dtype) or GGML_QUANT_SIZES[GGMLQuantizationType(dtype)]
    for dtype in DType
}
WEIGHT_DTYPES = tuple(dtype for dtype in DType if dtype not in (DType.I32, *_CACHE_BLOCKS))


def row_bytes(dtype: DType, cols: int) -> int:
    values, size = BLOCKS[dtype]
    return cols // values * size


def cache_row_bytes(dtype: DType, cols: int, rope_channels: int) -> int:
    """Like `row_bytes`, for FP8_ROPE too. That is padded, so that a GPU loads whole words."""
    if dtype is not DType.FP8_ROPE:
        return row_bytes(dtype, cols)
    return round_up(row_bytes(dtype, cols - rope_channels) + 2 * rope_channels, 8)


def fp8_channels(cols: int, size: int) -> int:
    """How many channels of an FP8_ROPE row of `size` bytes are FP8. Each run saves 63 bytes."""
    return (2 * cols - size + 62) // 63 * 64


class View(NamedTuple):
    """A matrix at `offset` bytes into a space, with its rows `stride` bytes apart.

    In a KV cache, position `p` belongs to row `p // ratio % rows`.
    """

    space: Space
    dtype: DType
    offset: int
    rows: int
    cols: int
    stride: int
    ratio: int = 1

    @property
    def row_bytes(self) -> int:
        """Without the gap between rows. An FP8_ROPE cache has none."""
        return self.stride if self.dtype is DType.FP8_ROPE else row_bytes(self.dtype, self.cols)

    def span(self, start: int, count: int) -> View:
        space, dtype, offset, _, cols, stride, ratio = self
        return View(space, dtype, offset + start * stride, count, cols, stride, ratio)

    def first(self, count: int) -> View:
        return self.span(0, count)

    def columns(self, start: int, count: int) -> View:
        return self._replace(offset=self.offset + row_bytes(self.dtype, start), cols=count)


def unaliased_pitch(size: int) -> int:
    """The distance between rows of `size` bytes at which they spread over all memory channels."""
    return size + CACHE_LINE if size % ALIASING_PITCH == 0 else size


NOTHING = View(Space.WORK, DType.F32, 0, 0, 0, 0)


class Layout:
    """Hands out views of one space, and adds up their bytes under the plan's headings."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self.size = 0
        self.parts: Counter[str] = Counter()

    def add(
        self,
        rows: int,
        cols: int,
        dtype: DType = DType.F32,
        part: str = "workspace",
        stride: int = 0,
    ) -> View:
        view = View(self.space, dtype, self.size, rows, cols, stride or row_bytes(dtype, cols))
        size = round_up(rows * view.stride, 64)
        self.size += size
        self.parts[part] += size
        return view

    def add_padded(self, rows: int, cols: int) -> View:
        """A float buffer with padded rows: a power of two apart, they would slow a GPU down."""
        return self.add(rows, cols + 32).columns(0, cols)
