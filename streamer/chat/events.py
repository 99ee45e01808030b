"""The events that `chat` yields."""

from __future__ import annotations

import secrets
from dataclasses import dataclass, field
from typing import Any, Literal

Reason = Literal["stop", "length", "tool_calls"]


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


@dataclass(frozen=True)
class Text:
    """The next piece of the answer's text."""

    text: str


@dataclass(frozen=True)
class Reasoning:
    """The next piece of the model's reasoning."""

    text: str


@dataclass(frozen=True)
class ToolCall:
    """A complete tool call. `arguments` is always the text of a JSON object."""

    name: str
    arguments: str
    id: str = field(default_factory=new_call_id, compare=False)


@dataclass(frozen=True)
class ToolCallDelta:
    """The next piece of a call's arguments, with `call_deltas=True`. The first is empty."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class TokenLogprobs:
    """A generated token's log-probabilities, before temperature, penalties and grammar masks."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]  # (token, logprob), the likeliest first


@dataclass(frozen=True)
class Finished:
    """The last event. `cached_tokens` of the prompt came from the prefix cache, without prefill."""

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
