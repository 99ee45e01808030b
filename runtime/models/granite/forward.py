"""Granite's tensors and forward pass: plain attention and softmax-routed experts."""

from __future__ import annotations

import math
from collections.abc import Iterator

from dsv41_stream.common.types import Floats
from dsv41_stream.engram.tables import RowTable
from dsv41_stream.errors import InputError
from dsv41_stream.expert_store.arena import ExpertFiles
from dsv41_stream.runtime.gguf.files import Keys, ModelFiles
from dsv41_stream.runtime.gguf.tensors import Weights
from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.graph.views import NOTHING, DType, View
from dsv41_stream.runtime.graph.wave import Ranges, Tile, Wave
from dsv41_stream.runtime.models.base import (
    MAX_HEAD_DIM,
    Model,
    Network,
    Rope,
    Router,
    Sizes,
    Steps,
    rope_frequencies,
)

CACHE_DTYPES = {"native": DType.F16, "f16": DType.F16, "q8_0": DType.Q8_0, "f32": DType.F32}


class Layer:
    def __init__(self, model: Granite, number: int, experts: int, expert_width: int) -> None:
        weights = model.weights
        width = model.width
        block = f"blk.{number}."
        self.attn_norm = weights.vector(f"{block}attn_norm", width)
        self.q = weights.matrix(f"{block}attn_q", model.q_width, width)
        # Keys and values are the smallest projections, and by far the most hurt by quantizing.
        self.k = weights.matrix(f"{block}attn_k", model.kv_width, width, exact=True)
        self.v = weights.matrix(f"{block}attn_v", model.kv_width, width, exact=True)
        self.output = weights.matrix(f"{block}attn_output", width, model.q_width)
        self.ffn_norm = weights.vector(f"{block}ffn_norm", width)
        self.router = weights.matrix(f"{block}ffn_gate_inp", experts, width, exact=True)
        self.experts = weights.experts(block, experts, width, expert_width)


