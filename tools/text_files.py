"""Text as editors and shells save it: UTF-8, UTF-16 or UTF-32, with or without a BOM or CRLF."""

import codecs
import os

from dsv41_stream.errors import InputError

MAX_TEXT_BYTES = 64 << 20  # many times the longest context; stops a model named by mistake
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, with which it starts
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    even, odd = data[0::2].count(0), data[1::2].count(0)  # UTF-16 pads ASCII with zeros
    if abs(even - odd) <= len(data) // 8 or len(data) % 2:
        return "utf-8-sig"
    return "utf-16-le" if odd > even else "utf-16-be"


def decode_text(data: bytes, name: object) -> str:
    """The text, with every line ending as `\\n`. `name` says in an error where it came from."""
    if len(data) > MAX_TEXT_BYTES:
        raise InputError(f"{name} is larger than {MAX_TEXT_BYTES >> 20} MiB. Give a shorter text.")
    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError as error:
        raise InputError(
            f"{name} is not UTF-8 or UTF-16 text (at byte {error.start:,}). Save it as UTF-8."
        ) from error
    if "\0" in text:
        raise InputError(f"{name} is not text: it holds zero bytes. Give a plain text file.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: str | os.PathLike[str]) -> str:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give the path of a text file.") from error
    return decode_text(data, path)
