"""Trials of a model's own operations: its shapes, types and strides, filled with random values.

Only what cannot change a binary is made smaller: the rows of a cache, and the number of experts.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dsv41_stream.runtime.backends.gpu.workload import Unit
from dsv41_stream.runtime.backends.reference_formats import pack
from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.graph.views import BLOCKS, DType, Space, View

from .trial import EXPERTS, FLOAT, HALF, Trial, matmul_tolerance, typical_weight

POSITION = 1201  # the published windows have wrapped by then, and the selections are full
SELECTION_POSITION = 40001  # more blocks than candidates, and several tiles of ratio-128 rows
DISTINCT_ROWS = 509  # of a large input, which then repeat. A prime, so that no tile repeats
CROWDED_COLUMN = 1024  # a multiple of the columns in the table of `top_k`
PACKED = 0.1  # a value on the edge between two codes of a cache may round either way
ROUNDED = 2e-2  # likewise a few values of revision 1017's attention, which ends in FP8
# Each expert's routes in prefill. A tile's height follows them, so these run every height.
PROMPT_ROUTES = (40, 20, 4, 4, 4)
_MATRICES = ("weight", "gate", "up", "down")
CACHES = ("cache", "inputs", "keys", "values", "extra")
_SELECTIONS = (ops.IndexScores, ops.TopGroups, ops.TopBlocks)


def unit_trial(unit: Unit, position: int | None = None) -> Trial:
    first = unit.ops[0]
    if position is None:
        sees_all = isinstance(first, ops.Attend) and first.extra.rows and not first.selected.rows
        position = SELECTION_POSITION if sees_all or isinstance(first, _SELECTIONS) else POSITION
    rows = max(_rows_reached(op) for op in unit.ops)
    position = max(min(position, unit.context_length - rows), 0)
    ratio = max(map(_group_size, unit.ops))
    if rows < ratio <= position + rows:  # so that the last row ends a group
        position -= (position + rows) % ratio
    trial = Trial(decoding=unit.decoding, position=position)
    trial.slot_alignment = unit.slot_alignment
    trial.slot_memory = "device" if unit.device_slots else "auto"
    trial.compared = (Space.WORK, Space.STATE)  # a copy of the weights could take gigabytes
    moved: dict[View, View] = {}
    for op in unit.ops:
        op = _move(trial, op, moved, end=position + rows)
        trial.ops.append(op)
        _expect(trial, op)
    return trial


def _rows_reached(op: ops.Op) -> int:
    """How far past the step's position the operation looks."""
    if isinstance(op, ops.WriteCache):
        return op.at + op.x.rows
    if isinstance(op, (ops.CompressGroup, ops.Attend, *_SELECTIONS)):
        return op.at + op[0].rows
    return 0


def _group_size(op: ops.Op) -> int:
    """The operation writes something for only one in this many positions."""
    if isinstance(op, ops.WriteCache):
        return op.cache.ratio
    return op.ratio if isinstance(op, ops.CompressGroup) else 1


