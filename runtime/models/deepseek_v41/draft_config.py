"""A DSpark draft's metadata and tensor names, in the layout of llama.cpp, ds4 or Lucebox."""

from typing import NamedTuple

import numpy as np

from dsv41_stream.errors import InputError
from dsv41_stream.runtime.gguf.files import Keys, ModelFiles
from dsv41_stream.runtime.graph.wave import SPARE_ROWS

from .config import MAINLINE_NAMES, BlockConfig

MAINLINE_ARCHITECTURE = "dflash"
DS4_ARCHITECTURES = ("deepseek41-dspark", "deepseek4-dspark")
LUCEBOX_ARCHITECTURE = "deepseek41-dflash-draft"
DRAFT_ARCHITECTURES = (MAINLINE_ARCHITECTURE, *DS4_ARCHITECTURES, LUCEBOX_ARCHITECTURE)
MAX_BLOCK = SPARE_ROWS - 1  # the anchor is verified with the guesses


class TensorNames(NamedTuple):
    stage: str  # the prefix of a stage's tensors, before its number
    fc: str
    fc_norm: str
    output_norm: str
    markov_in: str
    markov_out: str
    confidence: str | None
    confidence_bias: str | None = None
    bare: tuple[str, ...] = ()  # those of them that the file spells without `.weight`


class DraftConfig(NamedTuple):
    stages: BlockConfig
    names: TensorNames
    taps: list[int]  # the target's layers whose inputs the draft sees
    block: int  # tokens guessed in one pass
    noise: int  # the token that fills the block after the anchor
    markov_rank: int


def read_draft_config(files: ModelFiles, target: BlockConfig) -> DraftConfig:
    architecture = Keys(files, "general.").text("architecture", "")
    if architecture in DS4_ARCHITECTURES:
        return _read_ds4(files, target)
    if architecture == LUCEBOX_ARCHITECTURE:
        return _read_lucebox(files, target)
    return _read_mainline(files)


def _not_a_draft(files: ModelFiles) -> InputError:
    return InputError(f"{files.path} is not a DSpark draft for V4.1. Name the target's own.")


def _read_mainline(files: ModelFiles) -> DraftConfig:
    keys = Keys(files, f"{MAINLINE_ARCHITECTURE}.", MAINLINE_NAMES)
    markov = files.tensors.get("markov_w1.weight")
    single_pass = files.metadata.get(keys.name("hyper_connection.single_pass"))
    if markov is None or single_pass is not True:  # other drafts use this architecture too
        raise _not_a_draft(files)
    stages = BlockConfig(files, keys)
    keys.expect("hash_layer_count", 0)
    keys.expect("sample_from_anchor", True)
    keys.expect("has_confidence_head", True, False)
    files.require(not keys.integers("compress_ratios").any(), "its layers are compressed")
    has_confidence = files.metadata.get(keys.name("has_confidence_head"), True)
    names = TensorNames(
        stage="blk",
        fc="fc",
        fc_norm="enc.output_norm",
        output_norm="output_norm",
        markov_in="markov_w1",
        markov_out="markov_w2",
        confidence="conf_proj" if has_confidence else None,
    )
    return DraftConfig(
        stages,
        names,
        taps=keys.integers("target_layers").tolist(),
        block=keys.integer("block_size", high=MAX_BLOCK),
        noise=Keys(files, "tokenizer.ggml.").integer("mask_token_id", 0, stages.vocab_size - 1),
        markov_rank=markov.shape[-1],
    )


