"""The tensors and metadata of the same model in mainline llama.cpp's layout."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dsv41_stream.engram.tables import E4M3
from dsv41_stream.runtime.models.deepseek_v41.revisions import REVISION_1017, SOURCE_COMMITS

from .ds4 import metadata, tensors
from .profiles import Profile
from .vocabulary import Vocabulary
from .weights import Tensor, payload

DRAFT_STAGES = 3


def _table_as_bf16(tables: list[Tensor], seed: int) -> Iterator[bytes]:
    for chunk in itertools.chain.from_iterable(payload(tensor, seed) for tensor in tables):
        rows = np.frombuffer(chunk, np.uint8).reshape(-1, 264)  # [rows, 256 codes + 8 scales]
        powers = rows[:, 256:, None].astype(np.int32) - 127  # [rows, 8, 1]
        values = np.ldexp(E4M3[rows[:, :256]].reshape(-1, 8, 32), powers)
        yield (values.view(np.uint32) >> 16).astype("<u2").tobytes()


def _multiplied(q: Tensor, k: Tensor, seed: int) -> Iterator[bytes]:
    for q_bytes, k_bytes in zip(payload(q, seed), payload(k, seed), strict=True):
        yield (
            (np.frombuffer(q_bytes, "<f4") * np.frombuffer(k_bytes, "<f4")).astype("<f4").tobytes()
        )


def mainline_tensors(profile: Profile, vocab_size: int) -> Iterator[Tensor]:
    """The same weights for llama.cpp: one table for all Engram layers, q and k as one gate."""
    plan = {tensor.name: tensor for tensor in tensors(profile, vocab_size)}
    tables = [plan.pop(f"blk.{layer}.engram_embd.weight") for layer in profile.engram_layers]
    for layer in profile.engram_layers:
        q = plan.pop(f"blk.{layer}.engram_q_norm.weight")
        k = plan.pop(f"blk.{layer}.engram_k_norm.weight")
        name = f"blk.{layer}.engram_gate.weight"
        plan[name] = replace(q, name=name, derive=partial(_multiplied, q, k, profile.seed))
    yield from plan.values()
    shape = (sum(tensor.shape[0] for tensor in tables), 256)
    exact = (
        partial(_table_as_bf16, tables, profile.seed) if profile.mainline_table == "BF16" else None
    )
    yield Tensor(
        "per_layer_token_embd.weight", shape, profile.mainline_table, streamed=True, derive=exact
    )


def block_keys(profile: Profile) -> dict[str, Any]:
    """The llama.cpp keys that a target and its draft have in common."""
    clamp = np.full(len(profile.compress_ratios), profile.swiglu_limit, "<f4")
    return {
        "block_count": len(profile.compress_ratios),
        "context_length": profile.max_position_embeddings,
        "embedding_length": profile.hidden_size,
        "attention.head_count": profile.num_attention_heads,
        "attention.head_count_kv": 1,
        "attention.key_length": profile.head_dim,
        "attention.value_length": profile.head_dim,
        "attention.q_lora_rank": profile.q_lora_rank,
        "attention.output_lora_rank": profile.o_lora_rank,
        "attention.output_group_count": profile.o_groups,
        "attention.sliding_window": profile.sliding_window,
        "attention.layer_norm_rms_epsilon": profile.rms_norm_eps,
        "rope.dimension_count": profile.qk_rope_head_dim,
        "rope.freq_base": float(profile.rope_theta),
        "expert_count": profile.n_routed_experts,
        "expert_used_count": profile.num_experts_per_tok,
        "expert_shared_count": 1,
        "expert_feed_forward_length": profile.moe_intermediate_size,
        "expert_weights_scale": profile.routed_scaling_factor,
        "expert_weights_norm": True,
        "expert_gating_func": 4,
        "swiglu_clamp_exp": clamp,
        "swiglu_clamp_shexp": clamp,
        "hyper_connection.count": profile.hc_mult,
        "hyper_connection.sinkhorn_iterations": profile.hc_sinkhorn_iters,
        "hyper_connection.epsilon": profile.hc_eps,
    }


def indexer_keys(profile: Profile) -> dict[str, Any]:
    return {
        "attention.indexer.head_count": profile.index_n_heads,
        "attention.indexer.key_length": profile.index_head_dim,
        "attention.indexer.top_k": profile.index_topk,
    }


def yarn_keys(profile: Profile) -> dict[str, Any]:
    return {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": float(profile.yarn_factor),
        "rope.scaling.original_context_length": profile.yarn_original,
        "rope.scaling.yarn_beta_fast": 32.0,
        "rope.scaling.yarn_beta_slow": 1.0,
    }


def mainline_header(
    architecture: str, model_keys: dict[str, Any], ds4: dict[str, Any], vocab: Vocabulary
) -> dict[str, Any]:
    types = np.array(vocab.types, "<i4")
    for i in vocab.added:  # 3: control, 4: user-defined
        types[i] = 3 if types[i] == 3 or vocab.tokens[i].startswith("<｜") else 4
    mark = {}  # llama.cpp's converter gives September no version
    if ds4.get("general.source.revision") == SOURCE_COMMITS[REVISION_1017]:
        mark["general.version"] = REVISION_1017
    return {
        "general.architecture": architecture,
        "general.name": ds4["general.name"],
        **mark,
        **{f"{architecture}.{key}": value for key, value in model_keys.items()},
        **{key: value for key, value in ds4.items() if key.startswith("tokenizer.")},
        "tokenizer.ggml.token_type": types,
    }


def mainline_metadata(profile: Profile, name: str, vocab: Vocabulary) -> dict[str, Any]:
    ds4 = metadata(profile, name, vocab)
    primes = np.array(ds4["deepseek41.engram.primes"], "<u8")
    model_keys = block_keys(profile) | {
        "attention.compress_ratios": profile.compress_ratios + (0,) * DRAFT_STAGES,
        "attention.compress_rope_freq_base": float(profile.compress_rope_theta),
        "attention.kv_source_layers": profile.kv_source_layer_ids,
        "attention.indexer.source_layers": profile.index_source_layer_ids,
        **indexer_keys(profile),
        "attention.indexer.candidate_source_layer": np.array(
            profile.candidate_source_layer_id, "<i4"
        ),
        "attention.indexer.candidate_top_k_blocks": profile.candidate_topk_blocks,
        "attention.indexer.candidate_block_size": profile.candidate_block_size,
        **yarn_keys(profile),
        "hash_layer_count": 0,
        "embedding_length_per_layer_input": 256,
        "ple.layers": profile.engram_layers,
        "ple.ngram_size": 4,
        "ple.heads_per_ngram": profile.engram_heads,
        "ple.layer_multipliers": ds4["deepseek41.engram.multipliers"],
        "ple.head_offsets": np.cumsum(primes) - primes,
        "ple.head_vocab_sizes": primes,
        "engram.pad_token_id": 2,
        "engram.token_map": np.array(vocab.engram_map, "<i4"),
    }
    return mainline_header("deepseek41", model_keys, ds4, vocab)
