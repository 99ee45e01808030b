"""Runs a DSpark draft: one pass for the block, then its two small heads slot by slot."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dsv41_stream.engram.tables import Floats, dequantize

from . import ops
from .backends.base import BoundSegment
from .model_runner import ModelRunner, Step
from .models.deepseek_v41.draft import BlockNetwork
from .network import Tile, Wave
from .views import View


class Block(NamedTuple):
    tokens: list[int]
    confidence: Floats  # before the sigmoid
    logits: Floats


class DraftRunner:
    def __init__(self, runner: ModelRunner, network: BlockNetwork) -> None:
        self._runner, self._backend, self._network = runner, runner.backend, network
        self._draft = draft = network.model
        self.size = draft.block
        whole = Wave(draft.block, (0,) * (len(draft.layers) + 1), 0)
        self._stages = list(runner.compile(network.forward(whole), decoding=True))
        markov = ops.Matmul(network.markov_logits, network.markov_row, draft.markov_out)
        self._markov = self._backend.compile([markov], decoding=True)
        self._backend.write(network.everyone, np.arange(draft.block, dtype=np.int32)[None])

    def guess(self, step: Step) -> Block:
        """The anchor is the token at `step.record.position`. All before it have been run."""
        network, at = self._network, step.record.position
        with self._runner.accounted(step):
            self._backend.bind([BoundSegment(step.state, at - 1)])
            ids = [step.tokens[at], *[self._draft.noise] * (self.size - 1)]
            for view, rows in network.inputs(Tile(0, self.size), self._runner.embed(step, ids)):
                self._backend.write(view, rows)
            for rope, view in network.ropes.items():
                self._backend.write(view, rope.angles(at, self.size))
            self._runner.run_stages(step, at, self.size, self._stages)
            with np.errstate(all="ignore"):  # a draft's NaN is only a wrong guess
                return self._chain(ids[0])

    def _values(self, view: View) -> Floats:
        return dequantize(self._backend.read(view), view.dtype.name)

    def _chain(self, token: int) -> Block:
        network, draft = self._network, self._draft
        logits, tokens, rows = self._values(network.logits), [], []
        for own in logits:
            rows.append(self._values(draft.markov_in.span(token, 1)))
            self._backend.write(network.markov_row, rows[-1])
            self._markov()
            own += self._values(network.markov_logits)[0]
            tokens.append(token := int(own.argmax()))
        if not draft.confidence.rows:
            return Block(tokens, np.zeros(self.size, np.float32), logits)
        streams = self._values(network.streams).reshape(self.size, -1, draft.width)
        carry = self._values(network.mixing)[:, : streams.shape[1], None]
        inputs = np.concatenate([(carry * streams).sum(1), np.concatenate(rows)], 1)
        return Block(tokens, (inputs * self._values(draft.confidence)).sum(1), logits)
