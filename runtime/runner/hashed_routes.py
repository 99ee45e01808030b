"""The experts of hashed layers, which a table gives for each token before any layer runs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dsv41_stream.expert_store.memory import allocate
from dsv41_stream.expert_store.read_pool import wait_all
from dsv41_stream.expert_store.readers import FileReader
from dsv41_stream.runtime.gguf.header import Tensor
from dsv41_stream.runtime.models.base import Model


class HashedRoutes:
    """Reads and checks the tables of those `layers` that have one."""

    def __init__(self, model: Model, reader: FileReader, layers: range) -> None:
        self._tables = {
            layer: _read_table(model, tensor, reader)
            for layer, tensor in enumerate(model.expert_tables)
            if layer in layers
        }
        self.layers = list(self._tables)

    def of(self, layer: int, token_ids: Sequence[int]) -> NDArray[np.int32]:
        """[tokens, top_k], ascending."""
        return self._tables[layer][list(token_ids)]


def _read_table(model: Model, tensor: Tensor, reader: FileReader) -> NDArray[np.int32]:
    extent = tensor.extent
    room = allocate(extent.room, huge=False)
    read = reader.submit(extent, room)
    wait_all([read])
    read.result()
    stored = room[extent.lead : extent.lead + extent.size].view(np.int32)
    table = stored.reshape(model.vocab_size, -1)
    table.sort(axis=1)
    model.files.require(
        0 <= table.min() <= table.max() < model.experts.per_layer,
        f"the tensor {tensor.name} names an expert that the layer does not have",
    )
    model.files.require(
        (table[:, 1:] != table[:, :-1]).all(),
        f"the tensor {tensor.name} gives a token the same expert twice",
    )
    return table
