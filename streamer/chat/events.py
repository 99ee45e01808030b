"""What an answer is made of."""

from __future__ import annotations

import secrets
from dataclasses import dataclass, field
from typing import Literal

Reason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class ToolCall:
    """A whole call. `arguments` is always a JSON object."""

    name: str
    arguments: str
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(12)}", compare=False)


@dataclass(frozen=True)
class Finished:
    """The last event. `cached_tokens` of the prompt's tokens were not read again."""

    reason: Reason
    prompt_tokens: int
    cached_tokens: int
    tokens: tuple[int, ...]
    reasoning_tokens: int = 0
    stop: str | None = None  # the stop string that ended the answer


Piece = Text | Reasoning | ToolCall
Event = Piece | Finished
