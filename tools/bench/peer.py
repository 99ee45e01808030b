"""llama.cpp's two benchmarks: their flags, and the speeds in their output."""

from __future__ import annotations

import argparse
import json
import os
import shlex
from pathlib import Path

from dsv41_stream import InputError, StreamError

from .processes import MemoryCap, output_of

SINGLE = "llama-bench"
BATCHED = "llama-batched-bench"
CONTEXT_UNIT = 256  # llama.cpp pads each sequence's cache to a multiple of this


def peer_program(args: argparse.Namespace) -> Path:
    """The program to run. With --parallel, llama-batched-bench is found beside llama-bench."""
    program: Path = args.peer.expanduser().absolute()
    if args.parallel and program.name == SINGLE:
        program = program.with_name(BATCHED)
    if not (program.is_file() and os.access(program, os.X_OK)):
        raise InputError(f"{program} is not a program. Give the path of {_name(args)}.")
    return program


def run_peer(
    args: argparse.Namespace, model: Path, threads: int, cap: MemoryCap
) -> dict[str, float]:
    """Run the peer once. Returns tokens a second for `prefill` and `decode`."""
    program = str(peer_program(args))
    flags = _batched_flags(args, threads) if args.parallel else _single_flags(args, threads, cap)
    command = [program, "-m", str(model), *flags.split(), *shlex.split(args.peer_args)]
    output = output_of(program, cap.wrap(command))
    try:
        return _batched_speeds(output) if args.parallel else _single_speeds(output)
    except (ValueError, KeyError, TypeError) as error:
        raise StreamError(
            f"{program} did not print the output of {_name(args)}. Check the path."
        ) from error


def _name(args: argparse.Namespace) -> str:
    return BATCHED if args.parallel else SINGLE


def _single_flags(args: argparse.Namespace, threads: int, cap: MemoryCap) -> str:
    flags = f"-p {args.prompt_tokens} -n {args.max_tokens} -t {threads} -r 1 -o json"
    return f"{flags} --no-warmup" if cap.folder else flags


def _single_speeds(output: str) -> dict[str, float]:
    tests = json.loads(output)
    speeds = {"prefill" if test["n_prompt"] else "decode": test["avg_ts"] for test in tests}
    return {phase: float(speeds[phase]) for phase in ("prefill", "decode")}


def _batched_flags(args: argparse.Namespace, threads: int) -> str:
    each = (args.prompt_tokens + args.max_tokens) // CONTEXT_UNIT * CONTEXT_UNIT + CONTEXT_UNIT
    return (
        f"-npp {args.prompt_tokens} -ntg {args.max_tokens} -npl {args.parallel} "
        f"-c {each * args.parallel} -t {threads} -tb {threads} --output-format jsonl"
    )


def _batched_speeds(output: str) -> dict[str, float]:
    [test] = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    return {"prefill": float(test["speed_pp"]), "decode": float(test["speed_tg"])}
