"""Eviction policies. Each keeps a history of every expert, resident or not, and names victims."""

from array import array
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from . import _store

Scores = NDArray[np.float64]  # one for each expert


def zeros(count: int) -> tuple["array[float]", Scores]:
    """One buffer as an array, whose items Python sets quickly, and as numpy's view of it."""
    items = array("d", [0.0]) * count
    return items, np.frombuffer(items)


class Policy:
    """Chooses which expert to evict.

    Experts are numbered `base + id`, where `base` is `layer * per_layer`.
    `heat` is above zero for an expert that has been used, and higher for one more worth keeping.
    The cache sets `changed[layer]` when that layer's evictable experts change. `use` and `victim`
    run in csrc/policy.c on the same arrays, so that the decode loop in C can call them too.
    """

    def __init__(self, experts: int, per_layer: int) -> None:
        self._heat, self._heat_array = zeros(experts)
        self._per_layer = per_layer
        self.changed = bytearray([True]) * (experts // per_layer)
        self.in_c = _store.Policy(self._heat, self.changed)

    def use(self, base: int, experts: Sequence[int]) -> None:
        """A decoded token was routed to these experts of one layer."""
        self.in_c.use(base // self._per_layer, array("i", experts))

    def use_in_prompt(
        self, base: int, experts: Sequence[int], counts: Sequence[int], tokens: int
    ) -> None:
        """Of a wave's `tokens`, `counts[i]` were routed to `experts[i]`."""
        self.hint(base, experts, [count / tokens for count in counts])

    def hint(self, base: int, experts: Sequence[int], shares: Sequence[float]) -> None:
        """Weaker evidence, as from an earlier run: the share of tokens that chose each."""

    def victim(self, barred: Scores, class_of_layer: "array[int]", layer: int) -> int:
        """The number of the expert to evict for one of `layer`, from the same size class.

        `barred` is 0 for those that may be evicted, and infinite for the others.
        """
        return self.in_c.victim(barred, class_of_layer, layer)

    def heat(self) -> Scores:
        return self._heat_array


class Lru(Policy):
    """An expert's heat is the time of its last use.

    It ignores prompts, which use nearly every expert and would flush the cache.
    """


class Frequency(Policy):
    """Evicts the expert with the longest expected wait for its next use.

    The chance that a token uses an expert is put at a mix of two moving averages of its uses, one
    over the last few tokens and one over many. Old uses are not decayed at every token. New ones
    count for more instead, and every PERIOD tokens a layer's sums are scaled back.
    """

    RECENT_HALF_LIFE = 2  # in tokens
    LASTING_HALF_LIFE = 256
    RECENT_SHARE = 0.2
    PERIOD = 256

    def __init__(self, experts: int, per_layer: int) -> None:
        super().__init__(experts, per_layer)
        layers = experts // per_layer
        self._lasting = self._heat_array.reshape(layers, per_layer)
        self._age = np.zeros(layers, np.int64)  # tokens since a layer was scaled back

        # By age, and then for the recent and the lasting average.
        half_lives = np.array([self.RECENT_HALF_LIFE, self.LASTING_HALF_LIFE])
        shares = np.array([self.RECENT_SHARE, 1 - self.RECENT_SHARE])
        self._growth = 2 ** (np.arange(self.PERIOD + 1)[:, None] / half_lives)
        self._gains = shares * (1 - 0.5 ** (1 / half_lives)) * self._growth

        recent = np.zeros(experts)
        coldest = np.zeros(layers, np.int64)  # each layer's candidate for eviction
        waits = np.zeros(layers)  # the tokens until that candidate's next use
        self.in_c = _store.Policy(
            self._heat, self.changed, recent, self._age, self._growth, self._gains, coldest, waits
        )

    def use_in_prompt(
        self, base: int, experts: Sequence[int], counts: Sequence[int], tokens: int
    ) -> None:
        """Count a prefill's tokens as decoded ones, but at most one half-life's worth.

        So other conversations' experts keep half of their heat, however long the prompt is.
        """
        layer = base // self._per_layer
        self.changed[layer] = True
        kept = 0.5 ** min(tokens / self.LASTING_HALF_LIFE, 1)
        gain = (1 - kept) * (1 - self.RECENT_SHARE) * self._growth[self._age[layer], 1]
        lasting = self._lasting[layer]
        lasting *= kept
        lasting[lasting < 1e-100] = 0
        lasting[list(experts)] += np.multiply(counts, gain / tokens)

    def hint(self, base: int, experts: Sequence[int], shares: Sequence[float]) -> None:
        """Hints never add up, and count for no more than one token."""
        layer = base // self._per_layer
        self.changed[layer] = True
        lasting = self._heat
        gain = float(self._gains[self._age[layer], 1])
        for expert, share in zip(experts, shares, strict=True):
            lasting[base + expert] = max(lasting[base + expert], share * gain)

    def heat(self) -> Scores:
        heat: Scores = self._lasting / self._growth[self._age, 1:]
        return heat.reshape(-1)


class FirstFrequency(Frequency):
    """`frequency` as it was in recordings of version 1, which replay under it."""

    LASTING_HALF_LIFE = 64
    use_in_prompt = Policy.use_in_prompt


POLICIES: dict[str, type[Policy]] = {"lru": Lru, "frequency": Frequency}
DEFAULT_POLICY = "frequency"
