"""`dsv41-stream plan`."""

import argparse
import json
from collections.abc import Iterator, Sequence
from contextlib import closing

from dsv41_stream.config import EngineConfig
from dsv41_stream.errors import InputError
from dsv41_stream.memory import host
from dsv41_stream.memory.plan import make_plan
from dsv41_stream.memory.sizes import format_size, parse_size
from dsv41_stream.runtime.backends import choose_backend
from dsv41_stream.runtime.backends.base import BackendSpec
from dsv41_stream.runtime.backends.gpu.spec import strix_halo_spec
from dsv41_stream.runtime.models.registry import open_model

from .options import add_engine_options, engine_options, model_path, notice


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_options(parser)
    parser.add_argument("--host-memory", metavar="SIZE", help="plan for a machine with this much")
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
    spec, machine = _machine(options, args.host_memory)
    path = model_path(args, unfinished=True)
    model = open_model(path, options.draft_file, options.revision, allow_truncated=True)
    with closing(model):
        plan = make_plan(model, options, spec, machine)
    for note in plan.notes:
        notice(note)
    if args.json:
        public = {key: value for key, value in vars(plan).items() if not key.startswith("_")}
        limits = {"limits": list(map(vars, plan._limits)), "binding": plan._limits[0].name}
        print(json.dumps(public | limits | {"total_bytes": plan.total_bytes}))
        return
    for name, size in [
        *plan.parts.items(),
        ("total", plan.total_bytes),
        ("budget", plan.budget_bytes),
    ]:
        print(f"{name:<16}{format_size(size):>12}")
    revision = f"Revision {plan.revision}. " if plan.revision else ""
    print(
        f"\n{revision}{plan.slots:,} of {model.experts.count:,} experts in memory."
        f" {plan.contexts} x {plan.context_length:,} tokens of {plan.kv} context, in waves of"
        f" {plan.wave:,}, on {plan.backend}, with the slots in {plan.slot_memory} memory."
    )
    print("", *describe_limits(plan._limits), sep="\n")


def describe_limits(limits: Sequence[host.Limit]) -> Iterator[str]:
    binding = min(limits, key=lambda limit: limit.bytes)
    for limit in limits:
        verdict = f"  binds. {limit.remedy}" if limit is binding else ""
        yield f"{limit.name:<18}{format_size(limit.bytes):>10}{verdict}"
