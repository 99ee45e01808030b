"""V4.1's tensors, with the shapes that its metadata implies."""

from dsv41_stream.engram.tables import RUN, SCALES_LAST, Engram, RowTable
from dsv41_stream.runtime.views import NOTHING
from dsv41_stream.runtime.weights import Weights

from .config import BlockConfig


class Site:
    """The hyper-connection around one sublayer."""

    def __init__(self, weights: Weights, config: BlockConfig, block: str, site: str) -> None:
        mixes = config.streams * (config.streams + 2)
        self.fn = weights.matrix(f"{block}hc_{site}_fn", mixes, config.streams * config.width)
        self.base = weights.vector(f"{block}hc_{site}_base", mixes)
        self.scale = weights.vector(f"{block}hc_{site}_scale", 3)
        self.norm = weights.vector(f"{block}{site}_norm", config.width)


class Layer:
    def __init__(self, weights: Weights, config: BlockConfig, number: int) -> None:
        self.number, self.ratio = number, config.ratios[number]
        block, width, hd = f"blk.{number}.", config.width, config.head_dim
        heads, joined = config.heads * hd, config.o_groups * config.o_rank
        self.attn_site, self.ffn_site = (
            Site(weights, config, block, "attn"),
            Site(weights, config, block, "ffn"),
        )
        self.sinks = weights.vector(f"{block}attn_sinks", config.heads)
        self.q_a = weights.matrix(f"{block}attn_q_a", config.q_rank, width)
        self.q_a_norm = weights.vector(f"{block}attn_q_a_norm", config.q_rank)
        self.q_b = weights.matrix(f"{block}attn_q_b", heads, config.q_rank)
        self.kv = weights.matrix(f"{block}attn_kv", hd, width)
        self.kv_norm = weights.vector(f"{block}attn_kv_a_norm", hd)
        self.output_a = weights.matrix(
            f"{block}attn_output_a", joined, heads // config.o_groups, config.o_groups
        )
        self.output_b = weights.matrix(f"{block}attn_output_b", width, joined)
        if number in config.kv_sources:
            self.compressor_kv = weights.matrix(f"{block}attn_compressor_kv", hd, width)
            self.compressor_norm = weights.vector(f"{block}attn_compressor_norm", hd)
            self.index_k = weights.matrix(f"{block}indexer.attn_k", config.index_dim, hd)
            self.index_k_norm = weights.vector(f"{block}indexer.k_norm", config.index_dim)
            if self.ratio > 1:
                self.compressor_gate = weights.matrix(f"{block}attn_compressor_gate", hd, width)
        if number in config.index_sources:
            self.index_q = weights.matrix(
                f"{block}indexer.attn_q_b", config.index_heads * config.index_dim, config.q_rank
            )
            self.index_proj = weights.matrix(f"{block}indexer.proj", config.index_heads, width)
        self.router = weights.matrix(f"{block}ffn_gate_inp", config.experts, width)
        self.router_bias = weights.vector(f"{block}exp_probs_b.bias", config.experts)
        weights.ignore(f"{block}exp_probs_b_vl.bias", config.experts)  # for images
        self.shared = (
            weights.matrix(f"{block}ffn_gate_shexp", config.expert_width, width),
            weights.matrix(f"{block}ffn_up_shexp", config.expert_width, width),
            weights.matrix(f"{block}ffn_down_shexp", width, config.expert_width),
        )
        self.experts = weights.experts(block, config.experts, width, config.expert_width)
        if number in config.engram_layers:
            looked_up = config.hashes[0].primes.size * config.engram_width
            self.engram_kv = weights.matrix(
                f"{block}engram_kv", (config.streams + 1) * width, looked_up
            )
            if config.mainline:  # stores the product of the two
                self.engram_gate = (
                    weights.vector(f"{block}engram_gate", config.streams, width),
                    NOTHING,
                )
            else:
                self.engram_gate = (
                    weights.vector(f"{block}engram_q_norm", config.streams, width),
                    weights.vector(f"{block}engram_k_norm", config.streams, width),
                )


def engrams(weights: Weights, config: BlockConfig) -> list[Engram]:
    counts, width = [ngrams.table_rows for ngrams in config.hashes], config.engram_width
    tables = []
    if config.mainline and counts:
        joined = weights.table("per_layer_token_embd", sum(counts), width)
        for i, rows in enumerate(counts):
            extent = joined.extent.part(sum(counts[:i]) * joined.row_bytes, rows * joined.row_bytes)
            tables.append(RowTable(extent, rows, width, joined.encoding))
    else:
        for layer, rows in zip(config.engram_layers, counts, strict=True):
            tensor = weights.claim(
                f"blk.{layer}.engram_embd", ("I8",), (rows, width + width // RUN)
            )
            tables.append(RowTable(tensor.extent, rows, width, SCALES_LAST))
    return [Engram(table, ngrams) for table, ngrams in zip(tables, config.hashes, strict=True)]
