"""Tests one unit: it must agree with `reference`, and give a token the same bits in any batch."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dsv41_stream.runtime.backends.base import BoundSegment, Program
from dsv41_stream.runtime.backends.gpu.workload import Unit
from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.graph.views import Space, View

from .far_offsets import FarOffsets
from .trial import Open, bytes_of
from .unit_trials import CACHES, unit_trial


class LastToken(NamedTuple):
    """A trial's operations, cut down to the last token of its batch."""

    ops: Sequence[ops.Op]
    views: Sequence[View]  # that token's rows of each buffer, and the cache rows that it writes
    row: int  # its place in the batch


def fault_of(unit: Unit, open_backend: Open) -> str | None:
    """What is wrong with the unit's binaries, or None. Prefill's workspace lies in the slots."""
    trial = unit_trial(unit)
    last = _last_token(trial.ops, trial.position)
    far_offsets = partial(FarOffsets, open_backend, borrowed=not unit.decoding)
    with trial.opened(far_offsets) as (backend, cache):
        state = backend.new_state()
        whole = [BoundSegment(state, trial.position)]
        backend.bind(whole)
        trial.write_inputs(backend)
        before = trial.memory_of(backend)
        program = backend.compile(trial.ops, decoding=unit.decoding)
        trial.execute(backend, cache, program)
        if unit.decoding:  # the second run replays a graph
            trial.write_inputs(backend)
            trial.execute(backend, cache, program)
        in_batch = trial.memory_of(backend)

        def differs(last: LastToken, program: Program, segments: list[BoundSegment]) -> bool:
            """Whether the last token gets other bits when it is run again in this way."""
            for view in last.views:
                backend.write(view, bytes_of(view, before))
            backend.bind(segments)
            trial.execute(backend, cache, program)
            backend.bind(whole)
            again = trial.memory_of(backend)
            return not all(
                np.array_equal(bytes_of(view, again), bytes_of(view, in_batch))
                for view in last.views
            )

        fault = None
        if last:
            own = BoundSegment(state, trial.position + last.row)
            if differs(last, backend.compile(last.ops, decoding=unit.decoding), [own]):
                fault = "a token has other bits alone than in a batch"
            elif unit.decoding and Space.STATE in before:
                others = BoundSegment(backend.new_state(), trial.position, last.row)
                if differs(last, program, [others, own]):
                    fault = "a token has other bits beside another conversation"
    return trial.compare(in_batch) or fault


def _token_views(op: ops.Op) -> dict[str, View]:
    """The operation's buffers that have a row, or a few, for each token."""
    shared = CACHES if isinstance(op, ops.PositionalOp) else ("slot_of",)
    return {
        name: view
        for name, view in op._asdict().items()
        if isinstance(view, View) and view.rows and view.space is Space.WORK and name not in shared
    }


def _last_token(batch: Sequence[Any], position: int) -> LastToken | None:
    """None unless the operations all take the same tokens, and more than one."""
    if any(isinstance(op, ops.VisionOp) for op in batch):  # an image's rows are never apart
        return None
    counts = {min(view.rows for view in _token_views(op).values()) for op in batch}
    starts = {op.at for op in batch if isinstance(op, ops.PositionalOp)}
    if len(counts) > 1 or len(starts) > 1 or counts == {1}:
        return None
    [count] = counts
    row = max(starts, default=0) + count - 1
    alone = []
    views: list[View] = []
    for op in batch:
        cut = {}
        for name, view in _token_views(op).items():
            per_token = view.rows // count
            cut[name] = view.span(view.rows - per_token, per_token)
        views += cut.values()
        if isinstance(op, ops.WriteCache):
            views.append(op.cache.span((position + row) // op.cache.ratio % op.cache.rows, 1))
        at = {"at": 0} if isinstance(op, ops.PositionalOp) else {}
        alone.append(op._replace(**cut | at))
    return LastToken(alone, views, row)
