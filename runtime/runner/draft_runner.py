"""Runs a draft model: one pass guesses a block of tokens for each of a few contexts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dsv41_stream.runtime.backends.base import Program, State
from dsv41_stream.runtime.graph.batch import Batch, Phase, Segment
from dsv41_stream.runtime.models.base import Block, DraftNetwork

from .decode_loop import DecodeLoop
from .model_runner import ModelRunner
from .stages import Stage
from .step import Step


class Anchor(NamedTuple):
    """A context's newest token. All before it have been run."""

    kv_id: int
    position: int
    token: int


class DraftRunner:
    def __init__(self, runner: ModelRunner, network: DraftNetwork) -> None:
        self._runner = runner
        self._backend = runner.backend
        self._network = network
        # By the number of blocks: the pass, and each slot's head.
        self._compiled: dict[int, tuple[list[Stage | DecodeLoop], list[Program]]] = {}
        network.prepare(self._backend)

    def propose(self, anchors: Sequence[Anchor], states: Sequence[State]) -> list[Block]:
        """What may follow each anchor. A pass takes as many blocks as fit a decode step."""
        blocks = []
        for first in range(0, len(anchors), self._network.max_blocks):
            part = slice(first, first + self._network.max_blocks)
            blocks += self._run_pass(anchors[part], states[part])
        return blocks

    def _compile(self, count: int) -> tuple[list[Stage | DecodeLoop], list[Program]]:
        if count not in self._compiled:
            network = self._network
            steps = network.forward(network.whole_wave(count * network.model.block))
            stages = self._runner.compile_decoding(steps)
            heads = [
                self._backend.compile(network.head(count, slot), decoding=True)
                for slot in range(network.model.block)
            ]
            self._compiled[count] = (stages, heads)
        return self._compiled[count]

    def _run_pass(self, anchors: Sequence[Anchor], states: Sequence[State]) -> list[Block]:
        network = self._network
        stages, heads = self._compile(len(anchors))
        segments = [Segment(a.kv_id, a.position, network.input_ids(a.token)) for a in anchors]
        step = Step.of(Batch(Phase.DRAFT, tuple(segments)), states)
        # A context's memory ends one position before its anchor.
        step.bound = [bound._replace(position=bound.position - 1) for bound in step.bound]
        try:
            with self._runner.running(step):
                self._runner.write_inputs(step, network)
                for _ in self._runner.run_stages(step, stages):
                    pass
                with np.errstate(all="ignore"):  # a draft's NaN is only a wrong guess
                    blocks = network.guess(self._backend, [a.token for a in anchors], heads)
            for record in step.record.segments:
                record.committed = True
            if sharing := self._runner.store.sharing:
                sharing.after_draft_pass(step.record.bytes_read)
            return blocks
        finally:
            self._runner.finish(step)
