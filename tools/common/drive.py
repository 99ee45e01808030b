"""Measurements of the model's drive, made with the same kinds of reads as the engine's."""

import ctypes
import hashlib
import mmap
import random
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from time import perf_counter

import numpy as np

from dsv41_stream.common.types import Bytes, Progress
from dsv41_stream.engram.tables import RowTable
from dsv41_stream.expert_store.arena import ExpertFiles, ExpertId
from dsv41_stream.expert_store.files import Extent, ModelFile
from dsv41_stream.expert_store.memory import PAGE, allocate
from dsv41_stream.expert_store.read_pool import THREADS, Read
from dsv41_stream.expert_store.readers import FileReader
from dsv41_stream.expert_store.rows import RowCache

SECONDS = 1.0  # that one measurement may take
ROWS_PER_BATCH = 24  # what one token reads from one Engram table
_HASH_CHUNK = 4 << 20
_MINCORE_CHUNK = 1 << 30

_mincore = ctypes.CDLL(None).mincore
_mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p]


def cached_bytes(extent: Extent) -> int:
    """How many bytes of `extent` are in the page cache.

    Linux reports all of it as cached unless the user owns the file or may write to it.
    """
    end = extent.offset + extent.size
    pages = 0
    for start in range(extent.offset - extent.lead, end, _MINCORE_CHUNK):
        size = min(_MINCORE_CHUNK, end - start)
        resident = np.ones(-(-size // mmap.PAGESIZE), np.uint8)
        with mmap.mmap(extent.file.fd, size, prot=mmap.PROT_READ, offset=start) as mapping:
            _mincore(np.frombuffer(mapping, np.uint8).ctypes.data, size, resident.ctypes.data)
        pages += int(np.count_nonzero(resident & 1))
    return pages * mmap.PAGESIZE


def direct_reads(extent: Extent) -> str:
    """Test O_DIRECT. Returns `direct`, `refused`, `buffered` (it is cached) or `unknown`."""
    extent.file.check_unchanged()  # its first call reads through the page cache
    extent.file.drop_pages(extent.offset, extent.size)
    before = cached_bytes(extent)
    with closing(FileReader("direct")) as reader:
        reader.read(extent, allocate(extent.room))
    if not reader.direct:
        return "refused"
    if before > extent.size // 2:
        return "unknown"
    return "buffered" if cached_bytes(extent) > before + PAGE else "direct"


def _read_in_order(reader: FileReader, extents: Sequence[Extent]) -> Iterator[Bytes]:
    """Yield each extent's bytes, reading ahead. A buffer is valid until the next yield."""
    size = max(extent.room for extent in extents)
    buffers = allocate(THREADS * size).reshape(THREADS, size)
    buffers[:] = 0  # so that page faults are not timed
    reading: deque[tuple[Read, Bytes]] = deque()
    for number, extent in enumerate(extents):
        buffer = buffers[number % THREADS, : extent.room]
        reading.append((reader.submit(extent, buffer), buffer[extent.lead :][: extent.size]))
        while len(reading) > (THREADS - 1 if number < len(extents) - 1 else 0):
            read, data = reading.popleft()
            read.result()
            yield data


def expert_speed(experts: ExpertFiles) -> float:
    """Bytes read a second, for distinct experts in a random order."""
    ids = [(layer, e) for layer, count in enumerate(experts.counts) for e in range(count)]
    ids = random.Random(0).sample(ids, min(len(ids), 4096))
    parts = [part for layer, expert in ids for part in experts.parts(layer, ExpertId(expert))]
    for part in parts:
        part.file.drop_pages(part.offset, part.size)
    with closing(FileReader()) as reader:
        began = perf_counter()
        for _ in _read_in_order(reader, parts):
            if perf_counter() - began > SECONDS:
                break
        return reader.bytes_read / (perf_counter() - began)


def row_speed(table: RowTable) -> float:
    """Table rows read a second, in batches like those of decoding."""
    rng = np.random.default_rng(0)
    rows = 0
    with closing(FileReader()) as reader:
        cache = RowCache(table.extent, table.row_bytes, 1, reader)
        began = perf_counter()
        while rows < table.rows and perf_counter() - began < SECONDS / 2:
            rows += len(cache.gather(rng.integers(table.rows, size=ROWS_PER_BATCH)))
        return rows / (perf_counter() - began)


def sha256(file: ModelFile, progress: Progress) -> str:
    """The file's SHA-256 in hex. It leaves nothing in the page cache."""
    digest = hashlib.sha256()
    done = 0
    starts = range(0, file.size, _HASH_CHUNK)
    chunks = [Extent(file, at, min(_HASH_CHUNK, file.size - at)) for at in starts]
    with closing(FileReader()) as reader:
        for data in _read_in_order(reader, chunks) if chunks else ():
            digest.update(data.data)
            done += len(data)
            progress(done, file.size)
    return digest.hexdigest()
