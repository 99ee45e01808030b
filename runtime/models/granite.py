"""`granitemoe`, the demo model's architecture: plain attention and softmax-routed experts."""

from __future__ import annotations

import math
from collections.abc import Iterator

from dsv41_stream.engram.tables import Floats, RowTable
from dsv41_stream.errors import InputError
from dsv41_stream.expert_store.arena import ExpertFiles
from dsv41_stream.runtime import ops
from dsv41_stream.runtime.model_files import Keys, ModelFiles
from dsv41_stream.runtime.network import (
    MAX_HEAD_DIM,
    Model,
    Network,
    Rope,
    Sizes,
    Steps,
    Tile,
    Wave,
    rope_frequencies,
)
from dsv41_stream.runtime.views import NOTHING, DType, View
from dsv41_stream.runtime.weights import Weights

CACHE_DTYPES = {"native": DType.F16, "f16": DType.F16, "q8_0": DType.Q8_0, "f32": DType.F32}


class Layer:
    def __init__(self, model: Granite, number: int, experts: int, expert_width: int) -> None:
        weights = model.weights
        width = model.width
        block = f"blk.{number}."
        self.attn_norm = weights.vector(f"{block}attn_norm", width)
        self.q = weights.matrix(f"{block}attn_q", model.q_width, width)
        self.k = weights.matrix(f"{block}attn_k", model.kv_width, width)
        self.v = weights.matrix(f"{block}attn_v", model.kv_width, width)
        self.output = weights.matrix(f"{block}attn_output", width, model.q_width)
        self.ffn_norm = weights.vector(f"{block}ffn_norm", width)
        self.router = weights.matrix(f"{block}ffn_gate_inp", experts, width)
        self.experts = weights.experts(block, experts, width, expert_width)


class Granite(Model):
    architecture = "granitemoe"

    def __init__(self, files: ModelFiles, revision: str = "auto") -> None:
        if revision != "auto":
            raise InputError(f"{files.path} is not V4.1, and has no revisions. Leave it at auto.")
        self.files = files
        self.weights = Weights(files)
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
            self.embedding = RowTable(tensor.extent, self.vocab_size, self.width, tensor.type)
        weights.finish()

    def network(self, sizes: Sizes) -> Network:
        return GraniteNetwork(self, sizes)


class GraniteNetwork(Network):
    model: Granite

    def __init__(self, model: Granite, sizes: Sizes) -> None:
        super().__init__(model, sizes)
        dtype = CACHE_DTYPES[sizes.kv]
        self.check_packs(dtype, model.head_dim)
        self.keys = [self.full_cache("window", dtype, model.kv_width) for _ in model.layers]
        self.values = [self.full_cache("window", dtype, model.kv_width) for _ in model.layers]
        self.turns = self.angles(model.rope)
        self.h = self.work.add(sizes.wave, model.width)
        self.q = self.work.add(self.tile, model.q_width)
        self.row = self.work.add(self.tile, model.kv_width)

    def inputs(self, tile: Tile, embedded: Floats) -> Iterator[tuple[View, Floats]]:
        yield tile.of(self.h), embedded * self.model.embedding_scale

    def tails(self) -> list[int | None]:
        return [None] * len(self.model.layers)

    def forward(self, wave: Wave) -> Steps:
        m = self.model
        for n, layer in enumerate(m.layers):
            for tile in wave.rows_from(0).split(self.tile):
                yield from self.remember(n, layer, tile)
            rows = wave.rows_from(wave.first[n + 1])
            for tile in rows.split(self.tile):
                yield from self.attention(n, layer, tile)
                yield from self.route(layer, tile)
            if rows.size:
                x, chosen, outputs = rows.of(self.x), rows.of(self.chosen), self.routes_of(rows)
                yield ops.Routed(n, chosen, rows.at)
                yield ops.NeedExperts(
                    ops.RoutedFfn(outputs, x, chosen, self.slot_of, *layer.experts, math.inf)
                )
                weights = rows.of(self.route_weights)
                yield ops.Accumulate(rows.of(self.h), outputs, weights, m.residual_scale)
        rows = wave.rows_from(wave.first_logits)
        if rows.size:
            yield ops.Norm(rows.of(self.x), rows.of(self.h), m.output_norm, m.eps)
            yield from self.project(rows)

    def remember(self, n: int, layer: Layer, tile: Tile) -> Steps:
        m, x, row = self.model, tile.of(self.x), tile.scratch(self.row)
        yield ops.Norm(x, tile.of(self.h), layer.attn_norm, m.eps)
        yield ops.Matmul(row, x, layer.k)
        yield ops.WriteCache(
            self.keys[n], row, NOTHING, tile.of(self.turns), tile.at, m.head_dim, m.eps
        )
        yield ops.Matmul(row, x, layer.v)
        yield ops.WriteCache(self.values[n], row, NOTHING, NOTHING, tile.at, m.head_dim, m.eps)

    def attention(self, n: int, layer: Layer, tile: Tile) -> Steps:
        m, x, q = self.model, tile.of(self.x), tile.scratch(self.q)
        yield ops.Matmul(q, x, layer.q)
        yield ops.Attend(
            q,
            keys=self.keys[n],
            values=self.values[n],
            angles=tile.of(self.turns),
            sinks=NOTHING,
            extra=NOTHING,
            selected=NOTHING,
            at=tile.at,
            head_dim=m.head_dim,
            window=self.sizes.context_length,
            turn_back=False,
            scale=m.attention_scale,
        )
        yield ops.Matmul(x, q, layer.output)
        yield ops.Accumulate(tile.of(self.h), x, scale=m.residual_scale)

    def route(self, layer: Layer, tile: Tile) -> Steps:
        x, logits = tile.of(self.x), tile.scratch(self.router_logits)
        yield ops.Norm(x, tile.of(self.h), layer.ffn_norm, self.model.eps)
        yield ops.Matmul(logits, x, layer.router)
        yield ops.Route(tile.of(self.chosen), tile.of(self.route_weights), logits, NOTHING, 1.0)
