"""Samples a token from logits: temperature, min_p, top_k and top_p, computed in C."""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dsv41_stream.common.types import Floats
from dsv41_stream.errors import InputError

from . import _sampling
from .params import SamplingParams
from .processors import LogitsProcessor

MIN_TEMPERATURE = 1e-30  # float32 can divide by temperatures between these
MAX_TEMPERATURE = 1e30
SCRATCH_BYTES = 20  # for each token, as csrc/sampling.c lays them out


class _Scratch(threading.local):
    """A buffer that is reused for every token: page faults would cost more than the arithmetic."""

    memory = np.zeros(0, np.uint8)

    def for_vocab(self, size: int) -> NDArray[np.uint8]:
        needed = size * SCRATCH_BYTES
        if len(self.memory) < needed:
            self.memory = np.empty(needed, np.uint8)
        return self.memory


_scratch = _Scratch()


def all_finite(logits: Floats) -> bool:
    return _sampling.all_finite(np.ascontiguousarray(logits, np.float32))


class Sampler:
    """One request's sampler. It takes one random number a token, so batching changes no result."""

    def __init__(self, params: SamplingParams, processors: Sequence[LogitsProcessor] = ()) -> None:
        self._params = params
        self._greedy = params.temperature == 0
        temperature = 1.0 if params.temperature is None else params.temperature
        self._temperature = min(max(temperature, MIN_TEMPERATURE), MAX_TEMPERATURE)
        # How far below the highest logit min_p lets a token be.
        self._widest_gap = -self._temperature * math.log(max(params.min_p, sys.float_info.min))
        self._processors = processors
        self._random = np.random.default_rng(params.seed)
        self._draw = self._random.random()

    def sample(self, logits: Floats) -> int:
        """Choose the next token, and accept it. `logits` is [vocab], and is left as it is."""
        logits = self._processed(logits)
        token = self._pick(logits)
        while rejecter := next((p for p in self._processors if p.rejects(token)), None):
            logits = rejecter.apply(logits.copy())
            self._draw = self._random.random()  # the old one would pick the token's neighbor
            token = self._pick(logits)
        self.accept(token)
        return token

    def _pick(self, logits: Floats) -> int:
        logits = np.ascontiguousarray(logits, np.float32)
        best = _sampling.argmax(logits)  # or the first NaN
        highest = float(logits[best])
        if not math.isfinite(highest):
            raise InputError(
                "No token can be drawn: the logits are all -inf, or hold NaN or +inf. "
                "Check logit_bias and logits_processors."
            )
        if self._greedy:
            return best
        scratch = _scratch.for_vocab(len(logits))
        limits = (self._widest_gap, min(self._params.top_k, len(logits)), self._params.top_p)
        return _sampling.draw(logits, scratch, highest, self._temperature, *limits, self._draw)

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
