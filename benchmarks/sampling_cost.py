"""What drawing a token costs at V4.1's 129,280 logits. No model runs.

    python benchmarks/sampling_cost.py

It exits with 1 if a setting takes 0.5 ms a token or more.
"""

import sys
import time
from typing import Any

import numpy as np

from dsv41_stream.sampling.params import SamplingParams
from dsv41_stream.sampling.processors import make_processors
from dsv41_stream.sampling.sampler import Sampler

VOCAB_SIZE = 129_280
TARGET_MS = 0.5
TOKENS = 300
PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.5, "logit_bias": {7: -100}}
SETTINGS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "the defaults": {},
    "temperature 0.1": {"temperature": 0.1},
    "min_p 0.05": {"min_p": 0.05},
    "top_k 40": {"top_k": 40},
    "top_k 4,000": {"top_k": 4000},
    "top_k 50,000": {"top_k": 50_000},
    "top_k 50,000, top_p 0.95": {"top_k": 50_000, "top_p": 0.95},
    "top_p 0.95": {"top_p": 0.95},
    "top_p 0.999": {"top_p": 0.999},
    "top_p 0.95, temperature 2": {"top_p": 0.95, "temperature": 2},
    "top_k 1,000, top_p 0.95, min_p 0.001": {"top_k": 1000, "top_p": 0.95, "min_p": 0.001},
    "top_p 0.95, penalties": {"top_p": 0.95, **PENALTIES},
}


def milliseconds(settings: dict[str, Any], logits: np.ndarray) -> float:
    """The mean processor time of a token, after a prompt with 5,000 different ones."""
    params = SamplingParams(seed=0, **settings)
    sampler = Sampler(params, make_processors(params, range(0, 100_000, 20), VOCAB_SIZE))
    sampler.sample(logits)
    start = time.thread_time()
    for _ in range(TOKENS):
        sampler.sample(logits)
    return (time.thread_time() - start) / TOKENS * 1000


def main() -> int:
    flat = np.random.default_rng(0).standard_normal(
        VOCAB_SIZE, np.float32
    )  # as random weights give
    ranks = flat.argsort().argsort() + 1
    peaked = (-1.5 * np.log(ranks)).astype(np.float32)  # Zipf's law, as a trained model gives
    print(f"{'ms a token':40} peaked   flat")
    slowest = 0.0
    for name, settings in SETTINGS.items():
        times = [milliseconds(settings, logits) for logits in (peaked, flat)]
        slowest = max(slowest, *times)
        print(f"{name:40} {times[0]:6.2f} {times[1]:6.2f}")
    return 0 if slowest < TARGET_MS else 1


if __name__ == "__main__":
    sys.exit(main())
