"""A chat or a completion after tokenizing: all that the engine needs in order to run it once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from dsv41_stream.chat.constraint import Constraint
from dsv41_stream.chat.prompts import Prompt
from dsv41_stream.common.types import Floats
from dsv41_stream.sampling.params import SamplingParams
from dsv41_stream.sampling.sampler import Sampler

from .output_processor import OutputProcessor


@dataclass
class Timings:
    """Filled in by the engine as the answer runs."""

    queue_seconds: float = 0.0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    cached_tokens: int = 0


@dataclass
class Generation:
    prompt: Prompt
    params: SamplingParams
    sampler: Sampler
    output: OutputProcessor
    # Gets the logits of every prompt token in order, [a few rows, vocab] at a time, on the engine
    # thread. Such a prompt reuses no cached prefix.
    take_prompt_logits: Callable[[Floats], object] | None = None
    notices: tuple[str, ...] = ()  # what the request asked for that is not enforced
    timings: Timings = field(default_factory=Timings)
    constraint: Constraint | None = None  # also among the sampler's processors

    def release_grammar(self) -> None:
        """Free the compiled grammar. It is rebuilt if another token is sampled."""
        if self.constraint:
            self.constraint.release()
