"""Random weights whose bytes depend on the seed and the tensor's name alone, on any machine."""

import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dsv41_stream.tools.common.gguf_writer import block_of

CHUNK_BLOCKS = 1 << 18


@dataclass(frozen=True)
class Tensor:
    """A tensor to generate, and the distribution of its weights."""

    name: str
    shape: tuple[int, ...]  # numpy order: the last axis is contiguous
    type: str
    std: float = 1.0
    mean: float = 0.0
    streamed: bool = False  # a routed expert or an Engram table
    derive: Callable[[], Iterator[bytes]] | None = None  # replaces the random payload

    @property
    def blocks(self) -> int:
        return math.prod(self.shape) // block_of(self.type)[0]


def _bytes(rng: np.random.PCG64, rows: int, width: int) -> NDArray[Any]:
    raw = rng.random_raw(-(-rows * width // 8)).astype("<u8", copy=False)
    return raw.view(np.uint8)[: rows * width].reshape(rows, width)


def _set_scale(blocks: NDArray[Any], at: int, jitter: NDArray[Any], value: float) -> None:
    scale = ((0.75 + jitter / 512) * value).astype("<f2")
    blocks[:, at : at + 2] = scale.view(np.uint8).reshape(-1, 2)


def _random_blocks(tensor: Tensor, rng: np.random.PCG64, count: int) -> NDArray[Any]:
    """Random codes under block scales that give the weights about `tensor.std` and a zero mean."""
    if tensor.type in ("F32", "F16"):
        unit = (_bytes(rng, count, 2).view("<i2") + 0.5) / 32768
        values = tensor.mean + unit * (tensor.std * math.sqrt(3))
        return np.asarray(values, "<f4" if tensor.type == "F32" else "<f2")
    blocks = _bytes(rng, count, block_of(tensor.type)[1])
    jitter = _bytes(rng, count, 1).astype(np.float64)
    if tensor.type == "Q8_0":
        blocks[blocks == 0x80] = 0  # quantizers never emit -128
        _set_scale(blocks, 0, jitter, tensor.std / 74)
    elif tensor.type == "IQ2_XXS":
        _set_scale(blocks, 0, jitter, tensor.std / 56)
    elif tensor.type == "IQ4_NL":
        _set_scale(blocks, 0, jitter, tensor.std / 67)
    elif tensor.type == "MXFP4":
        blocks[:, :1] = 127 + math.frexp(tensor.std / 6)[1] + jitter % 2
    elif tensor.type == "Q2_K":
        _set_scale(blocks, 80, jitter, tensor.std / 14)
        _set_scale(blocks, 82, jitter, tensor.std / 14 * 1.5)
    else:
        _set_scale(blocks, 0, jitter, tensor.std / 260)
        _set_scale(blocks, 2, jitter, tensor.std / 260 * 7.5)
    return blocks


def _random_engram_rows(rng: np.random.PCG64, count: int) -> NDArray[Any]:
    rows = _bytes(rng, count, 264)
    values = rows[:, :256]
    values[(values & 0x7F) == 0x7F] = 0  # E4M3's NaN
    rows[:, 256:] = 118 + rows[:, 256:] % 4
    return rows


def payload(tensor: Tensor, seed: int) -> Iterator[bytes]:
    """Yield a tensor's random bytes in chunks."""
    rng = np.random.PCG64([seed, zlib.crc32(tensor.name.encode())])
    total = tensor.shape[0] if tensor.type == "I8" else tensor.blocks
    for start in range(0, total, CHUNK_BLOCKS):
        count = min(CHUNK_BLOCKS, total - start)
        if tensor.type == "I8":
            yield _random_engram_rows(rng, count).tobytes()
        else:
            yield _random_blocks(tensor, rng, count).tobytes()
