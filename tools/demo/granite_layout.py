"""How a Hugging Face `granitemoe` model is named and described in GGUF, as llama.cpp reads it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.intp]


@dataclass(frozen=True)
class GraniteConfig:
    """The keys of config.json, with the defaults of `transformers`."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    num_local_experts: int
    num_experts_per_tok: int
    max_position_embeddings: int
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    attention_multiplier: float = 1.0
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: float = 1.0
    tie_word_embeddings: bool = False

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads


class TensorMapping(NamedTuple):
    """How one GGUF tensor is made from a safetensors one."""

    name: str
    shape: tuple[int, ...]
    exact: bool  # stays F32: norms, and the routers, where rounding would change routing
    source: str
    source_shape: tuple[int, ...]
    rows: Indices | None  # the source's rows to take, in order; None takes all


def metadata(config: GraniteConfig, name: str) -> dict[str, Any]:
    model_keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "vocab_size": config.vocab_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
        "attention.scale": float(config.attention_multiplier),
        "rope.freq_base": float(config.rope_theta),
        "rope.dimension_count": config.head_dim,
        "expert_count": config.num_local_experts,
        "expert_used_count": config.num_experts_per_tok,
        "embedding_scale": float(config.embedding_multiplier),
        "residual_scale": float(config.residual_multiplier),
        "logit_scale": float(config.logits_scaling),
    }
    return {
        "general.architecture": "granitemoe",
        "general.name": name,
        "general.quantization_version": 2,
        **{f"granitemoe.{key}": value for key, value in model_keys.items()},
    }


def _rope_order(heads: int, head_dim: int) -> Indices:
    """The row order for RoPE: `transformers` rotates a head's halves, and GGUF adjacent pairs."""
    halves = np.arange(heads * head_dim).reshape(heads, 2, head_dim // 2)
    return halves.swapaxes(1, 2).ravel()


def tensors(config: GraniteConfig) -> Iterator[TensorMapping]:
    width = config.hidden_size
    hidden = config.intermediate_size
    experts = config.num_local_experts
    kv_width = config.num_key_value_heads * config.head_dim

    def same(
        name: str, source: str, *shape: int, exact: bool = False, rows: Indices | None = None
    ) -> TensorMapping:
        return TensorMapping(f"{name}.weight", shape, exact, f"{source}.weight", shape, rows)

    yield same("token_embd", "model.embed_tokens", config.vocab_size, width)
    yield same("output_norm", "model.norm", width, exact=True)
    if not config.tie_word_embeddings:
        yield same("output", "lm_head", config.vocab_size, width)
    q_rows = _rope_order(config.num_attention_heads, config.head_dim)
    k_rows = _rope_order(config.num_key_value_heads, config.head_dim)
    halves = np.arange(experts * 2 * hidden).reshape(experts, 2, hidden)
    gate_and_up = {"gate": halves[:, 0].ravel(), "up": halves[:, 1].ravel()}
    for number in range(config.num_hidden_layers):
        block = f"blk.{number}"
        layer = f"model.layers.{number}"
        attention = f"{layer}.self_attn"
        moe = f"{layer}.block_sparse_moe"
        yield same(f"{block}.attn_norm", f"{layer}.input_layernorm", width, exact=True)
        yield same(f"{block}.attn_q", f"{attention}.q_proj", width, width, rows=q_rows)
        yield same(f"{block}.attn_k", f"{attention}.k_proj", kv_width, width, rows=k_rows)
        yield same(f"{block}.attn_v", f"{attention}.v_proj", kv_width, width)
        yield same(f"{block}.attn_output", f"{attention}.o_proj", width, width)
        yield same(f"{block}.ffn_norm", f"{layer}.post_attention_layernorm", width, exact=True)
        yield same(f"{block}.ffn_gate_inp", f"{moe}.router.layer", experts, width, exact=True)
        for part, rows in gate_and_up.items():
            both = same(
                f"{block}.ffn_{part}_exps", f"{moe}.input_linear", experts, 2 * hidden, width
            )
            yield both._replace(shape=(experts, hidden, width), rows=rows)
        yield same(f"{block}.ffn_down_exps", f"{moe}.output_linear", experts, width, hidden)
