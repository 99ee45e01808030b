"""Prefetches the experts that a prefill's next layers will probably use, while one computes."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Literal

from .arena import SWEEP_SLOTS, ExpertId
from .cache import ExpertCache, Lease

MIN_PREFETCH_ROWS = 17  # with fewer, too many guesses are wrong
LONG_WAVE = 8192  # its early layers leave the drive time to spare, and its late ones lack it
MANY_ROWS = 1024  # they use most of a layer's experts, so even an early guess is mostly right
MAX_LAYERS_AHEAD = 5

# A hashed layer's experts are no guess. They are those of a step that cannot pause, or of a wave.
Known = Literal["step", "wave", "next_wave"]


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
        self._for_step: dict[int, list[Lease]] = {}  # apart, since a paused wave may have its own
        # By layer: the next wave's experts. Between waves they hold no lease, as none may come.
        self.for_next_wave: dict[int, list[ExpertId]] = {}

    def window(self, layer: int) -> int:
        """The most slots that a prompt may hold for reading: two layers' worth, or half."""
        return min(2 * self._cache.per_layer, self._cache.capacity(layer) // 2)

    def predict(self, layer: int, experts: Sequence[ExpertId], known: Known | None = None) -> None:
        """Queue a layer's predicted experts. They are read in this order: likeliest first."""
        cache = self._cache
        cache.settle()
        more = {"known": known} if known else {}
        cache.note("foretell", layer=layer, experts=list(experts), **more)  # the stored name
        if known == "step":
            self._for_step[layer] = []
            self._read(layer, deque(experts), self._for_step[layer], in_use=0)
            return
        wanted = set(experts)
        early = [expert for expert in self.for_next_wave.pop(layer, ()) if expert in wanted]
        early = cache.resident(layer, early)[: max(self.window(layer) - cache.pins_ahead, 0)]
        self._unread[layer] = deque(experts)
        self._leases[layer] = [cache.lease_resident(layer, [expert]) for expert in early]
        cache.pins_ahead += len(early)
        if known == "next_wave":
            self.for_next_wave[layer] = []
        elif known or len(self._unread) == 1:  # or else the layer before has yet to ask for its own
            self.advance(in_use=0)

    def expects(self, layer: int) -> bool:
        return layer in self._unread

    def advance(self, in_use: int) -> None:
        """Fill the window, of which the layer that is running has `in_use` slots."""
        for layer, unread in self._unread.items():
            if not self._read(layer, unread, self._leases[layer], in_use):
                return

    def _read(self, layer: int, unread: deque[ExpertId], leases: list[Lease], in_use: int) -> bool:
        """Lease the absent ones of `unread`, while the window has room. False if no slot is had."""
        cache = self._cache
        window = self.window(layer)
        if window <= SWEEP_SLOTS:
            return False
        while unread and in_use + cache.pins_ahead < window:
            if not cache.resident(layer, [unread[0]]):
                lease = cache.lease(layer, [unread[0]], wait=False)
                if lease is None:
                    return False
                leases.append(lease)
                cache.pins_ahead += 1
            unread.popleft()
        return True

    def take_for_step(self, layer: int) -> list[Lease]:
        """The leases of the experts that were read early for the running step."""
        leases = self._for_step.pop(layer, [])
        self._cache.pins_ahead -= len(leases)
        return leases

    def end_step(self) -> None:
        """Only a step that failed has leases left."""
        left = [lease for layer in list(self._for_step) for lease in self.take_for_step(layer)]
        for lease in left:
            self._cache.abandon(lease)
        if left:
            self._cache.note("abandon", known="step")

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
                if layer not in self.for_next_wave:
                    self.take(layer, needed=())
                    continue
                self.for_next_wave[layer] = [lease.experts[0] for lease in self._leases[layer]]
                for lease in self.take(layer, self.for_next_wave[layer]):
                    lease.release()
            self._cache.note("abandon")
