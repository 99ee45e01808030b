"""Random weights whose bytes depend on the seed and the tensor's name alone, on any machine."""

import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..gguf_writer import block_of

CHUNK_BLOCKS = 1 << 18


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]  # numpy order: the last axis is contiguous
    type: str
    std: float = 1.0
    mean: float = 0.0
    streamed: bool = False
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


def _random_blocks(t: Tensor, rng: np.random.PCG64, count: int) -> NDArray[Any]:
    """Random codes under block scales that give the weights about `t.std` and a zero mean."""
    if t.type in ("F32", "F16"):
        unit = (_bytes(rng, count, 2).view("<i2") + 0.5) / 32768
        values = t.mean + unit * (t.std * math.sqrt(3))
        return np.asarray(values, "<f4" if t.type == "F32" else "<f2")
    blocks = _bytes(rng, count, block_of(t.type)[1])
    jitter = _bytes(rng, count, 1).astype(np.float64)
    if t.type == "Q8_0":
        blocks[blocks == 0x80] = 0  # quantizers never emit -128
        _set_scale(blocks, 0, jitter, t.std / 74)
    elif t.type == "IQ2_XXS":
        _set_scale(blocks, 0, jitter, t.std / 56)
    elif t.type == "IQ4_NL":
        _set_scale(blocks, 0, jitter, t.std / 67)
    elif t.type == "MXFP4":
        blocks[:, :1] = 127 + math.frexp(t.std / 6)[1] + jitter % 2
    elif t.type == "Q2_K":
        _set_scale(blocks, 80, jitter, t.std / 14)
        _set_scale(blocks, 82, jitter, t.std / 14 * 1.5)
    else:
        _set_scale(blocks, 0, jitter, t.std / 260)
        _set_scale(blocks, 2, jitter, t.std / 260 * 7.5)
    return blocks


def _random_engram_rows(rng: np.random.PCG64, count: int) -> NDArray[Any]:
    rows = _bytes(rng, count, 264)
    values = rows[:, :256]
    values[(values & 0x7F) == 0x7F] = 0  # E4M3's NaN
    rows[:, 256:] = 118 + rows[:, 256:] % 4
    return rows


def payload(t: Tensor, seed: int) -> Iterator[bytes]:
    rng = np.random.PCG64([seed, zlib.crc32(t.name.encode())])
    total = t.shape[0] if t.type == "I8" else t.blocks
    for start in range(0, total, CHUNK_BLOCKS):
        count = min(CHUNK_BLOCKS, total - start)
        chunk = _random_engram_rows(rng, count) if t.type == "I8" else _random_blocks(t, rng, count)
        yield chunk.tobytes()
