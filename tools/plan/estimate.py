"""Estimates decoding speed from a plan: what a token reads, at the rates that a host should reach.

The Strix Halo's rates are those of `benchmarks/machine`. The CPU's were measured on the demo.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dsv41_stream import Plan
from dsv41_stream.api.planning import RankPlan, TokenCost
from dsv41_stream.memory import hardware
from dsv41_stream.runtime.backends.cpu import vector_path

STRIX_HALO_GPU_SPEED = 220e9  # bytes a second, like the next four
STRIX_HALO_CPU_SPEED = 109e9
OTHER_GPU_SPEED = 800e9
OTHER_CPU_SPEED = 60e9  # two channels of DDR5
DRIVE_SPEED = 7e9  # where its link is not known
GPU_LAYER_SECONDS = 0.21e-3  # a layer's launches, small kernels and wait for the host
WEIGHTS_PER_THREAD = {"avx512": 11e9, "avx512bw": 10e9, "avx2": 9e9, "portable": 2e9}  # a second
LINK_SECONDS = 0.2e-3  # for each further machine

DRAFT_ACCEPTANCE = 0.68  # of each further guess: 2.82 tokens a step when all five are verified
DRAFT_BLOCK = 5
DRAFT_PASS = 0.25  # what drafting adds to a step, as a share of a plain one's compute
FURTHER_ROW_EXPERTS = 0.54  # share of a further row's experts that are new to the step
FURTHER_ROW_COMPUTE = 0.25  # on a CPU, a further row's share of the dense weights' time


@dataclass(frozen=True)
class Rates:
    """How fast a host is taken to be."""

    memory: float  # bytes a second
    weights: float  # multiplied a second
    layer_seconds: float
    drives: float  # bytes a second, of all together
    num_drives: int
    assumptions: tuple[str, ...]


def rates_of(plan: Plan, threads: int, files: Sequence[Path], is_this_host: bool) -> Rates:
    """The rates for a plan. `files` are the model and its mirrors."""
    names = (plan.device, hardware.processor_name()) if is_this_host else (plan.device,)
    is_halo = hardware.is_strix_halo(*names)
    if plan.backend == "triton":
        memory = STRIX_HALO_GPU_SPEED if is_halo else OTHER_GPU_SPEED
        weights, layer_seconds = math.inf, GPU_LAYER_SECONDS
        compute = f"a GPU that reads {memory / 1e9:.0f} GB/s"
    else:
        memory = STRIX_HALO_CPU_SPEED if is_halo else OTHER_CPU_SPEED
        weights, layer_seconds = threads * WEIGHTS_PER_THREAD[vector_path()], 0.0
        compute = f"{threads} free cores with {vector_path()} and memory at {memory / 1e9:.0f} GB/s"
    if is_this_host:  # a copy on the same drive adds nothing
        files = list({file.stat().st_dev: file for file in files}.values())
    links = [hardware.drive_speed(file) if is_this_host else None for file in files]
    drives = sum(link or DRIVE_SPEED for link in links)
    reading = "a drive that reads" if len(files) == 1 else f"{len(files)} drives that together read"
    basis = "as the link allows" if all(links) else "a guess"
    drive = f"{reading} {drives / 1e9:g} GB/s ({basis}; `doctor` measures it)"
    return Rates(memory, weights, layer_seconds, drives, len(files), (compute, drive))


def miss_rate(cached_share: float, cost: TokenCost) -> float:
    """The share of decoding's routes that miss, given the share of the experts in memory.

    The fewer of a layer's experts a token uses, the more uneven is their use, and the more a cache
    helps. The curve is fitted to the hit rates of V4.1 and of the demo.
    """
    unevenness = 2 + 0.3 / cost.share_of_experts
    return max(1 - cached_share, 0) / (1 + unevenness * cached_share)


@dataclass(frozen=True)
class Estimate:
    """All that the speed of one conversation is taken to depend on."""

    costs: tuple[TokenCost, ...]  # of each rank
    cached_share: float  # of the experts
    has_draft: bool
    rates: Rates

    @property
    def hit_rate(self) -> float:
        return 1 - miss_rate(self.cached_share, self.costs[0])

    @property
    def tokens_per_second(self) -> float:
        plain = 1 / self._step_seconds(rows=1)
        if not self.has_draft:
            return plain
        guessing = DRAFT_PASS * sum(self._compute_seconds(cost, rows=1) for cost in self.costs)
        speeds = [plain]  # the engine verifies as many guesses as pay
        for rows in range(2, DRAFT_BLOCK + 2):
            tokens = sum(DRAFT_ACCEPTANCE**row for row in range(rows))
            speeds.append(tokens / (guessing + self._step_seconds(rows)))
        return max(speeds)

    def _step_seconds(self, rows: int) -> float:
        seconds = LINK_SECONDS * (len(self.costs) - 1)
        for cost in self.costs:
            missed_bytes = _distinct(rows) * cost.expert_bytes * (1 - self.hit_rate)
            seconds += self._compute_seconds(cost, rows) + missed_bytes / self.rates.drives
        return seconds

    def _compute_seconds(self, cost: TokenCost, rows: int) -> float:
        rates = self.rates
        size = cost.dense_bytes + _distinct(rows) * cost.expert_bytes
        weights = cost.dense_weights * (1 + FURTHER_ROW_COMPUTE * (rows - 1))
        weights += rows * cost.expert_weights
        return max(size / rates.memory, weights / rates.weights) + cost.layers * rates.layer_seconds


def _distinct(rows: int) -> float:
    """The experts that so many consecutive tokens use, as a multiple of one token's."""
    return 1 + FURTHER_ROW_EXPERTS * (rows - 1)


def estimate_of(ranks: Sequence[RankPlan], rates: Rates) -> Estimate:
    cached_share = sum(each.plan.slots for each in ranks) / sum(each.num_experts for each in ranks)
    has_draft = ranks[0].plan.draft not in ("copy", "off")  # copies seldom help prose
    return Estimate(tuple(each.token_cost for each in ranks), cached_share, has_draft, rates)
