"""Decides how many draft tokens are worth verifying, from measured costs and acceptance rates."""

from __future__ import annotations

import itertools
import operator
from collections import Counter, deque
from collections.abc import Sequence
from statistics import median, median_low
from typing import NamedTuple

LEARNING_RATE = 0.1  # of the running averages of time
PRIOR_WEIGHT = 4  # a source's own estimate of a chance counts as this many outcomes
REMEMBERED_OUTCOMES = 64  # for each chance
FIRST_ROW_COST = 0.4  # a further row's compute as a share of the first's, until it is measured
LONGEST_UNMEASURED = 100  # steps of one size, after which a row is timed again
TRIAL_PASSES = 20  # of the draft model: they compile, load its experts and show how good it is
PROBING_SHARE = 0.005  # of decoding time, for a draft model that has not been paying
CLEAR_GAIN = 0.3  # of a plain step. If a pass saves less, plain steps are timed too
PASSES_PER_PLAIN_STEP = 8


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
        self._row_shares = deque([share] * 2, maxlen=15)  # of a plain step's compute
        self._row_share = share  # their median
        self._plain_computes: deque[float] = deque(maxlen=5)
        self._wait_per_row = 0.0
        self._previous: tuple[int, float] | None = None  # a step's further rows, and its compute
        self._compiled: set[int] = set()
        self._steps_unmeasured = 0

    @property
    def is_known(self) -> bool:
        return self._previous is not None

    def seconds(self) -> tuple[float, float]:
        """Of a step with no further rows, and of each further row."""
        compute = median_low(self._plain_computes or [0.0])
        wait = self._wait_per_row
        return compute + wait * self._batch_size, compute * self._row_share + wait

    @property
    def wants_another_size(self) -> bool:
        """Steps of one size show nothing of a row's cost. After many, every other should differ."""
        measurements = len(self._row_shares) - 2
        is_stale = self._steps_unmeasured > min(measurements**2, LONGEST_UNMEASURED)
        return is_stale and self._steps_unmeasured % 2 == 1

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
            plain = compute - added * further
            self._row_shares.append(max(added, 0) / max(plain, added))
            self._row_share = median_low(self._row_shares)
            self._steps_unmeasured = 0
        rate = LEARNING_RATE if self._previous else 1
        self._wait_per_row += rate * (waited / rows - self._wait_per_row)
        self._previous = (further, compute)
        self._plain_computes.append(compute / (1 + self._row_share * further))


class Outcomes:
    """The time that a token really took, in recent steps with the draft model and without it.

    It checks `StepCost`, which is too hopeful on a GPU. There a plain step's misses hide behind
    other work, and those of further rows do not.
    """

    def __init__(self) -> None:
        self.plain: deque[float] = deque(maxlen=3)
        self.drafted: deque[float] = deque(maxlen=7)

    @property
    def drafting_loses(self) -> bool:
        return bool(self.plain and self.drafted) and median(self.drafted) > median(self.plain)


class DraftController:
    """For steps of `batch_size` requests: whether to run the draft model, and what to verify."""

    def __init__(self, batch_size: int = 1) -> None:
        self._batch_size = batch_size
        self._cost = StepCost(batch_size)
        # Running averages over steps, which give the present time for each token.
        self._usual_rows = 0.0  # beyond one for each request
        self._usual_tokens = float(batch_size)
        self._usual_pass_seconds = 0.0
        self._pass_seconds = deque([0.0], maxlen=7)
        self._num_passes = 0
        self._saving = 0.0  # the seconds that a pass's tokens are expected to save
        self._seconds_until_probe = 0.0
        self._outcomes = Outcomes()
        self._passes_in_a_row = 0
        self._expected_tokens = 0.0  # of the coming step, if the draft model has run for it

    def should_draft(self) -> bool:
        """Whether to run the draft model. One that has not been paying is tried now and then."""
        if not self._cost.is_known:
            return False
        gain = self._saving - median_low(self._pass_seconds)
        if self._num_passes >= TRIAL_PASSES and (gain < 0 or self._outcomes.drafting_loses):
            return self._seconds_until_probe <= 0
        plain, _ = self._cost.seconds()
        return gain > CLEAR_GAIN * plain or self._passes_in_a_row < PASSES_PER_PLAIN_STEP

    def choose(self, chances: Sequence[float]) -> int:
        """How many tokens to verify. Each must be expected to save more time than its row costs."""
        if not self._cost.is_known:
            return 0
        plain, row = self._cost.seconds()
        usual = plain + self._usual_rows * row + self._usual_pass_seconds
        token_seconds = min(plain / self._batch_size, usual / self._usual_tokens)
        count = sum(chance * token_seconds > row for chance in chances)
        if self._cost.wants_another_size:
            return count - 1 if count else sum(chance > FIRST_ROW_COST for chance in chances[:1])
        return count

    def account_pass(self, seconds: float, chances: Sequence[float], waited: float = 0) -> None:
        """The draft model took `seconds`, and tokens with these chances will be verified.

        What it `waited` for its experts only delays the next probe. A draft that has been idle
        has given up its slots, and misses little once it is used again.
        """
        self._num_passes += 1
        self._expected_tokens = self._batch_size + sum(chances)
        self._seconds_until_probe = seconds / PROBING_SHARE
        self._pass_seconds.append(seconds - waited)
        seconds = median_low(self._pass_seconds) if self._num_passes > TRIAL_PASSES else 0.0
        self._usual_pass_seconds += LEARNING_RATE * seconds  # every step decays it
        plain, row = self._cost.seconds()
        saved = sum(chance * plain / self._batch_size - row for chance in chances)
        self._saving += max(LEARNING_RATE, 1 / self._num_passes) * (saved - self._saving)

    def account_step(self, rows: int, tokens: int, seconds: float, waited: float) -> None:
        """A step of `rows` gave `tokens`. Of its `seconds`, it `waited` for missed experts."""
        self._cost.learn(rows, seconds, waited)
        if self._expected_tokens:
            with_pass = seconds + self._pass_seconds[-1]
            self._outcomes.drafted.append(with_pass / self._expected_tokens)
        elif rows == self._batch_size:
            self._outcomes.plain.append(seconds / rows)
        self._passes_in_a_row = self._passes_in_a_row + 1 if self._expected_tokens else 0
        self._expected_tokens = 0.0
        self._seconds_until_probe -= seconds
        self._usual_rows += LEARNING_RATE * (rows - self._batch_size - self._usual_rows)
        self._usual_tokens += LEARNING_RATE * (max(tokens, 1) - self._usual_tokens)
        self._usual_pass_seconds *= 1 - LEARNING_RATE
