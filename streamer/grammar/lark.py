"""Writes grammars in llguidance's Lark syntax."""

from __future__ import annotations

import json
from collections.abc import Sequence

from .errors import too_complex

MAX_CHARACTERS = 2_000_000  # of one grammar's text
MAX_NAMES = 25_000  # of its rules and terminals


def literal(text: str) -> str:
    """`text` as a string in Lark."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def either(choices: Sequence[str]) -> str:
    return f"({' | '.join(choices)})"


def repeat(least: int, most: int | None) -> str:
    """The suffix that repeats what it follows, in Lark or in a regex."""
    return f"{{{least},{'' if most is None else most}}}"


class Lark:
    """A grammar under construction. Equal rules and equal terminals share one name."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0
        self._size = 0

    def text(self) -> str:
        return "\n".join(self._lines)

    def new_name(self, prefix: str = "r") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, body: str) -> None:
        self._size += len(name) + len(body)
        if self._size > MAX_CHARACTERS or self._count > MAX_NAMES:
            raise too_complex("its grammar would be too large")
        self._lines.append(f"{name}: {body}")

    def rule(self, body: str) -> str:
        """The name of a rule with this body."""
        return self._named("r", body)

    def terminal(self, body: str) -> str:
        """The name of a terminal with this body. The lexer matches a terminal as one regex."""
        return self._named("T", body)

    def _named(self, prefix: str, body: str) -> str:
        if (prefix, body) not in self._names:
            self._names[prefix, body] = self.new_name(prefix)
            self.define(self._names[prefix, body], body)
        return self._names[prefix, body]
