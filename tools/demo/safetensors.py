"""Reads a Hugging Face model folder: its JSON files, and safetensors rows as float32."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dsv41_stream.common.text_files import read_text
from dsv41_stream.common.types import Floats
from dsv41_stream.errors import InputError
from dsv41_stream.expert_store.files import Extent, ModelFile

MAX_HEADER_BYTES = 16 << 20
_TYPES: dict[str, np.dtype[Any]] = {
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype("<u2"),
}


def read_json(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is not a JSON object. Download it again.") from error


class Stored(NamedTuple):
    """A tensor in a safetensors file."""

    type: str
    shape: tuple[int, ...]
    extent: Extent

    def rows(self, first: int, end: int) -> Floats:
        """Read rows `first` to `end`. Unlike an mmap, this leaves nothing in the page cache."""
        raw = np.empty((end - first, self.shape[-1]), _TYPES[self.type])
        file = self.extent.file
        offset = self.extent.offset + first * raw.strides[0]
        file.read_into(raw.data.cast("B"), offset)
        file.drop_pages(offset, raw.nbytes)
        if self.type == "BF16":
            return (raw.astype(np.uint32) << 16).view(np.float32)
        return raw.astype(np.float32)


def list_tensors(file: ModelFile) -> dict[str, Stored]:
    """Parse and validate a safetensors header."""
    damaged = InputError(f"{file.path} is not a whole safetensors file. Download it again.")
    head = bytearray(min(8, file.size))
    file.read_into(memoryview(head), 0)
    start = 8 + int.from_bytes(head, "little")
    if start > min(file.size, MAX_HEADER_BYTES):
        raise damaged
    header = bytearray(start - 8)
    file.read_into(memoryview(header), 8)
    tensors = {}
    try:
        for name, entry in json.loads(header).items():
            if name != "__metadata__":
                first, end = map(int, entry["data_offsets"])
                extent = Extent(file, start + first, end - first)
                shape = tuple(map(int, entry["shape"]))
                tensors[name] = Stored(str(entry["dtype"]), shape, extent)
    except (
        ValueError,
        TypeError,
        KeyError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        raise damaged from error
    for name, (kind, shape, extent) in tensors.items():
        if kind not in _TYPES:
            raise InputError(
                f"{file.path}: the tensor {name} has the type {kind}. "
                f"Use weights in {', '.join(_TYPES)}."
            )
        if extent.offset < start or extent.size != math.prod(shape) * _TYPES[kind].itemsize:
            raise damaged
    end = max((tensor.extent.offset + tensor.extent.size for tensor in tensors.values()), default=0)
    if end > file.size:
        raise InputError(
            f"{file.path} is truncated: {end - file.size:,} bytes are missing. Resume the download."
        )
    return tensors
