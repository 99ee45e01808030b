"""Page-aligned anonymous memory, which direct reads can fill."""

import contextlib
import mmap
from typing import cast

import numpy as np

from dsv41_stream.common.types import Bytes
from dsv41_stream.errors import BudgetError

PAGE = max(4096, mmap.PAGESIZE)
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python names it from 3.13 on


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def allocate(size: int, *, huge: bool = True) -> Bytes:
    """Zeroed bytes that cost nothing until touched, and return to the system with the array."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    try:
        mapping = mmap.mmap(-1, max(size, 1), flags=flags)
    except OSError as error:
        raise BudgetError(
            f"The system refused {size >> 20} MiB of memory ({error.strerror}). "
            "Lower the memory budget, or raise `ulimit -v`."
        ) from error
    with contextlib.suppress(OSError):  # a kernel without huge pages is only slower
        mapping.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(mapping, np.uint8, size)


def discard(memory: Bytes, start: int, end: int) -> None:
    """Give the system back the whole pages in this range of an `allocate`d array. They read 0."""
    start = round_up(start, PAGE)
    if (size := end // PAGE * PAGE - start) > 0:
        mapping = cast(mmap.mmap, cast(memoryview, memory.base).obj)
        mapping.madvise(mmap.MADV_DONTNEED, start, size)
