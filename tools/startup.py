"""What the verbs share: the engine's flags, notices and progress bars."""

from __future__ import annotations

import argparse
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dsv41_stream import Engine, InputError
from dsv41_stream.common.sizes import format_size
from dsv41_stream.config import EngineConfig
from dsv41_stream.core.engine_core import Callbacks
from dsv41_stream.core.engine_thread import EngineThread
from dsv41_stream.distributed.member import world_of
from dsv41_stream.memory import host
from dsv41_stream.memory.plan import Plan
from dsv41_stream.tools.demo import demo_model
from dsv41_stream.tools.published import how_to_get_a_model, pulled_model

from .common.console import Progress, notice
from .common.flags import add_flags, from_flags
from .common.ranks import ending_with_peers
from .common.signals import closing_undisturbed

WATCH_SECONDS = 2.0
NOTICEABLE_STALL_MS = 100


def add_engine_options(parser: argparse.ArgumentParser, warm_start: bool = True) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="a GGUF file, or any of its shards (default: $DSV41_MODEL, then the model that "
        "`pull` fetched, then the demo)",
    )
    add_flags(parser, "engine", EngineConfig)
    parser.set_defaults(warm_start=warm_start)


def engine_options(args: argparse.Namespace) -> EngineConfig:
    return from_flags(EngineConfig, args)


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
