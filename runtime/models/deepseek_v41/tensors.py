"""V4.1's tensors, with the shapes that its metadata implies."""

from dsv41_stream.engram.tables import RUN, SCALES_LAST, Engram, RowTable
from dsv41_stream.runtime.gguf.tensors import Weights
from dsv41_stream.runtime.graph.views import NOTHING

from .config import BlockConfig


class Site:
    """The hyper-connection around one sublayer."""

    def __init__(self, weights: Weights, config: BlockConfig, block: str, site: str) -> None:
        mixes = config.streams * (config.streams + 2)
        all_streams = config.streams * config.width
        self.fn = weights.matrix(f"{block}hc_{site}_fn", mixes, all_streams, exact=True)
        self.base = weights.vector(f"{block}hc_{site}_base", mixes)
        self.scale = weights.vector(f"{block}hc_{site}_scale", 3)
        self.norm = weights.vector(f"{block}{site}_norm", config.width)


class Layer:
    """One layer's tensors, whose names start with `prefix`. Matrices are (outputs, inputs).

    Those of the router, the KV projections and the indexer are small and sensitive, so they are
    `exact`: never quantized further.
    """

    def __init__(
        self, weights: Weights, config: BlockConfig, number: int, prefix: str = "blk"
    ) -> None:
        self.number = number
        self.ratio = config.ratios[number]
        block = f"{prefix}.{number}."
        self.attn_site = Site(weights, config, block, "attn")
        self.ffn_site = Site(weights, config, block, "ffn")
        self._claim_attention(weights, config, block)
        if number in config.kv_sources:
            self._claim_compressor(weights, config, block)
        if number in config.index_sources:
            self._claim_indexer(weights, config, block)
        self._claim_experts(weights, config, block)
        if number in config.engram_layers:
            self._claim_engram(weights, config, block)

    def _claim_attention(self, weights: Weights, config: BlockConfig, block: str) -> None:
        all_heads = config.heads * config.head_dim
        joined = config.o_groups * config.o_rank
        self.sinks = weights.vector(f"{block}attn_sinks", config.heads)
        self.q_a = weights.matrix(f"{block}attn_q_a", config.q_rank, config.width)
        self.q_a_norm = weights.vector(f"{block}attn_q_a_norm", config.q_rank)
        self.q_b = weights.matrix(f"{block}attn_q_b", all_heads, config.q_rank)
        self.kv = weights.matrix(f"{block}attn_kv", config.head_dim, config.width, exact=True)
        self.kv_norm = weights.vector(f"{block}attn_kv_a_norm", config.head_dim)
        self.output_a = weights.matrix(
            f"{block}attn_output_a", joined, all_heads // config.o_groups, config.o_groups
        )
        self.output_b = weights.matrix(f"{block}attn_output_b", config.width, joined)

    def _claim_compressor(self, weights: Weights, config: BlockConfig, block: str) -> None:
        head_dim = config.head_dim
        width = config.width
        self.compressor_kv = weights.matrix(
            f"{block}attn_compressor_kv", head_dim, width, exact=True
        )
        self.compressor_norm = weights.vector(f"{block}attn_compressor_norm", head_dim)
        self.index_k = weights.matrix(
            f"{block}indexer.attn_k", config.index_dim, head_dim, exact=True
        )
        self.index_k_norm = weights.vector(f"{block}indexer.k_norm", config.index_dim)
        if self.ratio > 1:
            self.compressor_gate = weights.matrix(
                f"{block}attn_compressor_gate", head_dim, width, exact=True
            )

    def _claim_indexer(self, weights: Weights, config: BlockConfig, block: str) -> None:
        all_heads = config.index_heads * config.index_dim
        self.index_q = weights.matrix(
            f"{block}indexer.attn_q_b", all_heads, config.q_rank, exact=True
        )
        self.index_proj = weights.matrix(
            f"{block}indexer.proj", config.index_heads, config.width, exact=True
        )

    def _claim_experts(self, weights: Weights, config: BlockConfig, block: str) -> None:
        width = config.width
        self.router = weights.matrix(f"{block}ffn_gate_inp", config.experts, width, exact=True)
        self._claim_router_bias(weights, config, block)
        self.image_router_bias = weights.optional_bias(
            f"{block}exp_probs_b_vl.bias", config.experts
        )
        self.shared = (
            weights.matrix(f"{block}ffn_gate_shexp", config.expert_width, width),
            weights.matrix(f"{block}ffn_up_shexp", config.expert_width, width),
            weights.matrix(f"{block}ffn_down_shexp", width, config.expert_width),
        )
        self.experts = weights.experts(block, config.experts, width, config.expert_width)

    def _claim_router_bias(self, weights: Weights, config: BlockConfig, block: str) -> None:
        self.router_bias = weights.vector(f"{block}exp_probs_b.bias", config.experts)

    def _claim_engram(self, weights: Weights, config: BlockConfig, block: str) -> None:
        streams = config.streams
        width = config.width
        looked_up = config.hashes[0].primes.size * config.engram_width
        self.engram_kv = weights.matrix(f"{block}engram_kv", (streams + 1) * width, looked_up)
        if config.mainline:  # stores the product of the two
            self.engram_gate = (weights.vector(f"{block}engram_gate", streams, width), NOTHING)
        else:
            self.engram_gate = (
                weights.vector(f"{block}engram_q_norm", streams, width),
                weights.vector(f"{block}engram_k_norm", streams, width),
            )


def engrams(weights: Weights, config: BlockConfig) -> list[Engram]:
    row_counts = [ngrams.table_rows for ngrams in config.hashes]
    width = config.engram_width
    tables = []
    if config.mainline and row_counts:  # one tensor holds the tables end to end
        joined = weights.table("per_layer_token_embd", sum(row_counts), width)
        start = 0
        for rows in row_counts:
            extent = joined.extent.part(start, rows * joined.row_bytes)
            tables.append(RowTable(extent, rows, width, joined.encoding))
            start += extent.size
    else:
        row_bytes = width + width // RUN  # the codes, then a scale for each run
        for layer, rows in zip(config.engram_layers, row_counts, strict=True):
            tensor = weights.claim_table(f"blk.{layer}.engram_embd", ("I8",), (rows, row_bytes))
            tables.append(RowTable(tensor.extent, rows, width, SCALES_LAST))
    return [Engram(table, ngrams) for table, ngrams in zip(tables, config.hashes, strict=True)]
