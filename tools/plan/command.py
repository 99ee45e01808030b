"""Validates a model, and prints its memory plan without loading it."""

import argparse
import json
from collections.abc import Iterator, Sequence
from typing import Any

from dsv41_stream import InputError
from dsv41_stream.api.planning import RankPlan, plan_memory
from dsv41_stream.common.sizes import format_size
from dsv41_stream.memory.host import Limit
from dsv41_stream.tools.common.console import notice
from dsv41_stream.tools.common.flags import count
from dsv41_stream.tools.startup import add_engine_options, engine_options, model_path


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
    if args.json:
        plans = [_as_json(rank, each) for rank, each in enumerate(ranks)]
        print(json.dumps(plans[0] | {"ranks": plans} if len(plans) > 1 else plans[0]))
    else:
        print("\n\n".join("\n".join(_lines(rank, each)) for rank, each in enumerate(ranks)))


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
    )
    yield ""
    yield from describe_limits(planned.limits)


def describe_limits(limits: Sequence[Limit]) -> Iterator[str]:
    """Yield a line for each limit. The lowest also says how to raise it."""
    binding = min(limits, key=lambda limit: limit.bytes)
    for limit in limits:
        verdict = f"  binds. {limit.remedy}" if limit is binding else ""
        yield f"{limit.name:<18}{format_size(limit.bytes):>10}{verdict}"
