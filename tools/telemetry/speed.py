"""Predicts speed from a replay's misses, with costs that are fitted to the recorded run."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from .reading import Recording, Tally

PRIOR_VISITS = 4  # weight of the first guess, which decides only where the run tells nothing
FITTED_VISITS = 50  # with a miss, and without one, for the fit to be trusted


@dataclass(frozen=True)
class DecodePrices:
    """Seconds for each route, each stall and each byte read. A stall is a visit with any miss."""

    route: float
    stall: float
    byte: float
    tokens_per_route: float
    fitted: bool

    def tokens_per_second(self, tally: Tally) -> float | None:
        routes = tally.decode_hits + tally.decode_misses
        reading = max(self.stall * tally.decode_stalls + self.byte * tally.decode_bytes, 0)
        return self.tokens_per_route * routes / (self.route * routes + reading) if routes else None


@dataclass(frozen=True)
class PrefillPrices:
    """Seconds for each route and byte. Prefill overlaps its reads, and waits for only a share."""

    route: float
    byte: float
    share_waited: float
    tokens_per_route: float

    def tokens_per_second(self, tally: Tally) -> float | None:
        routes = _prefill_routes(tally)
        reading = self.byte * tally.prefill_bytes
        seconds = max(self.route * routes + self.share_waited * reading, reading)
        return self.tokens_per_route * routes / seconds if routes else None


@dataclass(frozen=True)
class Prices:
    """The fitted costs. Each is None if the run has no data for it."""

    decode: DecodePrices | None
    prefill: PrefillPrices | None
    read_speed: float | None  # of the drive, in bytes a second

    def with_drive(self, read_speed: float) -> Prices:
        decode = self.decode and replace(self.decode, byte=1 / read_speed)
        prefill = self.prefill
        if prefill and self.read_speed:
            prefill = replace(prefill, byte=prefill.byte * self.read_speed / read_speed)
        return Prices(decode, prefill, read_speed)


def fit(r: Recording) -> Prices:
    """Fit the costs of decode, prefill and the drive to a recording."""
    decode = _fit_decoding(r)
    byte = decode.byte if decode else 0.0
    if not byte and (loading := load_speed(r)):
        byte = 1 / loading
        if r.tally.prefill_bytes:  # a load also quantizes weights and finds memory for them
            byte = min(byte, r.prefill["seconds"] / r.tally.prefill_bytes)
    if not byte and r.tally.prefill_bytes:
        byte = r.prefill["expert_wait_seconds"] / r.tally.prefill_bytes
    return Prices(decode, _fit_prefill(r, byte), 1 / byte if byte else None)


def load_speed(r: Recording) -> float | None:
    """Bytes a second, of the loads at the start."""
    seconds = r.transfers["seconds"]
    return r.transfers["bytes_read"] / seconds if seconds else None


def _prefill_routes(tally: Tally) -> int:
    return tally.hits + tally.misses - tally.decode_hits - tally.decode_misses


def _fit_prefill(r: Recording, byte: float) -> PrefillPrices | None:
    routes = _prefill_routes(r.tally)
    seconds = r.prefill["seconds"]
    if not (routes and seconds and r.prefill["tokens"]):
        return None
    waited = 0.0
    share_waited = 1.0
    if byte and r.tally.prefill_bytes:
        byte = min(byte, seconds / r.tally.prefill_bytes)  # its reads cannot have taken longer
        waited = r.prefill["expert_wait_seconds"]
        share_waited = waited / (byte * r.tally.prefill_bytes)
    route = max(seconds - waited, 1e-9) / routes
    return PrefillPrices(route, byte, share_waited, r.prefill["tokens"] / routes)


def _fit_decoding(r: Recording) -> DecodePrices | None:
    """Compares one layer's times for batches of one size, by how many experts they missed.

    A layer's whole time counts, not only its wait: that takes in the compute which overlaps the
    reads, and the cores that the readers take from it.
    """
    tally = r.tally
    routes = tally.decode_hits + tally.decode_misses
    seconds = r.decode["seconds"]
    if not (routes and seconds and r.decode["tokens"]):
        return None
    unit = max(r.expert_bytes)

    # Least squares for the prices of a stall and of one expert, from its normal equations.
    spread = PRIOR_VISITS * np.eye(2)
    gain = PRIOR_VISITS * np.array([0, _first_guess(r) * unit])
    for (layer, _), by_misses in r.timings.items():
        misses = np.array(list(by_misses))
        visits, total = np.array(list(by_misses.values())).T
        causes = np.stack([misses > 0, misses * r.expert_bytes[layer] / unit], axis=1)
        causes -= visits @ causes / visits.sum()
        spread += causes.T * visits @ causes
        gain += causes.T @ total
    stall, miss = np.linalg.solve(spread, gain).tolist()
    unstalled = sum(by_misses.get(0, [0])[0] for by_misses in r.timings.values())
    fitted = min(unstalled, tally.decode_stalls) >= FITTED_VISITS

    def base() -> float:
        return float(seconds - stall * tally.decode_stalls - miss / unit * tally.decode_bytes)

    if miss <= 0 or stall + miss <= 0 or base() <= r.decode["compute_seconds"] / 10:
        stall = 0.0  # noise has drowned the misses
        miss = _waited(r) * unit
        fitted = False
    route = max(base(), 1e-9) / routes
    return DecodePrices(route, stall, miss / unit, r.decode["tokens"] / routes, fitted)


def _first_guess(r: Recording) -> float:
    """Seconds for a byte: by the waits of decoding, or else by the loads at the start."""
    loading = load_speed(r)
    if r.tally.decode_stalls >= FITTED_VISITS or not loading:
        return _waited(r)
    return 1 / loading


def _waited(r: Recording) -> float:
    return r.decode["expert_wait_seconds"] / max(r.tally.decode_bytes, 1)
