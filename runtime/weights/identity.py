"""A model's identity: a digest of its weights, taken while it loads.

It covers the settings, every byte of the dense weights, a page of each matrix of each expert, and
samples of the row tables. File names, sharding and the backend play no part, so a copy has the same
identity. Saved state is stamped with it, and a file that was rewritten while in use is read again
only once it matches.
"""

from __future__ import annotations

import hashlib
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby

import numpy as np
from xxhash import xxh3_128, xxh3_128_intdigest

from dsv41_stream.common.types import Bytes
from dsv41_stream.errors import InputError
from dsv41_stream.expert_store.files import Extent, ModelFile
from dsv41_stream.expert_store.memory import PAGE
from dsv41_stream.expert_store.read_pool import Poll, reading, wait_all
from dsv41_stream.expert_store.readers import PREFETCH_STEP, FileReader
from dsv41_stream.runtime.gguf.files import ModelFiles
from dsv41_stream.runtime.gguf.header import Strings, Tensor
from dsv41_stream.runtime.gguf.incomplete import describe_zeros

BLOCK = 32 << 10  # dense tensors are hashed in blocks, so that reads may end in any order
TABLE_SAMPLES = 256
TABLE_SAMPLE_BYTES = 4 * PAGE
READ_AHEAD = 64  # pieces that the kernel fetches at once: at most 8 MiB of page cache
ZERO_SAMPLES = 4  # this many in a row that are all zeros were never downloaded
_NOT_SETTINGS = ("general.", "split.", "quantize.", "tokenizer.")

Digests = dict[str, int]  # of each tensor of a model, by name


class DenseHash:
    """The hash of one tensor, from pieces of any size in any order. Not thread-safe."""

    def __init__(self, size: int) -> None:
        self.digest = 0  # the XOR of the blocks' hashes, each seeded with its position
        self.missing = size  # bytes
        self._size = size
        self._seen: set[int] = set()  # the starts of pieces: a read may be repeated
        self._fragments: dict[int, dict[int, bytes]] = {}  # of each incomplete block, by start

    def add(self, start: int, data: memoryview) -> None:
        if start in self._seen:
            return
        self._seen.add(start)
        end = start + len(data)
        for block in range(start - start % BLOCK, end, BLOCK):
            block_size = min(BLOCK, self._size - block)
            first = max(block, start)
            part: memoryview | bytes = data[first - start : block + block_size - start]
            if len(part) < block_size:
                fragments = self._fragments.setdefault(block, {})
                fragments[first] = bytes(part)
                if sum(map(len, fragments.values())) < block_size:
                    continue
                part = b"".join(piece for _, piece in sorted(self._fragments.pop(block).items()))
            self.digest ^= xxh3_128_intdigest(part, seed=block)
            self.missing -= block_size


class Identifier:
    """Takes the digests of every tensor. Give `loading.add` every read of their dense weights."""

    def __init__(self, sources: Sequence[ModelFiles], reader: FileReader, poll: Poll) -> None:
        self._reader = reader
        self._poll = poll
        for files in sources:
            files.check_no_holes()
        tensors = [(files, tensor) for files in sources for tensor in files.tensors.values()]
        self._digests = {
            (files, tensor.name): self._on_reader_thread(_hash_samples, files, tensor)
            for files, tensor in tensors
            if files.is_streamed(tensor)
        }
        dense = [tensor.extent for files, tensor in tensors if not files.is_streamed(tensor)]
        self.loading = LoadingTensors(dense)

    def _on_reader_thread(self, work: Callable[..., int], *arguments: object) -> int:
        """There, a read that hangs can be given up."""
        task = self._reader.pool.submit(work, *arguments)
        wait_all([task], self._poll)
        return int(task.result())

    def digests(self, files: ModelFiles, known: Digests | None = None) -> Digests:
        """Reads the tensors that are neither loaded nor `known`, such as another machine's."""
        found = {}
        for name, tensor in files.tensors.items():
            if not files.is_streamed(tensor) and not self.loading.hashes[tensor.extent].missing:
                found[name] = self.loading.hashes[tensor.extent].digest
            elif (files, name) in self._digests:
                found[name] = self._digests[files, name]
            elif known and name in known:
                found[name] = known[name]
            else:
                digest = self._on_reader_thread(_hash_dense, tensor.extent)
                found[name] = self._digests[files, name] = digest
        return found


def set_identity(files: ModelFiles, digests: Digests) -> None:
    """Call once the weights are loaded. Raises ReadError if a file has changed meanwhile."""
    for file in files.files:
        file.check_unchanged()
        file.is_as_opened = partial(_is_as_opened, files, file, digests)
    files.identity = identity_of(files, digests)


