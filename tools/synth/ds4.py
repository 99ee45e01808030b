"""The tensors and metadata of the published Q2 file's layout."""

import itertools
import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from dsv41_stream.runtime.models.deepseek_v41.revisions import SOURCE_COMMITS

from .profiles import Profile
from .vocabulary import Vocabulary
from .weights import Tensor

ALIGNMENT = 16384


def engram_primes(profile: Profile) -> list[list[int]]:
    """Bucket counts per Engram layer: consecutive primes, one per (n-gram order, head)."""
    primes = (
        n
        for n in itertools.count(profile.engram_buckets)
        if all(n % width for width in range(2, math.isqrt(n) + 1))
    )
    return [list(itertools.islice(primes, 3 * profile.engram_heads)) for _ in profile.engram_layers]


def tensors(profile: Profile, vocab_size: int) -> Iterator[Tensor]:
    """Every tensor in file order, scaled so that activations stay near unit size."""
    width = profile.hidden_size
    head_dim = profile.head_dim
    streams = profile.hc_mult
    expert_width = profile.moe_intermediate_size
    q_width = profile.num_attention_heads * head_dim
    out_rank = profile.o_groups * profile.o_lora_rank
    mixes = streams * (streams + 2)

    def matrix(name: str, shape: tuple[int, ...], kind: str, gain: float = 1.0) -> Tensor:
        std = gain / math.sqrt(shape[-1])
        return Tensor(f"{name}.weight", shape, kind, std, streamed=len(shape) == 3)

    def norm(name: str, *shape: int) -> Tensor:
        return Tensor(f"{name}.weight", shape, "F32", std=0.25, mean=1.0)

    yield Tensor("token_embd.weight", (vocab_size, width), "F16")
    yield norm("output_norm", width)
    yield matrix("output", (vocab_size, width), "Q8_0", 2.0)
    for layer, ratio in enumerate(profile.compress_ratios):
        block = f"blk.{layer}"
        for site in ("attn", "ffn"):
            yield matrix(f"{block}.hc_{site}_fn", (mixes, streams * width), "F16")
            yield Tensor(f"{block}.hc_{site}_base.weight", (mixes,), "F32")
            yield Tensor(f"{block}.hc_{site}_scale.weight", (3,), "F32", std=0.25, mean=0.75)
            yield norm(f"{block}.{site}_norm", width)
        yield Tensor(f"{block}.attn_sinks.weight", (profile.num_attention_heads,), "F32", mean=1.0)
        yield matrix(f"{block}.attn_q_a", (profile.q_lora_rank, width), "Q8_0")
        yield matrix(f"{block}.attn_q_b", (q_width, profile.q_lora_rank), "Q8_0")
        yield norm(f"{block}.attn_q_a_norm", profile.q_lora_rank)
        yield matrix(f"{block}.attn_kv", (head_dim, width), "Q8_0")
        yield norm(f"{block}.attn_kv_a_norm", head_dim)
        yield matrix(f"{block}.attn_output_a", (out_rank, q_width // profile.o_groups), "Q8_0")
        yield matrix(f"{block}.attn_output_b", (width, out_rank), "Q8_0", 0.25)
        if layer in profile.kv_source_layer_ids:
            yield matrix(f"{block}.attn_compressor_kv", (head_dim, width), "F16")
            yield norm(f"{block}.attn_compressor_norm", head_dim)
            yield matrix(f"{block}.indexer.attn_k", (profile.index_head_dim, head_dim), "F16")
            yield norm(f"{block}.indexer.k_norm", profile.index_head_dim)
            if ratio > 1:
                yield matrix(f"{block}.attn_compressor_gate", (head_dim, width), "F16")
        if layer in profile.index_source_layer_ids:
            index_width = profile.index_n_heads * profile.index_head_dim
            yield matrix(f"{block}.indexer.attn_q_b", (index_width, profile.q_lora_rank), "F16")
            yield matrix(f"{block}.indexer.proj", (profile.index_n_heads, width), "F16")
        yield matrix(f"{block}.ffn_gate_inp", (profile.n_routed_experts, width), "F32", 2.0)
        yield Tensor(f"{block}.exp_probs_b.bias", (profile.n_routed_experts,), "F32", std=0.25)
        yield Tensor(f"{block}.exp_probs_b_vl.bias", (profile.n_routed_experts,), "F32", std=0.25)
        for part, kind in zip(("gate", "up", "down"), profile.expert_types, strict=True):
            shape = (width, expert_width) if part == "down" else (expert_width, width)
            gain = 0.125 if part == "down" else 1.0
            yield matrix(f"{block}.ffn_{part}_shexp", shape, "Q8_0", gain)
            yield matrix(f"{block}.ffn_{part}_exps", (profile.n_routed_experts, *shape), kind, gain)
        if layer in profile.engram_layers:
            yield norm(f"{block}.engram_q_norm", streams, width)
            yield norm(f"{block}.engram_k_norm", streams, width)
            yield matrix(
                f"{block}.engram_kv", ((streams + 1) * width, 3 * profile.engram_heads * 256), "F16"
            )
    for layer, primes in zip(profile.engram_layers, engram_primes(profile), strict=True):
        yield Tensor(f"blk.{layer}.engram_embd.weight", (sum(primes), 264), "I8", streamed=True)


def metadata(profile: Profile, name: str, vocab: Vocabulary) -> dict[str, Any]:
    published = profile.published_keys()
    published |= {
        "vocab_size": len(vocab.tokens),
        "num_hidden_layers": len(profile.compress_ratios),
        "num_key_value_heads": 1,
        "n_shared_experts": 1,
        "scoring_func": "sqrtsoftplus",
        "hidden_act": "silu",
        "topk_method": "noaux_tc",
        "norm_topk_prob": True,
    }
    yarn = {
        "factor": profile.yarn_factor,
        "beta_fast": 32,
        "beta_slow": 1,
        "original_max_position_embeddings": profile.yarn_original,
    }
    primes = engram_primes(profile)
    classes = max(vocab.engram_map) + 1
    rows = [sum(layer) for layer in primes]
    bound = (2**63 - 1) // classes // 2  # a class times an odd multiplier must fit in int64
    halves = [
        np.random.default_rng(10007 * i).integers(bound, size=4) for i in profile.engram_layers
    ]
    text_config = published | {
        "model_type": "deepseek_v41_text",
        "rope_scaling": yarn | {"rope_type": "yarn"},
        "engram_layer_ids": profile.engram_layers,
        "engram_num_embeddings": rows,
        "engram_max_ngram_size": 4,
        "engram_vocab_size": profile.engram_buckets,
        "engram_n_heads": profile.engram_heads,
        "engram_head_dim": 256,
        "engram_pad_token_id": 2,
        "engram_compressed_vocab_size": classes,
    }
    config = {"model_type": "deepseek_v41", "text_config": text_config}
    model_keys = {
        "config": json.dumps(config, sort_keys=True, separators=(",", ":")),
        **published,
        **{f"rope_scaling.{key}": float(value) for key, value in yarn.items()},
        "engram.encoding": "e4m3_e8m0_32_row264",
        "engram.layer_ids": profile.engram_layers,
        "engram.rows": rows,
        "engram.compressed_vocab_size": classes,
        "engram.pad_id": vocab.engram_map[2],
        "engram.token_map": vocab.engram_map,
        "engram.primes": [prime for layer in primes for prime in layer],
        "engram.multipliers": np.concatenate(halves).astype("<u8") * 2 + 1,
    }
    mark = {"general.source.revision": SOURCE_COMMITS[profile.revision]} if profile.revision else {}
    return {
        "general.architecture": "deepseek41",
        "general.name": f"Random weights, profile {name}",
        **mark,
        "general.alignment": ALIGNMENT,
        **{f"deepseek41.{key}": value for key, value in model_keys.items()},
        **tokenizer_keys(vocab),
    }


def tokenizer_keys(vocab: Vocabulary) -> dict[str, Any]:
    return {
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
