"""An image encoder's file, checked against the text model, and where each of its tensors lies."""

from __future__ import annotations

import math
from typing import NamedTuple

from dsv41_stream.errors import InputError
from dsv41_stream.runtime.gguf.files import Keys, ModelFiles
from dsv41_stream.runtime.gguf.header import Strings
from dsv41_stream.runtime.gguf.tensors import Weights
from dsv41_stream.runtime.graph.views import NOTHING, View
from dsv41_stream.runtime.models.base import Model
from dsv41_stream.runtime.models.deepseek_v41.forward import V41Layers
from dsv41_stream.runtime.models.deepseek_v41.revisions import marked_revision

from .config import DS4_ARCHITECTURE, IMAGE_TOKEN, is_mmproj, read_vision_config

_FLOAT_TYPES = ("BF16", "F16", "F32")


class Names(NamedTuple):
    """How a layout spells the tensors."""

    patch: str
    block: str  # the prefix of those of one block, before its number
    attention_norm: str
    qkv: str
    attention_out: str
    ffn_norm: str
    gate_and_up: tuple[str, ...]  # in one tensor, or in two
    down: str
    norm: str
    aligner: tuple[str, str]
    special_tokens: tuple[str, str, str]  # start, newline, end


DS4_NAMES = Names(
    patch="vision.patch_embed.proj",
    block="vision.blocks",
    attention_norm="norm1",
    qkv="attn.wqkv",
    attention_out="attn.wo",
    ffn_norm="norm2",
    gate_and_up=("mlp.w1",),
    down="mlp.w2",
    norm="vision.norm",
    aligner=("aligner.w1", "aligner.w2"),
    special_tokens=("image_start", "image_newline", "image_end"),
)
MMPROJ_NAMES = Names(
    patch="v.patch_embd",
    block="v.blk",
    attention_norm="ln1",
    qkv="attn_qkv",
    attention_out="attn_out",
    ffn_norm="ln2",
    gate_and_up=("ffn_gate", "ffn_up"),
    down="ffn_down",
    norm="v.post_ln",
    aligner=("mm.1", "mm.2"),
    special_tokens=("v.token_embd.img_start", "v.image_newline", "v.token_embd.img_end"),
)


class Affine(NamedTuple):
    weight: View
    bias: View = NOTHING


class Block(NamedTuple):
    attention_norm: View
    qkv: Affine
    attention_out: Affine
    ffn_norm: View
    gate: Affine
    up: Affine
    down: Affine


class EncoderTensors:
    """Its weights are placed after the model's. Vectors have the file's type, as matrices do."""

    def __init__(self, files: ModelFiles, model: V41Layers) -> None:
        self.files = files
        self.config = config = read_vision_config(files)
        self.token_id = self._check_against(model)
        self.weights = Weights(files, after=model.weights)
        self.vectors: list[View] = []
        self.matrices: list[View] = []

        names = MMPROJ_NAMES if is_mmproj(files) else DS4_NAMES
        self.patch = self._affine(names.patch, config.width, 3, *[config.patch_size] * 2)
        self.blocks = [self._block(names, number) for number in range(config.blocks)]
        self.norm = self._vector(f"{names.norm}.weight", config.width)
        cell_width = config.width * config.cell_size**2
        self.aligner_in = self._affine(names.aligner[0], config.out_width, cell_width)
        self.aligner_out = self._affine(names.aligner[1], config.out_width, config.out_width)
        self.special_tokens = [
            self._vector(name, config.out_width) for name in names.special_tokens
        ]
        self.weights.finish()

    def _check_against(self, model: V41Layers) -> int:
        """Returns the token that image positions show as."""
        files = self.files
        if not model.takes_images:
            raise InputError(
                f"{model.files.path} cannot take images: its conversion dropped the tensors "
                "exp_probs_b_vl.bias. Use a newer file, or omit --vision."
            )
        fits = self.config.out_width == model.width
        if is_mmproj(files):
            token_id = _tokenizers_image_token(model)
        else:
            keys = Keys(files, f"{DS4_ARCHITECTURE}.")
            token_id = keys.integer("image.token_id", 0)
            fits &= keys.integer("language.block_count") == model.config.layers
            fits &= keys.integer("language.expert_count") == model.config.experts
        if not fits or token_id >= model.vocab_size:
            raise InputError(
                f"{files.path} is the encoder of another model: its width, vocabulary, layers or "
                "experts are not this one's. Name the model's own."
            )
        mark = marked_revision(files)
        if mark and model.known_revision and mark != model.known_revision:
            raise InputError(
                f"{files.path} is the encoder of revision {mark}, and the model is revision "
                f"{model.revision}. Name the model's own."
            )
        return token_id

    def _block(self, names: Names, number: int) -> Block:
        prefix = f"{names.block}.{number}."
        width = self.config.width
        ffn_width = self.config.ffn_width
        rows = 2 * ffn_width // len(names.gate_and_up)
        halves = [self._matrix(prefix + name, rows, width) for name in names.gate_and_up]
        return Block(
            attention_norm=self._vector(f"{prefix}{names.attention_norm}.weight", width),
            qkv=self._affine(prefix + names.qkv, 3 * width, width),
            attention_out=self._affine(prefix + names.attention_out, width, width),
            ffn_norm=self._vector(f"{prefix}{names.ffn_norm}.weight", width),
            gate=Affine(halves[0].first(ffn_width)),
            up=Affine(halves[-1].span(rows - ffn_width, ffn_width)),
            down=Affine(self._matrix(prefix + names.down, width, ffn_width)),
        )

    def _affine(self, name: str, rows: int, *row_shape: int) -> Affine:
        return Affine(self._matrix(name, rows, *row_shape), self._vector(f"{name}.bias", rows))

    def _matrix(self, name: str, rows: int, *row_shape: int) -> View:
        cols = math.prod(row_shape)
        shapes = (rows, cols), (rows, *row_shape)
        tensor = self.weights.claim_exactly(f"{name}.weight", _FLOAT_TYPES, *shapes)
        self.matrices.append(self.weights.place(tensor, rows, cols))
        return self.matrices[-1]

    def _vector(self, name: str, size: int) -> View:
        tensor = self.weights.claim_exactly(name, _FLOAT_TYPES, (size,))
        self.vectors.append(self.weights.place(tensor, 1, size))
        return self.vectors[-1]


def _tokenizers_image_token(model: Model) -> int:
    """Nothing is computed from it, so a vocabulary without one can show token 0."""
    tokens = model.files.metadata.get("tokenizer.ggml.tokens")
    spellings = tokens if isinstance(tokens, Strings) else ()
    return next((token for token, text in enumerate(spellings) if text == IMAGE_TOKEN), 0)