class Granite(Model):
    architecture = "granitemoe"

    def __init__(self, files: ModelFiles, revision: str = "auto", dense: str = "file") -> None:
        if revision != "auto":
            raise InputError(f"{files.path} has no revisions. Leave it at auto.")
        self.files = files
        self.weights = Weights(files, dense_format=dense)
        keys = Keys(files, "granitemoe.")
        self.vocab_size = len(Keys(files, "tokenizer.ggml.").strings("tokens"))
        keys.expect("vocab_size", self.vocab_size)
        self.width = keys.integer("embedding_length")
        self.max_context = keys.integer("context_length")
        self.eps = keys.real("attention.layer_norm_rms_epsilon")
        self.embedding_scale = keys.real("embedding_scale", default=1.0)
        self.residual_scale = keys.real("residual_scale", default=1.0)
        self.logit_scale = 1 / keys.real("logit_scale", default=1.0)
        self._read_attention(keys)
        self._claim_tensors(keys)

    def _read_attention(self, keys: Keys) -> None:
        heads = keys.integer("attention.head_count", high=self.width)
        kv_heads = keys.integer("attention.head_count_kv", default=heads)
        self.head_dim = keys.integer("attention.key_length", default=self.width // heads)
        self.files.require(heads % kv_heads == 0, "its key heads do not divide its query heads")
        self.files.require(
            self.head_dim % 2 == 0 and self.head_dim <= MAX_HEAD_DIM,
            f"its heads must have an even width up to {MAX_HEAD_DIM}",
        )
        self.q_width = heads * self.head_dim
        self.kv_width = kv_heads * self.head_dim
        self.attention_scale = keys.real("attention.scale", default=self.head_dim**-0.5)
        keys.expect("rope.dimension_count", self.head_dim)
        keys.expect("rope.scaling.type", "none")
        theta = keys.real("rope.freq_base", above=1, default=10000.0)
        self.rope = Rope(tuple(rope_frequencies(self.head_dim, theta).tolist()))

    def _claim_tensors(self, keys: Keys) -> None:
        weights = self.weights
        experts = keys.integer("expert_count", high=1 << 15)
        routes = keys.integer("expert_used_count", high=min(experts, 256))
        layer_count = keys.integer("block_count", high=1024)
        expert_width = keys.integer("feed_forward_length")
        self.layers = [Layer(self, number, experts, expert_width) for number in range(layer_count)]
        self.experts = ExpertFiles(weights.expert_tensors, experts, routes)
        self.output_norm = weights.vector("output_norm", self.width)
        if "output.weight" in self.files.tensors:
            self.embedding = weights.table("token_embd", self.vocab_size, self.width)
            self.output = weights.matrix("output", self.vocab_size, self.width)
        else:
            self.output = weights.matrix("token_embd", self.vocab_size, self.width)
            self.tied_embedding = self.output
            tensor = self.files.tensors["token_embd.weight"]
            self.embedding = RowTable(
                tensor.extent, self.vocab_size, self.width, self.output.dtype.name
            )
        weights.finish()

    def network(self, sizes: Sizes, beside: Network | None = None) -> Network:
        return GraniteNetwork(self, sizes, beside)


class GraniteNetwork(Network):
    model: Granite

    def __init__(self, model: Granite, sizes: Sizes, beside: Network | None = None) -> None:
        super().__init__(model, sizes, beside)
        dtype = CACHE_DTYPES[sizes.kv]
        self.check_packs(dtype, model.head_dim)
        # [context, kv_heads * head_dim] for each layer
        self.keys = [self.full_cache("window", dtype, model.kv_width) for _ in model.layers]
        self.values = [self.full_cache("window", dtype, model.kv_width) for _ in model.layers]
        self.rope_angles = self.angles(model.rope)  # [wave, head_dim]
        self.residual = self.work.add(sizes.wave, model.width)  # [wave, hidden]
        self.q = self.work.add(self.tile, model.q_width)  # [tile, heads * head_dim]
        self.kv = self.work.add(self.tile, model.kv_width)  # [tile, kv_heads * head_dim]

    def inputs(self, tile: Tile, embedded: Floats) -> Iterator[tuple[View, Floats]]:
        yield tile.of(self.residual), embedded * self.model.embedding_scale

    def tails(self) -> list[int | None]:
        return [None] * len(self.model.layers)

    def attend_and_route(self, number: int, wave: Wave) -> Steps:
        layer = self.model.layers[number]
        for tile, given in wave.tiles(number, self.tile):
            yield from self.write_kv(number, layer, tile)
            if given:
                yield from self.attention(number, layer, tile)
                yield from self.route(layer, tile)

    def router(self, number: int) -> Router:
        layer = self.model.layers[number]
        return Router(layer.ffn_norm, layer.router, NOTHING, 1.0)

    def normed(self, rows: Tile, norm: View) -> ops.Op:
        return ops.Norm(rows.of(self.x), rows.of(self.residual), norm, self.model.eps)

    def write_kv(self, number: int, layer: Layer, tile: Tile) -> Steps:
        eps = self.model.eps
        head_dim = self.model.head_dim
        x = tile.of(self.x)
        kv = tile.scratch(self.kv)
        angles = tile.of(self.rope_angles)
        yield self.normed(tile, layer.attn_norm)
        yield ops.Matmul(kv, x, layer.k)
        yield ops.WriteCache(self.keys[number], kv, NOTHING, angles, tile.at, head_dim, eps)
        yield ops.Matmul(kv, x, layer.v)
        yield ops.WriteCache(self.values[number], kv, NOTHING, NOTHING, tile.at, head_dim, eps)

    def attention(self, number: int, layer: Layer, tile: Tile) -> Steps:
        model = self.model
        x = tile.of(self.x)
        q = tile.scratch(self.q)
        yield ops.Matmul(q, x, layer.q)
        yield ops.Attend(
            q,
            keys=self.keys[number],
            values=self.values[number],
            angles=tile.of(self.rope_angles),
            sinks=NOTHING,
            extra=NOTHING,
            selected=NOTHING,
            at=tile.at,
            head_dim=model.head_dim,
            window=self.sizes.context_length,
            inverse_rope=False,
            scale=model.attention_scale,
        )
        yield ops.Matmul(x, q, layer.output)
        yield ops.Accumulate(tile.of(self.residual), x, scale=model.residual_scale)

    def route(self, layer: Layer, tile: Tile) -> Steps:
        x = tile.of(self.x)
        logits = tile.scratch(self.router_logits)
        yield self.normed(tile, layer.ffn_norm)
        yield ops.Matmul(logits, x, layer.router)
        yield ops.Route(tile.of(self.expert_ids), tile.of(self.route_weights), logits, NOTHING, 1.0)

    def experts(self, number: int, ranges: Ranges) -> Steps:
        layer = self.model.layers[number]
        yield ops.Routed(number, self.expert_ids, ranges)
        yield self.routed_experts(ranges, layer.experts, math.inf)
        for rows in ranges:
            weights = rows.of(self.route_weights)
            scale = self.model.residual_scale
            yield ops.Accumulate(rows.of(self.residual), self.routes_of(rows), weights, scale)
