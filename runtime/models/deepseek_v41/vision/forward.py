"""The image encoder's forward pass: a vision transformer, and the aligner that follows it."""

from __future__ import annotations

from collections.abc import Iterator

from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.graph.views import NOTHING, DType, Layout, View
from dsv41_stream.runtime.graph.wave import Tile

from .tensors import Affine, Block, EncoderTensors

TILE = 480  # patches or cells that go through a matmul together
PART = "image workspace"

Ops = list[ops.Op]  # one program, short enough for other conversations to wait for


class VisionNetwork:
    """An encoder with its workspace laid out. It holds no memory."""

    def __init__(self, encoder: EncoderTensors, work: Layout) -> None:
        self.encoder = encoder
        self.config = config = encoder.config
        patches = config.max_patches
        tile = min(TILE, patches)

        def add(rows: int, cols: int) -> View:
            return work.add(rows, cols, part=PART)

        self.hidden = add(patches, config.width)
        self.qkv = add(patches, 3 * config.width)
        self.angles = add(patches, config.head_dim)
        self.pixels = add(tile, 3 * config.patch_size**2)
        self.normed = add(tile, config.width)
        self.update = add(tile, config.width)  # what a sublayer adds to `hidden`
        self.gate = add(tile, config.ffn_width)
        self.up = add(tile, config.ffn_width)
        self.cells = add(tile, config.width * config.cell_size**2)
        self.aligning = add(tile, config.out_width)
        self.aligned = add(tile, config.out_width)
        # The operations take their vectors as float32, which the file's need not be.
        self.widened = {vector: add(1, vector.cols) for vector in encoder.vectors}

    def embed(self, patches: Tile) -> Ops:
        """From `pixels` to these rows of `hidden`."""
        pixels = patches.scratch(self.pixels)
        return [self._linear(patches.of(self.hidden), pixels, self.encoder.patch)]

    def transform(self, num_patches: int) -> Iterator[Ops]:
        """Every block and the last norm, in place on `hidden`."""
        image = Tile(0, num_patches)
        for block in self.encoder.blocks:
            for patches in image.split(TILE):
                yield self._project(block, patches)
            for head in range(self.config.heads):
                yield [self._attend(head, image)]
            for patches in image.split(TILE):
                yield self._finish_block(block, patches)
        hidden = image.of(self.hidden)
        yield [self._norm(hidden, hidden, self.encoder.norm)]

    def align(self, num_cells: int) -> Ops:
        """From `cells` to `aligned`."""
        aligning = self.aligning.first(num_cells)
        return [
            self._linear(aligning, self.cells.first(num_cells), self.encoder.aligner_in),
            ops.Activate(aligning),
            self._linear(self.aligned.first(num_cells), aligning, self.encoder.aligner_out),
        ]

    def sample(self, rows: int) -> Iterator[Ops]:
        """Each operation of the pass, on a few rows: for checking a GPU's kernels."""
        rows = min(rows, self.pixels.rows)
        yield self.embed(Tile(0, rows))
        yield from self.transform(rows)
        yield self.align(rows)

    def _project(self, block: Block, patches: Tile) -> Ops:
        normed = patches.scratch(self.normed)  # [patches, width]
        qkv = patches.of(self.qkv)  # [patches, 3 * width]
        queries_and_keys = qkv.columns(0, 2 * self.config.width)
        angles = patches.of(self.angles)  # [patches, head_dim]
        return [
            self._norm(normed, patches.of(self.hidden), block.attention_norm),
            self._linear(qkv, normed, block.qkv),
            ops.IndexQuery(queries_and_keys, angles, self.config.head_dim, DType.F32),  # rope
        ]

    def _attend(self, head: int, image: Tile) -> ops.AttendAll:
        """The result takes the place of the queries."""
        head_dim = self.config.head_dim
        width = self.config.width
        qkv = image.of(self.qkv)
        queries = qkv.columns(head * head_dim, head_dim)  # [patches, head_dim]
        keys = qkv.columns(width + head * head_dim, head_dim)
        values = qkv.columns(2 * width + head * head_dim, head_dim)
        return ops.AttendAll(queries, keys, values, scale=head_dim**-0.5)

    def _finish_block(self, block: Block, patches: Tile) -> Ops:
        hidden = patches.of(self.hidden)  # [patches, width]
        attended = patches.of(self.qkv).columns(0, self.config.width)
        normed = patches.scratch(self.normed)
        update = patches.scratch(self.update)
        gate = patches.scratch(self.gate)  # [patches, ffn_width]
        up = patches.scratch(self.up)
        return [
            self._linear(update, attended, block.attention_out),
            ops.Accumulate(hidden, update),
            self._norm(normed, hidden, block.ffn_norm),
            self._linear(gate, normed, block.gate),
            self._linear(up, normed, block.up),
            ops.Activate(gate, up),
            self._linear(update, gate, block.down),
            ops.Accumulate(hidden, update),
        ]

    def _linear(self, out: View, x: View, layer: Affine) -> ops.Linear:
        return ops.Linear(out, x, layer.weight, self.widened.get(layer.bias, NOTHING))

    def _norm(self, out: View, x: View, weight: View) -> ops.Norm:
        return ops.Norm(out, x, self.widened[weight], self.config.eps)
