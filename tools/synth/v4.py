"""The tensors and metadata of DeepSeek-V4, as changes to V4.1's, in both layouts."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from . import ds4
from .mainline import block_keys, indexer_keys, mainline_header, yarn_keys
from .profiles import Profile
from .vocabulary import Vocabulary
from .weights import Tensor, payload

ARCHITECTURE = "deepseek4"
INDEXED_RATIO = 4  # such a layer has an indexer, and its groups overlap
_TOKENS_AT_ONCE = 4096


def tensors(profile: Profile, vocab_size: int) -> Iterator[Tensor]:
    """Every tensor in file order. What V4 shares with V4.1 is taken from that model's list."""
    shared = {tensor.name: tensor for tensor in ds4.tensors(profile, vocab_size)}
    for name, tensor in shared.items():
        block = ".".join(name.split(".")[:2])  # such as blk.3
        layer = int(block.removeprefix("blk.")) if name.startswith("blk.") else -1
        match name.removeprefix(f"{block}."):
            case "output_norm.weight":
                yield from _head_mixer(profile, shared)
                yield tensor
            case "attn_q_a_norm.weight":  # the query's projection follows its norm here
                yield tensor
                query = shared[f"{block}.attn_q_b.weight"]
                yield replace(query, std=2 * query.std)  # only the norm of each head undoes this
            case "ffn_gate_inp.weight":
                yield from _compression(profile, block, profile.compress_ratios[layer])
                yield replace(tensor, type="F16")
            case "exp_probs_b.bias" if layer < profile.num_hash_layers:
                table = f"{block}.ffn_gate_tid2eid.weight"
                routes = partial(_routes_of_tokens, profile, table, vocab_size)
                yield Tensor(table, (vocab_size, profile.num_experts_per_tok), "I32", derive=routes)
            case "attn_q_b.weight" | "exp_probs_b_vl.bias":
                pass
            case _:
                yield tensor


def _head_mixer(profile: Profile, shared: dict[str, Tensor]) -> Iterator[Tensor]:
    """Like a sublayer's mixer, with one output for each stream."""
    streams = profile.hc_mult
    shapes = {"fn": (streams, streams * profile.hidden_size), "base": (streams,), "scale": (1,)}
    for part, shape in shapes.items():
        like = shared[f"blk.0.hc_attn_{part}.weight"]
        yield replace(like, name=f"output_hc_{part}.weight", shape=shape)


def _compression(profile: Profile, block: str, ratio: int) -> Iterator[Tensor]:
    """A layer's compressor, and its indexer with a compressor of its own."""

    def matrix(name: str, rows: int, cols: int = profile.hidden_size) -> Tensor:
        return Tensor(f"{block}.{name}.weight", (rows, cols), "F16", std=1 / math.sqrt(cols))

    def compressor(name: str, width: int) -> Iterator[Tensor]:
        channels = width * (2 if ratio == INDEXED_RATIO else 1)
        yield Tensor(f"{block}.{name}_ape.weight", (ratio, channels), "F16")
        yield matrix(f"{name}_kv", channels)
        yield matrix(f"{name}_gate", channels)
        yield Tensor(f"{block}.{name}_norm.weight", (width,), "F32", std=0.25, mean=1.0)

    if ratio:
        yield from compressor("attn_compressor", profile.head_dim)
    if ratio == INDEXED_RATIO:
        heads = profile.index_n_heads
        yield matrix("indexer.attn_q_b", heads * profile.index_head_dim, profile.q_lora_rank)
        yield matrix("indexer.proj", heads)
        yield from compressor("indexer_compressor", profile.index_head_dim)


def _routes_of_tokens(profile: Profile, name: str, vocab_size: int) -> Iterator[bytes]:
    """For each token, the first few experts of a random order of them all."""
    rng = np.random.PCG64([profile.seed, zlib.crc32(name.encode())])
    for done in range(0, vocab_size, _TOKENS_AT_ONCE):
        tokens = min(_TOKENS_AT_ONCE, vocab_size - done)
        orders = np.argsort(rng.random_raw((tokens, profile.n_routed_experts)), kind="stable")
        yield np.asarray(orders[:, : profile.num_experts_per_tok], "<i4").tobytes()


def mainline_tensors(profile: Profile, vocab_size: int) -> Iterator[Tensor]:
    """The same weights. llama.cpp stores the mixers and the position biases as float32."""

    def as_float32(tensor: Tensor) -> Iterator[bytes]:
        halves = (np.frombuffer(piece, "<f2") for piece in payload(tensor, profile.seed))
        return (np.asarray(piece, "<f4").tobytes() for piece in halves)

    for tensor in tensors(profile, vocab_size):
        widened = replace(tensor, type="F32", derive=partial(as_float32, tensor))
        yield widened if tensor.name.endswith(("_fn.weight", "_ape.weight")) else tensor


def metadata(profile: Profile, name: str, vocab: Vocabulary) -> dict[str, Any]:
    # Like the published files, it announces a draft layer that it does not hold.
    own_keys = {"vocab_size": len(vocab.tokens), "nextn_predict_layers": 1}
    return _header(profile, name, vocab, own_keys)


def mainline_metadata(profile: Profile, name: str, vocab: Vocabulary) -> dict[str, Any]:
    own_keys = {
        "swiglu_clamp_shexp": block_keys(profile)["swiglu_clamp_shexp"],
        "embedding_length_out": profile.hc_mult * profile.hidden_size,
    }
    return _header(profile, name, vocab, own_keys)


def _header(
    profile: Profile, name: str, vocab: Vocabulary, own_keys: dict[str, Any]
) -> dict[str, Any]:
    compression = {
        "attention.compress_ratios": np.array([*profile.compress_ratios, 0], "<i4"),
        "attention.compress_rope_freq_base": float(profile.compress_rope_theta),
    }
    following = {  # the order is part of the bytes that the conformance outputs belong to
        "attention.layer_norm_rms_epsilon": compression | indexer_keys(profile),
        "rope.freq_base": yarn_keys(profile),
        "expert_gating_func": {"hash_layer_count": profile.num_hash_layers},
    }
    keys: dict[str, Any] = {}
    for key, value in block_keys(profile).items():
        keys |= {key: value, **following.get(key, {})}
    del keys["swiglu_clamp_shexp"]
    general = {"general.name": f"Random V4 weights, profile {name.removeprefix('v4-')}"}
    tokenizer = ds4.tokenizer_keys(vocab) | {"tokenizer.ggml.add_bos_token": False}
    return mainline_header(ARCHITECTURE, keys | own_keys, general | tokenizer, vocab)
