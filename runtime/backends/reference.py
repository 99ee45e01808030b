"""The `reference` backend: each operation in plain float32 torch. The oracle for the others."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial, singledispatchmethod

import torch
from torch import Tensor
from torch.nn import functional

from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.graph.views import DType, Space, View
from dsv41_stream.runtime.models.base import MAX_TILE

from .base import HostBackend, Program
from .reference_formats import pack, unpack

CHUNK_VALUES = 1 << 20  # dequantized at a time, which bounds this backend's own memory


def _rms(x: Tensor, eps: float) -> Tensor:
    return (x.square().mean(-1, keepdim=True) + eps).sqrt()


def _rope(heads: Tensor, angles: Tensor, direction: int = 1) -> Tensor:
    """Apply RoPE, or with direction -1 its inverse. `heads` is [tokens, heads, head_dim]."""
    if not len(angles):
        return heads
    cos, sin = angles[:, None].chunk(2, -1)
    kept, turned = heads.tensor_split([-angles.shape[1]], dim=-1)
    a, b, sin = turned[..., 0::2], turned[..., 1::2], sin * direction
    return torch.cat(
        [kept, torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)], -1
    )


def _hadamard(heads: Tensor) -> Tensor:
    """The Walsh-Hadamard rotation of the last dimension, which is a power of two."""
    width = heads.shape[-1]
    for _ in range(width.bit_length() - 1):
        even, odd = heads[..., 0::2], heads[..., 1::2]
        heads = torch.cat([even + odd, even - odd], -1)
    return heads * (1 / math.sqrt(width))


def _round_as_cached(heads: Tensor, dtype: DType) -> Tensor:
    rows = heads.flatten(0, 1)  # [tokens * heads, head_dim]
    return unpack(dtype, pack(dtype, rows), rows.shape[1]).view(heads.shape)


def _sinkhorn(matrices: Tensor, iterations: int, eps: float) -> Tensor:
    matrices = matrices.softmax(-1) + eps
    for iteration in range(iterations):
        if iteration:
            matrices = matrices / (matrices.sum(-1, keepdim=True) + eps)
        matrices = matrices / (matrices.sum(-2, keepdim=True) + eps)
    return matrices


def _best(scores: Tensor, count: int) -> Tensor:
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :count].sort(-1).values


def _fill_padded(row: Tensor, ids: Tensor) -> None:
    row[: len(ids)], row[len(ids) :] = ids, -1


def _positions(start: int, end: int) -> Tensor:
    return torch.arange(start, end, device="cpu")


class ReferenceBackend(HostBackend):
    position = 0  # of the segment that is being run

    def compile(self, ops: Sequence[ops.Op], *, decoding: bool) -> Program:
        return partial(self._run_all, tuple(ops))

    def _run_all(self, program: Sequence[ops.Op]) -> None:
        for op in program:
            if isinstance(op, ops.PositionalOp):
                self._run_segments(op)
            else:
                self._run(op)

    def _run_segments(self, op: ops.PositionalOp) -> None:
        alone = len(self.segments) == 1
        start = 0
        try:
            for segment in self.segments:
                part = op if alone else ops.slice_rows(op, start, segment.rows)
                start += segment.rows
                if part is not None:
                    self.memory[Space.STATE] = segment.state
                    self.position = segment.position
                    self._run(part)
        finally:
            self.memory[Space.STATE] = self.segments[0].state

    def _raw(self, view: View) -> Tensor:
        return torch.from_numpy(self.bytes_of(view))

    def _at(self, view: View) -> Tensor:
        """The memory of an F32 or I32 view."""
        dtype = "int32" if view.dtype is DType.I32 else "float32"
        return torch.from_numpy(self.bytes_of(view).view(dtype))

    def _chunks(self, view: View, rows: Tensor | None = None) -> Iterator[Tensor]:
        raw, step = self._raw(view), max(CHUNK_VALUES // view.cols, 1)
        for part in (raw if rows is None else rows).split(step):
            if len(part):
                yield unpack(view.dtype, part if rows is None else raw[part], view.cols)

    def _matmul(self, x: Tensor, weight: View) -> Tensor:
        return torch.cat([x @ chunk.T for chunk in self._chunks(weight)], 1)

    def _norm(self, x: Tensor, weight: View, eps: float) -> Tensor:
        return self._at(weight) * (x / _rms(x, eps))

    def _ffn(self, x: Tensor, gate: View, up: View, down: View, limit: float) -> Tensor:
        gates = functional.silu(self._matmul(x, gate).clamp(max=limit))
        return self._matmul(gates * self._matmul(x, up).clamp(-limit, limit), down)

    def _groups(self, row: int, at: int, ratio: int, candidates: View, block: int) -> Tensor:
        """The groups that a row scores."""
        visible = (self.position + at + row + 1) // ratio
        if not candidates.rows:
            return _positions(0, visible)
        blocks = self._at(candidates)[row].long()
        groups = (blocks[blocks >= 0, None] * block + _positions(0, block)).flatten()
        return groups[groups < visible]

    @singledispatchmethod
    def _run(self, op: object) -> None:
        raise TypeError(op)

    @_run.register
    def _(self, op: ops.Matmul) -> None:
        rows, parts = op.weight.rows // op.groups, self._at(op.x).chunk(op.groups, 1)
        outputs = [self._matmul(x, op.weight.span(g * rows, rows)) for g, x in enumerate(parts)]
        self._at(op.out)[:] = torch.cat(outputs, 1)

    @_run.register
    def _(self, op: ops.Norm) -> None:
        self._at(op.out)[:] = self._norm(self._at(op.x), op.weight, op.eps)

    @_run.register
    def _(self, op: ops.Accumulate) -> None:
        out = self._at(op.out)
        for k, part in enumerate(self._at(op.parts).unflatten(0, (len(out), -1)).unbind(1)):
            weight = self._at(op.weights)[:, k, None] if op.weights.rows else part.new_ones(())
            out.addcmul_(part, weight * op.scale)

    @_run.register
    def _(self, op: ops.ReadStreams) -> None:
        streams = self._at(op.streams).unflatten(1, (-1, op.out.cols))
        count = streams.shape[1]
        if op.logits.rows and op.mix_first:
            self._update_mixing(op, count)
        summed = (self._at(op.mixing)[:, None, :count] @ streams)[:, 0]
        self._at(op.out)[:] = self._norm(summed, op.norm, op.eps)
        if op.logits.rows and not op.mix_first:
            self._update_mixing(op, count)

    def _update_mixing(self, op: ops.ReadStreams, count: int) -> None:
        scales = self._at(op.scale)[0, (_positions(0, op.logits.cols) // count).clamp(max=2)]
        z = self._at(op.logits) / _rms(self._at(op.streams), op.eps) * scales + self._at(op.base)
        pre, post, matrix = z.tensor_split([count, 2 * count], dim=1)
        parts = [pre.sigmoid() + op.mixing_eps]
        if op.logits.cols > count:
            matrix = _sinkhorn(matrix.unflatten(1, (count, count)), op.iterations, op.mixing_eps)
            parts += [2 * post.sigmoid(), matrix.flatten(1)]
        self._at(op.mixing)[:, : op.logits.cols] = torch.cat(parts, 1)

    @_run.register
    def _(self, op: ops.WriteStreams) -> None:
        count = op.streams.cols // op.y.cols
        views = (self._at(view).split(MAX_TILE) for view in op)
        for flat, y, mixing in zip(*views, strict=True):
            _, post, matrix = mixing.tensor_split([count, 2 * count], dim=1)
            mixed = matrix.unflatten(1, (count, count)).mT @ flat.unflatten(1, (count, -1))
            flat[:] = (post[..., None] * y[:, None] + mixed).flatten(1)

    @_run.register
    def _(self, op: ops.EngramGate) -> None:
        width = op.keys.cols - op.streams.cols
        streams = self._at(op.streams).unflatten(1, (-1, width))
        keys, value = self._at(op.keys).unflatten(1, (-1, width)).tensor_split([-1], dim=1)
        weight = self._at(op.q_weight) * (self._at(op.k_weight) if op.k_weight.rows else 1)
        match = (streams * weight.view(-1, width) * keys).sum(-1, keepdim=True)
        match /= _rms(streams, op.eps) * _rms(keys, op.eps) * math.sqrt(width)
        streams += match.abs().clamp(min=1e-6).sqrt().copysign(match).sigmoid() * value

    @_run.register
    def _(self, op: ops.WriteCache) -> None:
        x, cache = self._at(op.x), op.cache
        x = self._norm(x, op.norm, op.eps) if op.norm.rows else x
        x = _rope(x.unflatten(1, (-1, op.head_dim)), self._at(op.angles))
        x = (_hadamard(x) if op.hadamard else x).flatten(1)
        positions = _positions(0, len(x)) + self.position + op.at
        ends = (positions + 1) % cache.ratio == 0
        if ends.any():
            self._raw(cache)[positions[ends] // cache.ratio % cache.rows] = pack(
                cache.dtype, x[ends], cache.row_bytes
            )

    @_run.register
    def _(self, op: ops.CompressGroup) -> None:
        out = self._at(op.out)
        ends = _positions(0, len(out)) + self.position + op.at + 1
        is_end = ends % op.ratio == 0
        groups = op.inputs.cols // (2 * op.out.cols)  # that give members
        members = ends[is_end, None] + _positions(-groups * op.ratio, 0)  # [ends, members]
        values, gates = self._at(op.inputs)[members % op.inputs.rows].chunk(2, -1)
        if op.gate_bias.rows:
            gates = gates + self._at(op.gate_bias)[members % op.ratio]
        if groups == 2:
            values, gates = (
                torch.cat([x[:, : op.ratio, : op.out.cols], x[:, op.ratio :, op.out.cols :]], 1)
                for x in (values, gates)
            )
            exists = members[..., None] >= 0
            values, gates = values.where(exists, 0), gates.where(exists, -math.inf)
        out[:] = 0
        out[is_end] = (gates.softmax(1) * values).sum(1)

    @_run.register
    def _(self, op: ops.Attend) -> None:
        heads, angles = self._at(op.q).unflatten(1, (-1, op.head_dim)), self._at(op.angles)
        queries = heads / _rms(heads, op.q_eps) if op.q_eps else heads
        for row, q in enumerate(_rope(queries, angles) * op.scale):
            heads[row] = self._attend(op, row, q)
        if op.inverse_rope:
            heads[:] = _rope(heads, angles, -1)
        if op.rounding is not DType.F32:
            heads[:] = _round_as_cached(heads, op.rounding)

    def _attend(self, op: ops.Attend, row: int, q: Tensor) -> Tensor:
        end = self.position + op.at + row + 1
        window = _positions(max(end - op.window, op.oldest), end) % op.keys.rows

        def by_head(own: View) -> Iterator[Tensor]:
            """Chunks of [key heads, rows, head_dim]."""
            sources = [(own, window)]
            if op.selected.rows:
                selected = self._at(op.selected)[row].long()
                sources.append((op.extra, selected[selected >= 0]))
            elif op.extra.rows:
                sources.append((op.extra, _positions(0, min(end // op.extra.ratio, op.extra.rows))))
            for cache, rows in sources:
                for chunk in self._chunks(cache, rows):
                    yield chunk.unflatten(1, (-1, op.head_dim)).transpose(0, 1)

        q = q.unflatten(0, (op.keys.cols // op.head_dim, -1))
        scores = [q @ keys.mT for keys in by_head(op.keys)]
        if op.sinks.rows:
            scores.append(self._at(op.sinks).view(len(q), -1, 1))
        weights = torch.cat(scores, -1).softmax(-1).split([s.shape[-1] for s in scores], -1)
        out = torch.zeros_like(q)
        for values, weight in zip(by_head(op.values), weights, strict=False):  # a sink has no value
            out += weight @ values
        return out.flatten(0, 1)

    @_run.register
    def _(self, op: ops.IndexQuery) -> None:
        heads = self._at(op.q).unflatten(1, (-1, op.head_dim))
        turned = _rope(heads, self._at(op.angles))
        heads[:] = _round_as_cached(_hadamard(turned) if op.hadamard else turned, op.rounding)

    @_run.register
    def _(self, op: ops.IndexScores) -> None:
        for row, q in enumerate(self._at(op.q).unflatten(1, (-1, op.keys.cols))):
            groups = self._groups(row, op.at, op.keys.ratio, op.candidates, op.block)
            weights = self._at(op.weights)[row] * op.scale
            # Summed column by column, so that equal keys tie exactly wherever they stand.
            parts = [
                ((keys @ q.T).relu() * weights).sum(1) for keys in self._chunks(op.keys, groups)
            ]
            if parts:
                self._at(op.scores)[row, : len(groups)] = torch.cat(parts)

    @_run.register
    def _(self, op: ops.TopGroups) -> None:
        for row, out in enumerate(self._at(op.selected)):
            groups = self._groups(row, op.at, op.ratio, op.candidates, op.block)
            _fill_padded(out, groups[_best(self._at(op.scores)[row, : len(groups)], len(out))])

    @_run.register
    def _(self, op: ops.TopBlocks) -> None:
        for row, out in enumerate(self._at(op.candidates)):
            blocks = -(-((self.position + op.at + row + 1) // op.ratio) // op.block)
            older = max(blocks - 1, 0)
            scores = self._at(op.scores)[row, : older * op.block].view(older, op.block).amax(1)
            _fill_padded(out, torch.cat([_best(scores, len(out) - 1), _positions(older, blocks)]))

    @_run.register
    def _(self, op: ops.Route) -> None:
        ranked = logits = self._at(op.logits)
        is_softmax = not op.bias.rows and not op.given.rows
        scores = logits.softmax(1) if is_softmax else functional.softplus(logits).sqrt()
        if op.bias.rows:
            ranked = scores + self._at(op.bias)
        chosen = self._at(op.given).long() if op.given.rows else _best(ranked, op.experts.cols)
        self._at(op.experts)[:] = chosen
        kept = scores.gather(1, chosen)
        self._at(op.weights)[:] = op.scale * kept / (kept.sum(1, keepdim=True) + 1e-20)

    @_run.register
    def _(self, op: ops.Ffn) -> None:
        for out, x in zip(
            self._at(op.out).split(MAX_TILE), self._at(op.x).split(MAX_TILE), strict=True
        ):
            out[:] = self._ffn(x, op.gate, op.up, op.down, op.limit)

    @_run.register
    def _(self, op: ops.RoutedFfn) -> None:
        chosen = self._at(op.experts).flatten()
        for expert, slot in enumerate(self._at(op.slot_of)[0].tolist()):
            if slot < 0:
                continue
            parts = zip((op.gate, op.up, op.down), self.slot_table[slot].tolist(), strict=True)
            gate, up, down = (view._replace(offset=offset) for view, offset in parts)
            for routes in (chosen == expert).nonzero()[:, 0].split(MAX_TILE):
                x = self._at(op.x)[routes // op.experts.cols]
                self._at(op.out)[routes] = self._ffn(x, gate, up, down, op.limit)

    @_run.register
    def _(self, op: ops.Linear) -> None:
        bias = self._at(op.bias) if op.bias.rows else 0
        self._at(op.out)[:] = self._matmul(self._at(op.x), op.weight) + bias

    @_run.register
    def _(self, op: ops.Activate) -> None:
        x = self._at(op.x)
        x[:] = functional.silu(x) * self._at(op.factor) if op.factor.rows else functional.gelu(x)

    @_run.register
    def _(self, op: ops.AttendAll) -> None:
        keys = self._at(op.keys).contiguous()  # [keys, head_dim]
        values = self._at(op.values).contiguous()
        for queries in self._at(op.q).split(max(CHUNK_VALUES // len(keys), 1)):
            queries[:] = (queries @ keys.T * op.scale).softmax(-1) @ values
