"""Which table rows a token needs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class NgramHash:
    """One table's hash: `primes` is [orders, heads], for the n-gram orders 2, 3, ..."""

    token_map: Ints
    pad_id: int
    multipliers: Ints
    primes: Ints

    @property
    def table_rows(self) -> int:
        return int(self.primes.sum())

    def rows(self, tokens: Sequence[int], start: int, end: int) -> Ints:
        """`[end - start, primes.size]` row ids for those positions of `tokens`."""
        reach, count = len(self.multipliers) - 1, end - start
        known = self.token_map[tokens[max(start - reach, 0) : end]]
        mapped = np.concatenate([np.full(count + reach - len(known), self.pad_id), known])
        back = np.arange(count)[:, None] + np.arange(reach, -1, -1)
        hashes = np.bitwise_xor.accumulate(mapped[back] * self.multipliers, axis=1)[:, 1:]
        flat = self.primes.reshape(-1)
        rows: Ints = (hashes[:, :, None] % self.primes).reshape(count, -1) + (flat.cumsum() - flat)
        return rows
