"""The tensors in which V4 differs from V4.1."""

from dsv41_stream.runtime.gguf.tensors import Weights
from dsv41_stream.runtime.graph.views import NOTHING
from dsv41_stream.runtime.models.deepseek_v41.config import BlockConfig
from dsv41_stream.runtime.models.deepseek_v41.tensors import Layer, Site

from .config import FINE


class Head(Site):
    """The mixer through which the output matrix reads the streams. It has only pre weights."""

    def __init__(self, weights: Weights, config: BlockConfig) -> None:
        all_streams = config.streams * config.width
        self.fn = weights.matrix("output_hc_fn", config.streams, all_streams, exact=True)
        self.base = weights.vector("output_hc_base", config.streams)
        self.scale = weights.vector("output_hc_scale", 1)
        self.norm = weights.vector("output_norm", config.width)


class Compressor:
    """Pools each group of `ratio` tokens into one row of `width` channels."""

    def __init__(self, weights: Weights, name: str, hidden: int, ratio: int, width: int) -> None:
        projected = 2 * width if ratio == FINE else width  # there, a token serves two groups
        self.kv = weights.matrix(f"{name}_kv", projected, hidden, exact=True)
        self.gate = weights.matrix(f"{name}_gate", projected, hidden, exact=True)
        self.gate_bias = weights.floats(f"{name}_ape", ratio, projected)
        self.norm = weights.vector(f"{name}_norm", width)


class V4Layer(Layer):
    compressors: list[Compressor]  # of attention's rows, and with an indexer of its keys too

    def _claim_compressor(self, weights: Weights, config: BlockConfig, block: str) -> None:
        widths = {"attn": config.head_dim}
        if self.ratio == FINE:
            widths["indexer"] = config.index_dim
        self.compressors = [
            Compressor(weights, f"{block}{name}_compressor", config.width, self.ratio, width)
            for name, width in widths.items()
        ]

    def _claim_router_bias(self, weights: Weights, config: BlockConfig, block: str) -> None:
        if self.number >= config.hashed_layers:
            super()._claim_router_bias(weights, config, block)
            return
        self.router_bias = NOTHING
        weights.optional_bias(f"{block}exp_probs_b.bias", config.experts)  # which nothing reads
        shape = (config.vocab_size, config.routes)
        self.expert_table = weights.claim(f"{block}ffn_gate_tid2eid", ("I32",), shape)
