"""The geometries that `synth` can write."""

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Encoder:
    """The image encoder's geometry, with the published values as defaults."""

    blocks: int = 32
    width: int = 1024
    heads: int = 16
    ffn_width: int = 2816
    patch_size: int = 14
    cell_size: int = 3
    max_positions: int = 1024
    min_pixels: int = 544 * 544


@dataclass(frozen=True)
class Profile:
    """A model's geometry, with the published model's values as defaults."""

    hidden_size: int = 5120
    moe_intermediate_size: int = 2304
    num_attention_heads: int = 64
    head_dim: int = 512
    qk_rope_head_dim: int = 64
    q_lora_rank: int = 1280
    o_lora_rank: int = 1024
    o_groups: int = 8
    n_routed_experts: int = 384
    num_experts_per_tok: int = 6
    max_position_embeddings: int = 1 << 20
    sliding_window: int = 128
    index_n_heads: int = 32
    index_head_dim: int = 128
    index_topk: int = 512
    candidate_source_layer_id: int = 20
    candidate_topk_blocks: int = 2048
    candidate_block_size: int = 8
    hc_mult: int = 4
    hc_sinkhorn_iters: int = 20
    rope_theta: int = 10000
    compress_rope_theta: int = 160000
    rms_norm_eps: float = 1e-20
    hc_eps: float = 1e-6
    swiglu_limit: float = 10.0
    routed_scaling_factor: float = 1.5
    compress_ratios: tuple[int, ...] = (0, 0) + (2,) * 18 + (1,) * 20
    kv_source_layer_ids: tuple[int, ...] = (2, 8, 14, 20)
    index_source_layer_ids: tuple[int, ...] = (2, 8, 14, 20, 24, 28, 32, 36)

    yarn_factor: int = 16
    yarn_original: int = 65536
    engram_layers: tuple[int, ...] = (1, 14)
    engram_heads: int = 8
    engram_buckets: int = 16_000_000
    expert_types: tuple[str, str, str] = ("IQ2_XXS", "IQ2_XXS", "Q2_K")
    mainline_table: str = "BF16"  # BF16 holds the ds4 Engram rows exactly; other types are redrawn
    draft_experts: int = 128
    markov_rank: int = 256
    encoder: Encoder = Encoder()
    holes: bool = False  # leave routed experts and Engram tables unwritten: they read as zeros
    seed: int = 0
    revision: str | None = None  # only marks the file
    is_v4: bool = False  # DeepSeek-V4, which has no source layers, Engram, draft or encoder
    num_hash_layers: int = 0  # V4's first layers, whose experts follow from the token alone

    def published_keys(self) -> dict[str, Any]:
        """The fields that are GGUF metadata under their own names: those before `yarn_factor`."""
        keys = {}
        for name, value in vars(self).items():
            if name == "yarn_factor":
                break
            keys[name] = value
        return keys


_NARROW = Profile(
    hidden_size=256,
    moe_intermediate_size=256,
    num_attention_heads=4,
    head_dim=64,
    qk_rope_head_dim=16,
    q_lora_rank=64,
    o_lora_rank=32,
    o_groups=2,
    n_routed_experts=24,
    sliding_window=8,
    index_n_heads=16,
    index_head_dim=32,
    index_topk=12,
    candidate_topk_blocks=6,
    candidate_block_size=4,
    swiglu_limit=2.0,
    yarn_original=512,
    engram_heads=2,
    engram_buckets=1000,
    draft_experts=8,
    markov_rank=32,
    encoder=Encoder(blocks=3, width=64, heads=2, ffn_width=96, max_positions=24, min_pixels=3600),
)
_FOUR_LAYERS: dict[str, Any] = {
    "compress_ratios": (0, 2, 1, 1),
    "kv_source_layer_ids": (1, 2),
    "index_source_layer_ids": (1, 2, 3),
    "candidate_source_layer_id": 2,
    "engram_layers": (1,),
}
_V4_FLASH = Profile(
    is_v4=True,
    hidden_size=4096,
    moe_intermediate_size=2048,
    q_lora_rank=1024,
    n_routed_experts=256,
    index_n_heads=64,
    rms_norm_eps=1e-6,
    compress_ratios=(0, 0, *(4, 128) * 20, 4),
    num_hash_layers=3,
    kv_source_layer_ids=(),
    index_source_layer_ids=(),
    engram_layers=(),
    seed=4,
)
PROFILES = {
    "small": replace(_NARROW, **_FOUR_LAYERS),
    "deep": _NARROW,
    "wide": Profile(
        **_FOUR_LAYERS, n_routed_experts=8, candidate_topk_blocks=96, engram_buckets=2000
    ),
    "stream": Profile(
        **_FOUR_LAYERS, n_routed_experts=192, engram_buckets=200_000, mainline_table="IQ4_NL"
    ),
    "full": Profile(holes=True, mainline_table="IQ4_NL"),
    "v4-small": replace(
        _V4_FLASH,
        hidden_size=256,
        moe_intermediate_size=256,
        num_attention_heads=4,
        head_dim=256,
        q_lora_rank=64,
        o_lora_rank=32,
        o_groups=2,
        n_routed_experts=24,
        sliding_window=8,
        index_n_heads=16,
        index_topk=12,
        swiglu_limit=2.0,
        yarn_original=512,
        compress_ratios=(0, 4, 128, 4, 128),
        num_hash_layers=2,
    ),
    "v4-wide": replace(
        _V4_FLASH, compress_ratios=(0, 4, 128, 4), num_hash_layers=2, n_routed_experts=8
    ),
    "v4-flash": replace(_V4_FLASH, holes=True),
    "v4-flash-q4": replace(_V4_FLASH, holes=True, expert_types=("Q4_K", "Q4_K", "Q4_K")),
    "v4-pro": replace(
        _V4_FLASH,
        holes=True,
        hidden_size=7168,
        moe_intermediate_size=3072,
        num_attention_heads=128,
        q_lora_rank=1536,
        o_groups=16,
        n_routed_experts=384,
        index_topk=1024,
        routed_scaling_factor=2.5,
        compress_ratios=(128, 128, *(4, 128) * 29, 4),
    ),
}