class LoadingTensors:
    """Gives each finished read to the hash of the tensor that it is a piece of."""

    def __init__(self, tensors: Iterable[Extent]) -> None:
        self.hashes = {tensor: DenseHash(tensor.size) for tensor in tensors}
        self._extents: dict[ModelFile, list[Extent]] = {}  # in the file's order
        for extent in sorted(self.hashes, key=lambda extent: extent.offset):
            self._extents.setdefault(extent.file, []).append(extent)
        self._lock = threading.Lock()

    def add(self, piece: Extent, room: Bytes) -> None:
        extents = self._extents[piece.file]
        tensor = extents[bisect_right(extents, piece.offset, key=lambda each: each.offset) - 1]
        with self._lock:
            data = room.data[piece.lead : piece.lead + piece.size]
            self.hashes[tensor].add(piece.offset - tensor.offset, data)


def identity_of(files: ModelFiles, digests: Digests) -> str:
    identity = hashlib.sha256()
    for key, value in sorted(files.metadata.items()):
        if key == "tokenizer.ggml.tokens" or not key.startswith(_NOT_SETTINGS):
            identity.update(key.encode())
            identity.update(
                value.raw if isinstance(value, Strings) else np.asarray(value).tobytes()
            )
    for name, tensor in sorted(files.tensors.items()):
        identity.update(f"{name} {tensor.shape} {tensor.type} {digests[name]:x}\n".encode())
    return identity.hexdigest()


def _is_as_opened(files: ModelFiles, file: ModelFile, digests: Digests) -> bool:
    """Reads one file's share of the identity again."""
    for name, tensor in files.tensors.items():
        if tensor.extent.file is not file:
            continue
        if files.is_streamed(tensor):
            digest = _hash_samples(files, tensor, refuse_zeros=False)
        else:
            digest = _hash_dense(tensor.extent)
        if digest != digests[name]:
            return False
    return True


def _hash_dense(tensor: Extent) -> int:
    hashed = DenseHash(tensor.size)
    starts = range(0, tensor.size, PREFETCH_STEP)
    pieces = _read(tensor, starts, PREFETCH_STEP)
    for start, piece in zip(starts, pieces, strict=True):
        hashed.add(start, piece)
    return hashed.digest


def _hash_samples(files: ModelFiles, tensor: Tensor, refuse_zeros: bool = True) -> int:
    """For experts, the middle page of each. For a table, evenly spaced pieces."""
    extent = tensor.extent
    is_table = tensor.name in files.tables
    if is_table:
        size = min(TABLE_SAMPLE_BYTES, extent.size)
        count = min(TABLE_SAMPLES, -(-extent.size // size))
        starts = [(extent.size - size) * i // max(count - 1, 1) for i in range(count)]
    else:
        matrix_bytes = extent.size // files.expert_counts[tensor.name]
        size = min(PAGE, matrix_bytes)
        starts = list(range((matrix_bytes - size) // 2, extent.size, matrix_bytes))

    digest = xxh3_128()
    zeros = bytes(size)
    is_zero = []
    for sample in _read(extent, starts, size):
        digest.update(sample)
        is_zero.append(sample.obj == zeros)

    # Some downloaders and file systems fill a file with zeros first, and leave no holes to find.
    longest = max((len(list(run)) for zero, run in groupby(is_zero) if zero), default=0)
    has_unused_rows = tensor.name == "token_embd.weight"  # reserved tokens may really be zeros
    suspect = len(starts) if has_unused_rows else min(ZERO_SAMPLES, len(starts))
    if refuse_zeros and longest >= suspect and not files.may_have_zeros(extent.file):
        raise InputError(describe_zeros(extent.file, tensor.name))
    return digest.intdigest()


def _read(tensor: Extent, starts: Sequence[int], size: int) -> Iterator[memoryview]:
    """Yields up to `size` bytes from each of the ascending `starts`, in one reused buffer.

    It bypasses `FileReader.read`, whose reads fail while the file counts as changed.
    """
    file = tensor.file
    buffer = memoryview(bytearray(size))
    for first in range(0, len(starts), READ_AHEAD):
        batch = starts[first : first + READ_AHEAD]
        try:
            with reading(file):
                for start in batch:
                    file.prefetch(tensor.offset + start, size)
                for start in batch:
                    piece = buffer[: tensor.size - start]
                    file.read_into(piece, tensor.offset + start)
                    yield piece
        finally:
            file.drop_pages(tensor.offset + batch[0], batch[-1] + size - batch[0])
