"""How many draft tokens are worth verifying."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

LEARNING_RATE = 0.1  # of each running average
PROBING_SHARE = 0.02  # of decoding time, that may go to drafts which have not been paying


class DraftToken(NamedTuple):
    token: int
    # That it is right if those before it are. One of a few values, each corrected by use.
    chance: float


class DraftController:
    """Learns what steps of `batch_size` requests cost, and how often draft tokens are right.

    A right token saves one request a step, and its row slows all of them.
    """

    def __init__(self, batch_size: int = 1) -> None:
        self._batch_size = batch_size
        self._right: dict[float, float] = {}
        self._plain_seconds = 0.0
        self._row_cost = 0.4  # of a further row, in tokens that a plain step gives in that time
        self._credit = 0.0

    def should_draft(self) -> bool:
        return self._plain_seconds > 0 and self._credit >= 0

    def chances(self, draft: Sequence[DraftToken]) -> list[float]:
        """That each token is kept, which takes all those before it. They never rise."""
        right = (self._right.get(guess.chance, guess.chance) for guess in draft)
        return list(itertools.accumulate(right, operator.mul))

    def choose(self, draft: Sequence[DraftToken]) -> int:
        """How many to verify: each must save more time than it adds, its misses included."""
        return sum(chance > self._row_cost for chance in self.chances(draft))

    def judge(self, draft: Sequence[DraftToken], sampled: Sequence[int]) -> None:
        """A step always judges one token more than it verified, at no cost."""
        for guess, token in zip(draft, sampled, strict=False):
            before = self._right.get(guess.chance, guess.chance)
            self._right[guess.chance] = before + LEARNING_RATE * ((guess.token == token) - before)

    def account(
        self, draft_seconds: float, step_seconds: float, verified: int, accepted: int
    ) -> None:
        """Drafting runs on credit, which grows with the time it saves and slowly without."""
        plain = self._plain_seconds or step_seconds
        saved = -draft_seconds
        if verified:
            cost = (step_seconds / plain - 1) * self._batch_size / verified
            self._row_cost += LEARNING_RATE * (min(max(cost, 0), 1) - self._row_cost)
            saved += plain * (1 + accepted / self._batch_size) - step_seconds
        else:
            # A first step may compile or find the cache cold: believe faster ones at once.
            average = plain + LEARNING_RATE * (step_seconds - plain)
            self._plain_seconds = min(average, 2 * step_seconds)
            self._row_cost *= 0.995  # or one bad measurement would never be corrected
        self._credit = min(self._credit + saved + PROBING_SHARE * plain, 4 * plain)
