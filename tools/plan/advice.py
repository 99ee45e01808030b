"""Tries other options on the planner, and says what each would gain and which command is best."""

from __future__ import annotations

import argparse
import math
import os
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from dsv41_stream import EngineConfig, StreamError
from dsv41_stream.api.planning import RankPlan
from dsv41_stream.common.options import options_of
from dsv41_stream.common.published import PUBLISHED, is_pulled, pulled_drafts
from dsv41_stream.common.sizes import budget_text, format_size
from dsv41_stream.tools.common.flags import flag_words

from .estimate import Estimate, Rates, estimate_of

USABLE_ROOM = 0.98  # free memory drifts between a plan and a start
WORTH_ADVISING = 1.02
WORTH_A_DOWNLOAD = 1.1
DRAFT_IN_MEMORY = 0.5  # the share of a draft's file that its use keeps there
IQ1M_DENSE_BITS = 5.5  # its header has not been seen: taken to be Q5_K
IQ1M_EXPERT_BYTES = 132.2e9
V41_REVISIONS = ("1017", "september")


@dataclass(frozen=True)
class Step:
    """One thing that an owner can do."""

    name: str  # "budget", "draft", "mirror", "dense", "file" or "tail"
    action: str
    gain: float  # in decoding: 0.2 is 20% faster
    tokens_per_second: float
    changes_answers: bool


@dataclass(frozen=True)
class Trial:
    """A set of options, with its plan and its estimate."""

    config: EngineConfig
    ranks: list[RankPlan]
    estimate: Estimate


class Advisor:
    """Works out `steps`, and the `best` options that change no answer.

    The gain of a budget or a draft is over the steps before it. The others' is over `best`.
    """

    def __init__(
        self,
        config: EngineConfig,
        ranks: list[RankPlan],
        rates: Rates,
        plan: Callable[[EngineConfig], list[RankPlan]],
    ) -> None:
        self._rates = rates
        self._plan = plan
        self._pulls_draft = False
        self.steps: list[Step] = []
        self.best = Trial(config, ranks, estimate_of(ranks, rates))
        self._raise_budget()
        self._add_draft()
        self._add_mirror()
        self._trade_dense()
        if ranks[0].plan.revision in V41_REVISIONS:
            self._trade_file()
            self._trade_tail()

    def _try(self, **changes: Any) -> Trial:
        """The best options so far, with these changes if the planner accepts them."""
        config = replace(self.best.config, **changes)
        try:
            ranks = self._plan(config)
        except StreamError:
            return self.best
        estimate = estimate_of(ranks, self._rates)
        return Trial(config, ranks, _with_draft(ranks, estimate) if self._pulls_draft else estimate)

    def _offer(
        self, name: str, action: str, estimate: Estimate, least: float = WORTH_ADVISING
    ) -> bool:
        """Add a step if it gains enough. Returns whether it does."""
        speed = estimate.tokens_per_second
        ratio = speed / self.best.estimate.tokens_per_second
        if ratio >= least:
            changes_answers = name in ("dense", "file", "tail")
            self.steps.append(Step(name, action, ratio - 1, speed, changes_answers))
        return ratio >= least

    def _raise_budget(self) -> None:
        if self.best.estimate.cached_share >= 1:
            return
        room = int(USABLE_ROOM * min(each.plan.most_budget_bytes for each in self.best.ranks))
        trial = self._try(mem_budget=budget_text(room, math.floor), cache_slots=None)
        needed = max(each.plan.total_bytes for each in trial.ranks)
        if trial.estimate.cached_share >= 1 and needed < room / 2:
            trial = self._try(mem_budget=budget_text(needed, math.ceil), cache_slots=None)
        action = f"--mem-budget {trial.config.mem_budget}: this host has room for it"
        if self.best.config.cache_slots:
            action += ". Leave out --cache-slots"
        if self._offer("budget", action, trial.estimate):
            self.best = trial

    def _add_draft(self) -> None:
        draft = PUBLISHED["draft"]
        best = self.best
        revision = best.ranks[0].plan.revision
        if best.estimate.has_draft:
            return
        if pulled_drafts(revision):
            trial = best if best.config.draft == "auto" else self._try(draft="auto")
            if self._offer(
                "draft", "--draft auto, the default: use the pulled draft", trial.estimate
            ):
                self.best = trial
        elif revision == draft.revision:
            estimate = _with_draft(best.ranks, best.estimate)
            action = (
                f"dsv41-stream pull draft: {format_size(draft.size)}, used by default once there"
            )
            if self._offer("draft", action, estimate, WORTH_A_DOWNLOAD):
                self.best = Trial(replace(best.config, draft="auto"), best.ranks, estimate)
                self._pulls_draft = True

    def _add_mirror(self) -> None:
        if self._rates.num_drives == 1:
            rates = replace(self._rates, drives=2 * self._rates.drives)
            action = "--mirror COPY: a copy of the model on a second drive, as fast as this one"
            self._offer("mirror", action, replace(self.best.estimate, rates=rates))

    def _trade_dense(self) -> None:
        smaller = {"file": ("q6_k", "q5_k"), "q6_k": ("q5_k",)}.get(self.best.config.dense, ())
        for dense in smaller:
            action = f"--dense {dense}: fewer bits in the large dense matrices"
            self._offer("dense", action, self._try(dense=dense).estimate)

    def _trade_file(self) -> None:
        """Scale the estimate to iq1m's sizes, if this model's experts are the larger."""
        estimate = self.best.estimate
        all_experts = sum(cost.expert_bytes / cost.share_of_experts for cost in estimate.costs)
        shrink = IQ1M_EXPERT_BYTES / all_experts
        if shrink > 1 / WORTH_A_DOWNLOAD:
            return
        costs = tuple(
            replace(
                cost,
                dense_bytes=min(cost.dense_bytes, cost.dense_weights * IQ1M_DENSE_BITS / 8),
                expert_bytes=cost.expert_bytes * shrink,
            )
            for cost in estimate.costs
        )
        smaller = replace(estimate, costs=costs, cached_share=estimate.cached_share / shrink)
        iq1m = PUBLISHED["iq1m"]
        action = f"dsv41-stream pull iq1m: a file of {format_size(iq1m.total_size)} with fewer bits"
        action = "iq1m as the model: it has fewer bits" if is_pulled(iq1m) else action
        self._offer("file", action, smaller, WORTH_A_DOWNLOAD)

    def _trade_tail(self) -> None:
        if self.best.config.tail == "exact":
            action = "--tail bounded: speeds up only prefill, by 5% to 27% on a Strix Halo"
            self._offer("tail", action, self.best.estimate, least=1)


