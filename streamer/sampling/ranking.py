"""Tokens in order of likelihood. Sorting a whole vocabulary takes milliseconds, so nothing does."""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dsv41_stream.engram.tables import Floats

Ids = NDArray[np.intp]
Sums = NDArray[np.float64]

COLUMN = 16  # tokens of which the highest logit is taken together
_BIN_SHIFT = 15  # leaves a float's exponent, and 8 bits more

_buffers = threading.local()


def buffer(name: str, length: int, dtype: type[np.generic]) -> NDArray[Any]:
    """This thread's, for each token again: fresh pages cost more than the arithmetic on them."""
    if len(getattr(_buffers, name, ())) != length:
        setattr(_buffers, name, np.empty(length, dtype))
    array: NDArray[Any] = getattr(_buffers, name)
    return array


def first_above(sums: Sums, target: float) -> int:
    """Never an entry that adds nothing, even if rounding has put `target` past the end."""
    last = sums.searchsorted(sums[-1])
    return int(min(sums.searchsorted(target, side="right"), last))


def likeliest_first(ids: Ids, gaps: Floats) -> Ids:
    """`gaps` is how far each one's logit is below the highest. Ties go to the lower id."""
    keys = gaps.view(np.int32).astype(np.int64) << 32 | ids  # positive floats sort as their bits do
    keys.sort()
    return keys & 0xFFFFFFFF


def top_tokens(logits: Floats, count: int) -> Ids:
    """The likeliest first."""
    if count == 0:
        return np.zeros(0, np.intp)
    columns = len(logits) // COLUMN
    bound = np.finfo(np.float32).min
    if count < columns:
        # `count` columns each hold a logit of `bound` or more, so no lower one is needed.
        maxima = logits[: columns * COLUMN].reshape(COLUMN, columns).max(axis=0)
        bound = max(bound, np.partition(maxima, -count)[-count])
    ids = np.flatnonzero(logits >= bound)
    values = logits[ids]
    return likeliest_first(ids, values.max() - values)[:count]


class Band(NamedTuple):
    """Tokens that are next to each other in rank."""

    ids: Ids
    sums: Sums  # each one's weight, with those of all likelier tokens

    @classmethod
    def of(cls, ids: Ids, weights: Floats, before: float = 0) -> Band:
        """`weights` is [ids]."""
        return cls(ids, before + weights.astype(np.float64).cumsum())

    def token_at(self, target: float) -> int:
        return int(self.ids[first_above(self.sums, target)])

    def round_up(self, target: float) -> float:
        """The first of the sums that reaches `target`."""
        return float(self.sums[min(int(self.sums.searchsorted(target)), len(self.sums) - 1)])


class Histogram:
    """All tokens, in bins of nearly equal logits. Only a bin that is asked for gets sorted."""

    def __init__(self, gaps: Floats, weights: Floats) -> None:
        """Both are [vocab]."""
        self._gaps = gaps
        self._weights = weights
        self._bin_of = buffer("bin_of", len(gaps), np.uint16)
        np.right_shift(gaps.view(np.uint32), _BIN_SHIFT, out=self._bin_of)
        # The two in the types that bincount would otherwise convert them to.
        self._wide_bin_of = buffer("wide_bin_of", len(gaps), np.intp)
        self._wide_bin_of[:] = self._bin_of
        wide_weights = buffer("wide_weights", len(gaps), np.float64)
        wide_weights[:] = weights
        bin_weights = np.bincount(self._wide_bin_of, wide_weights)
        self._bins = np.flatnonzero(bin_weights > 0)
        self._sums = bin_weights[self._bins].cumsum()

    @property
    def total(self) -> float:
        return float(self._sums[-1])

    def band_at(self, target: float) -> Band:
        """The bin in which the weights, likeliest first, add up to `target`."""
        return self._band(first_above(self._sums, target))

    def least_gap_at(self, target: float) -> Floats:
        """Of any token in that bin, as [1]."""
        first_bits = self._bins[first_above(self._sums, target)] << _BIN_SHIFT
        return np.array([first_bits], np.uint32).view(np.float32)

    def weight_of_top(self, count: int) -> float:
        counts = np.bincount(self._wide_bin_of)[self._bins].cumsum()
        place = int(counts.searchsorted(count))
        if place == len(counts):
            return self.total
        return float(self._band(place).sums[count - counts[place] - 1])  # counted from its end

    def _band(self, place: int) -> Band:
        ids = np.flatnonzero(self._bin_of == int(self._bins[place]))
        ids = likeliest_first(ids, self._gaps[ids])
        return Band.of(ids, self._weights[ids], self._sums[place - 1] if place else 0)
