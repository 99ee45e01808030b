"""Choosing a token from logits."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np

from dsv41_stream.engram.tables import Floats
from dsv41_stream.expert_store.errors import InputError

from .options import whole_number

NUCLEUS_GUESS = 256  # most nuclei lie within this many tokens, which spares sorting the rest


def _real(name: str, value: Any, high: float) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= high or value == math.inf:
        limits = "of 0 or more" if high == math.inf else f"from 0 to {high:g}"
        raise InputError(f"{name} is {str(value)[:40]}. Give a number {limits}.")
    return float(value)


class Sampler:
    """Takes one random number for each token, so a seed gives the same text with any draft."""

    def __init__(
        self,
        temperature: float | None = 1.0,
        top_p: float | None = 1.0,
        top_k: int | None = 0,
        min_p: float | None = 0.0,
        seed: int | None = None,
    ) -> None:
        self.temperature = (
            1.0 if temperature is None else _real("temperature", temperature, math.inf)
        )
        self.top_p = 1.0 if top_p is None else _real("top_p", top_p, 1)
        self.top_k = 0 if top_k is None else whole_number("top_k", top_k, 0)
        self.min_p = 0.0 if min_p is None else _real("min_p", min_p, 1)
        if seed is not None:
            seed = whole_number("seed", seed, 0, 1 << 64)
        self._random = np.random.default_rng(seed)

    def __call__(self, logits: Floats) -> int:
        if not self.temperature:
            return int(logits.argmax())
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((logits - logits.max()).astype(np.float64) / self.temperature)
        ids = np.flatnonzero(weights >= max(self.min_p, np.finfo(np.float64).tiny))
        if 0 < self.top_k < len(ids):
            ids = _heaviest(ids, weights, self.top_k)
        if self.top_p < 1:
            needed = self.top_p * weights[ids].sum()
            likely = _heaviest(ids, weights, NUCLEUS_GUESS)
            ids = likely if weights[likely].sum() > needed else _heaviest(ids, weights, len(ids))
            ids = ids[: np.searchsorted(weights[ids].cumsum(), needed) + 1]
        sums = weights[ids].cumsum()
        return int(ids[np.searchsorted(sums[:-1], self._random.random() * sums[-1], side="right")])


def _heaviest(ids: Any, weights: Any, count: int) -> Any:
    """Heaviest first, ties to the lower id."""
    if count < len(ids):
        ids = ids[weights[ids] >= np.partition(weights[ids], -count)[-count]]
    return ids[np.lexsort((ids, -weights[ids]))[:count]]
