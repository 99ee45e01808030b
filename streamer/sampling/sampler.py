"""Choosing a token from logits."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dsv41_stream.engram.tables import Floats
from dsv41_stream.errors import InputError

from .params import SamplingParams
from .processors import LogitsProcessor

NUCLEUS_GUESSES = (256, 2048)  # most nuclei are smaller, which spares sorting all tokens
BLOCK = 256  # tokens whose weights are summed together
COLUMN = 16  # tokens of which the highest logit is taken together
COLDEST = 1e-30  # float32 can divide by temperatures between these
HOTTEST = 1e30


class Sampler:
    """Takes one random number for each token, so a seed gives the same text in any batch."""

    def __init__(self, params: SamplingParams, processors: Sequence[LogitsProcessor] = ()) -> None:
        self._params = params
        self._greedy = params.temperature == 0
        temperature = 1.0 if params.temperature is None else params.temperature
        self._temperature = min(max(temperature, COLDEST), HOTTEST)
        self._processors = processors
        self._random = np.random.default_rng(params.seed)
        self._draw = self._random.random()

    def sample(self, logits: Floats) -> int:
        """Choose the next token, and accept it. `logits` is [vocab], and is left as it is."""
        logits = self._processed(logits)
        best = int(logits.argmax())  # or the first NaN
        highest = float(logits[best])
        if not math.isfinite(highest):
            raise InputError(
                "No token can be drawn: the logits are all -inf, or hold NaN or +inf. "
                "Check logit_bias and logits_processors."
            )
        token = best if self._greedy else self._choose(logits, highest)
        self.accept(token)
        return token

    def accept(self, token: int) -> None:
        self._draw = self._random.random()
        for processor in self._processors:
            processor.accept(token)

    def num_allowed(self, draft: Sequence[int]) -> int:
        counts = [processor.num_allowed(draft) for processor in self._processors]
        return min(counts, default=len(draft))

    def _processed(self, logits: Floats) -> Floats:
        processors = [processor for processor in self._processors if not processor.idle]
        if processors:
            logits = logits.copy()
        for processor in processors:
            logits = processor.apply(logits)
        return logits

    def _choose(self, logits: Floats, highest: float) -> int:
        params = self._params
        # The lowest logit that min_p leaves.
        floor = highest + self._temperature * math.log(max(params.min_p, sys.float_info.min))
        if params.top_k and params.top_k < np.count_nonzero(logits >= floor):
            ranked = _highest_values(logits, params.top_k)
            sums = self._weights(ranked, highest).cumsum(dtype=np.float64)
            return self._draw_by_rank(logits, ranked, sums, params.top_p * sums[-1])

        weights = self._weights(logits, highest)  # [vocab]
        if params.min_p:
            weights *= logits >= floor
        if params.top_p == 1:
            return self._draw_by_id(weights)

        needed = params.top_p * float(weights.sum())
        for count in (*NUCLEUS_GUESSES, len(logits)):
            ranked = _highest_values(logits, count)
            ranked = ranked[ranked >= floor]
            sums = self._weights(ranked, highest).cumsum(dtype=np.float64)
            if sums[-1] >= needed:
                break
        return self._draw_by_rank(logits, ranked, sums, needed)

    def _weights(self, logits: Floats, highest: float) -> Floats:
        """Probabilities, scaled so that the highest is 1."""
        with np.errstate(over="ignore", under="ignore"):
            weights = logits - highest
            if self._temperature != 1:
                weights /= self._temperature
            return np.exp(weights, out=weights)

    def _draw_by_id(self, weights: Floats) -> int:
        """Finds the block first, since a running sum over all tokens is slow."""
        starts = np.arange(0, len(weights), BLOCK)
        block_sums = np.add.reduceat(weights, starts).cumsum(dtype=np.float64)
        target = self._draw * block_sums[-1]
        block = _first_above(block_sums, target)
        if block:
            target -= block_sums[block - 1]
        start = block * BLOCK
        return start + _first_above(weights[start : start + BLOCK].cumsum(dtype=np.float64), target)

    def _draw_by_rank(
        self, logits: Floats, ranked: Floats, sums: NDArray[np.float64], needed: float
    ) -> int:
        """`ranked` is the highest logits in order, and `sums` the running sum of their weights."""
        nucleus = sums[: np.searchsorted(sums, needed) + 1]
        rank = _first_above(nucleus, self._draw * nucleus[-1])
        tied = np.flatnonzero(logits == ranked[rank])  # the lower id ranks first
        return int(tied[rank - np.count_nonzero(ranked > ranked[rank])])


def _first_above(sums: NDArray[np.float64], target: float) -> int:
    """Never an entry that adds nothing, even if rounding has put `target` past the end."""
    last = np.searchsorted(sums, sums[-1])
    return int(min(np.searchsorted(sums, target, side="right"), last))


def _highest_values(logits: Floats, count: int) -> Floats:
    """The `count` highest, in falling order."""
    columns = len(logits) // COLUMN
    if count < columns:
        # `count` columns each hold a logit of `bound` or more, so no lower one is needed.
        maxima = logits[: columns * COLUMN].reshape(COLUMN, columns).max(axis=0)
        bound = np.partition(maxima, -count)[-count]
        logits = logits[logits >= bound]
    return np.flip(np.sort(logits))[:count].copy()


def top_tokens(logits: Floats, count: int) -> NDArray[np.intp]:
    """The likeliest first, ties to the lower id."""
    if count == 0:
        return np.zeros(0, np.intp)
    ids = np.flatnonzero(logits >= _highest_values(logits, count)[-1])
    return ids[np.argsort(-logits[ids], kind="stable")[:count]]
