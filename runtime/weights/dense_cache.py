"""Keeps the matrices that `dense` has quantized on disk, so that only the first start pays.

A kept file is named by the model's identity, which covers the original matrices. To spare a later
start from reading those, a receipt holds their digests, for as long as the model's files are
provably the same ones. Without it they are read and hashed, but not quantized again.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from dsv41_stream.common.atomic import replacing
from dsv41_stream.common.folders import cache_folder
from dsv41_stream.common.sizes import format_size
from dsv41_stream.common.types import Bytes
from dsv41_stream.errors import InputError, StreamError
from dsv41_stream.expert_store.mirrors import identity as stamp_of
from dsv41_stream.expert_store.read_pool import Poll
from dsv41_stream.runtime.backends import _kernels, cpu
from dsv41_stream.runtime.backends.base import Backend
from dsv41_stream.runtime.gguf.files import ModelFiles
from dsv41_stream.runtime.gguf.tensors import Converted
from dsv41_stream.runtime.graph.views import DType, row_bytes

from . import dense_file
from .converted import BLOCK, BUFFER_BYTES
from .dense_file import DenseFile
from .identity import Digests, identity_of

CAP = 16 << 30  # V4.1 and its draft, in both formats
KEEP_FREE = 1 << 30  # of the drive
RECEIPT_VERSION = 1
CLOCK_TICK_NS = 10_000_000  # two writes within one tick can get the same ctime
# Kept files, receipts, and what a kill left of either. The folder may be a link to a shared one.
_OUR_NAME = re.compile(
    r"[0-9a-f]{32}-[0-9a-f]{24}\.dense|[0-9a-f]{24}\.json"
    r"|\.([0-9a-f]{32}-[0-9a-f]+|[0-9a-f]{24}\.json)\.[0-9a-f]{12}\.partial"
)


class DenseCache:
    """The kept form of `matrices`, which all come from `files`. Make it before reading them."""

    def __init__(self, files: ModelFiles, matrices: Sequence[Converted]) -> None:
        self._files = files
        self._matrices = matrices
        self._sizes = [matrix.size for matrix in matrices]
        self._folder = cache_folder() / "dense"
        self._recipe = _recipe(files, matrices)
        self._stamps = _stamps(files)
        self._receipt = self._folder / f"{_short_hash(self._stamps)}.json"

    def _key(self, digests: Digests) -> str:
        return f"{identity_of(self._files, digests)[:32]}-{self._recipe}"

    def may_exist(self) -> bool:
        """Whether a model of this shape has been kept. It costs no read of the weights."""
        with suppress(OSError):
            return any(self._folder.glob(f"*-{self._recipe}.dense"))
        return False

    def receipt(self) -> Digests:
        """The digests that an earlier start took of these very files, or none."""
        with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
            with self._receipt.open("rb") as file:
                saved = json.loads(file.read(1 << 20))
            if saved["version"] == RECEIPT_VERSION and saved["stamps"] == self._stamps:
                return {name: int(digest, 16) for name, digest in dict(saved["digests"]).items()}
        return {}

    def open(self, digests: Digests) -> DenseFile | None:
        """The file that was kept for the model with these digests, if there is one."""
        key = self._key(digests)
        path = self._folder / f"{key}.dense"
        with suppress(OSError):
            os.utime(path)  # the least recently used are deleted first
        with suppress(InputError):
            return DenseFile(path, key, self._sizes)
        return None

    def save_receipt(self, digests: Digests) -> None:
        if not self._stamps or self._stamps != _stamps(self._files) or digests == self.receipt():
            return
        written = {name: f"{digest:x}" for name, digest in digests.items()}
        saved = {"version": RECEIPT_VERSION, "stamps": self._stamps, "digests": written}
        with suppress(InputError, StreamError), replacing(self._receipt) as file:
            file.write(json.dumps(saved).encode())

    def save(
        self, digests: Digests, backend: Backend, poll: Poll, notice: Callable[[str], object]
    ) -> None:
        """Keep the matrices, which are in the backend's memory. Failing costs only a notice."""
        key = self._key(digests)
        path = self._folder / f"{key}.dense"
        try:
            _make_room(path, dense_file.offsets(self._sizes)[-1] + dense_file.CHECKSUM_BYTES)
            pieces = (_read_back(matrix, backend, poll) for matrix in self._matrices)
            dense_file.write(path, key, self._sizes, pieces)
            _evict(self._folder, CAP)  # another process may have added one meanwhile
        except (OSError, StreamError) as error:
            cause = error if isinstance(error, OSError) else error.__cause__
            if not isinstance(cause, OSError):
                raise
            notice(
                f"The quantized weights could not be kept in {self._folder}: "
                f"{cause.strerror or cause}. Each start will quantize them again. "
                "XDG_CACHE_HOME names another place."
            )
        else:
            self.save_receipt(digests)


