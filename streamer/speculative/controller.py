"""Decides how many draft tokens are worth verifying, from measured costs and acceptance rates."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

LEARNING_RATE = 0.1  # of each running average
PROBING_SHARE = 0.02  # of decoding time, that may go to drafts which have not been paying


class DraftToken(NamedTuple):
    token: int
    # The probability that it is accepted if those before it are. A source uses a few distinct
    # values, and the controller learns the true acceptance rate of each.
    chance: float


class DraftController:
    """Learns what steps of `batch_size` requests cost, and how often drafts are accepted.

    An accepted token saves one request a step. Its extra row slows every request of the batch.
    """

    def __init__(self, batch_size: int = 1) -> None:
        self._batch_size = batch_size
        self._acceptance: dict[float, float] = {}
        self._plain_seconds = 0.0
        self._row_cost = 0.4  # an extra row's time, as the tokens that plain steps make in it
        self._credit = 0.0

    def should_draft(self) -> bool:
        return self._plain_seconds > 0 and self._credit >= 0

    def chances(self, draft: Sequence[DraftToken]) -> list[float]:
        """The probability that each token is accepted, together with all those before it."""
        right = (self._acceptance.get(guess.chance, guess.chance) for guess in draft)
        return list(itertools.accumulate(right, operator.mul))

    def choose(self, draft: Sequence[DraftToken]) -> int:
        """How many tokens to verify: each must be expected to save more time than it costs."""
        return sum(chance > self._row_cost for chance in self.chances(draft))

    def judge(self, draft: Sequence[DraftToken], sampled: Sequence[int]) -> None:
        """Update the acceptance rates. A step also checks one unverified token for free."""
        for guess, token in zip(draft, sampled, strict=False):
            before = self._acceptance.get(guess.chance, guess.chance)
            self._acceptance[guess.chance] = before + LEARNING_RATE * (
                (guess.token == token) - before
            )

    def account(
        self, draft_seconds: float, step_seconds: float, verified: int, accepted: int
    ) -> None:
        """Update the costs after a step.

        Drafting goes on while its credit, the time that it has saved, is not negative. The credit
        also grows slowly without it, so that drafts are tried again.
        """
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
