"""What changes the logits before a token is drawn."""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from dsv41_stream.engram.tables import Floats
from dsv41_stream.errors import InputError

from .params import LogitsFunction, SamplingParams


class LogitsProcessor:
    """Belongs to one request. It never sees a rejected draft token, so it needs no rollback."""

    @property
    def idle(self) -> bool:
        """Whether `apply` would change nothing for the next token."""
        return False

    def apply(self, logits: Floats) -> Floats:
        """`logits` is [vocab], and may be changed in place."""
        raise NotImplementedError

    def accept(self, token: int) -> None:
        """`token` is the next one of the answer."""

    def num_allowed(self, draft: Sequence[int]) -> int:
        """How many of these next tokens could be drawn at all. The others are not worth a row."""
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
        self._seen = np.zeros(vocab_size, bool)
        self._seen[np.array(prompt, np.int32)] = True

    def apply(self, logits: Floats) -> Floats:
        seen = logits[self._seen]
        logits[self._seen] = np.where(seen > 0, seen / self._penalty, seen * self._penalty)
        return logits

    def accept(self, token: int) -> None:
        self._seen[token] = True


class CountPenalties(LogitsProcessor):
    """OpenAI's presence and frequency penalties, which count the answer's tokens alone."""

    def __init__(self, presence: float, frequency: float) -> None:
        self._presence = presence
        self._frequency = frequency
        self._counts: Counter[int] = Counter()

    def apply(self, logits: Floats) -> Floats:
        tokens = np.fromiter(self._counts, np.intp)
        counts = np.fromiter(self._counts.values(), np.float32)
        logits[tokens] -= self._presence + self._frequency * counts
        return logits

    def accept(self, token: int) -> None:
        self._counts[token] += 1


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
