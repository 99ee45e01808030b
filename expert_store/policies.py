"""Eviction policies. Each keeps a history of every expert, resident or not, and names victims."""

from array import array
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Scores = NDArray[np.float64]  # one for each expert


def zeros(count: int) -> tuple["array[float]", Scores]:
    """Two faces of one memory: Python sets the items of the first quickly, and numpy scans it."""
    items = array("d", [0.0]) * count
    return items, np.frombuffer(items)


class Policy:
    """Experts are numbered `base + id`, where `base` is `layer * per_layer`.

    `heat` is above zero for an expert that it knows of, and higher for one more worth keeping.
    The caller of `victim` adds to `changed` each layer whose bars differ from its last call's.
    """

    def __init__(self, experts: int, per_layer: int) -> None:
        self._heat, self._heats = zeros(experts)
        self._per_layer = per_layer
        self._clock = 0
        self.changed = set(range(experts // per_layer))

    def use(self, base: int, experts: Sequence[int]) -> None:
        """A decoded token was routed to these experts of one layer."""
        raise NotImplementedError

    def use_in_prompt(
        self, base: int, experts: Sequence[int], counts: Sequence[int], tokens: int
    ) -> None:
        """Of a wave's `tokens`, `counts[i]` were routed to `experts[i]`."""
        self.hint(base, experts, [count / tokens for count in counts])

    def hint(self, base: int, experts: Sequence[int], shares: Sequence[float]) -> None:
        """Weaker evidence, as from an earlier run: the share of tokens that chose each."""

    def victim(self, barred: Scores, layer: int) -> int:
        """Who makes room for an expert of `layer`. `barred` is 0 for those who may, or infinite."""
        return int((self._heats + barred).argmin())

    def heat(self) -> Scores:
        return self._heats


class Lru(Policy):
    """Ignores prompts, which use nearly every expert and would flush the cache."""

    def use(self, base: int, experts: Sequence[int]) -> None:
        for now, expert in enumerate(experts, self._clock + 1):
            self._heat[base + expert] = now
        self._clock += len(experts)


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
        self._recent, recent = zeros(experts)
        self._recents = recent.reshape(layers, per_layer)
        self._lasting = self._heats.reshape(layers, per_layer)
        self._age = [0] * layers  # tokens since a layer was scaled back

        # By age, and then for the recent and the lasting average.
        half_lives = np.array([self.RECENT_HALF_LIFE, self.LASTING_HALF_LIFE])
        shares = np.array([self.RECENT_SHARE, 1 - self.RECENT_SHARE])
        self._growth = 2 ** (np.arange(self.PERIOD + 1)[:, None] / half_lives)
        gains = shares * (1 - 0.5 ** (1 / half_lives)) * self._growth
        self._gains: list[list[float]] = gains.tolist()
        self._to_lasting: list[float] = (self._growth[:, 1] / self._growth[:, 0]).tolist()
        self._lasting_growth: list[float] = self._growth[:, 1].tolist()

        # Each layer's candidate for eviction, and the tokens until its next use.
        self._coldest = [0] * layers
        self._waits = np.zeros(layers)
        # From each layer, the part of a token until each of the others runs.
        distances = (np.arange(layers) + 1) / layers
        self._distances = [np.roll(distances, layer + 1) for layer in range(layers)]
        self._rows = list(zip(self._recents, self._lasting, strict=True))

    def use(self, base: int, experts: Sequence[int]) -> None:
        layer = base // self._per_layer
        if self._age[layer] == self.PERIOD:
            self._scale_back(layer)
        self._age[layer] += 1
        self.changed.add(layer)
        recent = self._recent
        lasting = self._heat
        recent_gain, lasting_gain = self._gains[self._age[layer]]
        for expert in experts:
            recent[base + expert] += recent_gain
            lasting[base + expert] += lasting_gain

    def _scale_back(self, layer: int) -> None:
        self._age[layer] = 0
        for sums, growth in zip(self._rows[layer], self._growth[-1], strict=True):
            sums /= growth
            sums[sums < 1e-100] = 0  # subnormal numbers are slow

    def use_in_prompt(
        self, base: int, experts: Sequence[int], counts: Sequence[int], tokens: int
    ) -> None:
        """As decoded tokens would count, but a wave for no more than one half-life.

        So other conversations keep half of their claim, however long it is.
        """
        layer = base // self._per_layer
        self.changed.add(layer)
        kept = 0.5 ** min(tokens / self.LASTING_HALF_LIFE, 1)
        gain = (1 - kept) * (1 - self.RECENT_SHARE) * self._lasting_growth[self._age[layer]]
        lasting = self._lasting[layer]
        lasting *= kept
        lasting[lasting < 1e-100] = 0
        lasting[list(experts)] += np.multiply(counts, gain / tokens)

    def hint(self, base: int, experts: Sequence[int], shares: Sequence[float]) -> None:
        """Hints never add up, and count for no more than one token."""
        layer = base // self._per_layer
        self.changed.add(layer)
        lasting = self._heat
        _, gain = self._gains[self._age[layer]]
        for expert, share in zip(experts, shares, strict=True):
            lasting[base + expert] = max(lasting[base + expert], share * gain)

    def victim(self, barred: Scores, layer: int) -> int:
        while self.changed:
            self._nominate(self.changed.pop(), barred)
        waits = self._waits + self._distances[layer]
        return self._coldest[waits.argmax()]  # never a barred one: any other waits over a token

    def _nominate(self, layer: int, barred: Scores) -> None:
        age = self._age[layer]
        base = layer * self._per_layer
        recent, lasting = self._rows[layer]
        sums = recent * self._to_lasting[age]
        sums += lasting
        sums += barred[base : base + self._per_layer]
        coldest = int(sums.argmin())
        self._coldest[layer] = base + coldest
        self._waits[layer] = self._lasting_growth[age] / (sums.item(coldest) + 1e-12)

    def heat(self) -> Scores:
        heat: Scores = self._lasting / self._growth[self._age, 1:]
        return heat.reshape(-1)


class FirstFrequency(Frequency):
    """`frequency` as it was in recordings of version 1, which replay under it."""

    LASTING_HALF_LIFE = 64
    use_in_prompt = Policy.use_in_prompt


POLICIES: dict[str, type[Policy]] = {"lru": Lru, "frequency": Frequency}
DEFAULT_POLICY = "frequency"
