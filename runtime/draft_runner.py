"""Runs a DSpark draft: one pass for the block, then its two small heads slot by slot."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dsv41_stream.engram.tables import Floats, dequantize

from . import ops
from .backends.base import State
from .batch import Batch, Phase, Segment
from .model_runner import ModelRunner, Step
from .models.deepseek_v41.draft import BlockNetwork
from .stages import compile_stages
from .views import View


class Block(NamedTuple):
    tokens: list[int]  # [block]
    confidence: Floats  # [block], before the sigmoid
    logits: Floats  # [block, vocab]


class DraftRunner:
    def __init__(self, runner: ModelRunner, network: BlockNetwork) -> None:
        self._runner = runner
        self._backend = backend = runner.backend
        self._network = network
        self._draft = draft = network.model
        steps = network.forward(network.whole_wave(draft.block))
        self._stages = list(compile_stages(backend, steps, decoding=True))
        markov = ops.Matmul(network.markov_logits, network.markov_row, draft.markov_out)
        self._markov = backend.compile([markov], decoding=True)
        backend.write(network.everyone, np.arange(draft.block, dtype=np.int32)[None])

    def propose(self, kv_id: int, state: State, position: int, anchor: int) -> Block:
        """What may follow `anchor`, the token at `position`. All before it have been run."""
        ids = [anchor] + [self._draft.noise] * (self._draft.block - 1)
        step = Step.of(Batch(Phase.DRAFT, (Segment(kv_id, position, ids),)), [state])
        step.bound = [step.bound[0]._replace(position=position - 1)]  # the memory ends there
        try:
            with self._runner.running(step):
                self._runner.write_inputs(step, self._network)
                for _ in self._runner.run_stages(step, self._stages):
                    pass
                with np.errstate(all="ignore"):  # a draft's NaN is only a wrong guess
                    block = self._chain(anchor)
            step.record.segments[0].committed = True
            return block
        finally:
            self._runner.finish(step)

    def _values(self, view: View) -> Floats:
        return dequantize(self._backend.read(view), view.dtype.name)

    def _chain(self, token: int) -> Block:
        """The Markov head corrects each slot's logits by the token before it."""
        network = self._network
        draft = self._draft
        logits = self._values(network.logits)  # [block, vocab]
        tokens = []
        markov_rows = []
        for slot_logits in logits:
            markov_rows.append(self._values(draft.markov_in.span(token, 1)))  # [1, markov_rank]
            self._backend.write(network.markov_row, markov_rows[-1])
            self._markov()
            slot_logits += self._values(network.markov_logits)[0]
            token = int(slot_logits.argmax())
            tokens.append(token)
        if not draft.confidence.rows:
            return Block(tokens, np.zeros(draft.block, np.float32), logits)
        streams = self._values(network.streams).reshape(draft.block, -1, draft.width)
        carry = self._values(network.mixing)[:, : streams.shape[1], None]  # [block, streams, 1]
        hidden = (carry * streams).sum(1)  # [block, hidden]
        inputs = np.concatenate([hidden, np.concatenate(markov_rows)], 1)
        return Block(tokens, (inputs * self._values(draft.confidence)).sum(1), logits)
