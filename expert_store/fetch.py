"""The order in which one layer's experts are leased: resident ones first, reads kept in flight."""

from collections.abc import Iterator, Sequence

from .arena import ExpertId
from .cache import ExpertCache, Lease

DECODE_ROWS = 8  # up to this many tokens count as decoding, for the policy and the read depth
DECODE_DEPTH = 16
SWEEP_GROUP = 4
SWEEP_DEPTH = 3  # a sweep recycles SWEEP_GROUP * SWEEP_DEPTH slots, and leaves the rest alone


class ExpertFetch:
    """Starts reading on creation. Iterating gives leases, each valid until the next is taken.

    `experts` are distinct and ascending; `counts` says how many of `tokens` chose each one.
    """

    __slots__ = ("_cache", "_depth", "_leases", "_request", "_served", "_waiting", "missed")

    def __init__(
        self,
        cache: ExpertCache,
        layer: int,
        experts: Sequence[ExpertId],
        counts: Sequence[int],
        tokens: int,
    ) -> None:
        self._cache, self._request, self._served = cache, (layer, experts, counts, tokens), 0
        self.missed: list[ExpertId] = []
        self._waiting: list[list[ExpertId]] = []  # the next group is the last
        if tokens <= DECODE_ROWS:
            cache.policy.use(layer * cache.per_layer, experts)
        else:
            cache.policy.hint(layer * cache.per_layer, experts, [n / tokens for n in counts])
        resident = cache.lease_resident(layer, experts)
        self._leases = [resident] if resident.slots else []
        if len(resident.slots) == len(experts):
            return
        size, self._depth = 1, DECODE_DEPTH
        if tokens > DECODE_ROWS:
            size = max(1, min(SWEEP_GROUP, cache.capacity(layer) // SWEEP_DEPTH))
            self._depth = SWEEP_DEPTH
        try:
            absent = sorted(set(experts).difference(resident.experts))
            self._waiting = [absent[i : i + size] for i in range(0, len(absent), size)][::-1]
            self._lease_ahead()
        except BaseException:
            self.close()
            raise

    def _lease_ahead(self) -> None:
        while self._waiting and len(self._leases) < self._depth:
            lease = self._cache.lease(self._request[0], self._waiting[-1], wait=not self._leases)
            if lease is None:
                return
            self._leases.append(lease)
            self._waiting.pop()
            self.missed += lease.missed

    def __iter__(self) -> Iterator[Lease]:
        leases = self._leases
        while leases:
            yield leases[0]
            leases.pop(0).release()
            self._served += 1
            if self._waiting:
                self._lease_ahead()

    def close(self) -> None:
        """Give up whatever has not been served."""
        if self._leases or self._waiting:
            layer, experts, counts, batch = self._request
            fields = {"counts": list(counts), "batch": batch, "served": self._served}
            self._waiting = []
            try:
                self._cache.note("abort", layer=layer, experts=list(experts), **fields)
            finally:
                while self._leases:
                    self._leases.pop().release()
