"""Loads the dense weights, and takes the identity of each of the model's files on the way."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager

from dsv41_stream.common.types import Progress
from dsv41_stream.errors import ReadError
from dsv41_stream.expert_store.files import Extent
from dsv41_stream.expert_store.read_pool import THREADS, Read, ReadTimeout, timeouts_of, wait_all
from dsv41_stream.expert_store.readers import FileReader
from dsv41_stream.runtime.backends.base import Backend
from dsv41_stream.runtime.gguf.files import ModelFiles
from dsv41_stream.runtime.gguf.tensors import Converted, Weights

from .converted import load_converted
from .dense_cache import DenseCache
from .dense_file import DenseFile
from .identity import Digests, Identifier, LoadingTensors, set_identity

LOAD_PIECE = 8 << 20


class DenseLoader:
    """One load of `weights` into the backend."""

    def __init__(
        self,
        weights: Weights,
        backend: Backend,
        reader: FileReader,
        progress: Progress,
        notice: Callable[[str], object],
    ) -> None:
        self._weights = weights
        self._backend = backend
        self._reader = reader
        self._progress = progress
        self._notice = notice
        self._total = sum(e.size for e, _ in weights.dense) + sum(m.size for m in weights.converted)
        self._done = 0
        self._reported = 0  # it never goes back, as `_done` does after a damaged file
        self._identifier = Identifier(weights.sources, reader, self._advance)

    def load(self, timed: AbstractContextManager[None]) -> None:
        """`timed` goes around the part that reads from the model's drive."""
        converted = self._weights.converted
        with self._hashing(self._identifier.loading):
            reshaped = [matrix for matrix in converted if not matrix.is_quantized]
            copying = load_converted(reshaped, self._backend, self._reader)
            with timed:  # this thread copies those while it would only wait for the others
                self._read(self._weights.dense, meanwhile=copying)
            self._finish(copying)
            for files in self._weights.sources:
                own = [m for m in converted if m.source.file in files.files and m.is_quantized]
                if own:
                    self._load_quantized(files, own)
                else:
                    set_identity(files, self._identifier.digests(files))

    def _load_quantized(self, files: ModelFiles, matrices: Sequence[Converted]) -> None:
        cache = DenseCache(files, matrices)
        if cache.may_exist():
            digests = self._identifier.digests(files, cache.receipt())
            if self._load_kept(cache, digests, matrices):
                set_identity(files, digests)
                cache.save_receipt(digests)
                return
        self._finish(load_converted(matrices, self._backend, self._reader))
        digests = self._identifier.digests(files)
        set_identity(files, digests)
        cache.save(digests, self._backend, self._advance, self._notice)

    def _load_kept(
        self, cache: DenseCache, digests: Digests, matrices: Sequence[Converted]
    ) -> bool:
        """Read a kept file into place. False if it is absent or unsound."""
        kept = cache.open(digests)
        if kept is None:
            return False
        done = self._done
        with closing(kept):
            if self._read_kept(kept, [matrix.view.offset for matrix in matrices]):
                return True
        self._done = done
        self._notice(f"{kept.path} is damaged. Quantizing the weights again.")
        return False

    def _read_kept(self, kept: DenseFile, rooms: Sequence[int]) -> bool:
        loading = LoadingTensors(kept.extents)
        try:
            with self._hashing(loading):
                self._read(zip(kept.extents, rooms, strict=True))
            return kept.is_sound(hashed.digest for hashed in loading.hashes.values())
        except ReadTimeout:  # that read may yet write to the weights
            raise
        except ReadError:
            return False

    def _read(
        self, tensors: Iterable[tuple[Extent, int]], meanwhile: Iterator[int] | None = None
    ) -> None:
        """Read each tensor into its room. If a read fails, the others have ended when it raises.

        `meanwhile` is other work, which yields the bytes that each of its steps has loaded.
        """
        reading: deque[tuple[int, Read]] = deque()

        def finish_oldest() -> None:
            size, read = reading.popleft()
            wait_all([read], self._advance)
            if error := read.exception():
                others = [other for _, other in reading]
                wait_all(others, self._advance)
                raise next(iter(timeouts_of(others)), error)
            self._advance(size)

        with self._reader.without_mirrors():
            for tensor in tensors:
                for extent, room in _pieces(*tensor):
                    reading.append((extent.size, self._backend.load(extent, room)))
                    if len(reading) > THREADS:
                        self._advance(next(meanwhile, 0) if meanwhile else 0)
                        finish_oldest()
            while reading:
                finish_oldest()

    def _finish(self, work: Iterator[int]) -> None:
        """Run the rest of a `load_converted`, and report its progress."""
        for size in work:
            self._advance(size)

    def _advance(self, size: int = 0) -> None:
        self._done += size
        self._reported = max(self._reported, self._done)
        self._progress(self._reported, self._total)

    @contextmanager
    def _hashing(self, loading: LoadingTensors) -> Iterator[None]:
        before = self._reader.on_read
        self._reader.on_read = loading.add
        try:
            yield
        finally:
            self._reader.on_read = before


def _pieces(extent: Extent, room: int) -> Iterator[tuple[Extent, int]]:
    """Cut at page boundaries, so that no two reads write the same page."""
    for at in range(0, extent.room, LOAD_PIECE):
        start = max(at - extent.lead, 0)
        end = min(at + LOAD_PIECE - extent.lead, extent.size)
        yield extent.part(start, end - start), room + at
