"""Predicts decode speed from a replay's misses, at the prices that the recorded run paid."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from .reading import Recording, Tally

PRIOR_VISITS = 4  # weight of the first guess, which decides only where the run tells nothing
FITTED_VISITS = 50  # with a miss, and without one, for the fit to be trusted


@dataclass(frozen=True)
class Prices:
    """Seconds. A stall is a visit with any miss: it costs latency, less the compute it hides."""

    route: float
    stall: float
    byte: float
    tokens_per_route: float
    fitted: bool

    def tokens_per_second(self, tally: Tally) -> float | None:
        routes = tally.decode_hits + tally.decode_misses
        reading = max(self.stall * tally.decode_stalls + self.byte * tally.decode_bytes, 0)
        return self.tokens_per_route * routes / (self.route * routes + reading) if routes else None

    def with_drive(self, bytes_per_second: int) -> Prices:
        return replace(self, byte=1 / bytes_per_second)


def fit(recording: Recording) -> Prices | None:
    """Compares each layer's times with one another, by how many experts it missed.

    A layer's whole time counts, not only its wait: that takes in the compute which overlaps the
    reads, and the cores that the readers take from it.
    """
    r, tally = recording, recording.tally
    routes, seconds = tally.decode_hits + tally.decode_misses, r.decode["seconds"]
    if not (routes and seconds and r.decode["tokens"]):
        return None
    unit = max(r.expert_bytes)
    guess = np.array([0, _first_guess(r) * unit])
    spread, gain = PRIOR_VISITS * np.eye(2), PRIOR_VISITS * guess
    for (layer, _), by_misses in r.timings.items():
        misses, (visits, total) = np.array(list(by_misses)), np.array(list(by_misses.values())).T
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
        stall, miss, fitted = 0.0, _waited(r) * unit, False  # noise has drowned the misses
    route = max(base(), 1e-9) / routes
    return Prices(route, stall, miss / unit, r.decode["tokens"] / routes, fitted)


def _first_guess(r: Recording) -> float:
    """Seconds for a byte: by the waits of decoding, or else by the loads at the start."""
    if r.tally.decode_stalls >= FITTED_VISITS or not r.transfers["bytes_read"]:
        return _waited(r)
    return r.transfers["seconds"] / r.transfers["bytes_read"]


def _waited(r: Recording) -> float:
    return r.decode["expert_wait_seconds"] / max(r.tally.decode_bytes, 1)
