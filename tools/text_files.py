"""Text files and stdin, read a piece at a time, so that a huge one is refused in little memory."""

from __future__ import annotations

import codecs
import io
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from dsv41_stream.errors import InputError

PIECE_BYTES = 16 << 10
MAX_CHARACTERS = 64 << 20  # stops a data set that was named by mistake

_CONTROL = re.compile(r"[\x01-\x06\x0e-\x19]")  # not tabs, line ends or a terminal's escapes


def read_text(path: str | os.PathLike[str], most: int = MAX_CHARACTERS) -> str:
    return "".join(at_most(file_pieces(path), most, path))


def at_most(pieces: Iterable[str], most: int, name: object) -> Iterator[str]:
    """The same pieces, until they exceed `most` characters. `name` is for the error."""
    length = 0
    for piece in pieces:
        length += len(piece)
        if length > most:
            raise InputError(f"{name} is longer than {most:,} characters. Give a shorter text.")
        yield piece


def file_pieces(path: str | os.PathLike[str]) -> Iterator[str]:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            yield from _decode(file, path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give the path of a text file.") from error


def stdin_pieces() -> Iterator[str]:
    if sys.stdin:
        yield from _decode(sys.stdin.buffer, "stdin")


def _decode(file: BinaryIO, name: object) -> Iterator[str]:
    """UTF-8, UTF-16 or UTF-32, with every line ending as `\\n`."""
    refusal = InputError(
        f"{name} is not UTF-8 text, or UTF-16 with a byte order mark. Save it as UTF-8."
    )
    data = file.read(PIECE_BYTES)
    encoding = json.detect_encoding(data)  # guessing by statistics takes "1+1=?" for Chinese
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    is_first = True
    while data:
        following = file.read(PIECE_BYTES) if len(data) == PIECE_BYTES else b""
        try:
            text = decoder.decode(data, final=not following)
        except UnicodeError as error:
            raise refusal from error
        if "\0" in text or (is_first and _is_garbled(text, encoding)):
            raise refusal
        yield text
        data = following
        is_first = False


def _is_garbled(text: str, encoding: str) -> bool:
    """Whether a text's start looks as UTF-16 without a mark does when it is misread."""
    if encoding.endswith(("-le", "-be")):  # the wrong byte order leaves no space or line end
        return not re.search("[ \n]", text) and max(text) > "\xff"
    return len(_CONTROL.findall(text)) > len(text) / 4  # as UTF-8, each letter's high byte
