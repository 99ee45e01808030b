"""Tokens in order of likelihood. Sorting a whole vocabulary takes milliseconds, so nothing does."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from dsv41_stream.common.types import Floats

Ids = NDArray[np.intp]

COLUMN = 16  # tokens of which the highest logit is taken together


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
