"""A profile's DSpark draft model."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from .ds4 import metadata, tensors
from .mainline import DRAFT_STAGES, block_keys, mainline_header
from .profiles import Profile
from .vocabulary import Vocabulary
from .weights import Tensor, payload

DRAFT_TAPS = 3
NOISE_TOKEN = 128799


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
