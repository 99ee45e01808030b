"""Reading the text files that users name, and stdin.

Text is decoded by its byte order mark, or else as strict UTF-8. It is read in chunks, so that a
huge file is refused in little memory.
"""

from __future__ import annotations

import codecs
import io
import os
import sys
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from dsv41_stream.errors import InputError

from .types import FilePath

CHUNK_BYTES = 16 << 10
MAX_CHARACTERS = 64 << 20  # stops a data set that was named by mistake

_ENCODING_BY_MARK = {  # UTF-32's little-endian mark starts with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def read_text(path: FilePath, most: int = MAX_CHARACTERS) -> str:
    """Return a file's text. Raises InputError if it has over `most` characters."""
    return "".join(at_most(file_chunks(path), most, path))


def at_most(chunks: Iterable[str], most: int, name: object) -> Iterator[str]:
    """Pass chunks through, and raise InputError about `name` past `most` characters."""
    length = 0
    for chunk in chunks:
        length += len(chunk)
        if length > most:
            raise InputError(f"{name} is longer than {most:,} characters. Give a shorter text.")
        yield chunk


def file_chunks(path: FilePath) -> Iterator[str]:
    """Yield a file's text in chunks."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            yield from _decode(file, path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give the path of a text file.") from error


def stdin_chunks() -> Iterator[str]:
    """Yield the text on stdin in chunks."""
    if sys.stdin:
        yield from _decode(sys.stdin.buffer, "stdin")


def _decode(file: BinaryIO, name: object) -> Iterator[str]:
    """Yield decoded chunks, with CRLF and CR turned into LF."""
    refusal = InputError(
        f"{name} is not UTF-8 text, or UTF-16 with a byte order mark. Save it as UTF-8."
    )
    data = file.read(CHUNK_BYTES)
    marked = (encoding for mark, encoding in _ENCODING_BY_MARK.items() if data.startswith(mark))
    encoding = next(marked, "utf-8")
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    while data:
        following = file.read(CHUNK_BYTES) if len(data) == CHUNK_BYTES else b""
        try:
            text = decoder.decode(data, final=not following)
        except UnicodeError as error:
            raise refusal from error
        if "\0" in text:  # no text has one, but binary files and unmarked UTF-16 do
            raise refusal
        yield text
        data = following
