"""Prefetching while decoding: each layer starts reading one expert that the next will likely need.

The guess comes from running the next layer's router early. More reads would delay the real
misses, so only a GPU's layer that has none makes a second. csrc/visits.c does the same in C.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from typing import Any

from numpy.typing import NDArray

from .arena import ExpertId
from .cache import EMPTY, FULL_TRUST, ExpertCache

MIN_GUESS_ROWS = 4  # on a CPU, a smaller batch misses too seldom to pay for the second router
TRUST_MEMORY = 64  # guesses, over which the share of right ones is averaged


def rank_guesses(ids: NDArray[Any], weights: NDArray[Any]) -> list[ExpertId]:
    """The experts of these predicted routes, [rows, top_k], by their total weight."""
    totals: dict[ExpertId, float] = {}
    for row_ids, row_weights in zip(ids.tolist(), weights.tolist(), strict=True):
        for expert, weight in zip(row_ids, row_weights, strict=True):
            totals[expert] = totals.get(expert, 0.0) + (weight if weight > 0 else 0.0)
    return sorted(sorted(totals), key=totals.__getitem__, reverse=True)


def make_guess(
    cache: ExpertCache, layer: int, ranked: Sequence[ExpertId], in_use: int, most: int
) -> list[ExpertId]:
    """Start reading the first `most` absent experts of `ranked`. Returns those that it reads.

    While most guesses turn out wrong, they are still judged, but not read.
    """
    absent = list(islice((each for each in ranked if cache.slot_of(layer, each) == EMPTY), most))
    if not absent or cache.capacity(layer) <= 2 * in_use:
        return []
    _, _, trust = cache.guess
    is_read = 2 * trust >= FULL_TRUST and cache.prefetch(layer, absent)
    cache.guess[0] = layer * cache.per_layer + absent[0]
    cache.guess[1] = is_read
    cache.further_guesses = absent[1:]
    return absent if is_read else []


def judge_guess(cache: ExpertCache, layer: int, experts: Sequence[ExpertId]) -> list[ExpertId]:
    """Compare the last guess with a layer's routes. Returns the experts that were rightly read."""
    number, was_read, trust = cache.guess
    cache.guess[0] = EMPTY
    guessed_layer, expert = divmod(number, cache.per_layer)
    if guessed_layer != layer:  # there is none, or its step was given up
        return []
    is_right = expert in experts
    cache.guess[2] += is_right * FULL_TRUST // TRUST_MEMORY - trust // TRUST_MEMORY
    guessed = [ExpertId(expert), *cache.further_guesses]
    return [each for each in guessed if was_read and each in experts]
