"""Choosing a token from logits."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence

import numpy as np

from dsv41_stream.engram.tables import Floats
from dsv41_stream.errors import InputError

from .params import SamplingParams
from .processors import LogitsProcessor
from .ranking import Band, Histogram, buffer, first_above, likeliest_first, top_tokens

BLOCK = 256  # tokens whose weights are summed together
FEW = 4096  # up to this top_k, the other tokens' weights are not computed
LIKELY = 2e-4  # the probability from which a token is sorted before the others are looked at
FLAT = 0.004  # if no token is likelier than this, few are `LIKELY`
COLDEST = 1e-30  # float32 can divide by temperatures between these
HOTTEST = 1e30


class Sampler:
    """Takes one random number for each token, so a seed gives the same text in any batch."""

    def __init__(self, params: SamplingParams, processors: Sequence[LogitsProcessor] = ()) -> None:
        self._params = params
        self._greedy = params.temperature == 0
        temperature = 1.0 if params.temperature is None else params.temperature
        self._temperature = min(max(temperature, COLDEST), HOTTEST)
        # How far below the highest logit min_p lets a token be.
        self._widest_gap = -self._temperature * math.log(max(params.min_p, sys.float_info.min))
        self._processors = processors
        self._random = np.random.default_rng(params.seed)
        self._draw = self._random.random()

    def sample(self, logits: Floats) -> int:
        """Choose the next token, and accept it. `logits` is [vocab], and is left as it is."""
        logits = self._processed(logits)
        token = self._pick(logits)
        while objector := next((p for p in self._processors if p.rejects(token)), None):
            logits = objector.apply(logits.copy())
            self._draw = self._random.random()  # the old one would pick the token's neighbor
            token = self._pick(logits)
        self.accept(token)
        return token

    def _pick(self, logits: Floats) -> int:
        best = int(logits.argmax())  # or the first NaN
        highest = float(logits[best])
        if not math.isfinite(highest):
            raise InputError(
                "No token can be drawn: the logits are all -inf, or hold NaN or +inf. "
                "Check logit_bias and logits_processors."
            )
        return best if self._greedy else self._choose(logits, highest)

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
        """Without top_k and top_p, tokens are drawn in order of id. With them, of likelihood."""
        top_k = self._params.top_k
        top_p = self._params.top_p
        with np.errstate(over="ignore"):
            gaps = np.subtract(highest, logits, out=buffer("gaps", len(logits), np.float32))
        if top_k and top_k >= np.count_nonzero(gaps <= self._widest_gap):
            top_k = 0  # it would remove nothing
        if 0 < top_k <= FEW:
            ids = top_tokens(logits, top_k)
            band = Band.of(ids, self._weights(gaps[ids]))
            return band.token_at(self._draw * band.round_up(top_p * band.sums[-1]))

        weights = self._weights(gaps, out=buffer("weights", len(logits), np.float32))
        if top_p == 1 and not top_k:
            return self._draw_by_id(weights)
        token = None if top_k else self._draw_among_likely(gaps, weights)
        return self._draw_among_all(Histogram(gaps, weights), top_k) if token is None else token

    def _weights(self, gaps: Floats, out: Floats | None = None) -> Floats:
        """Probabilities, scaled so that the highest is 1."""
        with np.errstate(over="ignore", under="ignore"):
            weights: Floats = np.divide(gaps, -self._temperature, out=out)
            np.exp(weights, out=weights)
        if self._params.min_p:
            weights *= gaps <= self._widest_gap
        return weights

    def _draw_by_id(self, weights: Floats) -> int:
        """Finds the block first, since a running sum over all tokens is slow."""
        starts = np.arange(0, len(weights), BLOCK)
        block_sums = np.add.reduceat(weights, starts).cumsum(dtype=np.float64)
        target = self._draw * block_sums[-1]
        block = first_above(block_sums, target)
        if block:
            target -= block_sums[block - 1]
        start = block * BLOCK
        return start + first_above(weights[start : start + BLOCK].cumsum(dtype=np.float64), target)

    def _draw_among_likely(self, gaps: Floats, weights: Floats) -> int | None:
        """None if the likely tokens do not settle it. With a trained model they mostly do."""
        total = float(weights.sum())
        if total * FLAT > 1:
            return None
        ids = np.flatnonzero(weights >= LIKELY * total)
        ids = likeliest_first(ids, gaps[ids])
        band = Band.of(ids, weights[ids])
        needed = self._params.top_p * total
        if needed <= band.sums[-1]:
            return band.token_at(self._draw * band.round_up(needed))
        return self._draw_if_certain(band, needed, LIKELY * total)

    def _draw_among_all(self, histogram: Histogram, top_k: int) -> int:
        total = histogram.weight_of_top(top_k) if top_k else histogram.total
        needed = self._params.top_p * total
        band = histogram.band_at(self._draw * needed)
        if self._params.top_p == 1:
            return band.token_at(self._draw * total)
        [last_weight] = self._weights(histogram.least_gap_at(needed))
        token = self._draw_if_certain(band, needed, float(last_weight))
        if token is not None:
            return token
        target = self._draw * histogram.band_at(needed).round_up(needed)
        return (band if target < band.sums[-1] else histogram.band_at(target)).token_at(target)

    def _draw_if_certain(self, band: Band, needed: float, excess: float) -> int | None:
        """The nucleus ends with a whole token, so it weighs `needed` and up to `excess` more."""
        farthest = self._draw * (needed + excess)
        token = band.token_at(self._draw * needed)
        return token if farthest < band.sums[-1] and band.token_at(farthest) == token else None
