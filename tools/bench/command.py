"""`dsv41-stream bench`: prefill and decode speed, against the hardware's limits or llama.cpp."""

from __future__ import annotations

import argparse
import json
import statistics
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from dsv41_stream import InputError
from dsv41_stream.common.published import locate
from dsv41_stream.common.sizes import format_size, parse_size
from dsv41_stream.memory import host
from dsv41_stream.runtime.models.registry import open_model
from dsv41_stream.tools.common import drive
from dsv41_stream.tools.common.console import notice
from dsv41_stream.tools.common.flags import count
from dsv41_stream.tools.startup import add_engine_options, engine_options, model_path

from .limits import memory_bandwidth, speed_limits
from .peer import BATCHED, run_peer
from .processes import MemoryCap, run_own

PHASES = ("prefill", "decode")
MAX_PARALLEL = 256  # each takes a thread


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-p",
        "--prompt-tokens",
        type=count,
        default=512,
        metavar="N",
        help="tokens to prefill (default: 512)",
    )
    add(
        "-n",
        "--max-tokens",
        type=count,
        default=64,
        metavar="N",
        help="tokens to decode (default: 64)",
    )
    add(
        "-r",
        "--repeats",
        type=count,
        default=3,
        metavar="N",
        help="runs; the median is reported (default: 3)",
    )
    add("-f", "--file", help="use the prompt in this file and the draft, not random tokens")
    add(
        "--parallel",
        type=count,
        metavar="N",
        help="run N conversations at once, and report their total speed",
    )
    add(
        "--peer",
        type=Path,
        metavar="PATH",
        help="compare with this llama-bench (llama-batched-bench for --parallel). With "
        "--mem-budget, both start with a cold cache under that memory limit",
    )
    add("--peer-model", metavar="FILE", help="the same weights in the peer's layout")
    add(
        "--peer-args",
        default="",
        metavar="TEXT",
        help="more flags for the peer, such as --peer-args='--repack 0'",
    )
    add("--json", action="store_true", help="print one JSON object")
    add_engine_options(parser, warm_start=False)


def run(args: argparse.Namespace) -> None:
    options = engine_options(args)
    if 0 in (args.prompt_tokens, args.max_tokens, args.repeats, args.parallel):
        raise InputError("-p, -n, -r and --parallel must each be 1 or more.")
    if (args.parallel or 0) > MAX_PARALLEL:
        raise InputError(f"--parallel is {args.parallel:,}. Give {MAX_PARALLEL} or less.")
    if args.peer and args.peer.name == BATCHED:
        args.parallel = args.parallel or 1
    if args.peer and args.file:
        raise InputError("llama-bench feeds random tokens, which route unlike text. Leave out -f.")
    if args.peer and options.distributed:
        raise InputError("--peer opens a new engine for each run. Leave out --distributed.")
    if args.peer or (options.draft == "auto" and not args.file):
        options.draft = "off"  # the peer has none, and nothing can guess random tokens
    path = model_path(args)
    with closing(open_model(path)) as model:  # the limits are those of plain decoding
        job = {
            "model": str(path),
            "options": vars(options),
            "file": args.file,
            "prompt_tokens": args.prompt_tokens,
            "max_tokens": args.max_tokens,
            "repeats": args.repeats,
            "parallel": args.parallel,
            "cold": False,
            "profile": True,
        }
        report = _alternate(args, job, options.thread_count) if args.peer else run_own(job)
        if not report["memory_bytes_s"]:
            report["memory_bytes_s"] = memory_bandwidth(
                options.thread_count, report["budget_bytes"]
            )
        report["disk_bytes_s"] = drive.expert_speed(model.experts)
        for phase in PHASES:
            report[f"{phase}_tok_s"] = statistics.median(report[phase]["runs_tok_s"])
            if not options.distributed:  # this machine reads only its share
                report[phase] |= speed_limits(model, report, phase)
    print(json.dumps(report) if args.json else "\n".join(_describe(report)))


def _alternate(args: argparse.Namespace, job: dict[str, Any], threads: int) -> dict[str, Any]:
    """Alternate runs of the peer and the engine, each in its own process to free its memory."""
    size = args.mem_budget and parse_size(args.mem_budget, host.probe(gpu=False).total)
    peer_model = locate(args.peer_model) if args.peer_model else Path(job["model"])
    ours = []
    theirs = []
    with closing(MemoryCap(size, [Path(job["model"]), peer_model])) as cap:
        for number in range(1, args.repeats + 1):
            notice(f"Run {number} of {args.repeats}")
            theirs.append(run_peer(args, peer_model, threads, cap))
            changes = {"repeats": 1, "cold": bool(size), "profile": number == args.repeats}
            ours.append(run_own(job | changes, cap))
    report: dict[str, Any] = ours[-1] | {"cap_bytes": size}
    for phase in PHASES:
        own = [run[phase]["runs_tok_s"][0] for run in ours]
        peer = [run[phase] for run in theirs]
        ratio = statistics.median(a / b for a, b in zip(own, peer, strict=True))
        report[phase] |= {"runs_tok_s": own, "peer_runs_tok_s": peer, "peer_ratio": ratio}
    return report


def _describe(report: dict[str, Any]) -> Iterator[str]:
    yield (
        f"{report['backend']} backend, {report['slots']:,} slots. Memory reads "
        f"{report['memory_bytes_s'] / 1e9:.1f} GB/s, and the disk "
        f"{report['disk_bytes_s'] / 1e9:.2f} GB/s."
    )
    if report["parallel"] > 1:
        yield f"Speeds are the total of {report['parallel']} conversations."
    for phase in PHASES:
        own = report[phase]
        speed = report[f"{phase}_tok_s"]
        headline = f"\n{phase} {own['tokens']:,}: {speed:,.2f} tokens/s"
        if "limit_tok_s" in own:
            headline += (
                f", {own['share_of_limit']:.0%} of the {own['limit_tok_s']:,.1f} that the "
                f"{own['limited_by']} allows"
            )
        yield headline
        if own["bytes_read_per_token"]:
            yield f"  reads {format_size(round(own['bytes_read_per_token']))} a token from disk"
        if shares := own.get("breakdown"):
            yield "  " + ", ".join(f"{name} {share:.1%}" for name, share in shares.items())
        if "peer_ratio" in own:
            peer = statistics.median(own["peer_runs_tok_s"])
            yield f"  peer {peer:,.2f} tokens/s: ours is {own['peer_ratio']:.2f} times as fast"
    if draft := report.get("draft"):
        yield f"  {draft['accepted_tokens']:,} of {draft['drafted_tokens']:,} drafts accepted"
        if "speedup" in draft:
            yield f"  {draft['speedup']:.2f} times as fast as without the draft"
