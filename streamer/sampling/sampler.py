"""Choosing a token from logits."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dsv41_stream.engram.tables import Floats
from dsv41_stream.errors import InputError

from .params import SamplingParams
from .processors import LogitsProcessor

NUCLEUS_GUESS = 256  # most nuclei lie within this many tokens, which spares sorting the rest

Ids = NDArray[np.intp]


class Sampler:
    """Takes one random number for each token, so a seed gives the same text in any batch."""

    def __init__(self, params: SamplingParams, processors: Sequence[LogitsProcessor] = ()) -> None:
        self._params = params
        self._temperature = 1.0 if params.temperature is None else params.temperature
        self._processors = processors
        self._random = np.random.default_rng(params.seed)
        self._draw = self._random.random()

    def sample(self, logits: Floats) -> int:
        """Choose the next token, and accept it. `logits` is [vocab], and is left as it is."""
        token = self._choose(self._processed(logits))
        self.accept(token)
        return token

    def accept(self, token: int) -> None:
        self._draw = self._random.random()
        for processor in self._processors:
            processor.accept(token)

    def num_allowed(self, draft: Sequence[int]) -> int:
        return min((p.num_allowed(draft) for p in self._processors), default=len(draft))

    def _processed(self, logits: Floats) -> Floats:
        processors = [processor for processor in self._processors if not processor.idle]
        if not processors:
            return logits
        logits = logits.copy()
        for processor in processors:
            logits = processor.apply(logits)
        if not np.isfinite(logits.max()):
            raise InputError(
                "No token can be drawn: the logits are all -inf, or hold NaN or +inf. "
                "Check logit_bias and logits_processors."
            )
        return logits

    def _choose(self, logits: Floats) -> int:
        params = self._params
        if not self._temperature:
            return int(logits.argmax())
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((logits - logits.max()).astype(np.float64) / self._temperature)
        ids = np.flatnonzero(weights >= max(params.min_p, np.finfo(np.float64).tiny))
        if 0 < params.top_k < len(ids):
            ids = _heaviest(ids, weights, params.top_k)
        if params.top_p < 1:
            needed = params.top_p * weights[ids].sum()
            likely = _heaviest(ids, weights, NUCLEUS_GUESS)
            ids = likely if weights[likely].sum() > needed else _heaviest(ids, weights, len(ids))
            ids = ids[: np.searchsorted(weights[ids].cumsum(), needed) + 1]
        sums = weights[ids].cumsum()
        return int(ids[np.searchsorted(sums[:-1], self._draw * sums[-1], side="right")])


def _heaviest(ids: Ids, weights: NDArray[np.float64], count: int) -> Ids:
    """Heaviest first, ties to the lower id."""
    if count < len(ids):
        ids = ids[weights[ids] >= np.partition(weights[ids], -count)[-count]]
    return ids[np.lexsort((ids, -weights[ids]))[:count]]


def top_tokens(logits: Floats, count: int) -> Ids:
    """The likeliest first, ties to the lower id."""
    if count == 0:
        return np.zeros(0, np.intp)
    count = min(count, len(logits))
    ids = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    return ids[np.argsort(-logits[ids], kind="stable")[:count]]
