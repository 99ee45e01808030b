"""Eviction policies. Each ranks every expert, resident or not; the lowest rank is evicted first."""

import math


class Policy:
    """Experts are numbered `layer * experts per layer + id`."""

    def __init__(self, experts: int, uses_per_token: int) -> None:
        self.rank = [0.0] * experts
        self.uses_per_token = uses_per_token
        self.clock = 0

    def use(self, expert: int) -> None:
        """A decoded token was routed to `expert`."""
        raise NotImplementedError

    def sweep(self, expert: int, share: float) -> None:
        """This share of a wave's tokens was. Ignoring it keeps a prompt from flushing the cache."""


class Lru(Policy):
    def use(self, expert: int) -> None:
        self.clock += 1
        self.rank[expert] = self.clock


class Frequency(Policy):
    """A use count that decays, kept as its logarithm plus the time so that no rank needs ageing."""

    HALF_LIFE_TOKENS = 32

    def use(self, expert: int) -> None:
        self.clock += 1
        now = self.clock / (self.HALF_LIFE_TOKENS * self.uses_per_token)
        before = self.rank[expert]
        self.rank[expert] = now + math.log2(1 + 2 ** (before - now)) if before else now


POLICIES: dict[str, type[Policy]] = {"lru": Lru, "frequency": Frequency}
DEFAULT_POLICY = "frequency"
