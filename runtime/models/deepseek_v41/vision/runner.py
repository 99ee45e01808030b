"""Runs the image encoder on a backend: pixels in, and one row for each position out."""

from __future__ import annotations

import hashlib
from collections.abc import Generator, Iterator

import gguf
import numpy as np
from numpy.typing import NDArray

from dsv41_stream.common.types import Floats
from dsv41_stream.expert_store.memory import allocate
from dsv41_stream.runtime.graph.device import Device
from dsv41_stream.runtime.graph.views import View
from dsv41_stream.runtime.graph.wave import Tile
from dsv41_stream.runtime.models.base import rope_frequencies
from dsv41_stream.runtime.models.encoder import Pixels

from .config import Grid
from .forward import TILE, Ops, VisionNetwork


def _pixel_values() -> Floats:
    """What each byte becomes: from -1 to 1, rounded to bfloat16 as DeepSeek's encoder has it."""
    exact = (np.arange(256, dtype=np.float32) / 255 - 0.5) / 0.5
    bfloat16 = gguf.GGMLQuantizationType.BF16
    return np.asarray(gguf.dequantize(gguf.quantize(exact, bfloat16), bfloat16), np.float32)


PIXEL_VALUES = _pixel_values()


def cut_patches(canvas: Pixels, size: int) -> Pixels:
    """[patches, 3 * size * size], each by channel, then row, then column."""
    height, width, _ = canvas.shape
    squares = canvas.reshape(height // size, size, width // size, size, 3)
    return squares.transpose(0, 2, 4, 1, 3).reshape(-1, 3 * size * size)


class VisionRunner:
    """Made once the weights are loaded. It encodes one image at a time."""

    def __init__(self, network: VisionNetwork, device: Device) -> None:
        self._network = network
        self._device = device
        self.config = network.config
        encoder = network.encoder
        self.fingerprint = self._fingerprint()
        for stored, widened in network.widened.items():
            device.write(widened, self._read_weights(stored))
        for block in encoder.blocks:
            self._interleave_heads(block.qkv.weight)
            self._interleave_heads(_as_column(network.widened[block.qkv.bias]))
        self._special_tokens = [self._read_weights(token)[0] for token in encoder.special_tokens]

    def _fingerprint(self) -> bytes:
        """Covers the settings, and the first row of every tensor."""
        encoder = self._network.encoder
        digest = hashlib.sha256(repr(tuple(self.config)).encode())
        for tensor in (*encoder.vectors, *encoder.matrices):
            digest.update(self._device.read(tensor.first(1)).data)
        return digest.digest()

    def _read_weights(self, view: View) -> Floats:
        stored = self._device.read(view)
        return np.asarray(gguf.dequantize(stored, gguf.GGMLQuantizationType(view.dtype)))

    def _interleave_heads(self, qkv: View) -> None:
        """The encoder's RoPE pairs channel `i` with `i + head_dim / 2`; ours pairs neighbours.

        So the rows of each query and key head are put in that order, which changes no dot product.
        """
        rows = qkv.first(2 * self.config.width)
        raw = self._device.read(rows)  # [rows, bytes in a row]
        halves = raw.reshape(-1, 2, self.config.head_dim // 2, raw.shape[1])
        self._device.write(rows, halves.swapaxes(1, 2).reshape(raw.shape))

    def encode(self, canvas: Pixels) -> Generator[None, None, Floats]:
        """Returns [positions, out_width]. It may be paused or dropped wherever it yields."""
        network = self._network
        size = self.config.patch_size
        grid = Grid(canvas.shape[0] // size, canvas.shape[1] // size)
        patches = cut_patches(canvas, size)
        self._device.write(network.angles.first(grid.size), self._angles(grid))
        for tile in Tile(0, grid.size).split(TILE):
            pixels = PIXEL_VALUES[patches[tile.at : tile.at + tile.size]]
            self._device.write(tile.scratch(network.pixels), pixels)
            self._run(network.embed(tile))
            yield
        for ops in network.transform(grid.size):
            self._run(ops)
            yield

        span, cell_places = self._span_with_special_tokens(grid)
        for tile, cells in self._cells(grid):
            self._device.write(tile.scratch(network.cells), cells)
            self._run(network.align(tile.size))
            aligned = self._device.read(tile.scratch(network.aligned)).view(np.float32)
            span[cell_places[tile.at : tile.at + tile.size]] = aligned
            yield
        return span

    def _run(self, ops: Ops) -> None:
        self._device.compile(ops, decoding=False)()
        self._device.finish()  # so that a pause leaves no queue for the next decode step

    def _angles(self, grid: Grid) -> Floats:
        """[patches, head_dim]. Half of the pairs rotate by a patch's row, half by its column."""
        frequencies = rope_frequencies(self.config.head_dim // 2, self.config.theta)
        places = np.indices(grid, np.float32).reshape(2, -1).T  # [patches, 2]
        angles = (places[:, :, None] * frequencies).reshape(grid.size, -1).astype(np.float64)
        return np.concatenate([np.cos(angles), np.sin(angles)], axis=1, dtype=np.float32)

    def _cells(self, grid: Grid) -> Iterator[tuple[Tile, Floats]]:
        """The aligner's inputs, [cells, width * patches in a cell]. Past the edge are zeros."""
        side = self.config.cell_size
        cells = self.config.cells(grid)
        numbers = np.full((cells.rows * side, cells.columns * side), -1)
        numbers[: grid.rows, : grid.columns] = np.arange(grid.size).reshape(grid)
        squares = numbers.reshape(cells.rows, side, cells.columns, side).swapaxes(1, 2)
        members = squares.reshape(cells.size, side * side)  # [cells, patches in a cell]
        hidden = self._device.read(self._network.hidden.first(grid.size)).view(np.float32)
        for tile in Tile(0, cells.size).split(TILE):
            chosen = members[tile.at : tile.at + tile.size]
            values = hidden[chosen]  # [cells, patches in a cell, width]
            values[chosen < 0] = 0
            yield tile, np.ascontiguousarray(values.swapaxes(1, 2)).reshape(tile.size, -1)

    def _span_with_special_tokens(self, grid: Grid) -> tuple[Floats, NDArray[np.intp]]:
        """An image's rows, and the places among them that are left for its cells."""
        positions = self.config.positions(grid)
        memory = allocate(positions * self.config.out_width * 4, huge=False)
        span = memory.view(np.float32).reshape(positions, -1)
        lines = np.arange(1, positions - 1).reshape(self.config.cells(grid).rows, -1)
        start, newline, end = self._special_tokens
        span[0] = start
        span[lines[:, -1]] = newline
        span[-1] = end
        return span, lines[:, :-1].ravel()


def _as_column(vector: View) -> View:
    return vector._replace(rows=vector.cols, cols=1, stride=4)
