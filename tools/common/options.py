"""What the verbs share: the engine's flags, notices and progress bars."""

from __future__ import annotations

import argparse
import dataclasses
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dsv41_stream import Engine, InputError
from dsv41_stream.config import CHOICES, EngineConfig
from dsv41_stream.core.engine_core import Callbacks
from dsv41_stream.core.engine_thread import EngineThread
from dsv41_stream.distributed.member import world_of
from dsv41_stream.memory import host
from dsv41_stream.memory.plan import Plan
from dsv41_stream.memory.sizes import format_size
from dsv41_stream.tools.demo import demo_model
from dsv41_stream.tools.published import how_to_get_a_model, pulled_model

from .console import Progress as Progress
from .console import notice as notice
from .ranks import ending_with_peers
from .signals import closing_undisturbed

WATCH_SECONDS = 2.0
NOTICEABLE_STALL_MS = 100

_HELP = {
    "mem_budget": "most memory to use, such as 96G or 80%% (default: what the host can spare)",
    "context_length": "most tokens in a context, such as 32768 or 32K (default: suits the budget)",
    "contexts": "how many contexts may be open (default: 4, or 8 for serve, as the budget allows)",
    "kv": "format of the attention cache",
    "dense": "narrow the large dense matrices as they load: faster, and a little less accurate",
    "tail": "bounded runs the late layers on a prompt's last window only: faster, and approximate",
    "vision": "read images with this encoder file",
    "backend": "what computes",
    "cache_slots": "experts held in memory (default: as many as fit)",
    "wave": "prompt tokens that go through a layer together (default: suits the budget)",
    "policy": "which expert is evicted first",
    "revision": "which of DeepSeek's revisions the file holds",
    "slot_memory": "where a GPU keeps the experts: pinned host memory, or its own",
    "io": "how the model file is read",
    "threads": "threads of the cpu backend (default: one for each core)",
    "telemetry": "record routes and timings in this JSON Lines file; .zst compresses it",
    "state_dir": "keep conversations in this folder when they leave memory",
    "state_size": "that folder's cap (default: %(default)s)",
    "draft": "decode with this DSpark draft file, or `copy` for drafts copied from the context",
}
_METAVARS = {
    "mem_budget": "SIZE",
    "telemetry": "FILE",
    "draft": "FILE",
    "vision": "FILE",
    "state_dir": "FOLDER",
    "state_size": "SIZE",
}


def count(text: str) -> int:
    """A whole number as people type it: 32768, 32,768 or 32K."""
    match = re.fullmatch(
        r"(\d{1,18})\s*([km]?)", re.sub(r"[,_](?=\d{3})", "", text.strip().lower())
    )
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a count, such as 4096 or 32K")
    return int(match[1]) << {"": 0, "k": 10, "m": 20}[match[2]]


def add_engine_options(parser: argparse.ArgumentParser, warm_start: bool = True) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="a GGUF file, or any of its shards (default: $DSV41_MODEL, then the model that "
        "`pull` fetched, then the demo)",
    )
    parser.set_defaults(serving=False)
    group = parser.add_argument_group("engine")
    for name, text in _HELP.items():
        kind: dict[str, Any] = {"metavar": _METAVARS.get(name, "N")}
        if name in CHOICES:
            kind = {"choices": list(CHOICES[name]), "type": str.lower}
            text += " (default: %(default)s)"
        elif name not in _METAVARS:
            kind["type"] = count
        group.add_argument(
            f"--{name.replace('_', '-')}", default=getattr(EngineConfig, name), help=text, **kind
        )
    group.add_argument(
        "--mirror",
        dest="mirrors",
        action="append",
        default=[],
        metavar="PATH",
        help="a copy of the model on another drive, which shares the reads (repeatable)",
    )
    group.add_argument(
        "--distributed",
        action="store_true",
        help="share the layers with the machines that torchrun's variables describe",
    )
    group.add_argument(
        "--warm-start",
        action=argparse.BooleanOptionalAction,
        default=warm_start,
        help="remember this model's hot experts, and load them first at the next start",
    )


def engine_options(args: argparse.Namespace) -> EngineConfig:
    """An option for which the verb has no flag keeps its default."""
    names = {field.name for field in dataclasses.fields(EngineConfig)}
    return EngineConfig(**{name: value for name, value in vars(args).items() if name in names})


def model_path(args: argparse.Namespace, unfinished: bool = False) -> Path:
    if args.model == "":
        raise InputError("MODEL is empty. Give the path of a GGUF file, or leave it out.")
    if named := args.model or os.environ.get("DSV41_MODEL"):
        return Path(os.path.expanduser(named))
    if pulled := pulled_model(unfinished):
        notice(f"Using {pulled}.")
        return pulled
    notice(
        "This is the demo model, Granite 3.1 1B-A400M, and not DeepSeek-V4.1. "
        + how_to_get_a_model()
    )
    return demo_model()


def describe_start(plan: Plan) -> None:
    revision = f" Revision: {plan.revision}." if plan.revision else ""
    notice(
        f"Device: {plan.device}. Backend: {plan.backend}. Slots: {plan.slots:,} in "
        f"{plan.slot_memory} memory. Budget: {format_size(plan.budget_bytes)}. Context: "
        f"{plan.context_length:,} tokens.{revision}"
    )
    for note in plan.notes:
        notice(note)


@contextmanager
def _warning_of_stalls(plan: Plan) -> Iterator[None]:
    """A thread of its own, since the engine's is the one that stalls."""
    stop = threading.Event()

    def watch(reported: int) -> None:
        stopping = False
        while not stopping:
            stopping = stop.wait(WATCH_SECONDS)
            evicted = host.evicted_ms() or 0
            if evicted - reported >= NOTICEABLE_STALL_MS:
                notice(
                    f"The GPU's driver stopped its work for {(evicted - reported) / 1000:.1f} s, "
                    "as it does when Linux moves memory that the GPU maps. `dsv41-stream doctor` "
                    "shows whether the slots can be pinned; `--slot-memory device` needs no pin."
                )
                reported = evicted

    at_start = host.evicted_ms() if plan.backend == "triton" else None
    if at_start is None:
        yield
        return
    thread = threading.Thread(target=watch, args=[at_start], name="stalls", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@contextmanager
def open_engine(args: argparse.Namespace) -> Iterator[Engine]:
    options = engine_options(args)  # checked before any download
    path = model_path(args)
    with Progress("Loading") as progress:
        engine = Engine(path, options, Callbacks(progress, on_record=None, announce=notice))
    try:
        with (
            closing_undisturbed(engine),
            _warning_of_stalls(engine.plan),
            ending_with_peers(engine),
        ):
            describe_start(engine.plan)
            yield engine
    finally:
        if engine.telemetry_error:
            notice(engine.telemetry_error)


def run_as_rank(args: argparse.Namespace) -> None:
    """Rank 0 runs the verb, and the others run their layers for it."""
    config = engine_options(args)
    world = world_of(config)
    if not (world and world.rank):
        args.verb(args)
        return
    path = model_path(args)
    with Progress("Loading") as progress:
        thread = EngineThread(path, config, Callbacks(progress, on_record=None, announce=notice))
    describe_start(thread.core.plan)
    recorder = thread.core.loaded.recorder
    try:
        thread.follow_rank_0()
    finally:
        if recorder.error:
            notice(recorder.error)


def preload(engine: Engine) -> None:
    with Progress("Loading experts") as progress:
        engine.preload(progress)


def peak_memory() -> int:
    """This process's largest resident size. `getrusage` would include its parent's."""
    match = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(match[1]) << 10 if match else 0
