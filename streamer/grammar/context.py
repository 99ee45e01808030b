"""The limits and notices that all the grammars and schemas of one request share."""

from __future__ import annotations

import json
import time
from typing import Any

from .errors import too_complex
from .guidance import compile_error, lark_grammar

MAX_SIZE = 100_000  # characters of one request's schemas, without their annotations
MAX_PATTERN = 1_000  # characters of a pattern, and Unicode classes of a grammar (6 KB each)
MAX_BRANCHES = 1_000  # subschemas that hold other subschemas; a grammar's rules and groups
MAX_SECONDS = 3.0  # of CPU time
MAX_NOTICES = 16


class CompileContext:
    """Counts one request's size and compile time, and collects notices for its client."""

    def __init__(self) -> None:
        self.notices: list[str] = []
        self._size = 0
        self._deadline = time.thread_time() + MAX_SECONDS
        self._errors: dict[str, str | None] = {}

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.thread_time()

    def check_time(self) -> None:
        if self.seconds_left < 0:
            raise too_complex(f"it takes over {MAX_SECONDS:g} seconds to compile")

    def count(self, text: str) -> str:
        """Add `text` to the request's size, and return it."""
        self._size += len(text)
        if self._size > MAX_SIZE:
            raise too_complex(f"it has over {MAX_SIZE:,} characters, annotations apart")
        return text

    def count_json(self, value: Any) -> None:
        self.check_time()
        self.count(json.dumps(value, ensure_ascii=False, separators=(",", ":")))

    def notice(self, where: str, what: str) -> None:
        """Record a notice. It goes into a log and a header, so it is made short and ASCII."""
        line = f"{where}: {what}"[:200].encode("unicode_escape").decode()
        if line not in self.notices and len(self.notices) < MAX_NOTICES:
            self.notices.append(line)

    def rule_error(self, body: str) -> str | None:
        """Why llguidance cannot compile a Lark rule with this body, or None if it can."""
        if body not in self._errors:
            self._errors[body] = compile_error(lark_grammar(f"start: {body}"))
            self.check_time()
        return self._errors[body]
