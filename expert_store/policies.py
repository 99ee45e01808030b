"""Eviction policies. Each ranks every expert, resident or not; the lowest rank is evicted first."""

from collections.abc import Sequence
from math import exp2, log2

NEVER_USED = -1024.0  # finite: the cache marks free and pinned slots with the infinities


class Policy:
    """Experts are numbered `base + id`, where `base` is `layer * experts per layer`."""

    def __init__(self, experts: int, uses_per_token: int) -> None:
        self.rank = [NEVER_USED] * experts
        self.uses_per_token = uses_per_token
        self.clock = 0

    def use(self, base: int, experts: Sequence[int]) -> None:
        """A decoded token was routed to these experts of one layer."""
        raise NotImplementedError

    def hint(self, base: int, experts: Sequence[int], shares: Sequence[float]) -> None:
        """Weaker evidence, from a prompt or an earlier run: the share of tokens that chose each."""


class Lru(Policy):
    """Ignores hints, so that a prompt cannot flush the cache."""

    def use(self, base: int, experts: Sequence[int]) -> None:
        for now, expert in enumerate(experts, self.clock):
            self.rank[base + expert] = now
        self.clock += len(experts)


class Frequency(Policy):
    """A use count that decays, kept as its logarithm plus the time so that no rank needs ageing."""

    HALF_LIFE_TOKENS = 32
    HINT_TOKENS = 1

    def use(self, base: int, experts: Sequence[int]) -> None:
        self.clock += len(experts)
        rank, now = self.rank, self.clock / (self.HALF_LIFE_TOKENS * self.uses_per_token)
        for expert in experts:
            rank[base + expert] = now + log2(1 + exp2(rank[base + expert] - now))

    def hint(self, base: int, experts: Sequence[int], shares: Sequence[float]) -> None:
        """Hints never add up, so a prompt of any length counts as HINT_TOKENS tokens at most."""
        rank, now = self.rank, self.clock / (self.HALF_LIFE_TOKENS * self.uses_per_token)
        for expert, share in zip(experts, shares, strict=True):
            rank[base + expert] = max(rank[base + expert], now + log2(share * self.HINT_TOKENS))


POLICIES: dict[str, type[Policy]] = {"lru": Lru, "frequency": Frequency}
DEFAULT_POLICY = "frequency"
