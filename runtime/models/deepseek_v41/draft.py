"""DSpark, V4.1's draft model: a few of its layers, which guess a block of tokens in one pass."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from dsv41_stream.common.types import Floats
from dsv41_stream.engram.tables import dequantize
from dsv41_stream.expert_store.arena import ExpertFiles
from dsv41_stream.runtime.gguf.files import ModelFiles
from dsv41_stream.runtime.gguf.tensors import Weights
from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.graph.batch import MAX_DECODE_ROWS, Segment
from dsv41_stream.runtime.graph.device import Device
from dsv41_stream.runtime.graph.views import NOTHING, DType, View
from dsv41_stream.runtime.graph.wave import (
    MAX_WAVE_CHECKPOINTS,
    SPARE_ROWS,
    Ranges,
    Tile,
    Wave,
    ranges_within,
)
from dsv41_stream.runtime.models.base import Block, DraftModel, DraftNetwork, Network, Sizes, Steps

from .draft_config import MAINLINE_ARCHITECTURE, another_models_draft, read_draft_config
from .forward import V41Layers, V41Network
from .tensors import Layer

MAX_TAPPED_RANGES = 4 * (MAX_WAVE_CHECKPOINTS + 1)  # in a wave: room for four long prompts, or more


class DSpark(V41Layers, DraftModel):
    """The draft's file. It uses its target's embedding and output matrix."""

    architecture = MAINLINE_ARCHITECTURE

    def __init__(self, files: ModelFiles, target: V41Layers) -> None:
        draft = read_draft_config(files, target.config)
        config = draft.stages
        fits = config.width == target.width and config.vocab_size == target.vocab_size
        if not fits or not draft.taps or max(draft.taps) >= target.config.layers:
            raise another_models_draft(files)
        weights = Weights(files, after=target.weights, dense_format=target.weights.dense_format)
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
        weights.bare_names = names.bare
        self.output = target.output
        self.layers = [Layer(weights, config, stage, names.stage) for stage in range(config.layers)]
        self.output_norm = weights.vector(names.output_norm, config.width)
        self.fc = weights.matrix(names.fc, config.width, len(self.taps) * config.width)
        self.fc_norm = weights.vector(names.fc_norm, config.width)
        self.markov_in = weights.matrix(names.markov_in, config.vocab_size, draft.markov_rank)
        self.markov_out = weights.matrix(names.markov_out, config.vocab_size, draft.markov_rank)
        self.confidence = NOTHING
        if names.confidence:
            inputs = config.width + draft.markov_rank
            self.confidence = weights.matrix(names.confidence, 1, inputs, exact=True)
        self.confidence_bias = NOTHING
        if names.confidence_bias and names.confidence_bias in files.tensors:
            self.confidence_bias = weights.matrix(names.confidence_bias, 1, 1, exact=True)
        self.experts = ExpertFiles(weights.expert_tensors, config.experts, config.routes)
        weights.finish()


class TargetNetwork(V41Network):
    """The target's forward pass, which also fills the draft's KV cache, its `memories`."""

    packed_buffers = ("features",)

    def __init__(
        self, model: V41Layers, draft: DSpark, sizes: Sizes, beside: Network | None = None
    ) -> None:
        super().__init__(model, sizes, beside)
        self.dspark = draft
        config = draft.config
        self.memories = [  # [ring, head_dim] for each of the draft's layers
            self.window_cache(
                "window", self.window_dtype, config.head_dim, config.window, for_draft=True
            )
            for _ in config.ratios
        ]
        self.memory_angles = self.angles(config.rope(0))
        # The memory needs only this many rows before each checkpoint, and each segment's end.
        self._kept = max(config.window + SPARE_ROWS + 1, MAX_DECODE_ROWS)
        rows = min(sizes.wave, MAX_TAPPED_RANGES * self._kept)
        self.features = self.work.add(rows, len(draft.taps) * config.width)  # [rows, taps * hidden]
        self.context = self.work.add(self.tile, config.width)  # [tile, hidden]
        self.memory_row = self.work.add(self.tile, config.head_dim)  # [tile, head_dim]
        self.draft = DSparkNetwork(self) if beside else None  # it runs between decode steps

    def inputs(self, tile: Tile, embedded: Floats) -> Iterator[tuple[View, Floats]]:
        yield from super().inputs(tile, embedded)
        if (rows := min(tile.size, self.features.rows - tile.at)) > 0:
            zeros = bytearray(rows * self.features.row_bytes)  # numpy would release the GIL
            yield self.features.span(tile.at, rows), np.frombuffer(zeros, "f4").reshape(rows, -1)

    def tails(self) -> list[int | None]:
        longer = max(self.dspark.config.window - (self.config.window - 1), 0)
        return [None if tail is None else tail + longer for tail in super().tails()]

    def fits(self, segments: Sequence[Segment]) -> bool:
        tapped = 0
        for segment in segments:
            ranges = 1 + sum(length < segment.end for length in segment.checkpoints)
            tapped += min(ranges * self._kept, len(segment.token_ids))
        return tapped <= max(self.features.rows, MAX_DECODE_ROWS)

    def enter(self, layer: Layer, wave: Wave) -> Steps:
        yield from super().enter(layer, wave)
        taps = self.dspark.taps
        if layer.number not in taps:
            return
        packed = 0  # the ranges lie end to end in `features`
        for rows in self._tapped_rows(wave):
            for tile in rows.split(self.tile, wave.cuts):
                features = self.features.span(packed, tile.size)
                packed += tile.size
                yield from self._tap(layer, tile, features)
                if layer.number == max(taps):
                    yield from self._fill_memory(tile, features)
                    if tile.end in wave.checkpoints:
                        yield from (ops.SaveRing(memory, tile.end) for memory in self.memories)

    def _tapped_rows(self, wave: Wave) -> Ranges:
        spans = []
        for end in (*wave.checkpoints, *wave.starts[1:], wave.size):
            start = max(end - self._kept, wave.starts[wave.segment_of(end - 1)])
            for rows in wave.rows[max(self.dspark.taps)]:
                spans.append((max(start, rows.at), min(end, rows.end)))
        return ranges_within(spans, wave.size)

    def _tap(self, layer: Layer, tile: Tile, features: View) -> Steps:
        """The mean of the streams, into this layer's columns of `features`."""
        width = self.config.width
        count = self.config.streams
        for place, tap in enumerate(self.dspark.taps):
            if tap == layer.number:
                mean = features.columns(place * width, width)  # [tile, hidden]
                for number in range(count):
                    stream = tile.of(self.streams).columns(number * width, width)
                    yield ops.Accumulate(mean, stream, scale=1 / count)

    def _fill_memory(self, tile: Tile, features: View) -> Steps:
        draft = self.dspark
        eps = draft.config.eps
        context = tile.scratch(self.context)
        row = tile.scratch(self.memory_row)
        angles = tile.of(self.memory_angles)
        yield ops.Matmul(context, features, draft.fc)
        yield ops.Norm(context, context, draft.fc_norm, eps)
        for stage, memory in zip(draft.layers, self.memories, strict=True):
            yield ops.Matmul(row, context, stage.kv)
            yield ops.WriteCache(memory, row, stage.kv_norm, angles, tile.at, row.cols, eps)


