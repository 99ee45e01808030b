"""Finds the top tokens for `logprobs` without sorting the whole vocabulary, which is slow."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from dsv41_stream.common.types import Floats

Ids = NDArray[np.intp]

COLUMN = 16  # logits in each of the groups whose maxima give a lower bound


def likeliest_first(ids: Ids, gaps: Floats) -> Ids:
    """Sort `ids` by `gaps`, each logit's distance below the highest. Ties go to the lower id."""
    keys = gaps.view(np.int32).astype(np.int64) << 32 | ids  # positive floats sort as their bits do
    keys.sort()
    return keys & 0xFFFFFFFF


def top_tokens(logits: Floats, count: int) -> Ids:
    """The ids of the `count` highest logits, highest first. `logits` is [vocab]."""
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
