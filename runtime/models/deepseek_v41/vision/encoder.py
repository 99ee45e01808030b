"""The image encoder as the engine sees it: the interfaces of `models/encoder.py`."""

from __future__ import annotations

from dsv41_stream.runtime.gguf.files import ModelFiles
from dsv41_stream.runtime.graph.device import Device
from dsv41_stream.runtime.graph.views import Layout
from dsv41_stream.runtime.models.deepseek_v41.forward import V41Layers
from dsv41_stream.runtime.models.encoder import EncoderNetwork, EncoderRunner, ImageSizing

from .forward import TILE, VisionNetwork
from .runner import VisionRunner
from .tensors import EncoderTensors


class ImageEncoder(EncoderTensors):
    def __init__(self, files: ModelFiles, model: V41Layers) -> None:
        super().__init__(files, model)
        config = self.config
        self.sizing: ImageSizing = config
        self.max_positions = config.max_positions
        self.row_bytes = 4 * config.out_width
        pixels = 18 * config.patch_size**2  # Pillow's three copies, the canvas, and its patches
        each_patch = pixels + 4 * config.width + 16 * config.head_dim  # its result, and its angles
        each_cell = 3 * 4 * config.width * config.cell_size**2 + self.row_bytes
        cells = min(TILE, config.max_positions)
        self.host_bytes = config.max_patches * each_patch + cells * each_cell

    def network(self, work: Layout) -> EncoderNetwork:
        return _Network(self, work)


class _Network(VisionNetwork):
    encoder: ImageEncoder

    def runner(self, device: Device) -> EncoderRunner:
        return VisionRunner(self, device)
