"""Eviction policies. Each keeps a history of every expert, resident or not, and names victims."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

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


class Average(NamedTuple):
    """A moving average of each expert's uses."""

    half_life: float  # in tokens
    share: float  # in the mix
    prompt_weight: float  # of a prompt's token, against a decoded one


class Frequency(Policy):
    """Evicts the expert with the longest expected wait for its next use.

    The chance that a token uses an expert is put at a mix of moving averages of its uses, over
    spans from a few tokens to thousands. Their square roots are mixed, so steady use over all
    spans counts for more than one burst. A prompt says less about the answer than the answer does.

    Old uses are not decayed at every token. New ones count for more instead, and every PERIOD
    tokens a layer's sums are scaled back.
    """

    AVERAGES: Sequence[Average] = (
        Average(half_life=1.6, share=0.13, prompt_weight=0),
        Average(half_life=18, share=0.27, prompt_weight=0.25),
        Average(half_life=150, share=0.38, prompt_weight=0.5),
        Average(half_life=1700, share=0.22, prompt_weight=0.25),
    )
    MIXES_ROOTS = True
    PERIOD = 256

    def __init__(self, experts: int, per_layer: int) -> None:
        super().__init__(experts, per_layer)
        layers = experts // per_layer
        self._sums = np.zeros((layers, len(self.AVERAGES), per_layer))
        self._age = np.zeros(layers, np.int64)  # tokens since a layer was scaled back

        half_lives, shares, prompt_weights = np.array(self.AVERAGES).T
        self._shares = shares**2 if self.MIXES_ROOTS else shares  # the sums include them
        self._half_lives = half_lives
        self._prompt_weights = prompt_weights
        self._growth = 2 ** (np.arange(self.PERIOD + 1)[:, None] / half_lives)  # [age, averages]
        self._gains = self._shares * (1 - 0.5 ** (1 / half_lives)) * self._growth

        coldest = np.zeros(layers, np.int64)  # each layer's candidate for eviction
        waits = np.zeros(layers)  # the tokens until that candidate's next use
        arrays = (self._sums, self._age, self._growth, self._gains, coldest, waits)
        self.in_c = _store.Policy(self._heat, self.changed, *arrays, self.MIXES_ROOTS)

    def use_in_prompt(
        self, base: int, experts: Sequence[int], counts: Sequence[int], tokens: int
    ) -> None:
        """Count a prefill's tokens, but at most one half-life's worth.

        So other conversations' experts keep half of their heat, however long the prompt is.
        """
        layer = base // self._per_layer
        self.changed[layer] = True
        kept = 0.5 ** np.minimum(tokens * self._prompt_weights / self._half_lives, 1)
        gains = (1 - kept) * self._shares * self._growth[self._age[layer]]
        sums = self._sums[layer]  # [averages, experts]
        sums *= kept[:, None]
        sums[sums < 1e-100] = 0
        sums[:, list(experts)] += np.outer(gains / tokens, counts)

    def hint(self, base: int, experts: Sequence[int], shares: Sequence[float]) -> None:
        """Hints never add up, and count for no more than one token of the longest average."""
        layer = base // self._per_layer
        self.changed[layer] = True
        lasting = self._sums[layer, -1]
        hinted = np.multiply(shares, self._gains[self._age[layer], -1])
        np.maximum.at(lasting, np.array(experts, np.intp), hinted)

    def heat(self) -> Scores:
        """By the two longest averages."""
        heat: Scores = (self._sums[:, -2:] / self._growth[self._age, -2:, None]).sum(1)
        return heat.reshape(-1)


class SecondFrequency(Frequency):
    """`frequency` as it was in recordings of version 2, which replay under it."""

    AVERAGES: Sequence[Average] = (Average(2, 0.2, 0), Average(256, 0.8, 1))
    MIXES_ROOTS = False


class FirstFrequency(SecondFrequency):
    """Likewise for version 1."""

    AVERAGES = (Average(2, 0.2, 0), Average(64, 0.8, 0))
    use_in_prompt = Policy.use_in_prompt


POLICIES: dict[str, type[Policy]] = {"lru": Lru, "frequency": Frequency}
DEFAULT_POLICY = "frequency"
