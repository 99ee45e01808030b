"""The V4.1 forward pass, for both prefill and decode."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from dsv41_stream.common.types import Floats
from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.graph.views import BLOCKS, NOTHING, DType, View
from dsv41_stream.runtime.graph.wave import Ranges, Tile, Wave
from dsv41_stream.runtime.models.base import MAX_HEAD_DIM, Model, Network, Router, Sizes, Steps

from .config import BlockConfig, nearest
from .revisions import REVISION_1017
from .tensors import Layer, Site

# Index scores exist for a few tokens at once. A longer wave affords more, and so fewer launches.
MIN_SCORE_ROWS = 8
MAX_SCORE_ROWS = 128
TOKENS_PER_SCORE_ROW = 32
MAX_SCORES = 8 << 20  # in all the rows together, so a long context has fewer of them
CACHE_DTYPES = {  # window, compressed rows, index keys, index queries
    "native": (DType.FP8, DType.FP4_16, DType.FP4_32, DType.FP4_32),
    "q8_0": (DType.Q8_0, DType.Q8_0, DType.Q8_0, DType.F32),
    "f16": (DType.F16, DType.F16, DType.F16, DType.F32),
    "f32": (DType.F32, DType.F32, DType.F32, DType.F32),
}


class V41Layers(Model):
    """A stack of V4.1 layers: what the model and its draft both are."""

    config: BlockConfig
    layers: list[Layer]
    known_revision: str | None  # None when neither the file nor the user says

    @property
    def attention_rounding(self) -> DType:
        """The type to which attention's output is rounded: 1017 was trained with FP8."""
        return DType.FP8 if self.revision == REVISION_1017 else DType.F32

    def check_attention_rounding(self) -> None:
        run, _ = BLOCKS[self.attention_rounding]
        self.files.require(
            self.config.head_dim % run == 0,
            f"revision {self.revision} needs heads whose width is a multiple of {run}",
        )

    def network(self, sizes: Sizes, beside: Network | None = None) -> Network:
        return V41Network(self, sizes, beside)


