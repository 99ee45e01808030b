"""A GGUF header parser that is quick on large vocabularies and trusts no count it reads."""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from dsv41_stream.engram.tables import MXFP8
from dsv41_stream.errors import InputError
from dsv41_stream.expert_store.files import Extent, ModelFile
from dsv41_stream.expert_store.memory import round_up

MAX_HEADER_BYTES = 64 << 20
MAX_ENTRIES = 1 << 16
MAX_STRINGS = 1 << 21
MAX_NAME_BYTES = 512
_CHUNK = 1 << 20
_STRING = 8
_ARRAY = 9
_NUMBERS = {
    0: "B",
    1: "b",
    2: "H",
    3: "h",
    4: "I",
    5: "i",
    6: "f",
    7: "?",
    10: "Q",
    11: "q",
    12: "d",
}
_AMBIGUOUS_TYPE = 43  # MXFP8 in some files and plain E4M3 in others
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Strings:
    """An array of strings, left encoded until someone needs them."""

    raw: bytes
    count: int

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[str]:
        end = 0
        for _ in range(self.count):
            start = end + 8
            end = start + _LENGTH.unpack_from(self.raw, end)[0]
            yield self.raw[start:end].decode(errors="replace")


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]  # numpy order
    type: str
    extent: Extent


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]
    alignment: int
    end: int  # of the last tensor, which a truncated file does not reach


