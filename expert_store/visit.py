"""The order in which one layer's experts are leased: resident ones first, reads kept in flight."""

from collections import deque
from collections.abc import Iterator, Sequence

from .arena import ExpertId
from .cache import Lease, SlotCache

DECODE_ROWS = 8  # up to this many tokens count as decoding, for the policy and the read depth
DECODE_DEPTH = 16
SWEEP_GROUP = 4
SWEEP_DEPTH = 3  # a sweep recycles SWEEP_GROUP * SWEEP_DEPTH slots, and leaves the rest alone


class Visit:
    """Starts reading on creation. Iterating gives leases, each valid until the next is taken.

    `experts` are distinct and ascending; `counts` says how many of `tokens` chose each one.
    """

    def __init__(
        self,
        cache: SlotCache,
        layer: int,
        experts: Sequence[ExpertId],
        counts: Sequence[int],
        tokens: int,
    ) -> None:
        self._cache, self._layer = cache, layer
        self.missed: list[ExpertId] = []
        base, policy = layer * cache.per_layer, cache.policy
        if tokens <= DECODE_ROWS:
            size, self._depth = 1, DECODE_DEPTH
            for expert in experts:
                policy.use(base + expert)
        else:
            size = max(1, min(SWEEP_GROUP, cache.capacity(layer) // SWEEP_DEPTH))
            self._depth = SWEEP_DEPTH
            for expert, count in zip(experts, counts, strict=True):
                policy.sweep(base + expert, count / tokens)
        resident = cache.resident(layer, experts)
        self._waiting = deque([resident] if resident else [])
        if len(resident) < len(experts):
            absent = sorted(set(experts).difference(resident))
            self._waiting.extend(absent[i : i + size] for i in range(0, len(absent), size))
        self._leases: deque[Lease] = deque()
        self._lease_ahead()

    def _lease_ahead(self) -> None:
        while self._waiting and len(self._leases) < self._depth:
            lease = self._cache.lease(self._layer, self._waiting[0], wait=not self._leases)
            if lease is None:
                return
            self._leases.append(lease)
            self._waiting.popleft()
            self.missed += lease.missed

    def __iter__(self) -> Iterator[Lease]:
        while self._leases:
            yield self._leases[0]
            self._leases.popleft().release()
            self._lease_ahead()

    def close(self) -> None:
        while self._leases:
            self._leases.pop().release()
