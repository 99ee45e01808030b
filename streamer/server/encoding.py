"""JSON for replies. What grows with the answer is kept as bytes, a tenth of the objects' size."""

from __future__ import annotations

import msgspec

_ENCODER = msgspec.json.Encoder()


def to_json(value: object) -> bytes:
    return _ENCODER.encode(value)


def append_json(buffer: bytearray, value: object) -> None:
    _ENCODER.encode_into(value, buffer, -1)


def frozen(value: object) -> msgspec.Raw:
    """Stands for `value` in whatever is encoded later."""
    return msgspec.Raw(to_json(value))


class JsonList:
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
        """The list so far. It is empty afterwards."""
        data = self._data
        data += b"]"
        self._data = bytearray(b"[")
        self.count = 0
        return msgspec.Raw(data)
