"""How one answer is generated, checked before any work is done."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from dsv41_stream.common.options import check_options, option, real_number, whole_number
from dsv41_stream.common.types import Floats
from dsv41_stream.errors import InputError

MAX_COUNT = 1 << 64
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
    """How to sample one answer. Each `option` with a flag is also a flag of `run`."""

    max_tokens: int | None = option(
        None,
        "the most tokens to generate (default: until the model stops or the context is full)",
        high=MAX_COUNT,
        flags=["-n", "--max-tokens"],
        aliases=["--n-predict", "--predict"],
        unset=["-1", "-2"],
    )
    temperature: float | None = option(
        None, "0 is greedy decoding (default: the model's)", aliases=["--temp"]
    )
    top_p: float = option(1.0, "sample from the top tokens with this total probability", high=1)
    top_k: int = option(
        0, "sample from this many top tokens; 0 is all", high=MAX_COUNT, unset=["-1"]
    )
    min_p: float = option(0.0, "drop tokens below this share of the top probability", high=1)
    seed: int | None = option(
        None, "makes sampling repeatable", high=MAX_COUNT, aliases=["-s"], unset=["-1"]
    )
    repetition_penalty: float = option(
        1.0,
        "scales down the logits of tokens seen before",
        low=1 / MAX_PENALTY,
        high=MAX_PENALTY,
        aliases=["--repeat-penalty"],
    )
    presence_penalty: float = option(
        0.0, "subtracted from a token's logit once it appears", low=-MAX_PENALTY, high=MAX_PENALTY
    )
    frequency_penalty: float = option(
        0.0, "subtracted from a token's logit each time", low=-MAX_PENALTY, high=MAX_PENALTY
    )
    logit_bias: Mapping[int, float] | None = None
    logits_processors: Sequence[LogitsFunction] = ()
    ignore_eos: bool = option(False, "continue past the end-of-sequence token")
    # The rest are for chats alone.
    stop: str | Sequence[str] | None = None
    parallel_tool_calls: bool = True
    thinking_budget: int | None = option(
        None, "the most reasoning tokens", high=MAX_COUNT, flags=()
    )
    logprobs: int | None = option(
        None, "top tokens to report at each position", high=MAX_TOP_LOGPROBS, flags=()
    )
    grammar: Grammar | None = None
    call_deltas: bool = False  # also give out each call's arguments as they are written
    reuse: bool = True
    cache_salt: str | None = None  # only chats with the same salt reuse each other's state

    def __post_init__(self) -> None:
        check_options(self)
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
        checked[token] = (
            value if banned else real_number("A logit_bias", value, -MAX_BIAS, MAX_BIAS)
        )
    return checked


def _checked_functions(functions: Any) -> tuple[LogitsFunction, ...]:
    if functions is None:
        return ()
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