def _short_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]


def _stamps(files: ModelFiles) -> list[list[int]]:
    """What any write to the files, or swap of one, would change. Empty if that is not certain."""
    stamps = [list(stamp_of(file)) for file in files.files]
    for *_, ctime_ns in stamps:
        is_coarse = ctime_ns % CLOCK_TICK_NS == 0  # as on FAT, where it can also be set back
        if is_coarse or abs(time.time_ns() - ctime_ns) < 2 * CLOCK_TICK_NS:
            return []
    return stamps


def _recipe(files: ModelFiles, matrices: Sequence[Converted]) -> str:
    """A digest of what is quantized to what, and of what the quantizer makes of a test pattern."""
    names = {tensor.extent: name for name, tensor in files.tensors.items()}
    made = [(names[m.source], m.source_dtype.name, m.view.dtype.name, m.size) for m in matrices]
    results = []
    blocks = 16
    for dtype in sorted({matrix.view.dtype for matrix in matrices}):
        pattern = np.arange(blocks * BLOCK, dtype=np.int64) ** 3 % 2039 - 1019
        buffer = (pattern / 1024).astype(np.float16).view(np.uint8)
        _kernels.quantize(cpu.vector_path(), buffer, 0, blocks, DType.F16, dtype)
        results.append(buffer[: blocks * row_bytes(dtype, BLOCK)].tobytes().hex())
    return _short_hash([dense_file.VERSION, made, results])


def _read_back(matrix: Converted, backend: Backend, poll: Poll) -> Iterator[Bytes]:
    view = matrix.view
    step = max(BUFFER_BYTES // view.stride, 1)
    for first in range(0, view.rows, step):
        poll()
        yield backend.read(view.span(first, min(step, view.rows - first))).reshape(-1)


def _make_room(path: Path, size: int) -> None:
    """Make room for a new file at `path`, or raise OSError with the reason why not."""
    folder = path.parent
    if size > CAP:
        raise OSError(f"they take more than its cap of {format_size(CAP)}")
    folder.mkdir(parents=True, exist_ok=True)
    if _is_in_memory(folder):
        raise OSError("it is in memory, outside the budget")
    path.unlink(missing_ok=True)  # a damaged one
    _evict(folder, CAP - size)
    if shutil.disk_usage(folder).free < size + min(size, KEEP_FREE):
        raise OSError(f"its drive has too little room for {format_size(size)}")


def _is_in_memory(folder: Path) -> bool:
    device = folder.stat().st_dev
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        if line.split()[2] == b"%d:%d" % (os.major(device), os.minor(device)):
            return line.partition(b" - ")[2].split()[0] in (b"tmpfs", b"ramfs")
    return False


def _evict(folder: Path, room: int) -> None:
    """Delete the least recently used of our files, until the rest fit in `room` bytes."""
    found = []
    for path in folder.iterdir():
        if _OUR_NAME.fullmatch(path.name):
            with suppress(FileNotFoundError):
                status = path.stat()
                found.append((status.st_mtime_ns, status.st_size, path))
    for _, size, path in sorted(found, reverse=True):
        room -= size
        if room < 0:
            path.unlink(missing_ok=True)
