"""Loads the dense matrices that change on their way into memory.

`dense="q6_k"` or `"q5_k"` quantizes some. A few small ones are widened to float32.
Others get padding between their rows.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from dsv41_stream.common.types import Bytes
from dsv41_stream.engram.tables import dequantize
from dsv41_stream.expert_store.memory import PAGE, allocate
from dsv41_stream.expert_store.read_pool import THREADS, WAIT_SECONDS, Read
from dsv41_stream.expert_store.readers import FileReader
from dsv41_stream.runtime.backends import _kernels, cpu
from dsv41_stream.runtime.backends.base import Backend
from dsv41_stream.runtime.gguf.tensors import Converted
from dsv41_stream.runtime.graph.views import DType, View, row_bytes

BLOCK = 256  # values, which are quantized without regard to any others
# One for each reading thread. All are gone before the backend first touches its larger scratch.
BUFFER_BYTES = 1 << 20


def load_converted(
    matrices: Sequence[Converted], backend: Backend, reader: FileReader
) -> Iterator[int]:
    """Yields the size of each piece that has reached the backend, and 0 while one takes long."""
    pieces = deque(piece for matrix in matrices for piece in _cut(matrix))
    free_buffers = [allocate(BUFFER_BYTES, huge=False) for _ in range(min(THREADS, len(pieces)))]
    running: list[tuple[Converted, Bytes, Read]] = []  # oldest first
    while pieces or running:
        while pieces and free_buffers:
            piece = pieces.popleft()
            buffer = free_buffers.pop()
            change = _pad if piece.is_padded else _quantize if piece.is_quantized else _widen
            running.append((piece, buffer, reader.pool.submit(change, piece, buffer, reader)))
        piece, buffer, task = running.pop(0)
        while not _ends_soon(task):
            yield 0
        task.result()
        if piece.is_padded:  # as one run of words, since a GPU takes a copy for each run
            words = piece.view._replace(dtype=DType.I32, cols=piece.view.stride // 4)
            backend.write(words, _padded_rows(piece, buffer))
        else:
            backend.write(piece.view, buffer[: piece.size].reshape(piece.view.rows, -1))
        free_buffers.append(buffer)
        yield piece.size
    backend.finish()


def _ends_soon(task: Read) -> bool:
    with suppress(TimeoutError):
        task.exception(WAIT_SECONDS)
    return task.done()


def _cut(matrix: Converted) -> Iterator[Converted]:
    return _pieces(matrix) if matrix.is_quantized else _row_pieces(matrix)


def _row_pieces(matrix: Converted) -> Iterator[Converted]:
    """Whole rows, which fit a buffer with their padding."""
    view = matrix.view
    size = row_bytes(matrix.source_dtype, view.cols)
    step = (BUFFER_BYTES - 2 * PAGE) // view.stride  # a read takes whole pages
    for first in range(0, view.rows, step):
        rows = min(step, view.rows - first)
        source = matrix.source.part(first * size, rows * size)
        yield Converted(source, matrix.source_dtype, view.span(first, rows))


def _padded_rows(piece: Converted, buffer: Bytes) -> Bytes:
    """`[rows, stride]`: where `_pad` leaves them."""
    start = piece.source.lead
    return buffer[start : start + piece.size].reshape(piece.view.rows, -1)


def _pad(piece: Converted, buffer: Bytes, reader: FileReader) -> None:
    """Reads the rows, then moves them apart in place, the last one first."""
    source = piece.source
    reader.read(source, buffer[: source.room])
    packed = buffer[source.lead : source.lead + source.size].reshape(piece.view.rows, -1)
    size = packed.shape[1]
    padded = _padded_rows(piece, buffer)
    for row in reversed(range(len(packed))):
        padded[row].data[:size] = packed[row].data  # numpy would hand the GIL over at each row
    padded[:, size:] = 0


def _widen(piece: Converted, buffer: Bytes, reader: FileReader) -> None:
    """Leaves the float32 rows at the front of `buffer`."""
    source = piece.source
    reader.read(source, buffer[: source.room])
    rows = buffer[source.lead : source.lead + source.size].reshape(piece.view.rows, -1)
    buffer[: piece.size] = dequantize(rows, piece.source_dtype.name).view(np.uint8).reshape(-1)


def _pieces(matrix: Converted) -> Iterator[Converted]:
    """Cut a matrix into pieces that fit a buffer. A piece has one block to a row."""
    view = matrix.view
    count = view.rows * view.cols // BLOCK
    blocks = View(view.space, view.dtype, view.offset, count, BLOCK, row_bytes(view.dtype, BLOCK))
    source_bytes = row_bytes(matrix.source_dtype, BLOCK)
    step = (BUFFER_BYTES - PAGE) // source_bytes  # a read starts at a page's boundary
    for first in range(0, count, step):
        size = min(step, count - first)
        source = matrix.source.part(first * source_bytes, size * source_bytes)
        yield Converted(source, matrix.source_dtype, blocks.span(first, size))


def _quantize(piece: Converted, buffer: Bytes, reader: FileReader) -> None:
    """Leaves the quantized blocks at the front of `buffer`."""
    source = piece.source
    view = piece.view
    reader.read(source, buffer[: source.room])
    _kernels.quantize(
        cpu.vector_path(), buffer, source.lead, view.rows, piece.source_dtype, view.dtype
    )
