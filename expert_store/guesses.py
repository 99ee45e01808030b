"""Prefetching while decoding: each layer starts reading one expert that the next will likely need.

The guess comes from running the next layer's router early. More than one read would only delay
the real misses. csrc/visits.c does the same for the decode loop in C.
"""

from __future__ import annotations

from collections.abc import Sequence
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
    cache: ExpertCache, layer: int, ranked: Sequence[ExpertId], in_use: int
) -> list[ExpertId]:
    """Start reading the first absent expert of `ranked`. Returns those read: one or none.

    While most guesses turn out wrong, they are still judged, but not read.
    """
    expert = next((each for each in ranked if cache.slot_of(layer, each) == EMPTY), None)
    if expert is None or cache.capacity(layer) <= 2 * in_use:
        return []
    _, _, trust = cache.guess
    is_read = 2 * trust >= FULL_TRUST and cache.prefetch(layer, expert)
    cache.guess[0] = layer * cache.per_layer + expert
    cache.guess[1] = is_read
    return [expert] if is_read else []


def judge_guess(cache: ExpertCache, layer: int, experts: Sequence[ExpertId]) -> list[ExpertId]:
    """Compare the last guess with a layer's routes. Returns it if it was right and was read."""
    number, was_read, trust = cache.guess
    cache.guess[0] = EMPTY
    guessed_layer, expert = divmod(number, cache.per_layer)
    if guessed_layer != layer:  # there is none, or its step was given up
        return []
    is_right = expert in experts
    cache.guess[2] += is_right * FULL_TRUST // TRUST_MEMORY - trust // TRUST_MEMORY
    return [ExpertId(expert)] if is_right and was_read else []
