"""Joins the stages of a decode step, so that the backend runs many layers in one call."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dsv41_stream.expert_store.visits import VisitLog
from dsv41_stream.runtime.backends.base import Backend, LoopProgram, Moe, Program

from .stages import Stage


class DecodeLoop(NamedTuple):
    """Stages that run in one call to C. It returns early for a slow read or many misses."""

    stages: list[Program | Moe]
    program: LoopProgram
    log: VisitLog


def join_stages(backend: Backend, stages: Iterable[Stage]) -> Iterator[Stage | DecodeLoop]:
    """Puts a loop in place of each run of programs and MoE layers, if the backend has loops."""
    for can_join, group in itertools.groupby(stages, _can_join):
        run = list(group)
        joinable = [stage for stage in run if callable(stage) or isinstance(stage, Moe)]
        shapes = [(s.routes[0].rows, s.routes[0].cols) for s in joinable if isinstance(s, Moe)]
        if can_join and len(set(shapes)) == 1 and (program := backend.compile_loop(joinable)):
            yield DecodeLoop(joinable, program, VisitLog.for_visits(len(shapes), *shapes[0]))
        else:
            yield from run


def _can_join(stage: Stage) -> bool:
    return callable(stage) or (isinstance(stage, Moe) and len(stage.routes) == 1)
