"""Decides how many draft tokens are worth verifying, from measured costs and acceptance rates."""

from __future__ import annotations

import itertools
import operator
from collections import Counter, deque
from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

LEARNING_RATE = 0.1  # of the running averages of time
PRIOR_WEIGHT = 4  # a source's own estimate of a chance counts as this many outcomes
REMEMBERED_OUTCOMES = 48  # for each chance
FIRST_ROW_COST = 0.4  # a further row's compute as a share of the first's, until it is measured
STEPS_PER_MEASUREMENT = 8  # times the measurements so far: how long until a row is timed again
PROBING_SHARE = 0.005  # of decoding time, for a draft model that has not been paying


class DraftToken(NamedTuple):
    token: int
    # The probability that it is accepted if those before it are. A source uses a few distinct
    # values, and `Acceptance` learns the true rate of each.
    chance: float


class Acceptance:
    """Learns how often draft tokens are right."""

    def __init__(self) -> None:
        self._rates: dict[float, float] = {}  # by the chance that their source gave
        self._outcomes: Counter[float] = Counter()

    def chances(self, draft: Sequence[DraftToken]) -> list[float]:
        """The probability that each token is accepted, together with all those before it."""
        right = (self._rates.get(guess.chance, guess.chance) for guess in draft)
        return list(itertools.accumulate(right, operator.mul))

    def judge(self, draft: Sequence[DraftToken], sampled: Sequence[int]) -> None:
        """Learn from a step's tokens. It also checks one unverified draft token, for free."""
        for (guess, chance), token in zip(draft, sampled, strict=False):
            self._outcomes[chance] += 1
            weight = min(PRIOR_WEIGHT + self._outcomes[chance], REMEMBERED_OUTCOMES)
            before = self._rates.get(chance, chance)
            self._rates[chance] = before + ((guess == token) - before) / weight


class StepCost:
    """What a step of `batch_size` requests takes, and what each further row adds to it.

    A row adds compute, and as many cache misses as any other row causes. Compute is learnt from
    medians of the change between two steps, since its level drifts and single steps may stall.
    """

    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size
        share = FIRST_ROW_COST / (1 + FIRST_ROW_COST * (batch_size - 1))
        self._row_shares = deque([share] * 3, maxlen=15)  # of a plain step's compute
        self._plain_computes: deque[float] = deque(maxlen=5)
        self._wait_per_row = 0.0
        self._previous: tuple[int, float] | None = None  # a step's further rows, and its compute
        self._compiled: set[int] = set()
        self._steps_unmeasured = 0
        self.plain_seconds = 0.0  # of a step with no further rows
        self.row_seconds = 0.0

    @property
    def is_stale(self) -> bool:
        """Whether steps have long had the same size, which shows nothing of a row's cost."""
        return self._steps_unmeasured > STEPS_PER_MEASUREMENT * len(self._row_shares)

    def learn(self, rows: int, seconds: float, waited: float) -> None:
        """A step of `rows` took `seconds`, of which it `waited` for missed experts."""
        further = rows - self._batch_size
        if further not in self._compiled:  # which that step's time includes
            self._compiled.add(further)
            return
        compute = max(seconds - waited, 1e-9)
        self._steps_unmeasured += 1
        if self._previous and self._previous[0] != further:
            added = (compute - self._previous[1]) / (further - self._previous[0])
            self._row_shares.append(min(max(added / median_low(self._plain_computes), 0), 1))
            self._steps_unmeasured = 0
        rate = LEARNING_RATE if self._previous else 1
        self._wait_per_row += rate * (waited / rows - self._wait_per_row)
        self._previous = (further, compute)

        row_share = median_low(self._row_shares)
        self._plain_computes.append(compute / (1 + row_share * further))
        plain_compute = median_low(self._plain_computes)
        self.plain_seconds = plain_compute + self._wait_per_row * self._batch_size
        self.row_seconds = plain_compute * row_share + self._wait_per_row


class DraftController:
    """For steps of `batch_size` requests: whether to run the draft model, and what to verify."""

    def __init__(self, batch_size: int = 1) -> None:
        self._batch_size = batch_size
        self._cost = StepCost(batch_size)
        self._step_seconds = 0.0  # a running average, with the draft model's passes
        self._step_tokens = 0.0  # the same
        self._pass_seconds = deque([0.0, 0.0], maxlen=7)  # the first passes compile
        self._saving = 0.0  # the seconds that a pass is expected to save, less its own
        self._pass_share = 0.0  # of the step that is under way
        self._seconds_since_pass = 0.0

    def should_draft(self) -> bool:
        """Whether to run the draft model. One that has not been paying is tried now and then."""
        may_probe = self._seconds_since_pass * PROBING_SHARE > median_low(self._pass_seconds)
        return self._cost.plain_seconds > 0 and (self._saving >= 0 or may_probe)

    def choose(self, chances: Sequence[float]) -> int:
        """How many tokens to verify. Each must be expected to save more time than its row costs."""
        cost = self._cost
        if not cost.plain_seconds:
            return 0
        token_seconds = cost.plain_seconds / self._batch_size
        token_seconds = min(token_seconds, self._step_seconds / self._step_tokens)
        count = sum(chance * token_seconds > cost.row_seconds for chance in chances)
        if cost.is_stale and not count:  # or a cost that is too high would never be corrected
            return sum(chance > 0.5 for chance in chances[:1])
        return count

    def account_pass(self, seconds: float, chances: Sequence[float]) -> None:
        """The draft model took `seconds`, and tokens with these chances will be verified."""
        self._pass_seconds.append(seconds)
        self._pass_share = median_low(self._pass_seconds)
        self._seconds_since_pass = 0.0
        saved = sum(chances) * self._cost.plain_seconds / self._batch_size
        spent = len(chances) * self._cost.row_seconds + self._pass_share
        self._saving += LEARNING_RATE * (saved - spent - self._saving)

    def account_step(self, rows: int, tokens: int, seconds: float, waited: float) -> None:
        """A step of `rows` gave `tokens`. Of its `seconds`, it `waited` for missed experts."""
        cost = self._cost
        cost.learn(rows, seconds, waited)
        self._seconds_since_pass += seconds
        if cost.plain_seconds:
            usual = cost.plain_seconds + (rows - self._batch_size) * cost.row_seconds
            self._step_seconds += LEARNING_RATE * (usual + self._pass_share - self._step_seconds)
            self._step_tokens += LEARNING_RATE * (max(tokens, 1) - self._step_tokens)
        self._pass_share = 0.0
