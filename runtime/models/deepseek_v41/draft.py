"""DSpark, V4.1's draft model: a few of its layers, which guess a block of tokens in one pass."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from dsv41_stream.engram.tables import Floats
from dsv41_stream.errors import InputError
from dsv41_stream.expert_store.arena import ExpertFiles
from dsv41_stream.runtime import ops
from dsv41_stream.runtime.model_files import ModelFiles
from dsv41_stream.runtime.network import SPARE_ROWS, Model, Network, Sizes, Steps, Tile, Wave
from dsv41_stream.runtime.views import NOTHING, DType, View
from dsv41_stream.runtime.weights import Weights

from .draft_config import MAINLINE_ARCHITECTURE, another_models_draft, read_draft_config
from .forward import V41, V41Network
from .revisions import marked_revision
from .tensors import Layer


class Draft(V41):
    """Its dense weights are placed after the target's, whose embedding and output it borrows."""

    architecture = MAINLINE_ARCHITECTURE

    def __init__(self, files: ModelFiles, target: V41) -> None:
        draft = read_draft_config(files, target.config)
        config = draft.stages
        fits = config.width == target.width and config.vocab_size == target.vocab_size
        if not fits or not draft.taps or max(draft.taps) >= target.config.layers:
            raise another_models_draft(files)
        weights = Weights(files, after=target.weights)
        self.files = files
        self.config = config
        self.weights = weights
        self.revision = target.revision  # it computes as its target does, whatever its own mark
        self.check_attention_rounding()
        self.vocab_size = config.vocab_size
        self.width = config.width
        self.taps = draft.taps
        self.block = draft.block
        self.noise = draft.noise

        names = draft.names
        self.output = target.output
        self.layers = [Layer(weights, config, stage, names.stage) for stage in range(config.layers)]
        self.output_norm = weights.vector(names.output_norm, config.width)
        self.fc = weights.matrix(names.fc, config.width, len(self.taps) * config.width)
        self.fc_norm = weights.vector(names.fc_norm, config.width)
        self.markov_in = weights.matrix(names.markov_in, config.vocab_size, draft.markov_rank)
        self.markov_out = weights.matrix(names.markov_out, config.vocab_size, draft.markov_rank)
        self.confidence = NOTHING
        if names.confidence:
            self.confidence = weights.matrix(names.confidence, 1, config.width + draft.markov_rank)
        self.experts = ExpertFiles(weights.expert_tensors, config.experts, config.routes)
        weights.finish()


class Drafted(V41):
    """A target and its draft, which the store and the plan see as one model."""

    def __init__(self, target: Model, files: ModelFiles) -> None:
        if not isinstance(target, V41):
            raise InputError(f"{target.files.path} is not V4.1. Use `copy` as its draft.")
        vars(self).update(vars(target))
        self.draft = Draft(files, target)
        self.weights = self.draft.weights
        self.experts = target.experts + self.draft.experts

        notices = [*target.notices, *files.notices]
        mark = marked_revision(files)
        if mark and target.known_revision and mark != target.known_revision:
            notices.append(
                f"{files.path} is the draft of revision {mark}, and the model is revision "
                f"{target.revision}. The answers are the same, but few guesses will be right. "
                "Use the model's own draft."
            )
        self.notices = tuple(notices)

    def network(self, sizes: Sizes) -> Network:
        return DraftedNetwork(self, sizes)

    def close(self) -> None:
        self.draft.close()
        super().close()


class DraftedNetwork(V41Network):
    """The target's forward pass, which also fills the draft's memory."""

    model: Drafted

    def __init__(self, model: Drafted, sizes: Sizes) -> None:
        super().__init__(model, sizes)
        draft, config = model.draft, model.draft.config
        self.memories = [
            self.window_cache("window", self.window_dtype, config.head_dim, config.window)
            for _ in config.ratios
        ]
        self.caches[-config.layers :] = [
            replace(own, for_draft=True) for own in self.caches[-config.layers :]
        ]
        self.memory_angles = self.angles(config.rope(0))
        kept = min(sizes.wave, config.window + SPARE_ROWS + 1)
        self.features = self.work.add(kept, len(draft.taps) * config.width)
        self.context, self.memory_row = (
            self.work.add(kept, config.width),
            self.work.add(kept, config.head_dim),
        )
        self.block = BlockNetwork(self)

    def inputs(self, tile: Tile, embedded: Floats) -> Iterator[tuple[View, Floats]]:
        yield from super().inputs(tile, embedded)
        if (rows := min(tile.size, self.features.rows - tile.at)) > 0:
            yield self.features.span(tile.at, rows), np.zeros((1, self.features.cols), np.float32)

    def tails(self) -> list[int | None]:
        longer = max(self.model.draft.config.window - (self.config.window - 1), 0)
        return [None if tail is None else tail + longer for tail in super().tails()]

    def enter(self, layer: Layer, wave: Wave) -> Steps:
        yield from super().enter(layer, wave)
        taps, width, count = self.model.draft.taps, self.config.width, self.config.streams
        rows = wave.rows_from(max(wave.first[max(taps)], wave.size - self.features.rows))
        for place in (i for i, tap in enumerate(taps) if tap == layer.number and rows.size):
            mean = rows.scratch(self.features).columns(place * width, width)
            for s in range(count):
                yield ops.Accumulate(
                    mean, rows.of(self.streams).columns(s * width, width), scale=1 / count
                )
        if layer.number == max(taps) and rows.size:
            yield from self._fill_memory(rows)

    def _fill_memory(self, rows: Tile) -> Steps:
        draft, config = self.model.draft, self.model.draft.config
        context, row = rows.scratch(self.context), rows.scratch(self.memory_row)
        yield ops.Matmul(context, rows.scratch(self.features), draft.fc)
        yield ops.Norm(context, context, draft.fc_norm, config.eps)
        for stage, memory in zip(draft.layers, self.memories, strict=True):
            yield ops.Matmul(row, context, stage.kv)
            angles = rows.of(self.memory_angles)
            yield ops.WriteCache(
                memory, row, stage.kv_norm, angles, rows.at, config.head_dim, config.eps
            )


class BlockNetwork(V41Network):
    """The draft's own pass. It is bound to the position before the anchor, and leaves no state."""

    model: Draft

    def __init__(self, target: DraftedNetwork) -> None:
        draft = target.model.draft
        super().__init__(draft, Sizes(target.sizes.kv, 1, draft.block), beside=target)
        self.first_layer, self.memories = target.config.layers, target.memories
        self.everyone = self.work.add(1, draft.block, DType.I32)  # holds 0, 1, ...
        self.markov_row = self.work.add(1, draft.markov_in.cols)
        self.markov_logits = self.work.add(1, draft.vocab_size)

    def window_cache(self, part: str, dtype: DType, width: int, window: int) -> View:
        return self.work.add(self.model.block, width, dtype)

    def attend(self, layer: Layer, tile: Tile, q: View) -> Iterator[ops.Attend]:
        """Every slot sees the same memory, and the whole block."""
        own, memory = self.windows[layer.number], self.memories[layer.number]
        for slot in tile.split(1):
            for op in super().attend(layer, slot, slot.of(q)):
                yield op._replace(
                    keys=memory, values=memory, extra=own, selected=self.everyone, at=0
                )

    def project(self, rows: Tile) -> Steps:
        yield ops.Matmul(self.logits, self.x, self.model.output)
