"""DSpark, V4.1's draft model: a few of its layers, which guess a block of tokens in one pass."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from dsv41_stream.engram.tables import Floats
from dsv41_stream.errors import InputError
from dsv41_stream.expert_store.arena import ExpertFiles
from dsv41_stream.runtime import ops
from dsv41_stream.runtime.model_files import Keys, ModelFiles
from dsv41_stream.runtime.network import SPARE_ROWS, Model, Network, Sizes, Steps, Tile, Wave
from dsv41_stream.runtime.views import NOTHING, DType, View
from dsv41_stream.runtime.weights import Weights

from .config import MAINLINE_NAMES, BlockConfig
from .forward import V41, V41Network
from .tensors import Layer


class Draft(V41):
    """Its dense weights are placed after the target's, whose embedding and output it borrows."""

    architecture = "dflash"

    def __init__(self, files: ModelFiles, target: V41) -> None:
        keys = Keys(files, f"{self.architecture}.", MAINLINE_NAMES)
        markov = files.tensors.get("markov_w1.weight")
        if not (markov and files.metadata.get(keys.name("hyper_connection.single_pass")) is True):
            raise InputError(f"{files.path} is not a DSpark draft for V4.1. Name the target's own.")
        self.files, self.config = files, BlockConfig(files, keys)
        self.revision = target.revision
        self.weights = Weights(files, after=target.weights)
        config, weights, rank = self.config, self.weights, markov.shape[-1]
        self.taps: list[int] = keys.integers("target_layers").tolist()
        fits = (config.width, config.vocab_size) == (target.width, target.vocab_size)
        if not (fits and self.taps and max(self.taps) < target.config.layers):
            raise InputError(
                f"{files.path} is the draft of another model than {target.files.path}: its width, "
                "vocabulary or layers differ. Name the target's own."
            )
        keys.expect("sample_from_anchor", True)
        keys.expect("has_confidence_head", True, False)
        files.require(not keys.integers("compress_ratios").any(), "its layers are compressed")
        self.block = keys.integer("block_size", high=SPARE_ROWS - 1)
        self.noise = Keys(files, "tokenizer.ggml.").integer(
            "mask_token_id", 0, config.vocab_size - 1
        )
        self.vocab_size, self.width, self.output = config.vocab_size, config.width, target.output
        self.layers = [Layer(weights, config, number) for number in range(config.layers)]
        self.output_norm = weights.vector("output_norm", config.width)
        self.fc = weights.matrix("fc", config.width, len(self.taps) * config.width)
        self.fc_norm = weights.vector("enc.output_norm", config.width)
        self.markov_in = weights.matrix("markov_w1", config.vocab_size, rank)
        self.markov_out = weights.matrix("markov_w2", config.vocab_size, rank)
        self.confidence = NOTHING
        if files.metadata.get(keys.name("has_confidence_head"), True):
            self.confidence = weights.matrix("conf_proj", 1, config.width + rank)
        self.experts = ExpertFiles(weights.expert_tensors, config.experts, config.routes)
        weights.finish()


class Drafted(V41):
    """A target and its draft, which the store and the plan see as one model."""

    def __init__(self, target: Model, files: ModelFiles) -> None:
        if not isinstance(target, V41):
            raise InputError(f"{target.files.path} is not V4.1. Use `copy` as its draft.")
        vars(self).update(vars(target))
        self.draft = Draft(files, target)
        self.weights, self.experts = self.draft.weights, target.experts + self.draft.experts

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
