"""V4.1's tensors, with the shapes that its metadata implies."""

from dsv41_stream.engram.tables import RUN, SCALES_LAST, Engram, RowTable

from ..views import NOTHING
from ..weights import Weights
from .config import BlockConfig


class Site:
    """The hyper-connection around one sublayer."""

    def __init__(self, w: Weights, c: BlockConfig, block: str, site: str) -> None:
        mixes = c.streams * (c.streams + 2)
        self.fn = w.matrix(f"{block}hc_{site}_fn", mixes, c.streams * c.width)
        self.base = w.vector(f"{block}hc_{site}_base", mixes)
        self.scale = w.vector(f"{block}hc_{site}_scale", 3)
        self.norm = w.vector(f"{block}{site}_norm", c.width)


class Layer:
    def __init__(self, w: Weights, c: BlockConfig, number: int) -> None:
        self.number, self.ratio = number, c.ratios[number]
        block, width, hd = f"blk.{number}.", c.width, c.head_dim
        heads, joined = c.heads * hd, c.o_groups * c.o_rank
        self.attn_site, self.ffn_site = Site(w, c, block, "attn"), Site(w, c, block, "ffn")
        self.sinks = w.vector(f"{block}attn_sinks", c.heads)
        self.q_a = w.matrix(f"{block}attn_q_a", c.q_rank, width)
        self.q_a_norm = w.vector(f"{block}attn_q_a_norm", c.q_rank)
        self.q_b = w.matrix(f"{block}attn_q_b", heads, c.q_rank)
        self.kv = w.matrix(f"{block}attn_kv", hd, width)
        self.kv_norm = w.vector(f"{block}attn_kv_a_norm", hd)
        self.output_a = w.matrix(f"{block}attn_output_a", joined, heads // c.o_groups, c.o_groups)
        self.output_b = w.matrix(f"{block}attn_output_b", width, joined)
        if number in c.kv_sources:
            self.compressor_kv = w.matrix(f"{block}attn_compressor_kv", hd, width)
            self.compressor_norm = w.vector(f"{block}attn_compressor_norm", hd)
            self.index_k = w.matrix(f"{block}indexer.attn_k", c.index_dim, hd)
            self.index_k_norm = w.vector(f"{block}indexer.k_norm", c.index_dim)
            if self.ratio > 1:
                self.compressor_gate = w.matrix(f"{block}attn_compressor_gate", hd, width)
        if number in c.index_sources:
            self.index_q = w.matrix(
                f"{block}indexer.attn_q_b", c.index_heads * c.index_dim, c.q_rank
            )
            self.index_proj = w.matrix(f"{block}indexer.proj", c.index_heads, width)
        self.router = w.matrix(f"{block}ffn_gate_inp", c.experts, width)
        self.router_bias = w.vector(f"{block}exp_probs_b.bias", c.experts)
        w.ignore(f"{block}exp_probs_b_vl.bias", c.experts)  # for images
        self.shared = (
            w.matrix(f"{block}ffn_gate_shexp", c.expert_width, width),
            w.matrix(f"{block}ffn_up_shexp", c.expert_width, width),
            w.matrix(f"{block}ffn_down_shexp", width, c.expert_width),
        )
        self.experts = w.experts(block, c.experts, width, c.expert_width)
        if number in c.engram_layers:
            looked_up = c.hashes[0].primes.size * c.engram_width
            self.engram_kv = w.matrix(f"{block}engram_kv", (c.streams + 1) * width, looked_up)
            if c.mainline:  # stores the product of the two
                self.engram_gate = w.vector(f"{block}engram_gate", c.streams, width), NOTHING
            else:
                self.engram_gate = (
                    w.vector(f"{block}engram_q_norm", c.streams, width),
                    w.vector(f"{block}engram_k_norm", c.streams, width),
                )


def engrams(w: Weights, c: BlockConfig) -> list[Engram]:
    counts, width = [ngrams.table_rows for ngrams in c.hashes], c.engram_width
    tables = []
    if c.mainline and counts:
        joined = w.table("per_layer_token_embd", sum(counts), width)
        for i, rows in enumerate(counts):
            extent = joined.extent.part(sum(counts[:i]) * joined.row_bytes, rows * joined.row_bytes)
            tables.append(RowTable(extent, rows, width, joined.encoding))
    else:
        for layer, rows in zip(c.engram_layers, counts, strict=True):
            tensor = w.claim(f"blk.{layer}.engram_embd", ("I8",), (rows, width + width // RUN))
            tables.append(RowTable(tensor.extent, rows, width, SCALES_LAST))
    return [Engram(table, ngrams) for table, ngrams in zip(tables, c.hashes, strict=True)]
