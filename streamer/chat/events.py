"""What an answer is made of."""

from __future__ import annotations

import secrets
from dataclasses import dataclass, field
from typing import Any, Literal

Reason = Literal["stop", "length", "tool_calls"]


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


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
    id: str = field(default_factory=new_call_id, compare=False)


@dataclass(frozen=True)
class ToolCallDelta:
    """More of a call's arguments, for those who ask with `call_deltas`. The first has none."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class TokenLogprobs:
    """One generated token, by the model's own logits: before temperature, penalties and masks."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]  # (token, logprob), the likeliest first


@dataclass(frozen=True)
class Finished:
    """The last event. `cached_tokens` of the prompt's tokens were not read again."""

    reason: Reason
    prompt_tokens: int
    cached_tokens: int
    tokens: tuple[int, ...]
    reasoning_tokens: int = 0
    stop: str | None = None  # the stop string that ended the answer
    # The whole answer as an assistant message, ready to append to `messages`.
    message: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)


Piece = Text | Reasoning | ToolCall | ToolCallDelta
Event = Piece | TokenLogprobs | Finished
