"""Loads the dense matrices that `dense="q6_k"` or `"q5_k"` quantizes on their way into memory."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence

from dsv41_stream.expert_store.memory import PAGE, Bytes, allocate
from dsv41_stream.expert_store.readers import THREADS, FileReader, Read

from .backends.base import Backend
from .views import View, row_bytes
from .weights import Narrowed

BLOCK = 256  # values, which are quantized without regard to any others
# One for each reading thread. All are gone before the backend first touches its larger scratch.
BUFFER_BYTES = 1 << 20


def load_narrowed(
    matrices: Sequence[Narrowed], backend: Backend, reader: FileReader
) -> Iterator[int]:
    """Yields the size of each piece that has reached the backend."""
    pieces = deque(piece for matrix in matrices for piece in _pieces(matrix))
    free_buffers = [allocate(BUFFER_BYTES, huge=False) for _ in range(min(THREADS, len(pieces)))]
    running: list[tuple[Narrowed, Bytes, Read]] = []  # oldest first
    while pieces or running:
        while pieces and free_buffers:
            piece = pieces.popleft()
            buffer = free_buffers.pop()
            running.append((piece, buffer, reader.pool.submit(_narrow, piece, buffer, reader)))
        piece, buffer, task = running.pop(0)
        task.result()
        backend.write(piece.view, buffer[: piece.size].reshape(piece.view.rows, -1))
        free_buffers.append(buffer)
        yield piece.size
    backend.finish()


def _pieces(matrix: Narrowed) -> Iterator[Narrowed]:
    """Each fits a buffer, and has one block to a row."""
    view = matrix.view
    count = view.rows * view.cols // BLOCK
    blocks = View(view.space, view.dtype, view.offset, count, BLOCK, row_bytes(view.dtype, BLOCK))
    source_bytes = row_bytes(matrix.source_dtype, BLOCK)
    step = (BUFFER_BYTES - PAGE) // source_bytes  # a read starts at a page's boundary
    for first in range(0, count, step):
        size = min(step, count - first)
        source = matrix.source.part(first * source_bytes, size * source_bytes)
        yield Narrowed(source, matrix.source_dtype, blocks.span(first, size))


def _narrow(piece: Narrowed, buffer: Bytes, reader: FileReader) -> None:
    """Leaves the quantized blocks at the front of `buffer`."""
    from .backends import _kernels, cpu  # an installation without a compiler has neither

    source = piece.source
    view = piece.view
    reader.read(source, buffer[: source.room])
    _kernels.narrow(
        cpu.vector_path(), buffer, source.lead, view.rows, piece.source_dtype, view.dtype
    )
