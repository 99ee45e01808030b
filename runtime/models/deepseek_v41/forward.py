"""The V4.1 forward pass. Prompts and decoding both go through it."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from dsv41_stream.engram.tables import Floats
from dsv41_stream.expert_store.arena import ExpertFiles
from dsv41_stream.runtime import ops
from dsv41_stream.runtime.model_files import ModelFiles
from dsv41_stream.runtime.network import Model, Network, Sizes, Steps, Tile, Wave
from dsv41_stream.runtime.views import BLOCKS, NOTHING, DType, View
from dsv41_stream.runtime.weights import Weights

from .config import BlockConfig, Config, nearest
from .revisions import REVISION_1017, SEPTEMBER, marked_revision
from .tensors import Layer, Site, engrams

SCORE_ROWS = 8  # tokens whose index scores exist at once, whatever the wave
CACHE_DTYPES = {  # window, compressed rows, index keys, index queries
    "native": (DType.FP8, DType.FP4_16, DType.FP4_32, DType.FP4_32),
    "q8_0": (DType.Q8_0, DType.Q8_0, DType.Q8_0, DType.F32),
    "f16": (DType.F16, DType.F16, DType.F16, DType.F32),
    "f32": (DType.F32, DType.F32, DType.F32, DType.F32),
}


class V41(Model):
    architecture = "deepseek41"
    config: BlockConfig

    def __init__(self, files: ModelFiles, revision: str = "auto") -> None:
        config = Config(files)
        weights = Weights(files)
        self.files = files
        self.config = config
        self.weights = weights
        # None when neither the file nor the user says.
        self.known_revision = marked_revision(files) if revision == "auto" else revision
        self.revision = self.known_revision or SEPTEMBER
        self.check_attention_rounding()
        self.vocab_size = config.vocab_size
        self.width = config.width
        self.max_context = config.max_context

        self.embedding = weights.table("token_embd", config.vocab_size, config.width)
        self.layers = [Layer(weights, config, number) for number in range(config.layers)]
        self.output_norm = weights.vector("output_norm", config.width)
        self.output = weights.matrix("output", config.vocab_size, config.width)
        self.engrams = engrams(weights, config)
        self.experts = ExpertFiles(weights.expert_tensors, config.experts, config.routes)
        weights.finish()

    @property
    def attention_rounding(self) -> DType:
        """1017 was trained with the attention's output rounded to FP8, whatever the cache holds."""
        return DType.FP8 if self.revision == REVISION_1017 else DType.F32

    def check_attention_rounding(self) -> None:
        run, _ = BLOCKS[self.attention_rounding]
        self.files.require(
            self.config.head_dim % run == 0,
            f"revision {self.revision} needs heads whose width is a multiple of {run}",
        )

    def network(self, sizes: Sizes) -> Network:
        return V41Network(self, sizes)