def _read_ds4(files: ModelFiles, target: BlockConfig) -> DraftConfig:
    """The file has no geometry but its experts': the rest is the target's."""
    count = 0
    while f"mtp.{count}.attn_norm.weight" in files.tensors:
        count += 1
    last = f"mtp.{count - 1}"
    markov_in = f"{last}.markov_head.embed"
    markov_out = f"{last}.markov_head.head"
    if f"{markov_in}.weight" not in files.tensors:  # as other writers name them
        markov_in = f"{last}.markov_head.markov_w1"
        markov_out = f"{last}.markov_head.markov_w2"
    markov = files.tensors.get(f"{markov_in}.weight")  # [vocab_size, markov_rank]
    norm = files.tensors.get("mtp.0.main_norm.weight")  # [hidden_size]
    if markov is None or norm is None:
        raise _not_a_draft(files)
    if markov.shape[0] != target.vocab_size or norm.shape[-1] != target.width:
        raise another_models_draft(files)

    renamed = {}
    if "dspark.n_routed_experts" not in files.metadata:
        renamed["n_routed_experts"] = "expert_count"
    if "dspark.num_experts_per_tok" not in files.metadata:
        renamed["num_experts_per_tok"] = "expert_used_count"
    keys = Keys(files, "dspark.", renamed)
    keys.expect("markov_rank", markov.shape[-1])
    names = TensorNames(
        stage="mtp",
        fc="mtp.0.main_proj",
        fc_norm="mtp.0.main_norm",
        output_norm=f"{last}.norm",
        markov_in=markov_in,
        markov_out=markov_out,
        confidence=f"{last}.confidence_head.proj",
    )
    return DraftConfig(
        target.for_draft(count, keys),
        names,
        taps=keys.integers("target_layer_ids").tolist(),
        block=keys.integer("block_size", high=MAX_BLOCK),
        noise=keys.integer("noise_token_id", 0, target.vocab_size - 1),
        markov_rank=markov.shape[-1],
    )


def _read_lucebox(files: ModelFiles, target: BlockConfig) -> DraftConfig:
    """Its keys are spelled as llama.cpp's. Any geometry that it leaves out is the target's."""
    markov_names = ("dflash.dspark.markov.w1", "dflash.dspark.markov.w2")
    markov = files.tensors.get(markov_names[0]) or files.tensors.get(f"{markov_names[0]}.weight")
    if markov is None:
        raise _not_a_draft(files)
    if markov.shape[0] != target.vocab_size:  # [vocab_size, markov_rank]
        raise another_models_draft(files)

    prefix = f"{LUCEBOX_ARCHITECTURE}."
    own = Keys(files, prefix, MAINLINE_NAMES)
    for key in ("num_hidden_layers", "n_routed_experts", "num_experts_per_tok"):
        own.integer(key)  # the target's would be wrong
    stages = BlockConfig(files, Keys(files, prefix, MAINLINE_NAMES, target.keys), target.vocab_size)
    if "compress_ratios" in own:
        files.require(not own.integers("compress_ratios").any(), "its layers are compressed")

    keys = Keys(files, f"{prefix}dflash.")
    keys.expect("head_hc_enabled", False)
    keys.expect("dspark.confidence.enabled", True, False)
    taps = keys.integers("target_layer_ids").tolist()
    if "capture_layer_ids" in keys:  # the layers whose outputs those are
        captured = files.metadata[keys.name("capture_layer_ids")]
        agree = np.array_equal(captured, np.subtract(taps, 1))
        files.require(agree, f"{keys.name('capture_layer_ids')} is not its target layers less one")
    confidence = "dflash.dspark.confidence"
    has_confidence = files.metadata.get(
        keys.name("dspark.confidence.enabled"), f"{confidence}.weight" in files.tensors
    )
    names = TensorNames(
        stage="blk",
        fc="dflash.fc",
        fc_norm="dflash.hidden_norm",
        output_norm="output_norm",
        markov_in=markov_names[0],
        markov_out=markov_names[1],
        confidence=confidence if has_confidence else None,
        confidence_bias=f"{confidence}.bias" if has_confidence else None,
        bare=tuple(name for name in markov_names if name in files.tensors),
    )
    return DraftConfig(
        stages,
        names,
        taps,
        block=keys.integer("block_size", high=MAX_BLOCK),
        noise=keys.integer("mask_token_id", 0, target.vocab_size - 1),
        markov_rank=markov.shape[-1],
    )


def another_models_draft(files: ModelFiles) -> InputError:
    return InputError(
        f"{files.path} is the draft of another model: its width, vocabulary or layers are not "
        "the target's. Name the target's own."
    )
