"""Validates a model, and prints its memory plan, speed and best command without loading it."""

import argparse
import json
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from dsv41_stream import EngineConfig, InputError
from dsv41_stream.api.planning import RankPlan, plan_memory
from dsv41_stream.common.published import locate
from dsv41_stream.common.sizes import format_size
from dsv41_stream.memory.host import Limit
from dsv41_stream.tools.common.console import notice
from dsv41_stream.tools.common.flags import count
from dsv41_stream.tools.startup import add_engine_options, engine_options, model_path

from .advice import Advisor, command_for
from .estimate import estimate_of, rates_of

Report = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_options(parser)
    parser.add_argument("--host-memory", metavar="SIZE", help="plan for a machine with this much")
    parser.add_argument("--ranks", type=count, metavar="N", help="plan for N such machines")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    config = engine_options(args)
    if args.ranks == 0:
        raise InputError("--ranks is 0. Give 1 or more.")
    path = model_path(args, unfinished=True)
    ranks = plan_memory(
        path, config, host_memory=args.host_memory, ranks=args.ranks, announce=notice
    )
    if not ranks:  # rank 0 prints them all
        return
    for note in dict.fromkeys(note for each in ranks for note in each.plan.notes):
        notice(note)
    report = _speed_report(args, path, config, ranks)
    if args.json:
        plans = [_as_json(rank, each) for rank, each in enumerate(ranks)]
        print(json.dumps(plans[0] | report | ({"ranks": plans} if len(plans) > 1 else {})))
    else:
        sections = [_lines(rank, each) for rank, each in enumerate(ranks)]
        print("\n\n".join(map("\n".join, [*sections, _advice_lines(report, len(ranks))])))


def _speed_report(
    args: argparse.Namespace, path: Path, config: EngineConfig, ranks: list[RankPlan]
) -> Report:
    """The `estimate`, the `advice` and the best `command`, as --json gives them."""
    report: Report = {"estimate": None, "advice": []}
    best = config
    plan = ranks[0].plan
    if plan.backend != "reference":  # which is an oracle, and has no speed to speak of
        files = [path, *_mirror_paths(config)]
        rates = rates_of(plan, config.thread_count, files, is_this_host=args.host_memory is None)
        estimate = estimate_of(ranks, rates)
        cache = f"a warm cache with {estimate.hit_rate:.0%} hits"
        draft = ["a draft that is as often right as others report"] if estimate.has_draft else []
        report["estimate"] = {
            "tokens_per_second": estimate.tokens_per_second,
            "hit_rate": estimate.hit_rate,
            "assumptions": [*rates.assumptions, *draft, cache],
        }
        if args.ranks or not config.distributed:  # real ranks cannot be asked again
            replan = partial(plan_memory, path, host_memory=args.host_memory, ranks=args.ranks)
            advisor = Advisor(config, ranks, rates, replan)
            report["advice"] = list(map(asdict, advisor.steps))
            best = advisor.best.config
    best = replace(best, distributed=len(ranks) > 1)
    return report | {"command": command_for(args, config, best)}


def _mirror_paths(config: EngineConfig) -> Iterator[Path]:
    for mirror in config.mirrors:
        with suppress(InputError, OSError):  # the plan's notes name a missing one
            yield locate(mirror).resolve(strict=True)


def _advice_lines(report: Report, num_ranks: int) -> Iterator[str]:
    if estimate := report["estimate"]:
        yield textwrap.fill(
            f"Estimate: about {_speed(estimate)} for one conversation of prose. Nothing was "
            f"measured, as `bench` would. It assumes {'; '.join(estimate['assumptions'])}.",
            width=100,
        )
        yield ""
    headings = {False: "Faster, with the same answers:", True: "Faster, and less accurate:"}
    for changes_answers, heading in headings.items():
        if steps := [
            each for each in report["advice"] if each["changes_answers"] is changes_answers
        ]:
            yield heading
            for step in steps:
                yield f"{step['gain']:>+7.0%}{_speed(step):>15}  {step['action']}"
            yield ""
    where = ", on each machine with torchrun's variables" if num_ranks > 1 else ""
    yield f"The best command that changes no answer{where}:"
    yield report["command"]


def _speed(estimate: Report) -> str:
    speed = estimate["tokens_per_second"]
    return f"{speed:,.{0 if speed >= 100 else 1 if speed >= 1 else 2}f} tokens/s"


def _as_json(rank: int, planned: RankPlan) -> dict[str, Any]:
    fields = {key: value for key, value in vars(planned.plan).items() if not key.startswith("_")}
    fields["limits"] = list(map(vars, planned.limits))
    fields["binding"] = planned.limits[0].name
    fields["total_bytes"] = planned.plan.total_bytes
    if planned.layers:
        fields["rank"] = rank
        fields["layers"] = planned.layers
        fields["bytes_sent_per_token"] = planned.bytes_sent_per_token
    return fields


def _lines(rank: int, planned: RankPlan) -> Iterator[str]:
    plan = planned.plan
    if planned.layers:
        sent = planned.bytes_sent_per_token
        yield f"Rank {rank}: layers {planned.layer_ranges}. It sends {sent:,} bytes a token."
    totals = {"total": plan.total_bytes, "budget": plan.budget_bytes}
    for name, size in (plan.parts | totals).items():
        yield f"{name:<16}{format_size(size):>12}"
    yield ""
    revision = f"Revision {plan.revision}. " if plan.revision else ""
    yield (
        f"{revision}{plan.slots:,} of {planned.num_experts:,} experts in memory."
        f" {plan.contexts} x {plan.context_length:,} tokens of {plan.kv} context, in waves of"
        f" {plan.wave:,}, on {plan.backend}, with the slots in {plan.slot_memory} memory."
        f" Draft: {plan.draft}."
    )
    yield ""
    yield from describe_limits(planned.limits)


def describe_limits(limits: Sequence[Limit]) -> Iterator[str]:
    """Yield a line for each limit. The lowest also says how to raise it."""
    binding = min(limits, key=lambda limit: limit.bytes)
    for limit in limits:
        verdict = f"  binds. {limit.remedy}" if limit is binding else ""
        yield f"{limit.name:<18}{format_size(limit.bytes):>10}{verdict}"
