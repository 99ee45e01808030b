"""A profile's image encoder, with the same weights in ds4's layout or as llama.cpp's mmproj."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dsv41_stream.runtime.models.deepseek_v41.revisions import REVISION_1017, SOURCE_COMMITS
from dsv41_stream.runtime.models.deepseek_v41.vision.config import (
    DS4_ARCHITECTURE,
    IMAGE_TOKEN,
    MMPROJ_ARCHITECTURE,
)
from dsv41_stream.runtime.models.deepseek_v41.vision.tensors import DS4_NAMES, MMPROJ_NAMES, Names

from .profiles import Profile
from .vocabulary import Vocabulary
from .weights import Tensor, payload

EPS = 1e-6
TOY_IMAGE_TOKEN = 190  # the byte 0xFF, which no text holds


def _tensors(profile: Profile, names: Names) -> Iterator[Tensor]:
    """The encoder's tensors in ds4's shapes, under these names."""
    encoder = profile.encoder
    width = encoder.width
    text_width = profile.hidden_size

    def matrix(name: str, rows: int, cols: int, gain: float = 1.0) -> Tensor:
        return Tensor(f"{name}.weight", (rows, cols), "BF16", gain / math.sqrt(cols))

    def affine(name: str, rows: int, cols: int, gain: float = 1.0) -> list[Tensor]:
        return [matrix(name, rows, cols, gain), Tensor(f"{name}.bias", (rows,), "BF16", std=0.25)]

    def norm(name: str) -> Tensor:
        return Tensor(f"{name}.weight", (width,), "BF16", std=0.25, mean=1.0)

    yield from (Tensor(name, (text_width,), "BF16") for name in names.special_tokens)
    yield from affine(names.patch, width, 3 * encoder.patch_size**2, gain=2.0)
    yield norm(names.norm)
    yield from affine(names.aligner[0], text_width, encoder.cell_size**2 * width)
    yield from affine(names.aligner[1], text_width, text_width, gain=1.5)
    for number in range(encoder.blocks):
        prefix = f"{names.block}.{number}."
        yield norm(prefix + names.attention_norm)
        yield from affine(prefix + names.qkv, 3 * width, width, gain=1.5)
        yield from affine(prefix + names.attention_out, width, width, gain=0.5)
        yield norm(prefix + names.ffn_norm)
        yield matrix(prefix + names.gate_and_up[0], 2 * encoder.ffn_width, width)
        yield matrix(prefix + names.down, width, encoder.ffn_width, gain=0.5)


def _values(source: Tensor, seed: int, kind: str, part: int = 0, parts: int = 1) -> Iterator[bytes]:
    """One of `parts` equal row ranges of a tensor, truncated to bfloat16 and stored as `kind`."""
    words = np.frombuffer(b"".join(payload(replace(source, type="F32"), seed)), "<u4")
    words = words.reshape(parts, -1)[part]
    yield ((words >> 16).astype("<u2") if kind == "BF16" else words & 0xFFFF0000).tobytes()


def encoder_tensors(profile: Profile, vocab_size: int) -> Iterator[Tensor]:
    for tensor in sorted(_tensors(profile, DS4_NAMES), key=lambda tensor: tensor.name):
        yield replace(tensor, derive=partial(_values, tensor, profile.seed, "BF16"))


def mmproj_tensors(profile: Profile, vocab_size: int) -> Iterator[Tensor]:
    """The tensors of llama.cpp's mmproj: gate and up are separate, and vectors are float32."""
    gate, up = MMPROJ_NAMES.gate_and_up
    pairs = zip(_tensors(profile, DS4_NAMES), _tensors(profile, MMPROJ_NAMES), strict=True)
    for source, tensor in sorted(pairs, key=lambda pair: pair[0].name):
        values = partial(_values, source, profile.seed)
        if gate in tensor.name:
            shape = (profile.encoder.ffn_width, profile.encoder.width)
            for half, name in enumerate((tensor.name, tensor.name.replace(gate, up))):
                yield Tensor(name, shape, "BF16", derive=partial(values, "BF16", half, 2))
            continue
        shape_or_kernel = tensor.shape
        if tensor.name == f"{MMPROJ_NAMES.patch}.weight":
            side = profile.encoder.patch_size
            shape_or_kernel = (profile.encoder.width, 3, side, side)
        kind = "BF16" if len(shape_or_kernel) == 2 else "F32"
        yield Tensor(tensor.name, shape_or_kernel, kind, derive=partial(values, kind))


def encoder_metadata(profile: Profile, name: str, vocab: Vocabulary) -> dict[str, Any]:
    encoder = profile.encoder
    token = vocab.tokens.index(IMAGE_TOKEN) if IMAGE_TOKEN in vocab.tokens else TOY_IMAGE_TOKEN
    own = {
        "checkpoint_variant": "v4.1-flash",
        "rope.freq_base": 10000.0,
        "attention.layer_norm_rms_epsilon": EPS,
        "block_count": encoder.blocks,
        "embedding_length": encoder.width,
        "feed_forward_length": encoder.ffn_width,
        "attention.head_count": encoder.heads,
        "projection_length": profile.hidden_size,
        "patch_size": encoder.patch_size,
        "downsample_ratio": encoder.cell_size,
        "image.max_tokens": encoder.max_positions,
        "image.min_pixels": encoder.min_pixels,
        "image.max_width_height_ratio": 0,
        "image.token_id": token,
        "language.block_count": len(profile.compress_ratios),
        "language.expert_count": profile.n_routed_experts,
    }
    keys: dict[str, Any] = {
        "general.architecture": DS4_ARCHITECTURE,
        "general.name": f"Random weights, profile {name}",
        "general.alignment": 32,
    }
    if profile.revision:
        keys["general.source.revision"] = SOURCE_COMMITS[profile.revision]
    return keys | {f"{DS4_ARCHITECTURE}.{key}": value for key, value in own.items()}


def mmproj_metadata(profile: Profile, name: str, vocab: Vocabulary) -> dict[str, Any]:
    encoder = profile.encoder
    own = {
        "projection_dim": profile.hidden_size,
        "image_size": 16 * encoder.cell_size * encoder.patch_size,
        "patch_size": encoder.patch_size,
        "embedding_length": encoder.width,
        "feed_forward_length": encoder.ffn_width,
        "block_count": encoder.blocks,
        "attention.head_count": encoder.heads,
        "attention.layer_norm_epsilon": EPS,
        "image_mean": np.full(3, 0.5, "<f4"),
        "image_std": np.full(3, 0.5, "<f4"),
        "projector.scale_factor": encoder.cell_size,
        "image_min_pixels": encoder.min_pixels,
    }
    keys: dict[str, Any] = {
        "general.architecture": MMPROJ_ARCHITECTURE,
        "general.name": f"Random weights, profile {name}",
    }
    if profile.revision == REVISION_1017:
        keys["general.version"] = profile.revision
    keys["clip.has_vision_encoder"] = True
    keys["clip.projector_type"] = "deepseek41v"
    keys["clip.use_silu"] = True
    return keys | {f"clip.vision.{key}": value for key, value in own.items()}
