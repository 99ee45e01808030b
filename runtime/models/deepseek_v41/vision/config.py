"""An image encoder's metadata, in ds4's layout or in llama.cpp's mmproj, and its image sizes."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from dsv41_stream.errors import InputError
from dsv41_stream.runtime.gguf.files import Keys, ModelFiles
from dsv41_stream.runtime.models.encoder import Canvas

DS4_ARCHITECTURE = "deepseek4-vision"
MMPROJ_ARCHITECTURE = "clip"
IMAGE_TOKEN = "<｜deepseek_image｜>"

# An mmproj has no key for these.
PUBLISHED_MAX_POSITIONS = 1024
PUBLISHED_THETA = 10000.0
_MMPROJ_KEYS = {
    "downsample_ratio": "projector.scale_factor",
    "attention.layer_norm_rms_epsilon": "attention.layer_norm_epsilon",
    "image.min_pixels": "image_min_pixels",
    "projection_length": "projection_dim",
}
# What the kernels have room for.
_MAX_HEAD_DIM = 256
_MAX_ROW = 1 << 14
_MAX_HEAD_VALUES = 1 << 20  # of one head's keys


class Grid(NamedTuple):
    rows: int
    columns: int

    @property
    def size(self) -> int:
        return self.rows * self.columns


class VisionConfig(NamedTuple):
    blocks: int
    width: int
    heads: int
    ffn_width: int
    patch_size: int  # pixels on a side
    cell_size: int  # patches on a side of a cell, which becomes one position
    theta: float
    eps: float
    max_positions: int  # of one image
    min_pixels: int
    out_width: int  # the text model's

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def max_patches(self) -> int:
        return self.max_positions * self.cell_size**2

    def cells(self, patches: Grid) -> Grid:
        rows = math.ceil(patches.rows / self.cell_size)
        return Grid(rows, math.ceil(patches.columns / self.cell_size))

    def positions(self, patches: Grid) -> int:
        """Counts a start token, each row of cells with a newline token, and an end token."""
        cells = self.cells(patches)
        return cells.rows * (cells.columns + 1) + 2

    def canvas(self, width: int, height: int) -> Canvas:
        patches = self.patches(width, height)
        size = (patches.columns * self.patch_size, patches.rows * self.patch_size)
        return Canvas(size, self.positions(patches))

    def patches(self, width: int, height: int) -> Grid:
        """The patch grid for an image of this size. The order of operations is DeepSeek's."""
        if width * height < self.min_pixels:
            growth = math.sqrt(self.min_pixels / (width * height))
            width = math.floor(width * growth)
            height = math.floor(height * growth)
        patch = self.patch_size
        grid = Grid(math.ceil(height / patch), math.ceil(width / patch))
        if self.positions(grid) <= self.max_positions:
            return grid

        room = self.max_positions - 2
        aspect = height / width
        cells_across = math.sqrt(room / aspect + 0.25) - 0.5
        cells_down = cells_across * aspect
        if cells_across < 1:
            return Grid(room // 2 * self.cell_size, self.cell_size)
        if cells_down < 1:
            return Grid(self.cell_size, (room - 1) * self.cell_size)
        cell = patch * self.cell_size
        scale = min(math.floor(cells_across) * cell / width, math.floor(cells_down) * cell / height)
        rows = math.floor(height * scale / patch)
        columns = math.floor(width * scale / patch)
        return Grid(max(rows, 1), max(columns, 1))


def is_mmproj(files: ModelFiles) -> bool:
    return Keys(files, "general.").text("architecture") == MMPROJ_ARCHITECTURE


def read_vision_config(files: ModelFiles) -> VisionConfig:
    _check_kind(files)
    if is_mmproj(files):
        keys = Keys(files, "clip.vision.", _MMPROJ_KEYS)
        _check_mmproj_settings(files)
        theta = PUBLISHED_THETA
        max_positions = PUBLISHED_MAX_POSITIONS
    else:
        keys = Keys(files, f"{DS4_ARCHITECTURE}.")
        keys.expect("image.max_width_height_ratio", 0)
        theta = keys.real("rope.freq_base")
        max_positions = keys.integer("image.max_tokens", 4, 1 << 14)
    config = VisionConfig(
        blocks=keys.integer("block_count", high=1024),
        width=keys.integer("embedding_length", high=_MAX_ROW),
        heads=keys.integer("attention.head_count"),
        ffn_width=keys.integer("feed_forward_length", high=_MAX_ROW),
        patch_size=keys.integer("patch_size", high=64),
        cell_size=keys.integer("downsample_ratio", high=16),
        theta=theta,
        eps=keys.real("attention.layer_norm_rms_epsilon"),
        max_positions=max_positions,
        min_pixels=keys.integer("image.min_pixels", 0),
        out_width=keys.integer("projection_length", high=_MAX_ROW),
    )
    files.require(
        config.width % (4 * config.heads) == 0 and config.head_dim <= _MAX_HEAD_DIM,
        f"its heads must each have a multiple of 4 channels, up to {_MAX_HEAD_DIM}",
    )
    files.require(config.width * config.cell_size**2 <= _MAX_ROW, "its cells are too large")
    files.require(
        config.max_patches * max(config.head_dim, 16) <= _MAX_HEAD_VALUES,
        "its images have too many patches",
    )
    return config


def _check_kind(files: ModelFiles) -> None:
    """V4's encoder, and every other model's mmproj, share these architectures."""
    architecture = Keys(files, "general.").text("architecture")
    is_ours = False
    if architecture == DS4_ARCHITECTURE:
        is_ours = Keys(files, f"{architecture}.").text("checkpoint_variant", "") == "v4.1-flash"
    elif architecture == MMPROJ_ARCHITECTURE:
        is_ours = Keys(files, "clip.").text("projector_type", "") == "deepseek41v"
    if not is_ours:
        raise InputError(
            f"{files.path} is not the image encoder of V4.1-Flash. Name the model's own."
        )


def _check_mmproj_settings(files: ModelFiles) -> None:
    keys = Keys(files, "clip.")
    keys.expect("has_vision_encoder", True)
    keys.expect("use_silu", True)
    keys.expect("use_gelu", False)
    for name in ("clip.vision.image_mean", "clip.vision.image_std"):
        value = files.metadata.get(name, np.full(3, 0.5))
        is_half = isinstance(value, np.ndarray) and value.tolist() == [0.5] * 3
        files.require(is_half, f"{name} must be 0.5 for each channel")