class V41Network(Network):
    model: V41
    first_layer = 0  # among the store's

    def __init__(self, model: V41, sizes: Sizes, beside: Network | None = None) -> None:
        super().__init__(model, sizes, beside)
        self.config = model.config
        self._lay_out_state()
        self._lay_out_workspace()

    def _lay_out_state(self) -> None:
        config = self.config
        self.window_dtype, compressed, keys, self.query_dtype = CACHE_DTYPES[self.sizes.kv]
        self.windows = [
            self.window_cache("window", self.window_dtype, config.head_dim, config.window)
            for _ in config.ratios
        ]
        self.compressed, self.keys, self.pending, self.group_angles = {}, {}, {}, {}
        for layer in config.kv_sources:
            ratio = config.ratios[layer]
            self.compressed[layer] = self.full_cache(
                "compressed rows", compressed, config.head_dim, ratio
            )
            self.keys[layer] = self.full_cache("index keys", keys, config.index_dim, ratio)
            self.group_angles[layer] = self.angles(config.rope(layer, lag=ratio - 1))
            if ratio > 1:
                self.pending[layer] = self.window_cache(
                    "carry", DType.F32, 2 * config.head_dim, ratio
                )
        self.layer_angles = [self.angles(config.rope(layer)) for layer in range(config.layers)]

    def _lay_out_workspace(self) -> None:
        config, add, wave, tile = self.config, self.work.add, self.sizes.wave, self.tile
        context, mixes = self.sizes.context_length, config.streams * (config.streams + 2)
        looked_up = max((e.columns * e.table.width for e in self.model.engrams), default=0)
        self.streams = add(wave, config.streams * config.width)
        self.mixing = add(wave, mixes, part="carry")
        self.y = add(wave, config.width)
        self.engram_rows = add(wave, looked_up)
        self.selected = add(wave, min(config.top_groups, context), DType.I32, "candidates")
        self.candidates = add(
            wave, min(config.top_blocks, -(-context // config.block)), DType.I32, "candidates"
        )
        self.scores = add(min(tile, SCORE_ROWS), context, part="candidates")
        self.mixing_logits = add(tile, mixes)
        self.engram_keys = add(tile, (config.streams + 1) * config.width if looked_up else 0)
        self.r, self.q = add(tile, config.q_rank), add(tile, config.heads * config.head_dim)
        self.row, self.row_and_gate = add(tile, config.head_dim), add(tile, 2 * config.head_dim)
        self.joined = add(tile, config.o_groups * config.o_rank)
        self.index_key = add(tile, config.index_dim)
        self.index_q = add(tile, config.index_heads * config.index_dim)
        self.index_weights = add(tile, config.index_heads)

    def inputs(self, tile: Tile, embedded: Floats) -> Iterator[tuple[View, Floats]]:
        yield tile.of(self.streams), np.tile(embedded, self.config.streams)
        yield tile.of(self.mixing), np.eye(1, self.mixing.cols, dtype=np.float32)

    def tails(self) -> list[int | None]:
        """Past the last KV source a layer leaves only its window behind."""
        config = self.config
        last_source = max(config.kv_sources, default=-1)
        return [
            None if layer <= last_source else (config.layers - layer) * (config.window - 1)
            for layer in range(config.layers)
        ]

    def forward(self, wave: Wave) -> Steps:
        for layer in self.model.layers:
            taken, given = wave.first[layer.number : layer.number + 2]
            yield from self.enter(layer, wave)
            for tile in Tile(taken, given - taken).split(self.tile):
                yield from self.read_streams(layer.attn_site, tile)
                yield from self.remember(layer, tile)
            rows = wave.rows_from(given)
            for tile in rows.split(self.tile):
                yield from self.read_streams(layer.attn_site, tile)
                yield from self.remember(layer, tile)
                yield from self.attention(layer, tile)
                yield self.write_streams(tile)
                yield from self.read_streams(layer.ffn_site, tile)
                yield from self.route(layer, tile)
            if rows.size:
                yield from self.experts(layer, rows)
                yield self.write_streams(rows)
        rows = wave.rows_from(wave.first_logits)
        if rows.size:
            yield self.collapse(rows, self.model.output_norm, NOTHING, NOTHING, NOTHING)
            yield from self.project(rows)

    def enter(self, layer: Layer, wave: Wave) -> Steps:
        """Add the layer's Engram, if it has one."""
        rows = wave.rows_from(wave.first[layer.number])
        if layer.number not in self.config.engram_layers or not rows.size:
            return
        table = self.config.engram_layers.index(layer.number)
        yield ops.NeedRows(table, rows.of(self.engram_rows), rows.at)
        for tile in rows.split(self.tile):
            keys = tile.scratch(self.engram_keys)
            yield ops.Matmul(keys, tile.of(self.engram_rows), layer.engram_kv)
            yield ops.EngramGate(tile.of(self.streams), keys, *layer.engram_gate, self.config.eps)

    def read_streams(self, site: Site, tile: Tile) -> Steps:
        logits = tile.scratch(self.mixing_logits)
        yield ops.Matmul(logits, tile.of(self.streams), site.fn)
        yield self.collapse(tile, site.norm, logits, site.scale, site.base)

    def collapse(self, tile: Tile, norm: View, logits: View, scale: View, base: View) -> ops.Op:
        config = self.config
        x, mixing, streams = tile.of(self.x), tile.of(self.mixing), tile.of(self.streams)
        return ops.ReadStreams(
            x,
            mixing,
            streams,
            norm,
            logits,
            scale,
            base,
            config.sinkhorn_iterations,
            config.eps,
            config.mixing_eps,
        )

    def write_streams(self, tile: Tile) -> ops.Op:
        return ops.WriteStreams(tile.of(self.streams), tile.of(self.y), tile.of(self.mixing))

    def remember(self, layer: Layer, tile: Tile) -> Steps:
        """What later tokens need of these: window rows, and a source's compressed rows and keys."""
        config, n = self.config, layer.number
        x, row, hd = tile.of(self.x), tile.scratch(self.row), config.head_dim
        yield ops.Matmul(row, x, layer.kv)
        angles = tile.of(self.layer_angles[n])
        yield ops.WriteCache(self.windows[n], row, layer.kv_norm, angles, tile.at, hd, config.eps)
        if n not in config.kv_sources:
            return
        if layer.ratio == 1:
            yield ops.Matmul(row, x, layer.compressor_kv)
        else:
            both = tile.scratch(self.row_and_gate)
            yield ops.Matmul(both.columns(0, hd), x, layer.compressor_kv)
            yield ops.Matmul(both.columns(hd, hd), x, layer.compressor_gate)
            yield ops.WriteCache(
                self.pending[n], both, NOTHING, NOTHING, tile.at, 2 * hd, config.eps
            )
            yield ops.CompressGroup(row, self.pending[n], tile.at, layer.ratio)
        key, angles = tile.scratch(self.index_key), tile.of(self.group_angles[n])
        yield ops.Norm(row, row, layer.compressor_norm, config.eps)
        yield ops.WriteCache(self.compressed[n], row, NOTHING, angles, tile.at, hd, config.eps)
        yield ops.Matmul(key, row, layer.index_k)
        yield ops.WriteCache(
            self.keys[n], key, layer.index_k_norm, angles, tile.at, config.index_dim, config.eps
        )

    def attention(self, layer: Layer, tile: Tile) -> Steps:
        config, n = self.config, layer.number
        r, q, joined = tile.scratch(self.r), tile.scratch(self.q), tile.scratch(self.joined)
        yield ops.Matmul(r, tile.of(self.x), layer.q_a)
        yield ops.Norm(r, r, layer.q_a_norm, config.eps)
        yield ops.Matmul(q, r, layer.q_b)
        if n in config.index_sources and (source := nearest(config.kv_sources, n)) is not None:
            yield from self.select(layer, tile, self.keys[source])
        yield from self.attend(layer, tile, q)
        yield ops.Matmul(joined, q, layer.output_a, config.o_groups)
        yield ops.Matmul(tile.of(self.y), joined, layer.output_b)

    def attend(self, layer: Layer, tile: Tile, q: View) -> Iterator[ops.Attend]:
        config, n = self.config, layer.number
        extra = selected = NOTHING
        if layer.ratio and (source := nearest(config.kv_sources, n)) is not None:
            extra, selected = self.compressed[source], tile.of(self.selected)
        yield ops.Attend(
            q,
            keys=self.windows[n],
            values=self.windows[n],
            angles=tile.of(self.layer_angles[n]),
            sinks=layer.sinks,
            extra=extra,
            selected=selected,
            at=tile.at,
            head_dim=config.head_dim,
            window=config.window,
            turn_back=True,
            scale=1 / math.sqrt(config.head_dim),
            rounding=self.model.attention_rounding,
        )

    def select(self, layer: Layer, tile: Tile, keys: View) -> Steps:
        config, n = self.config, layer.number
        q, weights = tile.scratch(self.index_q), tile.scratch(self.index_weights)
        yield ops.Matmul(q, tile.scratch(self.r), layer.index_q)
        yield ops.IndexQuery(q, tile.of(self.layer_angles[n]), config.index_dim, self.query_dtype)
        yield ops.Matmul(weights, tile.of(self.x), layer.index_proj)
        narrowed = config.candidate_source is not None and n > config.candidate_source
        scale = 1 / math.sqrt(config.index_dim * config.index_heads)
        for part in tile.split(SCORE_ROWS):
            own, scores = Tile(part.at - tile.at, part.size), part.scratch(self.scores)
            among = part.of(self.candidates) if narrowed else NOTHING
            yield ops.IndexScores(
                scores, own.of(q), own.of(weights), keys, among, part.at, config.block, scale
            )
            yield ops.TopGroups(
                part.of(self.selected), scores, among, part.at, layer.ratio, config.block
            )
            if n == config.candidate_source:
                yield ops.TopBlocks(
                    part.of(self.candidates), scores, part.at, layer.ratio, config.block
                )

    def route(self, layer: Layer, tile: Tile) -> Steps:
        logits, weights = tile.scratch(self.router_logits), tile.of(self.route_weights)
        yield ops.Matmul(logits, tile.of(self.x), layer.router)
        scale = self.config.route_scale
        yield ops.Route(tile.of(self.chosen), weights, logits, layer.router_bias, scale)

    def experts(self, layer: Layer, rows: Tile) -> Steps:
        config, n = self.config, layer.number
        x, y, chosen, outputs = *map(rows.of, (self.x, self.y, self.chosen)), self.routes_of(rows)
        yield ops.Routed(self.first_layer + n, chosen, rows.at)
        yield ops.Ffn(y, x, *layer.shared, config.shared_limits[n])  # while the misses load
        yield ops.NeedExperts(
            ops.RoutedFfn(outputs, x, chosen, self.slot_of, *layer.experts, config.limits[n])
        )
        yield ops.Accumulate(y, outputs, rows.of(self.route_weights))
