"""The image encoder as a model's companion."""

from __future__ import annotations

import os
from pathlib import Path

from dsv41_stream.runtime.gguf.files import ModelFiles
from dsv41_stream.runtime.graph.views import Layout
from dsv41_stream.runtime.models.base import Model

from .forward import TILE, EncoderNetwork
from .tensors import EncoderTensors


class ImageEncoder(EncoderTensors):
    def __init__(self, files: ModelFiles, model: Model) -> None:
        super().__init__(files, model)
        config = self.config
        self.max_positions = config.max_positions
        self.row_bytes = 4 * config.out_width
        pixels = 18 * config.patch_size**2  # Pillow's three copies, the canvas, and its patches
        each_patch = pixels + 4 * config.width + 16 * config.head_dim  # its result, and its angles
        each_cell = 3 * 4 * config.width * config.cell_size**2 + self.row_bytes
        cells = min(TILE, config.max_positions)
        self.host_bytes = config.max_patches * each_patch + cells * each_cell

    def network(self, work: Layout) -> EncoderNetwork:
        return EncoderNetwork(self, work)


def add_encoder(
    model: Model, path: str | os.PathLike[str], *, allow_truncated: bool = False
) -> None:
    """From here on the store and the plan see both as one model, which closes the encoder too."""
    files = ModelFiles(Path(os.path.expanduser(path)), allow_truncated)
    try:
        model.encoder = encoder = ImageEncoder(files, model)
    except BaseException:
        files.close()
        raise
    model.weights = encoder.weights
    model.notices = (*model.notices, *files.notices)