def _with_draft(ranks: list[RankPlan], estimate: Estimate) -> Estimate:
    """The estimate once the published draft has been pulled, and has taken some of the slots."""
    slot_bytes = sum(each.plan.parts["slots"] for each in ranks)
    spare = sum(each.plan.budget_bytes - each.plan.total_bytes for each in ranks)
    taken = max(DRAFT_IN_MEMORY * PUBLISHED["draft"].size - spare, 0)
    cached_share = estimate.cached_share * max(1 - taken / slot_bytes, 0)
    return replace(estimate, cached_share=cached_share, has_draft=True)


def command_for(args: argparse.Namespace, given: EngineConfig, best: EngineConfig) -> str:
    """The shell command that runs the same model with the `best` options in place of `given`."""
    words = ["dsv41-stream", "run"]
    if model := args.model:
        words.append(f"./{model}" if model.startswith("-") else os.path.expanduser(model))
    if args.config is not None:  # else `run` would read the default file
        words.append(f"--config={args.config}")
    return shlex.join([*words, *_flags(given, best, args.configured)])


def _flags(given: EngineConfig, best: EngineConfig, configured: set[str]) -> Iterator[str]:
    """The flags for `best`. A default is spelled out where the config file has that key."""
    defaults = EngineConfig(warm_start=True)  # as `run` has them
    for option in options_of(EngineConfig):
        value = getattr(best, option.name)
        is_default = value == getattr(defaults, option.name) == getattr(given, option.name)
        if option.group or not option.flags or (value is None and "-1" not in option.unset):
            continue
        if (is_default or value is None) and option.name not in configured:
            continue
        for each in value if option.repeated else [value]:
            yield from flag_words(option, each)
