"""Encodes replies. What grows with an answer is kept as JSON, a tenth of the objects' size."""

from __future__ import annotations

import msgspec

_ENCODER = msgspec.json.Encoder()


def to_json(value: object) -> bytes:
    return _ENCODER.encode(value)


def append_json(buffer: bytearray, value: object) -> None:
    _ENCODER.encode_into(value, buffer, -1)


def encoded(value: object) -> msgspec.Raw:
    """`value` as JSON bytes, which can be put inside another value that is encoded later."""
    return msgspec.Raw(to_json(value))


class JsonList:
    """A list that is encoded as it grows."""

    def __init__(self) -> None:
        self.count = 0
        self._data = bytearray(b"[")

    @property
    def size(self) -> int:
        return len(self._data)

    def append(self, value: object) -> None:
        if self.count:
            self._data += b","
        append_json(self._data, value)
        self.count += 1

    def take(self) -> msgspec.Raw:
        """Return the list so far, and start an empty one."""
        data = self._data
        data += b"]"
        self._data = bytearray(b"[")
        self.count = 0
        return msgspec.Raw(data)
