"""Eviction policies. Each keeps a history of every expert, resident or not, and names victims."""

from array import array
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from . import _store

Scores = NDArray[np.float64]  # one for each expert


def zeros(count: int) -> tuple["array[float]", Scores]:
    """Two faces of one memory: Python sets the items of the first quickly, and numpy scans it."""
    items = array("d", [0.0]) * count
    return items, np.frombuffer(items)


class Policy:
    """Experts are numbered `base + id`, where `base` is `layer * per_layer`.

    `heat` is above zero for an expert that it knows of, and higher for one more worth keeping.
    The caller of `victim` sets `changed[layer]` where a layer's bars differ from its last call's.
    `use` and `victim` run in csrc/policy.c, on these arrays, so that a decode step in C has them.
    """

    def __init__(self, experts: int, per_layer: int) -> None:
        self._heat, self._heats = zeros(experts)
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
        """Who makes room for an expert of `layer`, among those with slots of the same size class.

        `barred` is 0 for those who may be evicted, and infinite for the others.
        """
        return self.in_c.victim(barred, class_of_layer, layer)

    def heat(self) -> Scores:
        return self._heats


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
        self._lasting = self._heats.reshape(layers, per_layer)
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
        """As decoded tokens would count, but a wave for no more than one half-life.

        So other conversations keep half of their claim, however long it is.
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
