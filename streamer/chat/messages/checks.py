"""What every request passes before native code sees any of it."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Mapping
from typing import Any

from dsv41_stream.common.validation import Json as Json
from dsv41_stream.common.validation import parse as parse
from dsv41_stream.common.validation import unknown_keys as unknown_keys
from dsv41_stream.errors import InputError
from dsv41_stream.tokenizer import well_formed

MAX_DEPTH = 128
MAX_EMBEDDED_VALUES = 32_768  # in JSON that a request carries inside a string
PIECE_BYTES = 1 << 14  # of a large body at a time, so that no call holds the GIL for long


def plain(value: object, name: str = "The request", depth: int = 0) -> Any:
    """A copy that Rust's JSON can hold: of bounded depth, in UTF-8, with 64-bit numbers."""
    if depth > MAX_DEPTH:
        raise InputError(f"The request is nested over {MAX_DEPTH} levels deep. Flatten it.")
    if isinstance(value, str):
        return well_formed(value)
    if value is None or (isinstance(value, int) and -(1 << 63) <= value < 1 << 64):
        return value
    if isinstance(value, int | float):
        if abs(value) > sys.float_info.max or math.isnan(value):
            raise InputError(f"{name[:40]} is too large, or not a number. Give a finite one.")
        return float(value)
    if isinstance(value, list | tuple):
        return [plain(item, name, depth + 1) for item in value]
    if not isinstance(value, Mapping):
        kind = type(value).__name__
        raise InputError(f"{name[:40]} holds a value of type {kind}. Give plain JSON data.")
    copy = {}
    for key, item in value.items():
        text = well_formed(key if isinstance(key, str) else str(key))
        copy[text] = plain(item, text, depth + 1)
    return copy


def whole(number: float | None) -> Any:
    """Clients that have one type of number write 4.0 for 4."""
    if isinstance(number, float) and number.is_integer():
        return int(number)
    return number


def count_values(text: bytes | bytearray) -> int:
    """Without parsing, since two bytes of JSON can become hundreds of bytes of objects."""
    values = 0
    in_string = False
    escape = b""  # a backslash at the end of the last piece
    for at in range(0, len(text), PIECE_BYTES):
        piece = (escape + text[at : at + PIECE_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.split(b'"')
        structure = b"".join(parts[in_string::2])
        values += structure.count(b",") + structure.count(b"[") + structure.count(b"{")
        in_string ^= len(parts) % 2 == 0
    return values


def check_embedded(text: str, name: str) -> None:
    if len(text) > MAX_EMBEDDED_VALUES and count_values(text.encode()) > MAX_EMBEDDED_VALUES:
        raise InputError(f"{name} holds over {MAX_EMBEDDED_VALUES:,} JSON values. Send fewer.")


def load_embedded(text: str, name: str) -> Any:
    check_embedded(text, name)
    try:
        return plain(json.loads(text), name)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON: {error}") from error
