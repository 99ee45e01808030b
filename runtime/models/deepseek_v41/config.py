"""V4.1's metadata, in either GGUF layout, checked against itself."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Sequence

import numpy as np

from dsv41_stream.engram.hashing import NgramHash
from dsv41_stream.engram.tables import SCALES_LAST
from dsv41_stream.errors import InputError
from dsv41_stream.runtime.gguf.files import Keys, ModelFiles
from dsv41_stream.runtime.models.base import MAX_HEAD_DIM, Rope, rope_frequencies

PREFIX = "deepseek41."
MAX_STREAMS = 16
MAX_PICKS = 1 << 15  # the most that the kernels select for one token
DS4_ROW_WIDTH = 256
MAINLINE_NAMES = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "q_lora_rank": "attention.q_lora_rank",
    "o_lora_rank": "attention.output_lora_rank",
    "o_groups": "attention.output_group_count",
    "sliding_window": "attention.sliding_window",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "compress_ratios": "attention.compress_ratios",
    "compress_rope_theta": "attention.compress_rope_freq_base",
    "kv_source_layer_ids": "attention.kv_source_layers",
    "index_source_layer_ids": "attention.indexer.source_layers",
    "index_n_heads": "attention.indexer.head_count",
    "index_head_dim": "attention.indexer.key_length",
    "index_topk": "attention.indexer.top_k",
    "candidate_source_layer_id": "attention.indexer.candidate_source_layer",
    "candidate_topk_blocks": "attention.indexer.candidate_top_k_blocks",
    "candidate_block_size": "attention.indexer.candidate_block_size",
    "qk_rope_head_dim": "rope.dimension_count",
    "rope_theta": "rope.freq_base",
    "rope_scaling.factor": "rope.scaling.factor",
    "rope_scaling.original_max_position_embeddings": "rope.scaling.original_context_length",
    "rope_scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope_scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "n_routed_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "n_shared_experts": "expert_shared_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "routed_scaling_factor": "expert_weights_scale",
    "norm_topk_prob": "expert_weights_norm",
    "scoring_func": "expert_gating_func",
    "swiglu_limit": "swiglu_clamp_exp",
    "shared_swiglu_limit": "swiglu_clamp_shexp",
    "hc_mult": "hyper_connection.count",
    "hc_sinkhorn_iters": "hyper_connection.sinkhorn_iterations",
    "hc_eps": "hyper_connection.epsilon",
    "engram.layer_ids": "ple.layers",
    "engram.multipliers": "ple.layer_multipliers",
    "engram.primes": "ple.head_vocab_sizes",
}
DS4_NAMES = {"shared_swiglu_limit": "swiglu_limit"}


def _is_mainline(files: ModelFiles) -> bool:
    keys = Keys(files, PREFIX)
    if "ple.layers" in keys:
        return True
    if "engram.encoding" in keys or "config" in keys:
        return False
    if "engram.file" in keys or "engram.present" in keys:
        layout = "the ISTA four-shard"
    elif "engram.key_length" in keys:
        layout = "the early llama.cpp"
    else:
        layout = "an unknown"
    raise InputError(
        f"{files.path} is in {layout} layout of V4.1, which is not supported. Use a file in the "
        "ds4 layout (antirez/deepseek-v4.1-flash-gguf) or in mainline llama.cpp's (unsloth's "
        "DeepSeek-V4.1-Flash-1017-GGUF, or ISTA's six-shard sets)."
    )


def nearest(sources: Sequence[int], layer: int) -> int | None:
    """The last of `sources` that is not after `layer`."""
    return max((source for source in sources if source <= layer), default=None)


class BlockConfig:
    """The settings that a model and its draft share. By default no layer compresses its KV."""

    mainline = True
    kv_sources: Sequence[int] = ()  # layers that write compressed KV, for later ones to read
    index_sources: Sequence[int] = ()  # layers whose indexer selects among those rows
    candidate_source: int | None = None  # the layer that shortlists blocks for later indexers
    engram_layers: Sequence[int] = ()
    hashes: Sequence[NgramHash] = ()
    engram_width = DS4_ROW_WIDTH
    index_heads = 1
    index_dim = 1
    top_groups = 1  # compressed rows that a token attends to
    top_blocks = 1  # candidate blocks that later layers select among
    block = 1  # compressed rows in a candidate block
    finest_ratio = 1  # no indexer's groups are smaller
    hashed_layers = 0  # the first ones, where a table gives each token's experts

    def __init__(self, files: ModelFiles, keys: Keys, vocab_size: int | None = None) -> None:
        """`vocab_size` is for a file that has no tokenizer."""
        self._require = files.require
        self.keys = keys
        self.vocab_size = vocab_size or len(Keys(files, "tokenizer.ggml.").strings("tokens"))
        self.layers = keys.integer("num_hidden_layers", high=1024)
        self.ratios = [0] * self.layers
        self.max_context = keys.integer("max_position_embeddings")
        self.width = keys.integer("hidden_size")
        self.eps = keys.real("rms_norm_eps")
        self.streams = keys.integer("hc_mult", high=MAX_STREAMS)
        self.sinkhorn_iterations = keys.integer("hc_sinkhorn_iters", high=1000)
        self.mixing_eps = keys.real("hc_eps")

        self.heads = keys.integer("num_attention_heads")
        self.head_dim = keys.integer("head_dim", high=MAX_HEAD_DIM)
        self.q_rank = keys.integer("q_lora_rank")
        self.o_rank = keys.integer("o_lora_rank")
        self.o_groups = keys.integer("o_groups")
        self.window = keys.integer("sliding_window")
        self._require(
            self.heads * self.head_dim % self.o_groups == 0,
            f"{keys.name('o_groups')} does not divide the heads' outputs",
        )
        self.rope_dim = keys.integer("qk_rope_head_dim", 2, self.head_dim)
        self._require(self.rope_dim % 2 == 0, f"{keys.name('qk_rope_head_dim')} is odd")
        theta = keys.real("rope_theta", above=1)
        self._plain = rope_frequencies(self.rope_dim, theta)  # [rope channels / 2]
        self._yarn = self._plain  # for layers with compressed rows

        self._read_expert_counts(keys)
        self.expert_width = keys.integer("moe_intermediate_size")
        self.route_scale = keys.real("routed_scaling_factor")
        self.limits = keys.reals("swiglu_limit", self.layers)
        self.shared_limits = keys.reals("shared_swiglu_limit", self.layers)

        keys.expect("vocab_size", self.vocab_size)
        keys.expect("num_key_value_heads", 1)
        keys.expect("attention.value_length", self.head_dim)
        keys.expect("n_shared_experts", 1)
        keys.expect("scoring_func", "sqrtsoftplus", 4)
        keys.expect("norm_topk_prob", True)
        keys.expect("hidden_act", "silu")
        keys.expect("topk_method", "noaux_tc")

    def _read_expert_counts(self, keys: Keys) -> None:
        self.experts = keys.integer("n_routed_experts", high=MAX_PICKS)
        self.routes = keys.integer("num_experts_per_tok", high=min(self.experts, 256))

    def rope(self, layer: int, lag: int = 0) -> Rope:
        frequencies = self._yarn if self.ratios[layer] else self._plain
        return Rope(tuple(frequencies.tolist()), lag)

    def for_draft(self, stages: int, keys: Keys) -> BlockConfig:
        """This geometry for `stages` layers that have only a window, and the experts of `keys`."""
        draft = copy.copy(self)
        draft._read_expert_counts(keys)
        draft.layers = stages
        draft.ratios = [0] * stages
        draft.limits = (self.limits[-1],) * stages
        draft.shared_limits = (self.shared_limits[-1],) * stages
        draft.kv_sources = ()
        draft.index_sources = ()
        draft.candidate_source = None
        draft.engram_layers = ()
        draft.hashes = ()
        draft.index_heads = 1
        draft.index_dim = 1
        draft.top_groups = 1
        draft.top_blocks = 1
        return draft


class CompressedConfig(BlockConfig):
    """A `BlockConfig` with compressed KV and an indexer."""

    def __init__(self, files: ModelFiles, keys: Keys) -> None:
        super().__init__(files, keys)
        self.index_heads = keys.integer("index_n_heads", high=1024)
        self.index_dim = keys.integer("index_head_dim", self.rope_dim, MAX_HEAD_DIM)
        self.top_groups = keys.integer("index_topk", high=MAX_PICKS)
        ratios: list[int] = keys.integers("compress_ratios", 1024).tolist()
        self._require(  # mainline files append their draft's layers
            len(ratios) == self.layers or (self.mainline and len(ratios) > self.layers),
            f"{keys.name('compress_ratios')} has {len(ratios)} entries for {self.layers} layers",
        )
        self.ratios = ratios[: self.layers]
        self._read_yarn()

    def _read_yarn(self) -> None:
        keys = self.keys
        channels = self.rope_dim
        keys.expect("rope.scaling.type", "yarn")
        theta = keys.real("compress_rope_theta", above=1)
        original = keys.real("rope_scaling.original_max_position_embeddings")

        def pair_that_rotates(beta: str) -> float:
            rotations = keys.real(f"rope_scaling.beta_{beta}")
            return channels * math.log(original / (2 * math.pi * rotations)) / (2 * math.log(theta))

        low = max(math.floor(pair_that_rotates("fast")), 0)
        high = min(math.ceil(pair_that_rotates("slow")), channels - 1)
        pairs = np.arange(channels // 2, dtype=np.float32)
        ramp = np.clip((pairs - low) / max(high - low, 0.001), 0, 1)
        base = rope_frequencies(channels, theta)
        self._yarn = base * (1 - ramp) + base * ramp / keys.real("rope_scaling.factor")


class Config(CompressedConfig):
    """A V4.1 model's settings. Its layers share compressed rows, and some have Engram."""

    def __init__(self, files: ModelFiles) -> None:
        self.mainline = _is_mainline(files)
        keys = Keys(files, PREFIX, MAINLINE_NAMES if self.mainline else DS4_NAMES)
        super().__init__(files, keys)
        keys.expect("hash_layer_count", 0)
        self._read_sources()
        self._read_engram()

    def _layer_list(self, key: str) -> list[int]:
        layers: list[int] = self.keys.integers(key, self.layers - 1).tolist()
        ascending = all(before < after for before, after in itertools.pairwise(layers))
        self._require(ascending, f"{self.keys.name(key)} is not in ascending order")
        return layers

    def _read_sources(self) -> None:
        keys = self.keys
        self.kv_sources = self._layer_list("kv_source_layer_ids")
        self.index_sources = self._layer_list("index_source_layer_ids")
        for key, sources in (("kv", self.kv_sources), ("index", self.index_sources)):
            name = keys.name(f"{key}_source_layer_ids")
            for layer, ratio in enumerate(self.ratios):
                source = nearest(sources, layer)
                if ratio:
                    suits = source is not None and self.ratios[source] == ratio
                else:
                    suits = source != layer
                self._require(
                    suits,
                    f"{name} does not suit layer {layer}, which has {ratio} in "
                    f"{keys.name('compress_ratios')}",
                )
        source = keys.integer("candidate_source_layer_id", -1, (1 << 32) - 1, default=-1)
        self.candidate_source = source if 0 <= source < (1 << 32) - 1 else None
        if self.candidate_source is not None:
            later = {self.ratios[layer] for layer in self.index_sources if layer >= source}
            self._require(
                source in self.index_sources and len(later) == 1,
                f"{keys.name('candidate_source_layer_id')} is not an index source with the ratio "
                "of all later ones",
            )
            self.top_blocks = keys.integer("candidate_topk_blocks", high=MAX_PICKS)
            self.block = keys.integer("candidate_block_size")

    def _read_engram(self) -> None:
        keys = self.keys
        require = self._require
        self.engram_layers = self._layer_list("engram.layer_ids")
        tables = len(self.engram_layers)
        if not tables:
            return
        token_map = keys.integers("engram.token_map", 1 << 31)
        require(
            0 < len(token_map) == self.vocab_size,
            f"{keys.name('engram.token_map')} does not match the vocabulary",
        )
        classes = int(token_map.max()) + 1
        multipliers = keys.integers("engram.multipliers", ((1 << 63) - 1) // classes)
        primes = keys.integers("engram.primes", 1 << 40)
        longest = len(multipliers) // tables
        require(
            longest > 1 and len(multipliers) % tables == 0,
            f"{keys.name('engram.multipliers')} does not divide among the Engram layers",
        )
        require(
            len(primes) and primes.all() and len(primes) % (tables * (longest - 1)) == 0,
            f"{keys.name('engram.primes')} does not divide among the Engram layers and orders",
        )
        by_table = primes.reshape(tables, longest - 1, -1)  # [tables, n-gram orders, heads]
        if self.mainline:
            pad = int(token_map[keys.integer("engram.pad_token_id", 0, self.vocab_size - 1)])
            self.engram_width = keys.integer("embedding_length_per_layer_input")
            keys.expect("ple.ngram_size", longest)
            keys.expect("ple.heads_per_ngram", by_table.shape[2])
            key = "ple.head_offsets"
            derived = primes.cumsum() - primes
        else:
            pad = keys.integer("engram.pad_id", 0, classes - 1)
            keys.expect("engram.encoding", SCALES_LAST)
            keys.expect("engram.compressed_vocab_size", classes)
            key = "engram.rows"
            derived = by_table.sum(axis=(1, 2))
        require(
            np.array_equal(keys.integers(key), derived),
            f"{keys.name(key)} disagrees with {keys.name('engram.primes')}",
        )
        multipliers = multipliers.reshape(tables, longest)
        self.hashes = [
            NgramHash(token_map, pad, multipliers[table], by_table[table])
            for table in range(tables)
        ]
