"""A custom tool takes free text. The model calls it as a function of one string, `input`."""

from __future__ import annotations

import json
import re

from dsv41_stream import ToolCall
from dsv41_stream.common.json_data import well_formed

_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
# Whole characters of a JSON string. The two escapes of a surrogate pair are one character.
_CHARACTERS = re.compile(
    r'(?:[^"\\]|\\["\\/bfnrt]|\\u[dD][89abAB]\w\w\\u\w{4}|\\u(?![dD][89abAB])\w{4})*+'
)


def custom_input(call: ToolCall) -> str:
    """The free text of a finished call."""
    return well_formed(str(json.loads(call.arguments).get("input", "")))


class CustomInputStream:
    """Turns deltas of a call's JSON arguments into deltas of its free text."""

    def __init__(self) -> None:
        self._unread = ""
        self._in_string = False

    def push(self, arguments: str) -> str:
        self._unread += arguments
        if not self._in_string:
            opening = _OPENING.match(self._unread)
            if opening is None:
                return ""
            self._in_string = True
            self._unread = self._unread[opening.end() :]
        characters = _CHARACTERS.match(self._unread)
        escaped = characters[0] if characters else ""
        self._unread = self._unread.removeprefix(escaped)
        return well_formed(json.loads(f'"{escaped}"', strict=False))
