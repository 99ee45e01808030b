"""Finds base64 images in a body before it is parsed, in steps that hold the GIL only briefly."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator

from dsv41_stream.common.json_data import PIECE_BYTES

KEPT_BYTES = 12  # of a dropped image: its file signature, so that its next chunk is recognized
# What precedes an image's data in each API. A quote that is not escaped cannot be inside a text.
_HEAD = re.compile(
    rb'"(?:url|image_url|data)"\s{0,128}:\s{0,128}"'
    rb"(?:data:[\w.+/\\-]{0,80};base64,|(?=iVBORw0KGgo|\\?/9j|R0lGOD|UklGR))"
)
_OVERLAP = 512  # bytes: more than a head and the kept data
_DATA = re.compile(rb"(?:[A-Za-z0-9+/=]++|\\[/nr]|\\u002[bB]|\\u003[dD])++")
# What JSON libraries escape in base64. The decoder skips the backslash of `\/` by itself.
_ESCAPES = {rb"\n": b"", rb"\r": b"", rb"\u002b": b"+", rb"\u002B": b"+"}
_ESCAPES |= {rb"\u003d": b"=", rb"\u003D": b"="}


def image_spans(raw: bytearray, at: int = 0) -> Iterator[tuple[int, int]]:
    """Where the data of each image from `at` on starts and ends."""
    while at < len(raw):
        head = _HEAD.search(raw, at, at + PIECE_BYTES + _OVERLAP)
        if head is None:
            at += PIECE_BYTES
            continue
        at = head.end()
        while data := _DATA.match(raw, at, at + PIECE_BYTES):
            at = data.end()
        yield head.end(), at


def drop_images(raw: bytearray, start: int) -> int:
    """Truncate each image after `start` to `KEPT_BYTES`. Returns the next call's `start`."""
    kept = bytearray()
    done = start
    for begin, end in image_spans(raw, start):
        first = raw[begin : min(end, begin + _OVERLAP)].replace(b"\\", b"")[:KEPT_BYTES]
        kept += raw[done:begin] + first
        done = end
    raw[start:done] = kept
    return max(len(raw) - _OVERLAP, 0)


def image_data(raw: bytearray, at: int, end: int) -> bytes | memoryview:
    """The base64 of a span, without JSON's escapes. It is a copy only if there were any."""
    if all(raw.find(b"\\", i, min(i + PIECE_BYTES, end)) < 0 for i in range(at, end, PIECE_BYTES)):
        return memoryview(raw)[at:end]
    unescaped = io.BytesIO()
    while data := _DATA.match(raw, at, min(at + PIECE_BYTES, end)):
        piece = data[0]
        for escape, character in _ESCAPES.items():
            piece = piece.replace(escape, character)
        unescaped.write(piece)
        at = data.end()
    return unescaped.getvalue()
