"""A streaming GGUF writer that can leave holes. `gguf.GGUFWriter` does neither."""

import math
import struct
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from dsv41_stream.common.atomic import settle
from dsv41_stream.expert_store.files import ModelFile
from dsv41_stream.expert_store.memory import round_up
from dsv41_stream.runtime.gguf.header import read_header

SETTLE_BYTES = 64 << 20  # the most page cache that writing holds
_NUMBER_TAGS = {"<u2": 2, "<u4": 4, "<i4": 5, "<f4": 6, "<u8": 10}


class Entry(NamedTuple):
    """A tensor to write."""

    name: str
    shape: tuple[int, ...]  # numpy order: the last axis is contiguous
    type: str
    pieces: Iterable[bytes]  # none at all leaves a hole, which reads as zeros

    @property
    def size(self) -> int:
        weights, size = block_of(self.type)
        return math.prod(self.shape) // weights * size


def block_of(kind: str) -> tuple[int, int]:
    """The (weights, bytes) of one block of this GGML type."""
    return GGML_QUANT_SIZES[GGMLQuantizationType[kind]]


def metadata_of(path: Path) -> dict[str, Any]:
    """The keys of an existing GGUF file. Raises InputError for any other file."""
    with closing(ModelFile(path)) as file:
        return read_header(file).metadata


def _string(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()


def _value(value: Any) -> bytes:
    """A GGUF type tag and value. Plain integers are 32-bit unsigned, as in the published file."""
    if isinstance(value, bool):
        return struct.pack("<I?", 7, value)
    if isinstance(value, int):
        return struct.pack("<II", 4, value)
    if isinstance(value, float):
        return struct.pack("<If", 6, value)
    if isinstance(value, str):
        return struct.pack("<I", 8) + _string(value)
    if isinstance(value, list) and value and isinstance(value[0], str):
        return struct.pack("<IIQ", 9, 8, len(value)) + b"".join(map(_string, value))
    array = value if isinstance(value, np.ndarray) else np.array(value, "<u4")
    tag = _NUMBER_TAGS[array.dtype.str]
    head = struct.pack("<IIQ", 9, tag, len(array)) if array.ndim else struct.pack("<I", tag)
    return head + array.tobytes()


def write_gguf(out: BinaryIO, keys: dict[str, Any], entries: Sequence[Entry]) -> None:
    """Write the metadata `keys`, then the tensors."""
    alignment: int = keys.get("general.alignment", 32)
    out.write(b"GGUF" + struct.pack("<IQQ", 3, len(entries), len(keys)))
    out.writelines(_string(key) + _value(value) for key, value in keys.items())
    offsets = []  # from the start of the data
    data_size = 0
    for entry in entries:
        rank = len(entry.shape)
        out.write(_string(entry.name))
        out.write(struct.pack(f"<I{rank}Q", rank, *reversed(entry.shape)))
        out.write(struct.pack("<IQ", GGMLQuantizationType[entry.type], data_size))
        offsets.append(data_size)
        data_size += round_up(entry.size, alignment)

    start = round_up(out.tell(), alignment)
    unsettled = 0
    for entry, offset in zip(entries, offsets, strict=True):
        out.seek(start + offset)
        for piece in entry.pieces:
            unsettled += out.write(piece)
            if unsettled >= SETTLE_BYTES:
                settle(out)
                unsettled = 0
    out.truncate(start + data_size)