class DSparkNetwork(V41Network, DraftNetwork):
    """The draft's layers, followed by two small heads that go through a block slot by slot."""

    model: DSpark

    def __init__(self, target: TargetNetwork) -> None:
        draft = target.dspark
        self.max_blocks = MAX_DECODE_ROWS // draft.block
        sizes = Sizes(target.sizes.kv, 1, self.max_blocks * draft.block)
        super().__init__(draft, sizes, beside=target)
        self.first_layer = target.config.layers
        self.memories = target.memories
        self.everyone = self.work.add(1, draft.block, DType.I32)  # holds 0, 1, ...
        self.markov_row = self.work.add(self.max_blocks, draft.markov_in.cols)  # [blocks, rank]
        self.markov_logits = self.work.add(self.max_blocks, draft.vocab_size)  # [blocks, vocab]

    def window_cache(
        self, part: str, dtype: DType, width: int, window: int, for_draft: bool = False
    ) -> View:
        return self.work.add(self.sizes.wave, width, dtype)  # each block's own rows

    def write_kv(self, layer: Layer, tile: Tile) -> Steps:
        kv = tile.of(self.kv)
        yield ops.Matmul(kv, tile.of(self.x), layer.kv)
        for block in tile.split(self.model.block):
            yield ops.WriteCache(
                cache=block.of(self.windows[layer.number]),
                x=block.of(self.kv),
                norm=layer.kv_norm,
                angles=block.of(self.layer_angles[layer.number]),
                at=block.at,
                head_dim=kv.cols,
                eps=self.config.eps,
            )

    def attend(self, layer: Layer, tile: Tile, q: View, oldest: int) -> Iterator[ops.Attend]:
        """Every slot sees its context's memory, and the whole of its block."""
        memory = self.memories[layer.number]
        for block in tile.split(self.model.block):
            own = block.of(self.windows[layer.number])
            for slot in block.split(1):
                for op in super().attend(layer, slot, slot.of(q), oldest):
                    yield op._replace(
                        keys=memory, values=memory, extra=own, selected=self.everyone, at=block.at
                    )

    def project(self, rows: Tile) -> Steps:
        yield ops.Matmul(rows.of(self.logits), rows.of(self.x), self.model.output)

    def prepare(self, device: Device) -> None:
        device.write(self.everyone, np.arange(self.model.block, dtype=np.int32)[None])

    def input_ids(self, anchor: int) -> list[int]:
        return [anchor] + [self.model.noise] * (self.model.block - 1)

    def head(self, num_blocks: int, slot: int) -> list[ops.Op]:
        """The Markov head corrects a slot's logits by the token before it."""
        corrected = self.markov_logits.first(num_blocks)
        rows = self.markov_row.first(num_blocks)
        program: list[ops.Op] = [ops.Matmul(corrected, rows, self.model.markov_out)]
        for block in range(num_blocks):
            own = self.logits.span(block * self.model.block + slot, 1)
            program.append(ops.Accumulate(corrected.span(block, 1), own))
        return program

    def guess(
        self, device: Device, anchors: list[int], heads: Sequence[Callable[[], None]]
    ) -> list[Block]:
        draft = self.model
        count = len(anchors)
        markov_rows = np.empty((count, draft.block, draft.markov_in.cols), np.float32)
        tokens = np.empty((count, draft.block), np.int64)
        logits = []  # for each slot, [count, vocab]
        previous = anchors
        for slot, head in enumerate(heads):
            rows = np.concatenate([_values(device, draft.markov_in.span(t, 1)) for t in previous])
            markov_rows[:, slot] = rows
            device.write(self.markov_row.first(count), rows)
            head()
            logits.append(_values(device, self.markov_logits.first(count)))
            tokens[:, slot] = previous = [int(row.argmax()) for row in logits[-1]]
        confidence = self._confidence(device, markov_rows)
        by_block = map(list, zip(*logits, strict=True))
        return list(map(Block, tokens.tolist(), confidence, by_block))

    def _confidence(self, device: Device, markov_rows: Floats) -> Floats:
        """The confidence head's output, [count, block]. Zeros for a draft that has none."""
        count, block, _ = markov_rows.shape
        if not self.model.confidence.rows:
            return np.zeros((count, block), np.float32)
        streams = _values(device, self.streams.first(count * block))
        streams = streams.reshape(count, block, -1, self.model.width)
        mixing = _values(device, self.mixing.first(count * block)).reshape(count, block, -1)
        carry = mixing[:, :, : streams.shape[2]]  # [count, block, streams]
        [weights] = _values(device, self.model.confidence)
        of_hidden, of_markov = np.split(weights, [self.model.width])
        by_stream = np.einsum("cbsh,h->cbs", streams, of_hidden)
        confidence: Floats = np.einsum("cbs,cbs->cb", carry, by_stream)
        confidence += np.einsum("cbr,r->cb", markov_rows, of_markov)
        if self.model.confidence_bias.rows:
            confidence += _values(device, self.model.confidence_bias)
        return confidence


def _values(device: Device, view: View) -> Floats:
    raw = device.read(view)
    # Float32 is not copied, since each of numpy's passes over a large array releases the GIL.
    return raw.view(np.float32) if view.dtype is DType.F32 else dequantize(raw, view.dtype.name)