class _Cursor:
    def __init__(self, file: ModelFile) -> None:
        self.file = file
        self.data = bytearray()  # the start of the file, as far as it has been read
        self.at = 0

    def damaged(self, what: str) -> InputError:
        return InputError(f"{self.file.path} is damaged: {what}. Download it again.")

    def need(self, end: int) -> None:
        if end <= len(self.data):
            return
        if end > MAX_HEADER_BYTES:
            raise self.damaged(f"its header claims more than {MAX_HEADER_BYTES >> 20} MiB")
        if end > self.file.size:
            raise InputError(
                f"{self.file.path} is truncated: it ends inside its header, and at least "
                f"{end - self.file.size:,} bytes are missing. Resume the download."
            )
        while (have := len(self.data)) < end:
            chunk = bytearray(min(_CHUNK, self.file.size - have))
            self.file.read_into(memoryview(chunk), have)
            self.file.drop_pages(have, len(chunk))
            self.data += chunk

    def take(self, size: int) -> bytes:
        start = self.at
        self.need(start + size)
        self.at += size
        return bytes(memoryview(self.data)[start : self.at])

    def number(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize(code)))[0]

    def count(self, what: str, limit: int, code: str = "Q") -> int:
        count: int = self.number(code)
        if count > limit:
            raise self.damaged(f"it claims {count:,} {what} (the limit is {limit:,})")
        return count

    def string(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def name(self) -> str:
        """Of a key or tensor. Errors quote it, so it must be short and safe on a terminal."""
        name = self.take(self.count("bytes in a name", MAX_NAME_BYTES)).decode(errors="replace")
        if not name.isprintable():
            raise self.damaged(f"the name {name[:40]!r} holds control characters")
        return name

    def value(self, key: str) -> Any:
        tag = self.number("I")
        if tag == _STRING:
            return self.string()
        if tag in _NUMBERS:
            return self.number(_NUMBERS[tag])
        if tag == _ARRAY:
            tag = self.number("I")
            if tag == _STRING:
                return self.strings(self.count(f"strings in {key!r}", MAX_STRINGS))
            if tag in _NUMBERS:
                dtype = np.dtype("<" + _NUMBERS[tag])
                return np.frombuffer(self.take(self.number("Q") * dtype.itemsize), dtype)
        raise self.damaged(f"key {key[:80]!r} has the unknown value type {tag}")

    def strings(self, count: int) -> Strings:
        end = self.at
        data = self.data
        for _ in range(count):
            if end + 8 > len(data):
                self.need(end + 8)
            end += 8 + _LENGTH.unpack_from(data, end)[0]
        return Strings(self.take(end - self.at), count)


def _check_magic(cursor: _Cursor) -> None:
    path = cursor.file.path
    cursor.need(min(cursor.file.size, 256))
    start = bytes(cursor.data[:256]).lower().removeprefix(b"\xef\xbb\xbf").lstrip()
    if cursor.data[:4] != b"GGUF":
        if start.startswith(b"version https://git-lfs"):
            found = "a Git LFS pointer"
        elif start and b"gguf".startswith(start):
            found = "truncated after its first bytes"
        elif cursor.data[8:9] == b"{":
            found = "safetensors, which `dsv41-stream convert` reads"
        elif start.startswith(b"<"):
            found = "an HTML page"
        else:
            found = "in another format" if start else "empty"
        raise InputError(f"{path} is not a GGUF file: it is {found}. Download the model itself.")
    cursor.take(4)
    if (version := cursor.number("I")) not in (2, 3):
        raise InputError(f"{path} is GGUF version {version}. Use a little-endian version 3 file.")


def _type_and_size(cursor: _Cursor, name: str, shape: tuple[int, ...], tag: int) -> tuple[str, int]:
    if tag == _AMBIGUOUS_TYPE:  # a file that means plain E4M3 fails the overlap check
        label = MXFP8
        block = 32
        size = 33
    elif tag in GGML_QUANT_SIZES:
        ggml_type = GGMLQuantizationType(tag)
        label = ggml_type.name
        block, size = GGML_QUANT_SIZES[ggml_type]
    else:
        raise InputError(
            f"{cursor.file.path}: tensor {name} has the unknown weight type {tag}. "
            "Use another quantization of the model."
        )
    if not shape or 0 in shape or shape[-1] % block:
        raise cursor.damaged(f"tensor {name} has the shape {shape}, impossible for {label}")
    return label, math.prod(shape) // block * size


def read_header(file: ModelFile) -> Header:
    cursor = _Cursor(file)
    _check_magic(cursor)
    tensor_count = cursor.count("tensors", MAX_ENTRIES)
    key_count = cursor.count("keys", MAX_ENTRIES)
    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        if (key := cursor.name()) in metadata:
            raise cursor.damaged(f"the key {key} appears twice")
        metadata[key] = cursor.value(key)
    entries = []
    for _ in range(tensor_count):
        name = cursor.name()
        rank = cursor.count("dimensions", 4, "I")
        fastest_first = [cursor.number("Q") for _ in range(rank)]
        shape = tuple(reversed(fastest_first))
        label, size = _type_and_size(cursor, name, shape, cursor.number("I"))
        entries.append((name, shape, label, cursor.number("Q"), size))
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 4 or alignment & (alignment - 1):
        raise cursor.damaged("general.alignment is not a power of two, 4 or more")
    start = round_up(cursor.at, alignment)
    tensors = {
        name: Tensor(name, shape, label, Extent(file, start + offset, size))
        for name, shape, label, offset, size in entries
    }
    if len(tensors) < tensor_count:
        raise cursor.damaged("two tensors have the same name")
    _check_extents(cursor, list(tensors.values()), alignment)
    end = max((tensor.extent.offset + tensor.extent.size for tensor in tensors.values()), default=0)
    return Header(metadata, tensors, alignment, end)


def _check_extents(cursor: _Cursor, tensors: list[Tensor], alignment: int) -> None:
    tensors.sort(key=lambda tensor: tensor.extent.offset)
    for tensor in tensors:
        if tensor.extent.offset % alignment:
            raise cursor.damaged(f"tensor {tensor.name} is not aligned")
    for before, after in itertools.pairwise(tensors):
        if before.extent.offset + before.extent.size > after.extent.offset:
            raise cursor.damaged(
                f"tensor {before.name}, of shape {before.shape} and type {before.type}, "
                f"runs into {after.name}"
            )
