"""Prefetches the experts that a prefill's next layers will probably use, while one computes."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

from .arena import SWEEP_SLOTS, ExpertId
from .cache import ExpertCache, Lease

MIN_PREFETCH_ROWS = 17  # with fewer, too many guesses are wrong
LONG_WAVE = 8192  # its early layers leave the drive time to spare, and its late ones lack it
MANY_ROWS = 1024  # they use most of a layer's experts, so even an early guess is mostly right
MAX_LAYERS_AHEAD = 5


def layers_ahead(wave: int, rows: int, layers_done: int) -> int:
    """How many layers early to predict the routes of a layer that runs `rows` of the wave."""
    if wave < LONG_WAVE or rows < MANY_ROWS:
        return 1
    return min(layers_done + 1, MAX_LAYERS_AHEAD)  # at first, the drive has table rows to read


class Prefetcher:
    """Leases predicted experts, in the order in which their layers will run.

    The leases are held while a prefill is paused, so they stay within a window that leaves slots
    for decoding.
    """

    def __init__(self, cache: ExpertCache) -> None:
        self._cache = cache
        self._unread: dict[int, deque[ExpertId]] = {}  # for each predicted layer
        self._leases: dict[int, list[Lease]] = {}  # likewise; of one expert each

    def window(self, layer: int) -> int:
        """The most slots that a prompt may hold for reading: two layers' worth, or half."""
        return min(2 * self._cache.per_layer, self._cache.capacity(layer) // 2)

    def predict(self, layer: int, experts: Sequence[ExpertId]) -> None:
        """Queue a layer's predicted experts. They are read in this order: likeliest first."""
        self._cache.settle()
        self._cache.note("foretell", layer=layer, experts=list(experts))  # the stored name
        self._unread[layer] = deque(experts)
        self._leases[layer] = []
        if len(self._unread) == 1:  # or else the layer before it has yet to ask for its own
            self.advance(in_use=0)

    def expects(self, layer: int) -> bool:
        return layer in self._unread

    def advance(self, in_use: int) -> None:
        """Fill the window, of which the layer that is running has `in_use` slots."""
        cache = self._cache
        for layer, unread in self._unread.items():
            window = self.window(layer)
            if window <= SWEEP_SLOTS:
                return
            while unread and in_use + cache.pins_ahead < window:
                if not cache.resident(layer, [unread[0]]):
                    lease = cache.lease(layer, [unread[0]], wait=False)
                    if lease is None:
                        return
                    self._leases[layer].append(lease)
                    cache.pins_ahead += 1
                unread.popleft()

    def take(self, layer: int, needed: Sequence[ExpertId]) -> list[Lease]:
        """The leases of the right guesses, in the order of their reads. The others are dropped."""
        del self._unread[layer]
        wanted = set(needed)
        right = []
        for lease in self._leases.pop(layer):
            self._cache.pins_ahead -= 1
            if lease.experts[0] in wanted:
                right.append(lease)
            else:
                self._cache.abandon(lease)
        return right

    def close(self) -> None:
        """The wave has ended, perhaps early."""
        if self._unread:
            for layer in list(self._unread):
                self.take(layer, needed=())
            self._cache.note("abandon")
