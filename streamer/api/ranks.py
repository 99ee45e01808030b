"""Runs a process as a follower: a rank other than 0, which only runs its layers for rank 0."""

from __future__ import annotations

from collections.abc import Callable

from dsv41_stream.common.types import FilePath, Progress
from dsv41_stream.config import EngineConfig
from dsv41_stream.core.engine_thread import EngineThread
from dsv41_stream.core.lifecycle import Callbacks
from dsv41_stream.distributed.world import rank_of_process
from dsv41_stream.memory.plan import Plan


def is_follower(config: EngineConfig) -> bool:
    """Whether `config` is distributed, and RANK is not 0."""
    return rank_of_process(config) > 0


def run_follower(
    path: FilePath,
    config: EngineConfig,
    *,
    progress: Progress,
    announce: Callable[[str], object],
    on_loaded: Callable[[Plan], object],
) -> None:
    """Load this rank's layers, and run them until rank 0 closes its engine.

    `Engine.open` does the same on a follower, but cannot report between the two.
    """
    thread = EngineThread(path, config, Callbacks(progress, on_record=None, announce=announce))
    recorder = thread.life.opened.recorder
    try:
        on_loaded(thread.life.opened.plan)
        thread.follow_rank_0()
    finally:
        thread.close()
        if recorder.error:
            announce(recorder.error)
