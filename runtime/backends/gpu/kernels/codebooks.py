"""The tables in which the I-quants and MXFP4 look up their weights, as the kernels read them."""

from __future__ import annotations

from functools import cache
from typing import Any

import gguf.quants
import numpy as np
from numpy.typing import NDArray

from dsv41_stream.common.types import Bytes
from dsv41_stream.runtime.graph.views import DType

_GRIDS = (DType.IQ1_S, DType.IQ2_XXS, DType.IQ2_XS, DType.IQ2_S, DType.IQ3_XXS, DType.IQ3_S)


def _grid(dtype: DType) -> NDArray[Any]:
    quant = getattr(gguf.quants, dtype.name)
    quant.init_grid()
    return np.ravel(quant.grid)


def _nibble_pairs(values: tuple[int, ...]) -> NDArray[Any]:
    """A word for each byte, which starts with the values of its low and its high nibble."""
    table = np.zeros((16, 16, 4))  # [high nibble, low nibble, byte of the word]
    table[:, :, 0] = np.array(values)[None, :]
    table[:, :, 1] = np.array(values)[:, None]
    return table.ravel()


@cache
def codebooks() -> tuple[Bytes, dict[DType, int]]:
    """The types' tables of signed bytes, end to end, and the word at which each starts."""
    tables = {dtype: _grid(dtype) for dtype in _GRIDS}
    eighths = 8 * tables[DType.IQ1_S]
    tables[DType.IQ1_M] = np.concatenate([eighths + 1, eighths - 1])  # with each sign of its offset
    tables[DType.IQ4_NL] = _nibble_pairs(gguf.quants.IQ4_NL.kvalues)
    tables[DType.IQ4_XS] = tables[DType.IQ4_NL]
    tables[DType.MXFP4] = _nibble_pairs(gguf.quants.MXFP4.kvalues)
    starts = {}
    words = 0
    for dtype, table in tables.items():
        starts[dtype] = words
        words += table.size // 4
    joined = np.concatenate(list(tables.values())).astype(np.int8)
    return joined.view(np.uint8), starts
