"""Row tables on disk (Engram's, and the token embedding) and how their bytes become floats."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import gguf
import numpy as np

from dsv41_stream.common.types import Bytes, Floats
from dsv41_stream.expert_store import _store
from dsv41_stream.expert_store.files import Extent

from .hashing import NgramHash

SCALES_LAST = "e4m3_e8m0_32_row264"  # all of a row's E4M3 values, then its scale bytes
MXFP8 = "MXFP8"  # a scale byte before every 32 values
RUN = 32


def _e4m3_values() -> Floats:
    exponent, mantissa = np.divmod(np.arange(128), 8)
    magnitudes = np.ldexp(mantissa + 8.0 * (exponent > 0), np.maximum(exponent, 1) - 10)
    magnitudes[127] = np.nan
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)


E4M3 = _e4m3_values()
_E8M0 = np.append(np.ldexp(1.0, np.arange(255) - 127), np.nan).astype(np.float32)


def dequantize(raw: Bytes, ggml_type: str) -> Floats:
    """Rows of a GGML type as floats. `gguf.quants.dequantize` is four times slower."""
    if ggml_type in ("F32", "F16"):
        return raw.view(np.float32 if ggml_type == "F32" else np.float16).astype(np.float32)
    kind = getattr(gguf.quants, ggml_type)
    kind.init_grid()
    with np.errstate(all="ignore"):  # a damaged block shows in the logits
        values: Floats = kind.dequantize_rows(raw)
    return values


class Runs(NamedTuple):
    """A row as runs of 32 values, each `codebook[code] * scales[the run's scale]`."""

    codes: tuple[int, int]  # where the first run's lie in the row, and the bytes to the next run's
    scale: tuple[int, int]
    codebook: Floats  # [256], or [16] for codes of four bits
    scales: Floats  # [256], or [65536] for scales of two bytes


def _runs_of(encoding: str, width: int) -> Runs | None:
    if encoding == SCALES_LAST:
        return Runs((0, RUN), (width, 1), E4M3, _E8M0)
    if encoding == MXFP8:
        return Runs((1, RUN + 1), (0, RUN + 1), E4M3, _E8M0)
    if encoding == "Q8_0":
        codebook = np.arange(256).astype(np.int8).astype(np.float32)
    elif encoding == "IQ4_NL":
        codebook = np.array(gguf.quants.IQ4_NL.kvalues, np.float32)
    else:
        return None
    _, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[encoding]]
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    return Runs((2, block_bytes), (0, block_bytes), codebook, halves)


@dataclass(frozen=True)
class RowTable:
    """A table on disk. `encoding` is SCALES_LAST, MXFP8 or the name of a GGML type."""

    extent: Extent
    rows: int
    width: int
    encoding: str

    @property
    def row_bytes(self) -> int:
        return self.extent.size // self.rows

    @cached_property
    def _runs(self) -> Runs | None:
        return _runs_of(self.encoding, self.width)

    def decode(self, raw: Bytes) -> Floats:
        """From [rows, row_bytes] to [rows, width]."""
        if not self._runs:
            return dequantize(raw, self.encoding)
        out = np.empty((len(raw), self.width), np.float32)
        raw = np.ascontiguousarray(raw)
        _store.decode_rows(raw.shape[1], self.width // RUN, *self._runs, raw, out)
        return out


@dataclass(frozen=True)
class Engram:
    """One Engram layer's table, and the hash that chooses a token's rows of it."""

    table: RowTable
    hash: NgramHash

    @property
    def columns(self) -> int:
        """Rows that each token reads."""
        return self.hash.primes.size
