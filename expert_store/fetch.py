"""Leases one layer's experts: the resident ones first, and then the others as they are read."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from .arena import SWEEP_SLOTS, ExpertId
from .cache import ExpertCache, Lease
from .guesses import judge_guess, make_guess
from .prefetch import MIN_PREFETCH_ROWS, Prefetcher

SHORT_PROMPT = 8  # up to this many tokens, a prefill uses the cache as decoding does
DECODE_DEPTH = 16  # leases of misses held at once, of one expert each
SWEEP_GROUP = 4  # experts in a lease
SWEEP_DEPTH = SWEEP_SLOTS // SWEEP_GROUP


class ExpertFetch:
    """One visit. It starts reading at once, and yields leases, each valid until the next.

    `experts` are distinct and ascending; `counts` says how many of `tokens` chose each one.
    A long prefill uses nearly every expert, so it is a sweep: its experts pass through a few
    slots, or through the prefetcher's window, and leave the rest of the cache alone.
    `queue` is given the resident experts before any read starts, and they are then not yielded.
    """

    _prefetcher: Prefetcher | None = None
    _waiting: Sequence[list[ExpertId]] = ()  # groups without a lease; the next is the last
    _group_size = 1
    _depth = DECODE_DEPTH
    _served = 0
    _queued: Lease | None = None

    def __init__(
        self,
        cache: ExpertCache,
        layer: int,
        experts: Sequence[ExpertId],
        counts: Sequence[int],
        tokens: int,
        decoding: bool,
        prefetcher: Prefetcher | None = None,
        queue: Callable[[Lease], object] | None = None,
    ) -> None:
        self._cache = cache
        self._queue = queue
        self._visit = (layer, experts, counts, tokens, decoding)
        self._leases: list[Lease] = []
        self.missed: list[ExpertId] = []
        rest = experts
        if prefetcher and tokens < MIN_PREFETCH_ROWS and (early := prefetcher.take_for_step(layer)):
            self._leases = early
            self.missed = [lease.experts[0] for lease in early]
            rest = [expert for expert in experts if expert not in self.missed]
        try:
            if decoding or tokens <= SHORT_PROMPT:
                cache.policy.use(layer * cache.per_layer, experts)
                self._start(layer, rest, judge_guess(cache, layer, experts))
            else:
                cache.policy.use_in_prompt(layer * cache.per_layer, experts, counts, tokens)
                self._start_sweep(layer, rest, prefetcher if tokens >= MIN_PREFETCH_ROWS else None)
        except BaseException:
            self.close()
            raise

    @classmethod
    def under_way(
        cls,
        cache: ExpertCache,
        layer: int,
        experts: Sequence[ExpertId],
        counts: Sequence[int],
        tokens: int,
        leases: list[Lease],
        missed: list[ExpertId],
    ) -> ExpertFetch:
        """The rest of a decode step's visit that began in C, and has all of its leases."""
        fetch = cls.__new__(cls)
        fetch._cache = cache
        fetch._visit = (layer, experts, counts, tokens, True)
        fetch._leases = leases
        fetch.missed = missed
        return fetch

    def guess_next(self, ranked: Sequence[ExpertId], when_idle: int = 1) -> None:
        """While decoding: prefetch one of `ranked`, the next layer's likely experts.

        If this layer has nothing to read, prefetch `when_idle` of them.
        """
        layer, experts, *_ = self._visit
        read = []
        if not self._waiting:
            most = 1 if any(lease.missed for lease in self._leases) else when_idle
            read = make_guess(self._cache, layer + 1, ranked, len(experts), most)
        more = {"when_idle": when_idle} if when_idle > 1 else {}
        self._cache.note("guess", layer=layer + 1, experts=ranked, read=read, **more)

    def _start(
        self, layer: int, experts: Sequence[ExpertId], prefetched: Sequence[ExpertId] = ()
    ) -> None:
        if prefetched and (early := self._cache.lease_resident(layer, prefetched)).slots:
            self._leases.append(early)  # it may still be on its way, so the others run first
            self._depth += 1
            self.missed += early.experts
            experts = [expert for expert in experts if expert not in early.experts]
        resident = self._cache.lease_resident(layer, experts)
        if resident.slots:
            self._leases.insert(0, resident)
            if self._queue and not resident.reads:
                self._queue(resident)
                self._queued = resident
        if len(resident.slots) < len(experts):
            absent = sorted(set(experts).difference(resident.experts))
            size = self._group_size
            self._waiting = [absent[i : i + size] for i in range(0, len(absent), size)][::-1]
            self._lease_more()

    def _start_sweep(
        self, layer: int, experts: Sequence[ExpertId], prefetcher: Prefetcher | None
    ) -> None:
        self._group_size = max(1, min(SWEEP_GROUP, self._cache.capacity(layer) // SWEEP_DEPTH))
        self._depth = SWEEP_DEPTH
        if prefetcher and prefetcher.expects(layer):
            early = prefetcher.take(layer, experts)
            room = prefetcher.window(layer) - self._cache.pins_ahead
            self._depth = max(room // SWEEP_GROUP, SWEEP_DEPTH)
            for first in range(0, len(early), SWEEP_GROUP):
                self._leases.append(_joined(early[first : first + SWEEP_GROUP]))
            self.missed = [expert for lease in self._leases for expert in lease.experts]
            experts = sorted(set(experts).difference(self.missed))
        self._prefetcher = prefetcher
        self._start(layer, experts)
        self._lease_more()

    def _lease_more(self) -> None:
        """This layer's misses come first, and then those that are predicted for the next."""
        leases = self._leases
        while self._waiting and len(leases) < self._depth:
            lease = self._cache.lease(self._visit[0], self._waiting[-1], wait=not leases)
            if lease is None:
                return
            leases.append(lease)
            self._waiting = self._waiting[:-1]
            self.missed += lease.missed
        if self._prefetcher and not self._waiting:
            self._prefetcher.advance(in_use=sum(len(lease.missed) for lease in leases))

    def __iter__(self) -> Iterator[Lease]:
        leases = self._leases
        while leases:
            if leases[0] is not self._queued:
                yield leases[0]
            leases.pop(0).release()
            self._served += 1
            if self._waiting or self._prefetcher:
                self._lease_more()

    def close(self) -> None:
        """Give up whatever has not been served."""
        if not self._leases and not self._waiting:
            return
        self._waiting = ()
        layer, experts, counts, tokens, decoding = self._visit
        try:
            self._cache.note(
                "abort",
                layer=layer,
                experts=list(experts),
                counts=list(counts),
                batch=tokens,
                decoding=decoding,
                served=self._served,
            )
        finally:
            while self._leases:
                self._leases.pop().release()


def _joined(leases: Sequence[Lease]) -> Lease:
    """One lease that takes over the pins of several."""
    joined = leases[0]
    for lease in leases[1:]:
        joined.experts += lease.experts
        joined.slots += lease.slots
        joined.missed += lease.missed
        joined.reads += lease.reads
    return joined
