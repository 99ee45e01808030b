"""The same model in mainline llama.cpp's layout."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dsv41_stream.engram.tables import E4M3

from .ds4 import metadata, tensors
from .profiles import Profile
from .vocabulary import Vocabulary
from .weights import Tensor, payload

DRAFT_STAGES = 3


def _table_as_bf16(tables: list[Tensor], seed: int) -> Iterator[bytes]:
    for chunk in itertools.chain.from_iterable(payload(t, seed) for t in tables):
        rows = np.frombuffer(chunk, np.uint8).reshape(-1, 264)
        powers = rows[:, 256:, None].astype(np.int32) - 127
        values = np.ldexp(E4M3[rows[:, :256]].reshape(-1, 8, 32), powers)
        yield (values.view(np.uint32) >> 16).astype("<u2").tobytes()


def _product(q: Tensor, k: Tensor, seed: int) -> Iterator[bytes]:
    for a, b in zip(payload(q, seed), payload(k, seed), strict=True):
        yield (np.frombuffer(a, "<f4") * np.frombuffer(b, "<f4")).astype("<f4").tobytes()


def mainline_tensors(p: Profile, vocab_size: int) -> Iterator[Tensor]:
    """The same weights for llama.cpp: one table for all Engram layers, q and k as one gate."""
    plan = {t.name: t for t in tensors(p, vocab_size)}
    tables = [plan.pop(f"blk.{layer}.engram_embd.weight") for layer in p.engram_layers]
    for layer in p.engram_layers:
        q, k = (plan.pop(f"blk.{layer}.engram_{side}_norm.weight") for side in "qk")
        name = f"blk.{layer}.engram_gate.weight"
        plan[name] = replace(q, name=name, derive=partial(_product, q, k, p.seed))
    yield from plan.values()
    shape = (sum(t.shape[0] for t in tables), 256)
    exact = partial(_table_as_bf16, tables, p.seed) if p.mainline_table == "BF16" else None
    yield Tensor(
        "per_layer_token_embd.weight", shape, p.mainline_table, streamed=True, derive=exact
    )


def block_keys(p: Profile) -> dict[str, Any]:
    """The llama.cpp keys that a target and its draft have in common."""
    clamp = np.full(len(p.compress_ratios), p.swiglu_limit, "<f4")
    return {
        "block_count": len(p.compress_ratios),
        "context_length": p.max_position_embeddings,
        "embedding_length": p.hidden_size,
        "attention.head_count": p.num_attention_heads,
        "attention.head_count_kv": 1,
        "attention.key_length": p.head_dim,
        "attention.value_length": p.head_dim,
        "attention.q_lora_rank": p.q_lora_rank,
        "attention.output_lora_rank": p.o_lora_rank,
        "attention.output_group_count": p.o_groups,
        "attention.sliding_window": p.sliding_window,
        "attention.layer_norm_rms_epsilon": p.rms_norm_eps,
        "rope.dimension_count": p.qk_rope_head_dim,
        "rope.freq_base": float(p.rope_theta),
        "expert_count": p.n_routed_experts,
        "expert_used_count": p.num_experts_per_tok,
        "expert_shared_count": 1,
        "expert_feed_forward_length": p.moe_intermediate_size,
        "expert_weights_scale": p.routed_scaling_factor,
        "expert_weights_norm": True,
        "expert_gating_func": 4,
        "swiglu_clamp_exp": clamp,
        "swiglu_clamp_shexp": clamp,
        "hyper_connection.count": p.hc_mult,
        "hyper_connection.sinkhorn_iterations": p.hc_sinkhorn_iters,
        "hyper_connection.epsilon": p.hc_eps,
    }


def mainline_header(
    architecture: str, own: dict[str, Any], ds4: dict[str, Any], vocab: Vocabulary
) -> dict[str, Any]:
    types = np.array(vocab.types, "<i4")
    for i in vocab.added:  # 3: control, 4: user-defined
        types[i] = 3 if types[i] == 3 or vocab.tokens[i].startswith("<｜") else 4
    return {
        "general.architecture": architecture,
        "general.name": ds4["general.name"],
        **{f"{architecture}.{key}": value for key, value in own.items()},
        **{key: value for key, value in ds4.items() if key.startswith("tokenizer.")},
        "tokenizer.ggml.token_type": types,
    }


def mainline_metadata(p: Profile, name: str, vocab: Vocabulary) -> dict[str, Any]:
    ds4 = metadata(p, name, vocab)
    primes = np.array(ds4["deepseek41.engram.primes"], "<u8")
    own = block_keys(p) | {
        "attention.compress_ratios": p.compress_ratios + (0,) * DRAFT_STAGES,
        "attention.compress_rope_freq_base": float(p.compress_rope_theta),
        "attention.kv_source_layers": p.kv_source_layer_ids,
        "attention.indexer.source_layers": p.index_source_layer_ids,
        "attention.indexer.head_count": p.index_n_heads,
        "attention.indexer.key_length": p.index_head_dim,
        "attention.indexer.top_k": p.index_topk,
        "attention.indexer.candidate_source_layer": np.array(p.candidate_source_layer_id, "<i4"),
        "attention.indexer.candidate_top_k_blocks": p.candidate_topk_blocks,
        "attention.indexer.candidate_block_size": p.candidate_block_size,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": float(p.yarn_factor),
        "rope.scaling.original_context_length": p.yarn_original,
        "rope.scaling.yarn_beta_fast": 32.0,
        "rope.scaling.yarn_beta_slow": 1.0,
        "hash_layer_count": 0,
        "embedding_length_per_layer_input": 256,
        "ple.layers": p.engram_layers,
        "ple.ngram_size": 4,
        "ple.heads_per_ngram": p.engram_heads,
        "ple.layer_multipliers": ds4["deepseek41.engram.multipliers"],
        "ple.head_offsets": np.cumsum(primes) - primes,
        "ple.head_vocab_sizes": primes,
        "engram.pad_token_id": 2,
        "engram.token_map": np.array(vocab.engram_map, "<i4"),
    }
    return mainline_header("deepseek41", own, ds4, vocab)
