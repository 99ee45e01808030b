"""The tensors and metadata of the published Q2 file's layout."""

import itertools
import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from .profiles import Profile
from .vocabulary import Vocabulary
from .weights import Tensor

ALIGNMENT = 16384


def engram_primes(p: Profile) -> list[list[int]]:
    """Bucket counts per Engram layer: consecutive primes, one per (n-gram order, head)."""
    primes = (
        n
        for n in itertools.count(p.engram_buckets)
        if all(n % d for d in range(2, math.isqrt(n) + 1))
    )
    return [list(itertools.islice(primes, 3 * p.engram_heads)) for _ in p.engram_layers]


def tensors(p: Profile, vocab_size: int) -> Iterator[Tensor]:
    """Every tensor in file order, scaled so that activations stay near unit size."""
    d, hd, hc, ff = p.hidden_size, p.head_dim, p.hc_mult, p.moe_intermediate_size
    width, out_rank = p.num_attention_heads * hd, p.o_groups * p.o_lora_rank

    def matrix(name: str, shape: tuple[int, ...], kind: str, gain: float = 1.0) -> Tensor:
        std = gain / math.sqrt(shape[-1])
        return Tensor(f"{name}.weight", shape, kind, std, streamed=len(shape) == 3)

    def norm(name: str, *shape: int) -> Tensor:
        return Tensor(f"{name}.weight", shape, "F32", std=0.25, mean=1.0)

    yield Tensor("token_embd.weight", (vocab_size, d), "F16")
    yield norm("output_norm", d)
    yield matrix("output", (vocab_size, d), "Q8_0", 2.0)
    for layer, ratio in enumerate(p.compress_ratios):
        b = f"blk.{layer}"
        for site in ("attn", "ffn"):
            yield matrix(f"{b}.hc_{site}_fn", (hc * (hc + 2), hc * d), "F16")
            yield Tensor(f"{b}.hc_{site}_base.weight", (hc * (hc + 2),), "F32")
            yield Tensor(f"{b}.hc_{site}_scale.weight", (3,), "F32", std=0.25, mean=0.75)
            yield norm(f"{b}.{site}_norm", d)
        yield Tensor(f"{b}.attn_sinks.weight", (p.num_attention_heads,), "F32", mean=1.0)
        yield matrix(f"{b}.attn_q_a", (p.q_lora_rank, d), "Q8_0")
        yield matrix(f"{b}.attn_q_b", (width, p.q_lora_rank), "Q8_0")
        yield norm(f"{b}.attn_q_a_norm", p.q_lora_rank)
        yield matrix(f"{b}.attn_kv", (hd, d), "Q8_0")
        yield norm(f"{b}.attn_kv_a_norm", hd)
        yield matrix(f"{b}.attn_output_a", (out_rank, width // p.o_groups), "Q8_0")
        yield matrix(f"{b}.attn_output_b", (d, out_rank), "Q8_0", 0.25)
        if layer in p.kv_source_layer_ids:
            yield matrix(f"{b}.attn_compressor_kv", (hd, d), "F16")
            yield norm(f"{b}.attn_compressor_norm", hd)
            yield matrix(f"{b}.indexer.attn_k", (p.index_head_dim, hd), "F16")
            yield norm(f"{b}.indexer.k_norm", p.index_head_dim)
            if ratio > 1:
                yield matrix(f"{b}.attn_compressor_gate", (hd, d), "F16")
        if layer in p.index_source_layer_ids:
            index_width = p.index_n_heads * p.index_head_dim
            yield matrix(f"{b}.indexer.attn_q_b", (index_width, p.q_lora_rank), "F16")
            yield matrix(f"{b}.indexer.proj", (p.index_n_heads, d), "F16")
        yield matrix(f"{b}.ffn_gate_inp", (p.n_routed_experts, d), "F32", 2.0)
        yield Tensor(f"{b}.exp_probs_b.bias", (p.n_routed_experts,), "F32", std=0.25)
        yield Tensor(f"{b}.exp_probs_b_vl.bias", (p.n_routed_experts,), "F32", std=0.25)
        for part, kind in zip(("gate", "up", "down"), p.expert_types, strict=True):
            shape, gain = ((d, ff), 0.125) if part == "down" else ((ff, d), 1.0)
            yield matrix(f"{b}.ffn_{part}_shexp", shape, "Q8_0", gain)
            yield matrix(f"{b}.ffn_{part}_exps", (p.n_routed_experts, *shape), kind, gain)
        if layer in p.engram_layers:
            yield norm(f"{b}.engram_q_norm", hc, d)
            yield norm(f"{b}.engram_k_norm", hc, d)
            yield matrix(f"{b}.engram_kv", ((hc + 1) * d, 3 * p.engram_heads * 256), "F16")
    for layer, primes in zip(p.engram_layers, engram_primes(p), strict=True):
        yield Tensor(f"blk.{layer}.engram_embd.weight", (sum(primes), 264), "I8", streamed=True)


def metadata(p: Profile, name: str, vocab: Vocabulary) -> dict[str, Any]:
    fields = list(vars(p).items())
    published = dict(fields[: list(vars(p)).index("yarn_factor")])
    published |= {
        "vocab_size": len(vocab.tokens),
        "num_hidden_layers": len(p.compress_ratios),
        "num_key_value_heads": 1,
        "n_shared_experts": 1,
        "scoring_func": "sqrtsoftplus",
        "hidden_act": "silu",
        "topk_method": "noaux_tc",
        "norm_topk_prob": True,
    }
    yarn = {
        "factor": p.yarn_factor,
        "beta_fast": 32,
        "beta_slow": 1,
        "original_max_position_embeddings": p.yarn_original,
    }
    primes, classes = engram_primes(p), max(vocab.engram_map) + 1
    rows, bound = [sum(layer) for layer in primes], (2**63 - 1) // classes // 2
    halves = [np.random.default_rng(10007 * i).integers(bound, size=4) for i in p.engram_layers]
    text_config = published | {
        "model_type": "deepseek_v41_text",
        "rope_scaling": yarn | {"rope_type": "yarn"},
        "engram_layer_ids": p.engram_layers,
        "engram_num_embeddings": rows,
        "engram_max_ngram_size": 4,
        "engram_vocab_size": p.engram_buckets,
        "engram_n_heads": p.engram_heads,
        "engram_head_dim": 256,
        "engram_pad_token_id": 2,
        "engram_compressed_vocab_size": classes,
    }
    config = {"model_type": "deepseek_v41", "text_config": text_config}
    own = {
        "config": json.dumps(config, sort_keys=True, separators=(",", ":")),
        **published,
        **{f"rope_scaling.{key}": float(value) for key, value in yarn.items()},
        "engram.encoding": "e4m3_e8m0_32_row264",
        "engram.layer_ids": p.engram_layers,
        "engram.rows": rows,
        "engram.compressed_vocab_size": classes,
        "engram.pad_id": vocab.engram_map[2],
        "engram.token_map": vocab.engram_map,
        "engram.primes": [prime for layer in primes for prime in layer],
        "engram.multipliers": np.concatenate(halves).astype("<u8") * 2 + 1,
    }
    return {
        "general.architecture": "deepseek41",
        "general.name": f"Random weights, profile {name}",
        "general.alignment": ALIGNMENT,
        **{f"deepseek41.{key}": value for key, value in own.items()},
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "joyai-llm",
        "tokenizer.ggml.tokens": vocab.tokens,
        "tokenizer.ggml.token_type": np.array(vocab.types, "<i4"),
        "tokenizer.ggml.merges": vocab.merges,
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 1,
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.ggml.add_eos_token": False,
    }