class V41Network(Network):
    model: V41Layers
    first_layer = 0  # the expert cache's number for layer 0; a draft's follow the model's
    cache_dtypes = CACHE_DTYPES
    mix_first = False  # a sublayer reads the streams through its own weights, not the last one's
    index_hadamard = False  # index queries and keys are rotated before they are rounded

    def __init__(self, model: V41Layers, sizes: Sizes, beside: Network | None = None) -> None:
        super().__init__(model, sizes, beside)
        self.config = model.config
        self.rope_channels = model.config.rope_dim
        self._lay_out_state()
        self._lay_out_workspace()

    def _lay_out_state(self) -> None:
        config = self.config
        dtypes = self.cache_dtypes[self.sizes.kv]
        self.window_dtype, self.compressed_dtype, self.key_dtype, self.query_dtype = dtypes
        self.windows = [  # [ring, head_dim]: a row is both the key and the value
            self.window_cache("window", self.window_dtype, config.head_dim, config.window)
            for _ in config.ratios
        ]
        # These are by layer, for the KV sources alone.
        self.compressed: dict[int, View] = {}  # [context / ratio, head_dim]
        self.keys: dict[int, View] = {}  # [context / ratio, index_dim]
        self.pending: dict[int, list[View]] = {}  # [ring, values and gates] of unfinished groups
        self.group_angles: dict[int, View] = {}  # [wave, rope_dim]
        for layer in config.kv_sources:
            ratio = config.ratios[layer]
            self.compressed[layer] = self.full_cache(
                "compressed rows", self.compressed_dtype, config.head_dim, ratio
            )
            if self.has_index_keys(layer):
                self.keys[layer] = self.full_cache(
                    "index keys", self.key_dtype, config.index_dim, ratio
                )
            self.group_angles[layer] = self.angles(config.rope(layer, lag=ratio - 1))
            self.pending[layer] = self.pending_rings(layer)
        self.layer_angles = [self.angles(config.rope(layer)) for layer in range(config.layers)]

    def has_index_keys(self, source: int) -> bool:
        return True

    def pending_rings(self, source: int) -> list[View]:
        ratio = self.config.ratios[source]
        if ratio == 1:
            return []
        return [self.window_cache("carry", DType.F32, 2 * self.config.head_dim, ratio)]

    def _lay_out_workspace(self) -> None:
        config = self.config
        add = self.work.add  # (rows, columns)
        wave = self.sizes.wave
        tile = self.tile
        groups = max(self.sizes.context_length // config.finest_ratio, 1)  # that an indexer scores
        mixes = config.streams * (config.streams + 2)  # pre, post, and a square matrix
        looked_up = max((e.columns * e.table.width for e in self.model.engrams), default=0)
        top_groups = min(config.top_groups, groups)
        top_blocks = min(config.top_blocks, math.ceil(groups / config.block))

        # What a token carries from layer to layer.
        self.streams = add(wave, config.streams * config.width)
        self.mixing = add(wave, mixes, part="carry")
        self.y = add(wave, config.width)  # a sublayer's output
        self.engram_rows = add(wave, looked_up)
        self.selected = add(wave, top_groups, DType.I32, "candidates")
        self.candidates = add(wave, top_blocks, DType.I32, "candidates")

        # What each tile uses and leaves.
        score_rows = min(wave // TOKENS_PER_SCORE_ROW, MAX_SCORES // groups, MAX_SCORE_ROWS)
        score_rows = max(score_rows, MIN_SCORE_ROWS)
        self.scores = add(min(tile, score_rows), groups, part="candidates")
        self.mixing_logits = add(tile, mixes)
        self.engram_keys = add(tile, (config.streams + 1) * config.width if looked_up else 0)
        self.q_latent = add(tile, config.q_rank)
        self.q = self.work.add_padded(tile, config.heads * config.head_dim)
        self.kv = add(tile, config.head_dim)
        rings = [ring for layer_rings in self.pending.values() for ring in layer_rings]
        self.kv_and_gate = add(tile, max((ring.cols for ring in rings), default=0))
        self.o_latent = self.work.add_padded(tile, config.o_groups * config.o_rank)
        self.index_key = add(tile, config.index_dim)
        self.index_q = self.work.add_padded(tile, config.index_heads * config.index_dim)
        self.index_weights = add(tile, config.index_heads)

    def inputs(self, tile: Tile, embedded: Floats) -> Iterator[tuple[View, Floats]]:
        yield tile.of(self.streams), np.tile(embedded, self.config.streams)
        yield tile.of(self.mixing), np.eye(1, self.mixing.cols, dtype=np.float32)

    def tails(self) -> list[int | None]:
        config = self.config
        return [
            (config.layers - layer) * (config.window - 1) if self.is_late(layer) else None
            for layer in range(config.layers)
        ]

    def is_late(self, layer: int) -> bool:
        """Whether a layer comes after the last KV source, and so caches only its sliding window."""
        return layer > max(self.config.kv_sources, default=-1)

    def attend_and_route(self, number: int, wave: Wave) -> Steps:
        layer = self.model.layers[number]
        yield from self.enter(layer, wave)
        for tile, given in wave.tiles(number, self.tile):
            yield from self.read_streams(layer.attn_site, tile)
            yield from self.write_kv(layer, tile)
            if given:
                oldest = wave.tail_start(tile) if self.is_late(number) else 0
                yield from self.attention(layer, tile, oldest)
                yield self.write_streams(tile)
                yield from self.read_streams(layer.ffn_site, tile)
                yield from self.route(layer, tile, wave.is_image(tile))
            if tile.end in wave.checkpoints:
                yield from self.save_rings(layer, tile.end)

    def router(self, number: int) -> Router:
        layer = self.model.layers[number]
        return Router(layer.ffn_site.norm, layer.router, layer.router_bias, self.config.route_scale)

    def normed(self, rows: Tile, norm: View) -> ops.Op:
        return self.collapse(rows, norm, NOTHING, NOTHING, NOTHING)

    def enter(self, layer: Layer, wave: Wave) -> Steps:
        """Add the layer's Engram, if it has one."""
        if layer.number not in self.config.engram_layers:
            return
        table = self.config.engram_layers.index(layer.number)
        q_weight, k_weight = layer.engram_gate
        for rows in wave.text_rows(layer.number):
            for tile in rows.split(self.tile):  # the host decodes a tile while the last one runs
                yield ops.NeedRows(table, tile.of(self.engram_rows), tile.at)
                keys = tile.scratch(self.engram_keys)  # [tile, (streams + 1) * hidden]
                streams = tile.of(self.streams)
                yield ops.Matmul(keys, tile.of(self.engram_rows), layer.engram_kv)
                yield ops.EngramGate(streams, keys, q_weight, k_weight, self.config.eps)

    def read_streams(self, site: Site, tile: Tile) -> Steps:
        """Mix the residual streams into a sublayer's normed input, `x`."""
        logits = tile.scratch(self.mixing_logits).columns(0, site.fn.rows)
        yield ops.Matmul(logits, tile.of(self.streams), site.fn)
        yield self.collapse(tile, site.norm, logits, site.scale, site.base)

    def collapse(self, tile: Tile, norm: View, logits: View, scale: View, base: View) -> ops.Op:
        return ops.ReadStreams(
            out=tile.of(self.x),  # [tile, hidden]
            mixing=tile.of(self.mixing),
            streams=tile.of(self.streams),  # [tile, streams * hidden]
            norm=norm,
            logits=logits,
            scale=scale,
            base=base,
            iterations=self.config.sinkhorn_iterations,
            eps=self.config.eps,
            mixing_eps=self.config.mixing_eps,
            mix_first=self.mix_first,
        )

    def write_streams(self, tile: Tile) -> ops.Op:
        """Add a sublayer's output, `y`, to the residual streams."""
        return ops.WriteStreams(tile.of(self.streams), tile.of(self.y), tile.of(self.mixing))

    def write_kv(self, layer: Layer, tile: Tile) -> Steps:
        """Write the tile's sliding-window KV, and in a KV source its compressed rows too."""
        config = self.config
        kv = tile.scratch(self.kv)  # [tile, head_dim]
        window = self.windows[layer.number]
        angles = tile.of(self.layer_angles[layer.number])
        yield ops.Matmul(kv, tile.of(self.x), layer.kv)
        yield ops.WriteCache(window, kv, layer.kv_norm, angles, tile.at, kv.cols, config.eps)
        if layer.number in config.kv_sources:
            yield from self.compress(layer, tile)

    def compress(self, layer: Layer, tile: Tile) -> Steps:
        """One compressed row and one index key for each group of `ratio` tokens."""
        eps = self.config.eps
        x = tile.of(self.x)
        kv = tile.scratch(self.kv)  # [tile, head_dim]
        if layer.ratio == 1:
            yield ops.Matmul(kv, x, layer.compressor_kv)
        else:
            [pending] = self.pending[layer.number]
            yield from self.write_pending(pending, layer.compressor_kv, layer.compressor_gate, tile)
            yield ops.CompressGroup(kv, pending, tile.at, layer.ratio)
        key = tile.scratch(self.index_key)  # [tile, index_dim]
        angles = tile.of(self.group_angles[layer.number])
        compressed = self.compressed[layer.number]
        keys = self.keys[layer.number]
        yield ops.Norm(kv, kv, layer.compressor_norm, eps)
        yield ops.WriteCache(compressed, kv, NOTHING, angles, tile.at, kv.cols, eps)
        yield ops.Matmul(key, kv, layer.index_k)
        yield ops.WriteCache(keys, key, layer.index_k_norm, angles, tile.at, key.cols, eps)

    def write_pending(self, ring: View, kv: View, gate: View, tile: Tile) -> Steps:
        """Keep each token's values and gates until its group ends."""
        both = tile.scratch(self.kv_and_gate).columns(0, ring.cols)
        yield ops.Matmul(both.columns(0, kv.rows), tile.of(self.x), kv)
        yield ops.Matmul(both.columns(kv.rows, gate.rows), tile.of(self.x), gate)
        piece = both.cols if both.cols <= 2 * MAX_HEAD_DIM else kv.rows  # that a kernel takes
        yield ops.WriteCache(ring, both, NOTHING, NOTHING, tile.at, piece, self.config.eps)

    def save_rings(self, layer: Layer, end: int) -> Steps:
        for ring in (self.windows[layer.number], *self.pending.get(layer.number, ())):
            yield ops.SaveRing(ring, end)

    def attention(self, layer: Layer, tile: Tile, oldest: int) -> Steps:
        config = self.config
        q_latent = tile.scratch(self.q_latent)  # [tile, q_rank]
        q = tile.scratch(self.q)  # [tile, heads * head_dim]; then the attention's output
        o_latent = tile.scratch(self.o_latent)  # [tile, o_groups * o_rank]
        yield ops.Matmul(q_latent, tile.of(self.x), layer.q_a)
        yield ops.Norm(q_latent, q_latent, layer.q_a_norm, config.eps)
        yield ops.Matmul(q, q_latent, layer.q_b)
        source = nearest(config.kv_sources, layer.number)
        if layer.number in config.index_sources and source is not None:
            yield from self.select(layer, tile, self.keys[source])
        yield from self.attend(layer, tile, q, oldest)
        yield ops.Matmul(o_latent, q, layer.output_a, config.o_groups)
        yield ops.Matmul(tile.of(self.y), o_latent, layer.output_b)

    def attend(self, layer: Layer, tile: Tile, q: View, oldest: int) -> Iterator[ops.Attend]:
        config = self.config
        compressed = NOTHING
        selected = NOTHING
        source = nearest(config.kv_sources, layer.number)
        if layer.ratio and source is not None:
            compressed = self.compressed[source]
            selected = tile.of(self.selected)  # [tile, top_groups]
        yield ops.Attend(
            q,
            keys=self.windows[layer.number],
            values=self.windows[layer.number],
            angles=tile.of(self.layer_angles[layer.number]),
            sinks=layer.sinks,
            extra=compressed,
            selected=selected,
            at=tile.at,
            head_dim=config.head_dim,
            window=config.window,
            inverse_rope=True,
            scale=1 / math.sqrt(config.head_dim),
            rounding=self.model.attention_rounding,
            oldest=oldest,
        )

    def select(self, layer: Layer, tile: Tile, keys: View) -> Steps:
        """The indexer: which compressed rows each token attends to."""
        config = self.config
        block = config.block
        q = tile.scratch(self.index_q)  # [tile, index_heads * index_dim]
        weights = tile.scratch(self.index_weights)  # [tile, index_heads]
        angles = tile.of(self.layer_angles[layer.number])
        yield ops.Matmul(q, tile.scratch(self.q_latent), layer.index_q)
        yield ops.IndexQuery(q, angles, config.index_dim, self.query_dtype, self.index_hadamard)
        yield ops.Matmul(weights, tile.of(self.x), layer.index_proj)
        filtered = config.candidate_source is not None and layer.number > config.candidate_source
        scale = 1 / math.sqrt(config.index_dim * config.index_heads)
        for part in tile.split(self.scores.rows):
            in_tile = Tile(part.at - tile.at, part.size)
            scores = part.scratch(self.scores)  # [part, groups]
            among = part.of(self.candidates) if filtered else NOTHING
            yield ops.IndexScores(
                scores, in_tile.of(q), in_tile.of(weights), keys, among, part.at, block, scale
            )
            yield ops.TopGroups(part.of(self.selected), scores, among, part.at, layer.ratio, block)
            if layer.number == config.candidate_source:
                yield ops.TopBlocks(part.of(self.candidates), scores, part.at, layer.ratio, block)

    def route(self, layer: Layer, tile: Tile, is_image: bool) -> Steps:
        bias = layer.image_router_bias if is_image else layer.router_bias
        logits = tile.scratch(self.router_logits)  # [tile, experts]
        expert_ids = tile.of(self.expert_ids)  # [tile, top_k]
        weights = tile.of(self.route_weights)  # [tile, top_k]
        yield ops.Matmul(logits, tile.of(self.x), layer.router)
        given = tile.of(self.hashed_ids.get(layer.number, NOTHING))
        yield ops.Route(expert_ids, weights, logits, bias, self.config.route_scale, given)

    def experts(self, number: int, ranges: Ranges) -> Steps:
        layer = self.model.layers[number]
        gate, up, down = layer.shared
        shared_limit = self.config.shared_limits[layer.number]
        yield ops.Routed(self.first_layer + layer.number, self.expert_ids, ranges)
        for rows in ranges:  # the shared expert runs while the misses load
            yield ops.Ffn(rows.of(self.y), rows.of(self.x), gate, up, down, shared_limit)
        yield self.routed_experts(ranges, layer.experts, self.config.limits[layer.number])
        for rows in ranges:
            yield ops.Accumulate(rows.of(self.y), self.routes_of(rows), rows.of(self.route_weights))
            yield self.write_streams(rows)
