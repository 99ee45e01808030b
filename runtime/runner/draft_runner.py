"""Runs a DSpark draft: one pass for a few contexts' blocks, then two small heads slot by slot."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dsv41_stream.common.types import Floats
from dsv41_stream.engram.tables import dequantize
from dsv41_stream.runtime.backends.base import Program, State
from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.graph.batch import Batch, Phase, Segment
from dsv41_stream.runtime.graph.views import View
from dsv41_stream.runtime.models.deepseek_v41.draft import BlockNetwork

from .decode_loop import DecodeLoop
from .model_runner import ModelRunner, Step
from .stages import Stage


class Anchor(NamedTuple):
    """A context's newest token. All before it have been run."""

    kv_id: int
    position: int
    token: int


class Block(NamedTuple):
    tokens: list[int]  # [block]
    confidence: Floats  # [block], before the sigmoid
    logits: Floats  # [block, vocab]


class DraftRunner:
    def __init__(self, runner: ModelRunner, network: BlockNetwork) -> None:
        self._runner = runner
        self._backend = runner.backend
        self._network = network
        self._draft = network.model
        self._compiled: dict[
            int, tuple[list[Stage | DecodeLoop], Program]
        ] = {}  # by the number of blocks
        self._backend.write(network.everyone, np.arange(self._draft.block, dtype=np.int32)[None])

    def propose(self, anchors: Sequence[Anchor], states: Sequence[State]) -> list[Block]:
        """What may follow each anchor. A pass takes as many blocks as fit a decode step."""
        blocks = []
        for first in range(0, len(anchors), self._network.max_blocks):
            part = slice(first, first + self._network.max_blocks)
            blocks += self._run_pass(anchors[part], states[part])
        return blocks

    def _compile(self, count: int) -> tuple[list[Stage | DecodeLoop], Program]:
        """The pass, and the Markov head's product."""
        if count not in self._compiled:
            network = self._network
            steps = network.forward(network.whole_wave(count * self._draft.block))
            stages = self._runner.compile_decoding(steps)
            logits = network.markov_logits.first(count)
            markov = ops.Matmul(logits, network.markov_row.first(count), self._draft.markov_out)
            self._compiled[count] = (stages, self._backend.compile([markov], decoding=True))
        return self._compiled[count]

    def _run_pass(self, anchors: Sequence[Anchor], states: Sequence[State]) -> list[Block]:
        stages, markov = self._compile(len(anchors))
        noise = [self._draft.noise] * (self._draft.block - 1)
        segments = [Segment(each.kv_id, each.position, [each.token, *noise]) for each in anchors]
        step = Step.of(Batch(Phase.DRAFT, tuple(segments)), states)
        # A context's memory ends one position before its anchor.
        step.bound = [bound._replace(position=bound.position - 1) for bound in step.bound]
        try:
            with self._runner.running(step):
                self._runner.write_inputs(step, self._network)
                for _ in self._runner.run_stages(step, stages):
                    pass
                with np.errstate(all="ignore"):  # a draft's NaN is only a wrong guess
                    blocks = self._chain([each.token for each in anchors], markov)
            for record in step.record.segments:
                record.committed = True
            return blocks
        finally:
            self._runner.finish(step)

    def _values(self, view: View) -> Floats:
        return dequantize(self._backend.read(view), view.dtype.name)

    def _chain(self, previous: list[int], markov: Program) -> list[Block]:
        """The Markov head corrects each slot's logits by the token before it."""
        network = self._network
        draft = self._draft
        count = len(previous)
        logits = self._values(network.logits.first(count * draft.block))
        logits = logits.reshape(count, draft.block, -1)  # [count, block, vocab]
        markov_rows = np.empty((count, draft.block, draft.markov_in.cols), np.float32)
        for slot in range(draft.block):
            rows = np.concatenate([self._values(draft.markov_in.span(t, 1)) for t in previous])
            markov_rows[:, slot] = rows
            self._backend.write(network.markov_row.first(count), rows)
            markov()
            logits[:, slot] += self._values(network.markov_logits.first(count))
            previous = logits[:, slot].argmax(1).tolist()
        confidence = self._confidence(markov_rows)
        return list(map(Block, logits.argmax(2).tolist(), confidence, logits))

    def _confidence(self, markov_rows: Floats) -> Floats:
        """[count, block]"""
        count, block, _ = markov_rows.shape
        if not self._draft.confidence.rows:
            return np.zeros((count, block), np.float32)
        streams = self._values(self._network.streams.first(count * block))
        streams = streams.reshape(count, block, -1, self._draft.width)
        mixing = self._values(self._network.mixing.first(count * block)).reshape(count, block, -1)
        carry = mixing[:, :, : streams.shape[2], None]  # [count, block, streams, 1]
        hidden = (carry * streams).sum(2)  # [count, block, hidden]
        inputs = np.concatenate([hidden, markov_rows], 2)
        confidence: Floats = (inputs * self._values(self._draft.confidence)).sum(2)
        return confidence
