"""Which table rows a token needs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
NO_ROW = -1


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
        """`[end - start, primes.size]` row ids for those positions of `tokens`.

        A negative id is an image position. It gets NO_ROW, and no n-gram reaches across it.
        """
        reach = len(self.multipliers) - 1
        count = end - start
        known = np.asarray(tokens[max(start - reach, 0) : end], np.int64)
        padded = np.concatenate([np.full(count + reach - len(known), -1), known])
        back = np.arange(count)[:, None] + np.arange(reach, -1, -1)
        ngrams = padded[back]  # [count, reach + 1], newest first
        is_cut = np.logical_or.accumulate(ngrams < 0, axis=1)
        mapped = np.where(is_cut, self.pad_id, self.token_map[np.maximum(ngrams, 0)])
        hashes = np.bitwise_xor.accumulate(mapped * self.multipliers, axis=1)[:, 1:]
        flat = self.primes.reshape(-1)
        rows: Ints = (hashes[:, :, None] % self.primes).reshape(count, -1) + (flat.cumsum() - flat)
        rows[is_cut[:, 0]] = NO_ROW
        return rows
