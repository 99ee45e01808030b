"""How one answer is generated, checked before any work is done."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from dsv41_stream.expert_store.errors import InputError

from ..sampling import Sampler

MAX_STOPS, MAX_STOP_LENGTH = 64, 256


@dataclass(frozen=True)
class Settings:
    max_tokens: int | None = None  # None: until the model ends or the context is full
    temperature: float | None = None  # None: what suits the model
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    ignore_eos: bool = False
    parallel_tool_calls: bool = True
    reuse: bool = True

    def __post_init__(self) -> None:
        if self.max_tokens is not None and (
            type(self.max_tokens) is not int or self.max_tokens < 0
        ):
            raise InputError("max_tokens must be a whole number, 0 or more.")
        temperature = 1.0 if self.temperature is None else self.temperature
        Sampler(temperature, self.top_p, self.top_k, self.min_p, self.seed)
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        if (
            not isinstance(stops, list | tuple)
            or len(stops) > MAX_STOPS
            or not all(isinstance(stop, str) and len(stop) <= MAX_STOP_LENGTH for stop in stops)
        ):
            raise InputError(
                f"stop must be a string, or up to {MAX_STOPS} of them, "
                f"each of at most {MAX_STOP_LENGTH} characters."
            )

    @property
    def stop_strings(self) -> list[str]:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return [stop for stop in stops if stop]
