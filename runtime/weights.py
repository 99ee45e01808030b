"""Claims a file's tensors one by one, checking each and placing the dense ones in memory."""

import math

from dsv41_stream.engram.tables import MXFP8, RowTable
from dsv41_stream.errors import InputError
from dsv41_stream.expert_store.files import Extent

from .gguf_header import Tensor
from .model_files import ModelFiles
from .views import WEIGHT_DTYPES, DType, Space, View, row_bytes

_WEIGHT_TYPES = tuple(dtype.name for dtype in WEIGHT_DTYPES)


class Weights:
    def __init__(self, files: ModelFiles, after: "Weights | None" = None) -> None:
        self._files = files
        self._unclaimed = dict(files.tensors)
        # Each dense tensor, with the page-aligned offset of its room.
        self.dense: list[tuple[Extent, int]] = list(after.dense) if after else []
        self.dense_bytes: int = after.dense_bytes if after else 0
        self.expert_tensors: list[list[Extent]] = []

    def claim(self, name: str, types: tuple[str, ...], *shapes: tuple[int, ...]) -> Tensor:
        name = name if name.endswith(".bias") else f"{name}.weight"
        tensor = self._unclaimed.pop(name, None)
        if tensor is None:
            raise self._files.invalid(f"the tensor {name} is missing")
        if _squeezed(tensor.shape) not in map(_squeezed, shapes):
            raise self._files.invalid(
                f"the tensor {name} has the shape {tensor.shape}, but the metadata says {shapes[0]}"
            )
        if tensor.type not in types:
            raise InputError(
                f"{self._files.path}: the tensor {name} has the weight type {tensor.type}. "
                f"Use a file that stores it as one of {', '.join(types)}."
            )
        return tensor

    def _place(self, tensor: Tensor, rows: int, cols: int) -> View:
        dtype = DType[tensor.type]
        offset = self.dense_bytes + tensor.extent.lead
        self.dense.append((tensor.extent, self.dense_bytes))
        self.dense_bytes += tensor.extent.room
        return View(Space.DENSE, dtype, offset, rows, cols, row_bytes(dtype, cols))

    def matrix(self, name: str, rows: int, cols: int, groups: int = 1) -> View:
        grouped = (groups, rows // groups, cols)  # the same bytes, as some writers shape them
        tensor = self.claim(name, _WEIGHT_TYPES, (rows, cols), grouped)
        return self._place(tensor, rows, cols)

    def vector(self, name: str, *shape: int) -> View:
        return self._place(self.claim(name, ("F32",), shape), 1, math.prod(shape))

    def experts(self, prefix: str, count: int, width: int, hidden: int) -> tuple[View, View, View]:
        """The next layer's routed experts, which stay on disk."""
        shapes = {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
        views = []
        extents = []
        for part, (rows, cols) in shapes.items():
            tensor = self.claim(f"{prefix}ffn_{part}_exps", _WEIGHT_TYPES, (count, rows, cols))
            dtype = DType[tensor.type]
            views.append(View(Space.SLOTS, dtype, 0, rows, cols, row_bytes(dtype, cols)))
            extents.append(tensor.extent)
        self.expert_tensors.append(extents)
        gate, up, down = views
        return gate, up, down

    def table(self, name: str, rows: int, width: int) -> RowTable:
        tensor = self.claim(name, (*_WEIGHT_TYPES, MXFP8), (rows, width))
        return RowTable(tensor.extent, rows, width, tensor.type)

    def ignore(self, name: str, *shape: int) -> None:
        if name in self._unclaimed:
            self.claim(name, _WEIGHT_TYPES, shape)

    def finish(self) -> None:
        for name in self._unclaimed:
            raise self._files.invalid(f"the tensor {name} is extra: the metadata has no use for it")


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """GGML drops leading dimensions of one."""
    while len(shape) > 1 and shape[0] == 1:
        shape = shape[1:]
    return shape
