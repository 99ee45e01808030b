"""KL divergence between two runs over one text. The first run's predictions wait on disk."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from dsv41_stream import InputError, StreamError
from dsv41_stream.common.atomic import settle
from dsv41_stream.common.folders import cache_folder
from dsv41_stream.common.sizes import format_size
from dsv41_stream.common.types import Floats

STORED = np.dtype(np.float16)  # both runs are rounded to it, which moves a divergence by under 1e-6
MIN_LOGPROB = -1000.0  # no probability that a float holds is smaller
SETTLE_BYTES = 4 << 20  # the most that the file keeps in the page cache
REMEDY = "Make room there, set XDG_CACHE_HOME to another drive, or use a shorter text."


def log_softmax(logits: Floats) -> Floats:
    shifted: Floats = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum(dtype=np.float64))
    return shifted


def _rounded(prediction: Floats) -> NDArray[np.float16]:
    """Round log probabilities to float16, shifted so that the top token stays on top at 0."""
    return np.asarray(np.maximum(prediction - prediction.max(), MIN_LOGPROB), STORED)


def _normalized(rounded: NDArray[np.float16]) -> NDArray[np.float64]:
    logs = rounded.astype(np.float64)
    logs -= np.log(np.exp(logs).sum())
    return logs


class Divergence:
    """`keep` each prediction of the approximate run, then `compare` the exact run's in order."""

    def __init__(self) -> None:
        self._folder = cache_folder()  # the temporary folder may be memory
        self._count = 0
        self._agreed = 0
        self._total = 0.0
        self._largest = 0.0
        with self._disk_errors():
            self._folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)  # no read-ahead

    def check_room(self, predictions: int, vocab_size: int) -> None:
        needed = predictions * vocab_size * STORED.itemsize
        free = shutil.disk_usage(self._folder).free
        if needed > free:
            raise InputError(
                f"Comparing {predictions:,} tokens needs {format_size(needed)} in {self._folder}, "
                f"which has {format_size(free)}. {REMEDY}"
            )

    def keep(self, prediction: Floats) -> None:
        """Store one position's log probabilities, [vocab]."""
        row = _rounded(prediction)
        with self._disk_errors():
            self._file.write(row.tobytes())
            self._leave_page_cache(row.nbytes)

    def compare(self, exact_prediction: Floats) -> None:
        """Compare the next stored position with these log probabilities, [vocab]."""
        exact_row = _rounded(exact_prediction)
        with self._disk_errors():
            self._file.seek(self._count * exact_row.nbytes)
            row = np.frombuffer(self._file.read(exact_row.nbytes), STORED)
            self._leave_page_cache(row.nbytes)
        exact = _normalized(exact_row)
        approximate = _normalized(row)
        divergence = max(float((np.exp(exact) * (exact - approximate)).sum()), 0.0)
        self._count += 1
        self._agreed += int(exact.argmax() == approximate.argmax())
        self._total += divergence
        self._largest = max(self._largest, divergence)

    def summary(self) -> dict[str, float]:
        """The mean and largest KL divergence in nats, and how often the top token agrees."""
        return {
            "kl_divergence": self._total / self._count,
            "max_kl_divergence": self._largest,
            "top_token_agreement": self._agreed / self._count,
        }

    def close(self) -> None:
        with contextlib.suppress(OSError):  # what a full disk left unwritten is not wanted
            self._file.close()

    def _leave_page_cache(self, row_bytes: int) -> None:
        if self._file.tell() % SETTLE_BYTES < row_bytes:
            settle(self._file)

    @contextlib.contextmanager
    def _disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StreamError(
                f"The predictions could not be kept in {self._folder}: {error.strerror}. {REMEDY}"
            ) from error
