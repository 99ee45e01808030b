"""V4's forward pass, where it differs from V4.1's."""

from __future__ import annotations

from collections.abc import Iterator
from typing import cast

from dsv41_stream.errors import InputError
from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.graph.views import NOTHING, DType, View
from dsv41_stream.runtime.graph.wave import Tile
from dsv41_stream.runtime.models.base import Network, Sizes, Steps
from dsv41_stream.runtime.models.deepseek_v41.forward import CACHE_DTYPES, V41Layers, V41Network
from dsv41_stream.runtime.models.deepseek_v41.tensors import Layer

from .config import FINE
from .tensors import Head, V4Layer


class V4Layers(V41Layers):
    head: Head

    def network(self, sizes: Sizes, beside: Network | None = None) -> Network:
        return V4Network(self, sizes, beside)


class V4Network(V41Network):
    model: V4Layers
    cache_dtypes = CACHE_DTYPES | {
        "native": (DType.FP8_ROPE, DType.FP8_ROPE, DType.FP4_32, DType.FP4_32)
    }
    mix_first = True

    def __init__(self, model: V4Layers, sizes: Sizes, beside: Network | None = None) -> None:
        super().__init__(model, sizes, beside)
        self.index_hadamard = sizes.kv == "native"  # without rounding, it changes no dot product
        self.host_parts = {"rows": sum(table.extent.room for table in model.expert_tables)}

    def check_packs(self, dtype: DType, width: int) -> None:
        if dtype is DType.FP8_ROPE:
            needs = "heads with a multiple of 64 channels beside those of RoPE"
            self._check_native((width - self.rope_channels) % 64 == 0, needs)
        elif dtype is DType.FP4_32:
            needs = "index heads whose width is a power of two, at least 32"
            self._check_native(width >= 32 and width.bit_count() == 1, needs)
        else:
            super().check_packs(dtype, width)

    def _check_native(self, fits: bool, needs: str) -> None:
        if not fits:
            raise InputError(
                f"V4's native cache needs {needs}, which this model does not have. "
                "Use the f16 or f32 cache."
            )

    def has_index_keys(self, source: int) -> bool:
        return source in self.config.index_sources

    def pending_rings(self, source: int) -> list[View]:
        layer = cast(V4Layer, self.model.layers[source])
        reach = 2 * FINE if layer.ratio == FINE else layer.ratio  # with the group before it
        return [
            self.window_cache("carry", DType.F32, 2 * compressor.kv.rows, reach)
            for compressor in layer.compressors
        ]

    def compress(self, layer: Layer, tile: Tile) -> Steps:
        """One compressed row for each group, and with an indexer one key, each pooled from `x`."""
        number = layer.number
        outputs = [(self.compressed[number], self.kv, False)]
        if number in self.keys:
            outputs.append((self.keys[number], self.index_key, self.index_hadamard))
        angles = tile.of(self.group_angles[number])
        compressors = cast(V4Layer, layer).compressors
        for weights, ring, (cache, scratch, hadamard) in zip(
            compressors, self.pending[number], outputs, strict=True
        ):
            row = tile.scratch(scratch)  # [tile, head_dim or index_dim]
            yield from self.write_pending(ring, weights.kv, weights.gate, tile)
            yield ops.CompressGroup(row, ring, tile.at, layer.ratio, weights.gate_bias)
            yield ops.WriteCache(
                cache, row, weights.norm, angles, tile.at, row.cols, self.config.eps, hadamard
            )

    def attend(self, layer: Layer, tile: Tile, q: View, oldest: int) -> Iterator[ops.Attend]:
        """Each query head is normed. A layer without an indexer sees all its compressed rows."""
        for op in super().attend(layer, tile, q, oldest):
            selected = op.selected if layer.ratio == FINE else NOTHING
            yield op._replace(q_eps=self.config.eps, selected=selected)

    def read_out(self, rows: Tile) -> Steps:
        for tile in rows.split(self.tile):
            yield from self.read_streams(self.model.head, tile)
