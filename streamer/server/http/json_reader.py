"""`json.loads` in short steps.

One call of the C parser holds the GIL for the whole body, and the engine's thread would wait for
it at every token. So a large body goes through the standard library's parser in Python, which
other threads can interrupt, and its long strings through the C decoder a piece at a time.
"""

from __future__ import annotations

import codecs
import json
import json.scanner
from typing import Any

from dsv41_stream.common.json_data import PIECE_BYTES

_FIRST_PIECE = 1 << 8  # most strings end within it
_ESCAPE = len(r"\u0000")
_scan_string = json.decoder.scanstring  # type: ignore[attr-defined]


def load_json(raw: bytes | bytearray) -> Any:
    """Returns and raises what `json.loads` does."""
    if len(raw) <= PIECE_BYTES:
        return json.loads(raw)
    pieces = (bytes(raw[at : at + PIECE_BYTES]) for at in range(0, len(raw), PIECE_BYTES))
    text = "".join(codecs.iterdecode(pieces, json.detect_encoding(raw), "surrogatepass"))
    decoder: Any = json.JSONDecoder()
    decoder.parse_string = _read_string
    decoder.scan_once = json.scanner.py_make_scanner(decoder)  # type: ignore[attr-defined]
    return decoder.decode(text)


def _read_string(text: str, start: int, strict: bool) -> tuple[str, int]:
    """The string whose opening quote is just before `start`, and the index after its end."""
    parts: list[str] = []
    at = start
    size = _FIRST_PIECE
    while at + size < len(text):
        piece = _without_partial_escape(text[at : at + size])
        try:
            part, end = _scan_string(piece + '"', 0, strict)
        except json.JSONDecodeError as error:
            raise json.JSONDecodeError(error.msg, text, at + error.pos) from None
        if end <= len(piece):  # at the string's own quote
            return "".join([*parts, part]), at + end
        if "\ud800" <= part[-1] < "\udc00" and piece[-1] != part[-1]:  # half of an escaped pair
            part, piece = part[:-1], piece[:-_ESCAPE]
        parts.append(part)
        at += len(piece)
        size = min(4 * size, PIECE_BYTES)
    part, end = _scan_string(text, at, strict)
    return "".join([*parts, part]), end


def _without_partial_escape(piece: str) -> str:
    """Cut off an escape that may be unfinished. An odd run of backslashes ends by starting one."""
    after = piece.rfind("\\", -_ESCAPE) + 1
    run = after - len(piece[:after].rstrip("\\"))
    return piece[: after - 1] if run % 2 else piece
