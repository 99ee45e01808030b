"""From a verb's flags to an open engine: choose the model, load it, and report on stderr."""

from __future__ import annotations

import argparse
import logging
import os
import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from dsv41_stream import Engine, EngineConfig, InputError, Plan
from dsv41_stream.api.ranks import is_follower, run_follower
from dsv41_stream.common.published import locate
from dsv41_stream.common.sizes import format_size
from dsv41_stream.common.types import Progress as OnProgress
from dsv41_stream.tools.demo import demo_model
from dsv41_stream.tools.published import how_to_get_a_model, pulled_model

from .common.console import Progress, notice
from .common.flags import add_flags, add_model, from_flags
from .common.ranks import ending_with_peers
from .common.signals import closing_undisturbed

WATCH_SECONDS = 2.0
NOTICEABLE_STALL_MS = 100


def add_engine_options(parser: argparse.ArgumentParser, warm_start: bool = True) -> None:
    """Add MODEL and the engine's flags. `warm_start` is that flag's default for this verb."""
    add_model(
        parser,
        "a GGUF file, any of its shards, or a pulled name such as q2 (default: $DSV41_MODEL, "
        "then the model that `pull` fetched, then the demo)",
    )
    add_flags(parser, "engine", EngineConfig)
    parser.set_defaults(warm_start=warm_start)


def engine_options(args: argparse.Namespace) -> EngineConfig:
    """The engine's options from the parsed flags. Raises InputError for a bad value."""
    return from_flags(EngineConfig, args)


def model_path(args: argparse.Namespace, unfinished: bool = False) -> Path:
    """The model to run: MODEL, $DSV41_MODEL, a pulled file, or else the demo.

    `unfinished` also accepts a partial download.
    """
    if args.model == "":
        raise InputError("MODEL is empty. Give the path of a GGUF file, or leave it out.")
    if named := args.model or os.environ.get("DSV41_MODEL"):
        return locate(named, unfinished)
    if pulled := pulled_model(unfinished):
        notice(f"Using {pulled}.")
        return pulled
    notice(
        "This is the demo model, Granite 3.1 1B-A400M, and not DeepSeek-V4.1. "
        + how_to_get_a_model()
    )
    return demo_model()


def print_plan(plan: Plan) -> None:
    """Print what the planner chose, and its notes."""
    revision = f" Revision: {plan.revision}." if plan.revision else ""
    notice(
        f"Device: {plan.device}. Backend: {plan.backend}. Slots: {plan.slots:,} in "
        f"{plan.slot_memory} memory. Budget: {format_size(plan.budget_bytes)}. Context: "
        f"{plan.context_length:,} tokens.{revision}"
    )
    for note in plan.notes:
        notice(note)


@contextmanager
def _watch_gpu_stalls(engine: Engine) -> Iterator[None]:
    """Warn when the GPU's driver stalls the engine. This takes a thread that is not stalled."""
    stop = threading.Event()

    def watch() -> None:
        reported = 0
        stopping = False
        while not stopping:
            stopping = stop.wait(WATCH_SECONDS)
            evicted = engine.stats().evicted_ms
            if evicted - reported >= NOTICEABLE_STALL_MS:
                notice(
                    f"The GPU's driver stopped its work for {(evicted - reported) / 1000:.1f} s, "
                    "as it does when Linux moves memory that the GPU maps. `dsv41-stream doctor` "
                    "shows whether the slots can be pinned; `--slot-memory device` needs no pin."
                )
                reported = evicted

    if engine.plan.backend != "triton":
        yield
        return
    thread = threading.Thread(target=watch, name="stalls", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


class _NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # a closed terminal must not fail the engine
            notice(record.getMessage())


_NOTICES = _NoticeHandler(logging.WARNING)


def load_engine(path: Path, config: EngineConfig, on_progress: OnProgress | None = None) -> Engine:
    """`Engine.open` with a progress bar. From here on, the library's warnings go to stderr."""
    logging.getLogger("dsv41_stream").addHandler(_NOTICES)
    with Progress("Loading", also=on_progress) as progress:
        return Engine.open(path, **vars(config), progress=progress)


@contextmanager
def open_engine(
    args: argparse.Namespace, on_progress: OnProgress | None = None
) -> Iterator[Engine]:
    """Open the engine that the flags describe, and close it afterwards, even at a signal."""
    config = engine_options(args)  # checked before any download
    engine = load_engine(model_path(args), config, on_progress)
    try:
        with_peers = ending_with_peers(engine) if config.distributed else nullcontext()
        with closing_undisturbed(engine), _watch_gpu_stalls(engine), with_peers:
            print_plan(engine.plan)
            yield engine
    finally:
        if engine.telemetry_error:
            notice(engine.telemetry_error)


def run_as_rank(args: argparse.Namespace) -> None:
    """Rank 0 runs the verb, and the others run their layers for it."""
    config = engine_options(args)
    if not is_follower(config):
        args.verb(args)
        return
    path = model_path(args)
    with ExitStack() as loading:
        progress = loading.enter_context(Progress("Loading"))

        def on_loaded(plan: Plan) -> None:
            loading.close()
            print_plan(plan)

        run_follower(path, config, progress=progress, announce=notice, on_loaded=on_loaded)


def preload(engine: Engine, on_progress: OnProgress | None = None) -> None:
    """Load all experts now if they fit, with a progress bar."""
    with Progress("Loading experts", also=on_progress) as progress:
        engine.preload(progress)


def peak_memory() -> int:
    """This process's peak resident memory in bytes. `getrusage` would include its parent's."""
    match = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(match[1]) << 10 if match else 0
