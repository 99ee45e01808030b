"""A profile's DSpark draft model, in llama.cpp's layout or in Lucebox's smaller one."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dsv41_stream.runtime.models.deepseek_v41.draft_config import LUCEBOX_ARCHITECTURE

from .ds4 import metadata, tensors
from .mainline import DRAFT_STAGES, block_keys, mainline_header
from .profiles import Profile
from .vocabulary import Vocabulary
from .weights import Tensor, payload

DRAFT_TAPS = 3
NOISE_TOKEN = 128799
LUCEBOX_NAMES = {
    "fc.weight": "dflash.fc.weight",
    "enc.output_norm.weight": "dflash.hidden_norm.weight",
    "markov_w1.weight": "dflash.dspark.markov.w1",
    "markov_w2.weight": "dflash.dspark.markov.w2",
    "conf_proj.weight": "dflash.dspark.confidence.weight",
}
LUCEBOX_TYPES = {"MXFP4": "Q2_K", "Q8_0": "Q4_K"}  # for rows that are whole blocks of 256


def _draft_profile(target: Profile) -> Profile:
    return replace(
        target,
        compress_ratios=(0,) * DRAFT_STAGES,
        kv_source_layer_ids=(),
        index_source_layer_ids=(),
        engram_layers=(),
        n_routed_experts=target.draft_experts,
        num_experts_per_tok=3,
        expert_types=("MXFP4", "MXFP4", "MXFP4"),
    )


def draft_tensors(target: Profile, vocab_size: int) -> Iterator[Tensor]:
    """The draft's tensors. It has no embedding or output head, since it uses the target's."""
    width = target.hidden_size
    rank = target.markov_rank
    absent = ("token_embd", "output.", "_vl.")
    for tensor in tensors(_draft_profile(target), vocab_size):
        if not any(part in tensor.name for part in absent):
            # Reseeded, as the target has the same names.
            yield replace(tensor, derive=partial(payload, tensor, target.seed + 1))
    yield Tensor(
        "fc.weight", (width, DRAFT_TAPS * width), "Q8_0", 1 / math.sqrt(DRAFT_TAPS * width)
    )
    yield Tensor("enc.output_norm.weight", (width,), "F32", std=0.25, mean=1.0)
    yield Tensor("markov_w1.weight", (vocab_size, rank), "F16")
    yield Tensor("markov_w2.weight", (vocab_size, rank), "Q8_0", 1 / math.sqrt(rank))
    yield Tensor("conf_proj.weight", (1, width + rank), "F32", 0.5 / math.sqrt(width + rank))


def draft_metadata(target: Profile, name: str, vocab: Vocabulary) -> dict[str, Any]:
    profile = _draft_profile(target)
    model_keys = block_keys(profile) | {
        "feed_forward_length": profile.moe_intermediate_size,
        "attention.compress_ratios": profile.compress_ratios,
        "hyper_connection.single_pass": True,
        "block_size": 5,
        "target_layers": np.arange(len(target.compress_ratios), dtype="<i4")[-DRAFT_TAPS:],
        "sample_from_anchor": True,
        "has_confidence_head": True,
    }
    keys = mainline_header("dflash", model_keys, metadata(target, name, vocab), vocab)
    return keys | {"tokenizer.ggml.mask_token_id": NOISE_TOKEN % len(vocab.tokens)}


def lucebox_tensors(target: Profile, vocab_size: int) -> Iterator[Tensor]:
    for tensor in draft_tensors(target, vocab_size):
        smaller = None if tensor.shape[-1] % 256 else LUCEBOX_TYPES.get(tensor.type)
        name = LUCEBOX_NAMES.get(tensor.name, tensor.name)
        tensor = replace(tensor, name=name, type=smaller or tensor.type)
        yield replace(tensor, derive=partial(payload, tensor, target.seed + 1))
    yield Tensor("dflash.dspark.confidence.bias", (1,), "F32")


def lucebox_metadata(target: Profile, name: str, vocab: Vocabulary) -> dict[str, Any]:
    """It has no tokenizer, context length or compression ratios."""
    mainline = draft_metadata(target, name, vocab)
    model_keys = block_keys(_draft_profile(target)) | {
        "expert_gating_func": "sqrtsoftplus",
        "dflash.target_layer_ids": mainline["dflash.target_layers"],
        "dflash.capture_layer_ids": mainline["dflash.target_layers"] - 1,
        "dflash.block_size": mainline["dflash.block_size"],
        "dflash.mask_token_id": mainline["tokenizer.ggml.mask_token_id"],
        "dflash.dspark.confidence.enabled": True,
        "dflash.head_hc_enabled": False,
    }
    del model_keys["context_length"]
    keys = {key: value for key, value in mainline.items() if key.startswith("general.")}
    keys["general.architecture"] = LUCEBOX_ARCHITECTURE
    return keys | {f"{LUCEBOX_ARCHITECTURE}.{key}": value for key, value in model_keys.items()}
