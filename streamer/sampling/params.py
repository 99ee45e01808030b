"""How one answer is generated, checked before any work is done."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from dsv41_stream.common.types import Floats
from dsv41_stream.config import whole_number
from dsv41_stream.errors import InputError

MAX_STOPS = 64
MAX_STOP_LENGTH = 256
MAX_TOP_LOGPROBS = 20
MAX_PENALTY = 100
MAX_BIAS = 1e30  # finite in float32, also beside a logit

# (generated_ids [tokens so far], logits [vocab]) -> logits [vocab]
LogitsFunction = Callable[[NDArray[np.int32], Floats], Floats]


@dataclass(frozen=True)
class Grammar:
    """What an answer must match: GBNF or Lark text, a regex, one of some strings, or a schema."""

    kind: Literal["gbnf", "regex", "choice", "json"]
    source: Any


@dataclass(frozen=True)
class SamplingParams:
    max_tokens: int | None = None  # None: until the model ends or the context is full
    temperature: float | None = None  # None: what suits the model
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    logits_processors: Sequence[LogitsFunction] = ()
    ignore_eos: bool = False
    # The rest are for chats alone.
    stop: str | Sequence[str] | None = None
    parallel_tool_calls: bool = True
    thinking_budget: int | None = None
    logprobs: int | None = None  # how many of the likeliest tokens to report beside each token
    grammar: Grammar | None = None
    call_deltas: bool = False  # also give out each call's arguments as they are written
    reuse: bool = True
    cache_salt: str | None = None  # only chats with the same salt reuse each other's state

    def __post_init__(self) -> None:
        for name in ("top_p", "top_k", "min_p", "logits_processors", *_PENALTIES):
            if getattr(self, name) is None:
                object.__setattr__(self, name, getattr(SamplingParams, name))
        for name, most in _COUNTS.items():
            if getattr(self, name) is not None:
                object.__setattr__(self, name, whole_number(name, getattr(self, name), 0, most))
        for name, (low, high) in _NUMBERS.items():
            if getattr(self, name) is not None:
                object.__setattr__(self, name, _number(name, getattr(self, name), low, high))
        object.__setattr__(self, "logit_bias", _checked_bias(self.logit_bias))
        object.__setattr__(self, "logits_processors", _checked_functions(self.logits_processors))
        _check_stops(self.stop)
        if not isinstance(self.cache_salt, str | None):
            raise InputError(f"cache_salt is {type(self.cache_salt).__name__}. Give a string.")
        if not isinstance(self.grammar, Grammar | None):
            raise InputError("grammar must be a Grammar. For JSON, use response_format.")

    @property
    def stop_strings(self) -> list[str]:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return [stop for stop in stops if stop]


_PENALTIES = {
    "repetition_penalty": (1 / MAX_PENALTY, MAX_PENALTY),
    "presence_penalty": (-MAX_PENALTY, MAX_PENALTY),
    "frequency_penalty": (-MAX_PENALTY, MAX_PENALTY),
}
_NUMBERS = {"temperature": (0, math.inf), "top_p": (0, 1), "min_p": (0, 1), **_PENALTIES}
_COUNTS = {
    "max_tokens": 1 << 64,
    "top_k": 1 << 64,
    "seed": 1 << 64,
    "thinking_budget": 1 << 64,
    "logprobs": MAX_TOP_LOGPROBS,
}


def _number(name: str, value: Any, low: float, high: float) -> float:
    try:
        number = float(value) if isinstance(value, numbers.Real) else math.nan
    except OverflowError:  # an integer of hundreds of digits
        number = math.inf
    if not (low <= number <= high and math.isfinite(number)):
        limits = f"of {low:g} or more" if high == math.inf else f"from {low:g} to {high:g}"
        shown = number if isinstance(value, numbers.Real) else str(value)[:40]
        raise InputError(f"{name} is {shown}. Give a number {limits}.")
    return number


def _checked_bias(bias: Any) -> dict[int, float] | None:
    if bias is None:
        return None
    if not isinstance(bias, Mapping):
        raise InputError("logit_bias must map token ids to numbers, such as {42: -100}.")
    checked = {}
    for token, value in bias.items():
        if isinstance(token, str) and token.isdecimal() and len(token) < 10:  # as JSON has keys
            token = int(token)
        token = whole_number("A token in logit_bias", token, 0, 1 << 31)
        banned = isinstance(value, float) and value == -math.inf
        checked[token] = value if banned else _number("A logit_bias", value, -MAX_BIAS, MAX_BIAS)
    return checked


def _checked_functions(functions: Any) -> tuple[LogitsFunction, ...]:
    if not isinstance(functions, Sequence) or not all(map(callable, functions)):
        raise InputError(
            "logits_processors must be a list of functions of (generated_ids, logits)."
        )
    return tuple(functions)


def _check_stops(stop: Any) -> None:
    stops = [stop] if isinstance(stop, str) else stop or []
    if (
        not isinstance(stops, list | tuple)
        or len(stops) > MAX_STOPS
        or not all(isinstance(text, str) and len(text) <= MAX_STOP_LENGTH for text in stops)
    ):
        raise InputError(
            f"stop must be a string, or up to {MAX_STOPS} of them, "
            f"each of at most {MAX_STOP_LENGTH} characters."
        )