def _move(trial: Trial, op: Any, moved: dict[View, View], end: int) -> Any:
    """The operation, moved to new buffers of the trial. Views that were equal stay equal."""
    if isinstance(op, ops.RoutedFfn):
        dtypes = op.gate.dtype, op.up.dtype, op.down.dtype
        gate, up, down = trial.experts(dtypes, op.x.cols, op.gate.rows)
        op = op._replace(slot_of=op.slot_of.columns(0, EXPERTS), gate=gate, up=up, down=down)
        if not trial.decoding:
            top_k = op.experts.cols
            tokens = math.ceil(sum(PROMPT_ROUTES) / top_k)
            x, experts = op.x.first(tokens), op.experts.first(tokens)
            op = op._replace(out=op.out.first(tokens * top_k), x=x, experts=experts)
    views = {}
    for name, view in op._asdict().items():
        if not isinstance(view, View) or not view.rows or view.space is Space.SLOTS:
            continue
        if view not in moved or view.space is Space.DENSE:
            can_shrink = view.space is Space.STATE and (name != "extra" or op.selected.rows)
            rows = min(view.rows, end // view.ratio + 1) if can_shrink else view.rows
            room = trial.layouts[view.space].add(1, rows * view.stride // 4 + 16)
            moved[view] = view._replace(offset=room.offset + view.offset % 16, rows=rows)
            _fill(trial, moved[view], _contents(trial, op, name, moved[view]))
        views[name] = moved[view]
    return op._replace(**views)


def _fill(trial: Trial, view: View, rows: NDArray[Any]) -> None:
    for first in range(0, view.rows, len(rows)):
        count = min(len(rows), view.rows - first)
        trial.inputs.append((view.span(first, count), rows[:count]))


def _contents(trial: Trial, op: ops.Op, name: str, view: View) -> NDArray[Any]:
    if view.dtype is DType.I32:
        return _ids(trial, op, name, view)
    rows = min(view.rows, DISTINCT_ROWS)
    if name in _MATRICES and not isinstance(op, ops.Norm):
        return trial.blocks(view.dtype, rows, view.cols)
    if name == "angles":
        angles = trial.rng.uniform(0, 7, (rows, view.cols // 2))
        return np.concatenate([np.cos(angles), np.sin(angles)], 1).astype(np.float32)
    values = trial.rng.standard_normal((rows, view.cols), np.float32)
    if name in CACHES:
        return pack(view.dtype, torch.from_numpy(values), view.row_bytes).numpy()
    if name == "scores" and isinstance(op, ops.TopGroups | ops.TopBlocks):
        values[0] = values[0].round()  # ties
        values[1:2, ::CROWDED_COLUMN] += 9  # which sends `top_k` down its slow path
    if name == "x" and isinstance(op, ops.Ffn | ops.RoutedFfn):
        return 0.3 * values  # so that the clamps cut off some values, and not most
    return values


def _ids(trial: Trial, op: ops.Op, name: str, view: View) -> NDArray[np.int32]:
    """Valid choices where the operation reads some: ascending, and padded with -1."""
    if name == "experts" and not trial.decoding:
        # Dealt down the columns, so that each token has experts with many routes and with few.
        routes = np.arange(EXPERTS, dtype=np.int32).repeat(PROMPT_ROUTES)
        dealt = np.resize(routes, (view.cols, view.rows)).T  # [tokens, top_k]
        return np.sort(dealt)[::-1].copy()  # the last token has the expert with the most
    ids = np.full((view.rows, view.cols), -1, np.int32)
    for row in range(view.rows):
        if name == "experts":
            chosen = (np.arange(view.cols) + row) % EXPERTS
        elif isinstance(op, ops.Route):
            chosen = trial.rng.permutation(op.logits.cols)[: view.cols]
        elif isinstance(op, ops.Attend):
            visible = (trial.position + op.at + row + 1) // op.extra.ratio
            chosen = trial.rng.permutation(min(visible, op.extra.rows))[: view.cols]
        elif name == "candidates" and isinstance(op, ops.IndexScores | ops.TopGroups):
            ratio = op.keys.ratio if isinstance(op, ops.IndexScores) else op.ratio
            visible = (trial.position + op.at + row + 1) // ratio
            newest = max(visible - 1, 0) // op.block
            chosen = np.append(trial.rng.permutation(newest)[: view.cols - 1], newest)
        else:
            continue
        ids[row, : len(chosen)] = np.sort(chosen)
    return ids


def _expect(trial: Trial, op: ops.Op) -> None:
    """Name the results that may differ a little. All other bytes must be equal."""
    match op:
        case ops.Matmul() | ops.Linear():
            one_output = typical_weight(op.weight.dtype) * math.sqrt(op.weight.cols)
            inherited = trial.tolerance(op.x)  # from the attention or norm that it is fused with
            own_error = matmul_tolerance(trial.decoding, op.weight.dtype)
            trial.result(op.out, own_error + inherited, one_output)
        case ops.Ffn() | ops.RoutedFfn():
            trial.result(op.out, 2 * matmul_tolerance(trial.decoding, DType.Q8_0))
            if isinstance(op, ops.RoutedFfn):
                trial.result(op.slot_of, math.inf)  # each backend fills it its own way
        case ops.WriteCache():
            inherited = trial.tolerance(op.x)  # from the matmul that shares its launch
            own_error = PACKED if BLOCKS[op.cache.dtype][0] > 1 else HALF
            trial.result(op.cache, max(own_error, inherited))
        case ops.IndexQuery():
            trial.result(op.q, PACKED if BLOCKS[op.rounding][0] > 1 else FLOAT)
        case ops.Attend() if BLOCKS[op.rounding][0] > 1:
            trial.result(op.q, ROUNDED)
        case ops.Attend() | ops.IndexScores() | ops.AttendAll():
            trial.result(op[0], HALF)
        case ops.TopGroups():
            pass
        case ops.TopBlocks():
            trial.result(op.scores, math.inf)  # which it may overwrite
        case ops.Route():
            trial.result(op.weights, FLOAT)
        case ops.ReadStreams():
            trial.result(op.out, FLOAT)
            trial.result(op.mixing, FLOAT)
        case _:
            trial.result(op[0], FLOAT)
