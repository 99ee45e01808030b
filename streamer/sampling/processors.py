"""Logits processors: the bias, the penalties and the caller's own functions."""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence

import numpy as np

from dsv41_stream.common.types import Floats
from dsv41_stream.errors import InputError

from .params import LogitsFunction, SamplingParams


class LogitsProcessor:
    """Changes one request's logits. It never sees a rejected draft token, so needs no rollback."""

    @property
    def idle(self) -> bool:
        """Whether `apply` would change nothing for the next token."""
        return False

    def apply(self, logits: Floats) -> Floats:
        """Return the new logits. `logits` is [vocab], and may be changed in place."""
        raise NotImplementedError

    def rejects(self, token: int) -> bool:
        """Whether to reject a sampled token and sample again. `apply` must then mask it.

        This bans a rare token with no pass over the logits at the other steps.
        """
        return False

    def accept(self, token: int) -> None:
        """Record `token` as the next token of the answer."""

    def num_allowed(self, draft: Sequence[int]) -> int:
        """How many of the draft's tokens could be sampled. The rest need no verification."""
        return len(draft)


class LogitBias(LogitsProcessor):
    def __init__(self, bias: Mapping[int, float], vocab_size: int) -> None:
        if (highest := max(bias)) >= vocab_size:
            raise InputError(
                f"logit_bias names the token {highest}. Give ids from 0 to {vocab_size - 1}."
            )
        self._tokens = np.array(list(bias))
        self._bias = np.array(list(bias.values()), np.float32)

    def apply(self, logits: Floats) -> Floats:
        logits[self._tokens] += self._bias
        return logits


class RepetitionPenalty(LogitsProcessor):
    """As in vLLM and transformers, the prompt's tokens count as seen."""

    def __init__(self, penalty: float, prompt: Sequence[int], vocab_size: int) -> None:
        self._penalty = np.float32(penalty)
        self._is_seen = np.zeros(vocab_size, bool)
        ids = np.array(prompt, np.int32)
        self._is_seen[ids[ids >= 0]] = True  # an image's positions have negative ids
        self._seen = np.flatnonzero(self._is_seen)

    def apply(self, logits: Floats) -> Floats:
        seen = logits[self._seen]
        # Positive logits are divided, and negative ones multiplied.
        penalized = np.minimum if self._penalty > 1 else np.maximum
        logits[self._seen] = penalized(seen / self._penalty, seen * self._penalty)
        return logits

    def accept(self, token: int) -> None:
        if not self._is_seen[token]:
            self._is_seen[token] = True
            self._seen = np.append(self._seen, token)


class CountPenalties(LogitsProcessor):
    """OpenAI's presence and frequency penalties, which count the answer's tokens alone."""

    def __init__(self, presence: float, frequency: float) -> None:
        self._presence = presence
        self._frequency = frequency
        self._indexes: dict[int, int] = {}  # each token's index in the two arrays
        self._tokens = array("q")
        self._penalties = array("d")

    def apply(self, logits: Floats) -> Floats:
        logits[np.array(self._tokens)] -= np.array(self._penalties, np.float32)
        return logits

    def accept(self, token: int) -> None:
        if token not in self._indexes:
            self._indexes[token] = len(self._tokens)
            self._tokens.append(token)
            self._penalties.append(self._presence)
        self._penalties[self._indexes[token]] += self._frequency


class CallerFunction(LogitsProcessor):
    """One of the caller's `logits_processors`."""

    def __init__(self, function: LogitsFunction) -> None:
        self._function = function
        self._generated = array("i")

    def apply(self, logits: Floats) -> Floats:
        result = self._function(np.array(self._generated, np.int32), logits)
        if np.shape(result) != logits.shape:
            raise InputError(
                f"A logits processor returned the shape {np.shape(result)}. "
                f"Return the logits, whose shape is {logits.shape}."
            )
        return np.array(result, np.float32)  # a copy: later processors write to it

    def accept(self, token: int) -> None:
        self._generated.append(token)


def make_processors(
    params: SamplingParams, prompt: Sequence[int], vocab_size: int
) -> list[LogitsProcessor]:
    processors: list[LogitsProcessor] = []
    if params.logit_bias:
        processors.append(LogitBias(params.logit_bias, vocab_size))
    if params.repetition_penalty != 1:
        processors.append(RepetitionPenalty(params.repetition_penalty, prompt, vocab_size))
    if params.presence_penalty or params.frequency_penalty:
        processors.append(CountPenalties(params.presence_penalty, params.frequency_penalty))
    processors.extend(map(CallerFunction, params.logits_processors))
    return processors
