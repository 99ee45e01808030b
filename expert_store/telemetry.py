"""What the store did, as counters and as records."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .arena import ExpertId


@dataclass(slots=True)
class StepRecord:
    """Filled in while a step runs."""

    context: int
    phase: str  # "prefill" or "decode"
    position: int
    tokens: int
    committed: bool = False
    seconds: float = 0.0
    expert_wait_seconds: float = 0.0
    row_wait_seconds: float = 0.0
    bytes_read: int = 0
    evictions: int = 0
    row_hits: int = 0
    row_misses: int = 0
    drafted: int = 0  # of `tokens`, those that a draft proposed
    accepted: int = 0


@dataclass
class Stats:
    """Counters since the engine was opened."""

    prefill_tokens: int = 0
    prefill_seconds: float = 0.0
    decode_tokens: int = 0
    decode_seconds: float = 0.0
    expert_hits: int = 0
    expert_misses: int = 0
    expert_wait_seconds: float = 0.0
    evictions: int = 0
    row_hits: int = 0
    row_misses: int = 0
    row_wait_seconds: float = 0.0
    bytes_read: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Recorder:
    def __init__(self) -> None:
        self.stats = Stats()

    def route(
        self,
        step: StepRecord,
        position: int,
        layer: int,
        chosen: NDArray[np.int32],
        distinct: int,
        missed: list[ExpertId],
    ) -> None:
        """One visit to a layer, by the tokens from `position` on: a row of `chosen` for each."""
        self.stats.expert_hits += distinct - len(missed)
        self.stats.expert_misses += len(missed)

    def step(self, step: StepRecord) -> None:
        stats = self.stats
        kept = (step.tokens - step.drafted + step.accepted) * step.committed
        if step.phase == "decode":
            stats.decode_tokens += kept
            stats.decode_seconds += step.seconds
        else:
            stats.prefill_tokens += kept
            stats.prefill_seconds += step.seconds
        stats.expert_wait_seconds += step.expert_wait_seconds
        stats.row_wait_seconds += step.row_wait_seconds
        stats.evictions += step.evictions
        stats.row_hits += step.row_hits
        stats.row_misses += step.row_misses
        stats.drafted_tokens += step.drafted
        stats.accepted_tokens += step.accepted

    def close(self) -> None:
        pass
