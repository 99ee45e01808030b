"""Buffers with known contents, on which any backend can run a few operations."""

import tempfile
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import gguf
import numpy as np
import torch

from dsv41_stream.engram.tables import dequantize
from dsv41_stream.expert_store.arena import ExpertFiles, SlotLayout
from dsv41_stream.expert_store.files import Extent, ModelFile
from dsv41_stream.expert_store.read_pool import wait_all
from dsv41_stream.expert_store.readers import FileReader
from dsv41_stream.runtime.backends.base import BoundSegment, Spaces
from dsv41_stream.runtime.backends.reference_formats import pack
from dsv41_stream.runtime.graph.views import (
    BLOCKS,
    DType,
    Layout,
    Space,
    View,
    cache_row_bytes,
    row_bytes,
)

# Where each block keeps its float16 scales.
_SCALES = {
    DType.Q2_K: (80, 82),
    DType.Q3_K: (108,),
    DType.Q4_K: (0, 2),
    DType.Q5_K: (0, 2),
    DType.Q6_K: (208,),
}


def random_weights(rng, dtype, rows, cols, fill=None):
    """Every code that a block can hold, under scales that keep products near unit size.

    `fill` has a byte for each row, which then stands in place of all its random ones.
    """
    if dtype in (DType.F32, DType.F16, DType.BF16):
        values = rng.normal(size=(rows, cols)).astype(np.float32) * np.float32(cols**-0.5)
        return gguf.quants.quantize(values, gguf.GGMLQuantizationType(dtype)).view(np.uint8)
    blocks = rng.integers(
        256, size=(rows * cols // BLOCKS[dtype][0], BLOCKS[dtype][1]), dtype=np.uint8
    )
    if fill is not None:
        blocks.reshape(rows, -1)[:] = fill[:, None]

    def scaled(unit):
        sizes = np.random.default_rng(1).uniform(0.5, 1.5, (len(blocks), 2)) * unit
        if dtype is DType.MXFP4:
            blocks[:, 0] = 127 + np.round(np.log2(sizes[:, 0]))
        elif dtype is DType.IQ1_M:  # in the top nibbles of the last four 16-bit words
            half = sizes[:, :1].astype(np.float16).view(np.uint16)
            nibbles = (half >> np.array([0, 4, 8, 12]) & 15).astype(np.uint8)
            blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
        else:
            for i, at in enumerate(_SCALES.get(dtype, (0,))):
                blocks[:, at : at + 2] = sizes[:, i, None].astype(np.float16).view(np.uint8)
        return blocks.reshape(rows, -1)

    return scaled(cols**-0.5 / dequantize(scaled(1), dtype.name).std())


def contents_of(backend, view):
    types = {DType.F32: np.float32, DType.I32: np.int32}
    return backend.read(view).view(types.get(view.dtype, np.uint8))


class Scene:
    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)
        self.layouts = {space: Layout(space) for space in (Space.WORK, Space.DENSE, Space.STATE)}
        self.contents = []
        self.expert_bytes = [np.zeros((1, 64), np.uint8)] * 3
        self.slots = {}  # slot: expert
        self.slot_count = 1

    def put(self, raw, dtype=DType.F32, cols=None, space=Space.WORK):
        raw = np.ascontiguousarray(raw)
        stride = raw.shape[1] * raw.itemsize
        view = self.layouts[space].add(len(raw), cols or raw.shape[1], dtype, stride=stride)
        self.contents.append((view, raw))
        return view

    def normal(self, rows, cols, scale=1.0):
        return (self.rng.normal(size=(rows, cols)) * scale).astype(np.float32)

    def floats(self, rows, cols, scale=1.0, space=Space.WORK):
        return self.put(self.normal(rows, cols, scale), space=space)

    def vector(self, cols):
        return self.floats(1, cols, space=Space.DENSE)

    def ints(self, values):
        return self.put(np.asarray(values, np.int32), DType.I32)

    def angles(self, rows, channels):
        turns = self.normal(rows, channels // 2, 3)
        return self.put(np.concatenate([np.cos(turns), np.sin(turns)], 1))

    def weight(self, dtype, rows, cols):
        return self.put(random_weights(self.rng, dtype, rows, cols), dtype, cols, Space.DENSE)

    def cache(self, dtype, rows, cols, ratio=1):
        size = cache_row_bytes(dtype, cols, rope_channels=cols % 64)
        raw = pack(dtype, torch.from_numpy(self.normal(rows, cols)), size).numpy()
        return self.put(raw, dtype, cols, Space.STATE)._replace(ratio=ratio)

    def experts(self, dtypes, count, width, hidden):
        shapes = (hidden, width), (hidden, width), (width, hidden)
        parts = list(zip(dtypes, shapes, strict=True))
        self.expert_bytes = [
            random_weights(self.rng, dtype, count * rows, cols).reshape(count, -1)
            for dtype, (rows, cols) in parts
        ]
        return [
            View(Space.SLOTS, k, 0, rows, cols, row_bytes(k, cols)) for k, (rows, cols) in parts
        ]

    def run(self, spec, ops, outputs, position=0):
        """The contents of `outputs` afterwards: numbers, or the bytes of a packed type."""
        with self.opened(spec) as backend:
            backend.bind([BoundSegment(backend.new_state(), position)])
            for view, raw in self.contents:
                backend.write(view, raw)
            backend.compile(ops, decoding=False)()
            return [contents_of(backend, view) for view in outputs]

    @contextmanager
    def opened(self, spec):
        """A backend with room for the scene, and with its experts in their slots."""
        with ExitStack() as stack:
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "experts")
            path.write_bytes(b"".join(part.tobytes() for part in self.expert_bytes))
            file = stack.enter_context(closing(ModelFile(path)))
            ends = np.cumsum([part.size for part in self.expert_bytes]).tolist()
            extents = [
                Extent(file, end - p.size, p.size)
                for end, p in zip(ends, self.expert_bytes, strict=True)
            ]
            files = ExpertFiles([extents], len(self.expert_bytes[0]), 1)
            slots = SlotLayout((0,), (files.slot_bytes(0),), (self.slot_count,))
            sizes = (max(layout.size, 64) for layout in self.layouts.values())
            reader = stack.enter_context(closing(FileReader()))
            backend = stack.enter_context(closing(spec.open(Spaces(*sizes, slots, files), reader)))
            wait_all(
                [
                    read
                    for slot, expert in self.slots.items()
                    for read in backend.fill(0, expert, slot)
                ]
            )
            yield backend
