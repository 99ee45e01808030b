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


def dequantize(raw: Bytes, ggml_type: str) -> Floats:
    """All rows at once: `gguf.quants.dequantize` goes 16 at a time, at a quarter of the speed."""
    if ggml_type in ("F32", "F16"):
        return raw.view(np.float32 if ggml_type == "F32" else np.float16).astype(np.float32)
    kind = getattr(gguf.quants, ggml_type)
    kind.init_grid()
    with np.errstate(all="ignore"):  # a damaged block shows in the logits
        values: Floats = kind.dequantize_rows(raw)
    return values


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
            return dequantize(raw, self.encoding)
        return (E4M3.take(values) * _E8M0.take(scales)[..., None]).reshape(len(raw), self.width)


@dataclass(frozen=True)
class Engram:
    table: RowTable
    hash: NgramHash

    @property
    def columns(self) -> int:
        """Rows that each token reads."""
        return self.hash.primes.size
