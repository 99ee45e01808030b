"""Row tables on disk (Engram's, and the token embedding) and how their bytes become floats."""

from dataclasses import dataclass

import gguf
import numpy as np
from numpy.typing import NDArray

from dsv41_stream.expert_store.files import Extent
from dsv41_stream.expert_store.memory import Bytes

from .hashing import NgramHash

Floats = NDArray[np.float32]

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


@dataclass(frozen=True)
class RowTable:
    """`encoding` is SCALES_LAST, MXFP8 or the name of a GGML type."""

    extent: Extent
    rows: int
    width: int
    encoding: str

    @property
    def row_bytes(self) -> int:
        return self.extent.size // self.rows

    def decode(self, raw: Bytes) -> Floats:
        if self.encoding == SCALES_LAST:
            values, scales = raw[:, : self.width].reshape(len(raw), -1, RUN), raw[:, self.width :]
        elif self.encoding == MXFP8:
            runs = raw.reshape(len(raw), -1, RUN + 1)
            values, scales = runs[..., 1:], runs[..., 0]
        else:
            plain: Floats = gguf.quants.dequantize(raw, gguf.GGMLQuantizationType[self.encoding])
            return plain
        return (E4M3.take(values) * _E8M0.take(scales)[..., None]).reshape(len(raw), self.width)


@dataclass(frozen=True)
class Engram:
    table: RowTable
    hash: NgramHash

    @property
    def columns(self) -> int:
        """Rows that each token reads."""
        return self.hash.primes.size
