"""`dsv41-stream plan`."""

import argparse
import json
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

from dsv41_stream.common.sizes import format_size, parse_size
from dsv41_stream.config import EngineConfig
from dsv41_stream.core.loading import open_configured
from dsv41_stream.distributed.link import printable
from dsv41_stream.distributed.member import Member, world_of
from dsv41_stream.distributed.peers import Peers
from dsv41_stream.distributed.planning import Share, describe_layers, share_out
from dsv41_stream.errors import InputError
from dsv41_stream.memory import host
from dsv41_stream.memory.plan import Plan, make_plan
from dsv41_stream.runtime.backends import choose_backend
from dsv41_stream.runtime.backends.base import BackendSpec
from dsv41_stream.runtime.backends.gpu.spec import strix_halo_spec
from dsv41_stream.runtime.models.base import Model
from dsv41_stream.runtime.weights.mirror_check import unfit_mirrors
from dsv41_stream.tools.common.console import notice
from dsv41_stream.tools.common.flags import count
from dsv41_stream.tools.startup import add_engine_options, engine_options, model_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_options(parser)
    parser.add_argument("--host-memory", metavar="SIZE", help="plan for a machine with this much")
    parser.add_argument("--ranks", type=count, metavar="N", help="plan for N such machines")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _machine(options: EngineConfig, host_memory: str | None) -> tuple[BackendSpec, host.Host]:
    if host_memory is None:
        spec = choose_backend(options.backend, options.thread_count)
        return spec, host.probe(gpu=spec.name == "triton")
    size = parse_size(host_memory, host.probe(gpu=False).total)
    try:
        spec = choose_backend(options.backend, options.thread_count)
    except InputError:
        if options.backend != "triton":
            raise
        spec = strix_halo_spec()
        notice("No GPU can be used here, so this plan is for a Strix Halo with stock settings.")
    return spec, host.of_size(size, gpu=spec.shares_memory)


def run(args: argparse.Namespace) -> None:
    options = engine_options(args)
    if args.ranks == 0:
        raise InputError("--ranks is 0. Give 1 or more.")
    world = None if args.ranks else world_of(options)
    spec, machine = _machine(options, args.host_memory)
    path = model_path(args, unfinished=True)
    with closing(open_configured(path, options, allow_truncated=True)) as model:
        mirror_notes = unfit_mirrors(model.files.files, options.mirrors)
        if world:
            notice(f"Waiting for all {world.size} ranks at {world.address}.")
            with Peers(world, poll=lambda: None) as peers:
                own = _share_report(Member(peers, model, options).plan(spec, machine))
                reports = peers.gather(own)
                peers.leave_together()
        elif (args.ranks or 1) > 1:
            shares = share_out(model, options, spec, machine, args.ranks, range(args.ranks), list)
            reports = list(map(_share_report, shares))
        else:
            reports = [_report(make_plan(model, options, spec, machine), model)]
    if world and world.rank:
        for note in mirror_notes:  # they are about this machine's drives
            notice(printable(note))
        return
    reports[0]["json"]["notes"] = [*reports[0]["json"]["notes"], *mirror_notes]
    for note in dict.fromkeys(note for report in reports for note in report["json"]["notes"]):
        notice(printable(note))
    if args.json:
        plans = [report["json"] for report in reports]
        print(json.dumps(plans[0] | {"ranks": plans} if len(plans) > 1 else plans[0]))
    else:
        print("\n\n".join("\n".join(map(printable, report["lines"])) for report in reports))


def _report(plan: Plan, model: Model) -> dict[str, Any]:
    """What --json prints, and the lines that are printed otherwise."""
    public = {key: value for key, value in vars(plan).items() if not key.startswith("_")}
    public["limits"] = list(map(vars, plan._limits))
    public["binding"] = plan._limits[0].name
    public["total_bytes"] = plan.total_bytes
    sizes = [*plan.parts.items(), ("total", plan.total_bytes), ("budget", plan.budget_bytes)]
    lines = [f"{name:<16}{format_size(size):>12}" for name, size in sizes]
    revision = f"Revision {plan.revision}. " if plan.revision else ""
    summary = (
        f"{revision}{plan.slots:,} of {model.experts.count:,} experts in memory."
        f" {plan.contexts} x {plan.context_length:,} tokens of {plan.kv} context, in waves of"
        f" {plan.wave:,}, on {plan.backend}, with the slots in {plan.slot_memory} memory."
    )
    return {"json": public, "lines": [*lines, "", summary, "", *describe_limits(plan._limits)]}


def _share_report(share: Share) -> dict[str, Any]:
    shard = share.shard
    report = _report(share.plan, shard.model)
    sent = shard.bytes_sent(share.plan._sizes)
    report["json"] |= {"rank": shard.rank, "layers": shard.layers, "bytes_sent_per_token": sent}
    report["lines"].insert(
        0, f"Rank {shard.rank}: layers {describe_layers(shard)}. It sends {sent:,} bytes a token."
    )
    return report


def describe_limits(limits: Sequence[host.Limit]) -> Iterator[str]:
    binding = min(limits, key=lambda limit: limit.bytes)
    for limit in limits:
        verdict = f"  binds. {limit.remedy}" if limit is binding else ""
        yield f"{limit.name:<18}{format_size(limit.bytes):>10}{verdict}"
