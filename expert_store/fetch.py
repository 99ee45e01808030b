"""The order in which one layer's experts are leased: resident ones first, reads kept in flight."""

from collections.abc import Iterator, Sequence

from .arena import ExpertId
from .cache import ExpertCache, Lease

SHORT_PROMPT = 8  # up to this many tokens, a prompt uses the cache as decoding does
DECODE_DEPTH = 16  # leases held at once, of one expert each
SWEEP_GROUP = 4
SWEEP_DEPTH = 3  # a sweep recycles SWEEP_GROUP * SWEEP_DEPTH slots, and leaves the rest alone


class ExpertFetch:
    """Starts reading on creation. Iterating gives leases, each valid until the next is taken.

    `experts` are distinct and ascending; `counts` says how many of `tokens` chose each one.
    A longer prompt is a sweep: it only hints to the policy, and passes through a few slots.
    """

    def __init__(
        self,
        cache: ExpertCache,
        layer: int,
        experts: Sequence[ExpertId],
        counts: Sequence[int],
        tokens: int,
        decoding: bool,
    ) -> None:
        self._cache = cache
        self._layer = layer
        self._experts = experts
        self._counts = counts
        self._tokens = tokens
        self._decoding = decoding
        self._served = 0
        self._waiting: list[list[ExpertId]] = []  # groups without a lease; the next is the last
        self.missed: list[ExpertId] = []

        sweep = not decoding and tokens > SHORT_PROMPT
        self._depth = SWEEP_DEPTH if sweep else DECODE_DEPTH
        if sweep:
            shares = [count / tokens for count in counts]
            cache.policy.hint(layer * cache.per_layer, experts, shares)
        else:
            cache.policy.use(layer * cache.per_layer, experts)

        resident = cache.lease_resident(layer, experts)
        self._leases = [resident] if resident.slots else []
        if len(resident.slots) == len(experts):
            return
        try:
            group_size = 1
            if sweep:
                group_size = max(1, min(SWEEP_GROUP, cache.capacity(layer) // SWEEP_DEPTH))
            absent = sorted(set(experts).difference(resident.experts))
            for first in reversed(range(0, len(absent), group_size)):
                self._waiting.append(absent[first : first + group_size])
            self._lease_ahead()
        except BaseException:
            self.close()
            raise

    def _lease_ahead(self) -> None:
        while self._waiting and len(self._leases) < self._depth:
            lease = self._cache.lease(self._layer, self._waiting[-1], wait=not self._leases)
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
        if not self._leases and not self._waiting:
            return
        self._waiting = []
        try:
            self._cache.note(
                "abort",
                layer=self._layer,
                experts=list(self._experts),
                counts=list(self._counts),
                batch=self._tokens,
                decoding=self._decoding,
                served=self._served,
            )
        finally:
            while self._leases:
                self._leases.pop().release()
