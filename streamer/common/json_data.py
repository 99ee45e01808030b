"""Bounds and cleans the JSON data of a request before native code sees it."""

from __future__ import annotations

import json
import math
import re
import sys
from collections.abc import Mapping
from typing import Any, TypeVar

from dsv41_stream.errors import InputError

T = TypeVar("T")

MAX_DEPTH = 128
MAX_EMBEDDED_VALUES = 32_768  # in JSON that a request carries inside a string
PIECE_BYTES = 1 << 14  # of a large body at a time, so that no call holds the GIL for long
_SURROGATE = re.compile("[\ud800-\udfff]")


def well_formed(text: str) -> str:
    """`text` with U+FFFD in place of each lone surrogate, which UTF-8 cannot encode."""
    starts = () if text.isascii() else range(0, len(text), PIECE_BYTES)
    if not any(_SURROGATE.search(text, at, at + PIECE_BYTES) for at in starts):
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def first_given(*values: T | None) -> T | None:
    """The first value that is not None: for a setting that clients send under several names."""
    return next((value for value in values if value is not None), None)


def sanitize(value: object, name: str = "The request", depth: int = 0) -> Any:
    """A copy of `value` that serde_json accepts: bounded depth, valid UTF-8, 64-bit numbers."""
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
        return [sanitize(item, name, depth + 1) for item in value]
    if not isinstance(value, Mapping):
        kind = type(value).__name__
        raise InputError(f"{name[:40]} holds a value of type {kind}. Give plain JSON data.")
    copy = {}
    for key, item in value.items():
        text = well_formed(key if isinstance(key, str) else str(key))
        copy[text] = sanitize(item, text, depth + 1)
    return copy


def int_if_whole(number: float | None) -> Any:
    """`number` as an int if it has no fraction: JavaScript clients may send 4.0 for 4."""
    if isinstance(number, float) and number.is_integer():
        return int(number)
    return number


def count_values(text: bytes | bytearray) -> int:
    """About how many JSON values `text` holds. Parsing it could take 100x its size."""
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
    """Raise InputError if `text`, JSON from a string of a request, has too many values."""
    if len(text) > MAX_EMBEDDED_VALUES and count_values(text.encode()) > MAX_EMBEDDED_VALUES:
        raise InputError(f"{name} holds over {MAX_EMBEDDED_VALUES:,} JSON values. Send fewer.")


def load_embedded(text: str, name: str) -> Any:
    """Parse JSON that a request carries in a string. `name` names it in errors."""
    check_embedded(text, name)
    try:
        return sanitize(json.loads(text), name)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON: {error}") from error
