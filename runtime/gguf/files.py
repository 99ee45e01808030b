"""A model on disk, as one file or a set of shards, with checked access to its metadata."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dsv41_stream.errors import InputError
from dsv41_stream.expert_store.files import ModelFile

from .header import Header, Strings, Tensor, read_header
from .incomplete import describe_holes, describe_truncation, is_vouched_for
from .shards import SHARD_NAME, model_paths

# Kernels compute in float32.
_TINY = 1e-38
_HUGE = 3e38
_SAYS_RANDOM = re.compile(r"(?<![\w-])(?<!not )random[ _-](?:V4 )?weight", re.IGNORECASE)


class ModelFiles:
    """The open shards of one GGUF, with their headers checked.

    With `allow_truncated`, an unfinished download opens with a notice, for planning only.
    """

    identity: str  # set once the weights are loaded: see identity.py

    def __init__(self, path: Path, allow_truncated: bool = False) -> None:
        self.files: list[ModelFile] = []
        self.tensors: dict[str, Tensor] = {}
        self.metadata: dict[str, Any] = {}  # the first shard's
        self.notices: list[str] = []
        self._holes: str | None = None  # why the weights cannot be used
        # The tensors that stay on disk, as the architecture claims them.
        self.expert_counts: dict[str, int] = {}
        self.tables: set[str] = set()
        try:
            paths = model_paths(path)
            self.path = paths[0]
            for number, shard in enumerate(paths):
                file = ModelFile(shard)
                self.files.append(file)
                header = read_header(file)
                self.metadata = self.metadata or header.metadata
                self._check_shard(shard, header, number, len(paths))
                self._check_complete(file, header, allow_truncated)
                self.tensors |= header.tensors
            if self.metadata.get("split.tensors.count", len(self.tensors)) != len(self.tensors):
                raise self.invalid("its shards do not add up to split.tensors.count")
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise InputError(f"{path}: {error.strerror}. Check the path.") from error
            raise

    def _check_shard(self, path: Path, header: Header, number: int, count: int) -> None:
        its_number = header.metadata.get("split.no", 0)
        its_count = header.metadata.get("split.count", 0)
        its_total = header.metadata.get("split.tensors.count", 0)
        if any(type(value) is not int for value in (its_number, its_count, its_total)):
            raise self.invalid("its split.* keys are not whole numbers")
        if count == 1:
            if its_count > 1:
                raise InputError(
                    f"{path} is one of {its_count} shards. Keep them apart, never joined, in one "
                    f"folder as NAME-00001-of-{its_count:05}.gguf and so on, and name the first."
                )
            return
        in_place = its_number == number and its_count == count
        is_shared = not SHARD_NAME.fullmatch(path.name)  # by builds whose totals may differ
        same_total = is_shared or its_total == self.metadata.get("split.tensors.count", 0)
        repeated = self.tensors.keys() & header.tensors.keys()
        if not in_place or not same_total or repeated:
            raise InputError(
                f"{path} is not shard {number + 1} of the same set as {self.path.name}. "
                "Download it again."
            )

    def _check_complete(self, file: ModelFile, header: Header, allow_truncated: bool) -> None:
        if header.end > file.size:
            truncation = describe_truncation(file, header)
            if not allow_truncated:
                raise InputError(truncation)
            self.notices.append(truncation)
        if not is_vouched_for(file) and (holes := describe_holes(file, header, self.is_random)):
            self.notices.append(holes)
            if not self.is_random:
                self._holes = self._holes or holes

    def check_no_holes(self) -> None:
        """Call before reading weights. The header of such a file is still good for a plan."""
        if self._holes:
            raise InputError(self._holes)

    @property
    def is_random(self) -> bool:
        """Whether `general.name` says that the weights are random, as in the files of `synth`."""
        return bool(_SAYS_RANDOM.search(str(self.metadata.get("general.name"))))

    def may_have_zeros(self, file: ModelFile) -> bool:
        return self.is_random or is_vouched_for(file)

    def is_streamed(self, tensor: Tensor) -> bool:
        return tensor.name in self.expert_counts or tensor.name in self.tables

    def invalid(self, what: str) -> InputError:
        return InputError(
            f"{self.path} cannot be used: {what}. Download or convert the model again."
        )

    def require(self, holds: object, what: str) -> None:
        if not holds:
            raise self.invalid(what)

    def close(self) -> None:
        for file in self.files:
            file.close()


def _brief(value: object) -> str:
    if isinstance(value, Strings):
        return "an array of strings"
    return repr(value[:60]) if isinstance(value, str) else " ".join(str(value).split())[:60]


class Keys:
    """Metadata under a prefix. `renamed` gives this file's spelling of the names asked for.

    A key that the file lacks is taken from `fallback`, if that has it.
    """

    def __init__(
        self,
        files: ModelFiles,
        prefix: str,
        renamed: dict[str, str] | None = None,
        fallback: Keys | None = None,
    ) -> None:
        self._fallback = fallback
        self._files = files
        self._prefix = prefix
        self._renamed = renamed or {}

    def name(self, key: str) -> str:
        return self._prefix + self._renamed.get(key, key)

    def __contains__(self, key: str) -> bool:
        return self.name(key) in self._files.metadata

    def _get(self, key: str, default: Any = None) -> Any:
        if self._fallback and key not in self and key in self._fallback:
            return self._fallback._get(key)
        value = self._files.metadata.get(self.name(key), default)
        self._files.require(value is not None, f"the key {self.name(key)} is missing")
        return value

    def _check(self, key: str, holds: object, wanted: str) -> None:
        if not holds:
            found = _brief(self._get(key))
            raise self._files.invalid(f"{self.name(key)} is {found}, and must be {wanted}")

    def integer(
        self, key: str, low: int = 1, high: int = 1 << 24, default: int | None = None
    ) -> int:
        value = self._get(key, default)
        self._check(key, type(value) is int and low <= value <= high, f"from {low} to {high}")
        return int(value)

    def real(self, key: str, above: float = 0, default: float | None = None) -> float:
        value = self._get(key, default)
        valid = type(value) in (int, float) and max(above, _TINY) < value < _HUGE
        self._check(key, valid, f"a number above {above:g}")
        return float(value)

    def reals(self, key: str, count: int) -> tuple[float, ...]:
        """One positive number for each layer, stored as an array or once for all."""
        value = self._get(key)
        if not isinstance(value, np.ndarray):
            return (self.real(key),) * count
        valid = len(value) >= count and (value[:count] > 0).all()
        self._check(key, valid, "positive for each layer")
        return tuple(map(float, value[:count]))

    def integers(self, key: str, high: int = (1 << 63) - 1) -> NDArray[np.int64]:
        value = self._get(key)
        valid = isinstance(value, np.ndarray) and (value.dtype.kind in "iu" or not len(value))
        valid = valid and (not len(value) or 0 <= int(value.min()) <= int(value.max()) <= high)
        self._check(key, valid, f"an array of whole numbers from 0 to {high}")
        return np.asarray(value, np.int64)

    def text(self, key: str, default: str | None = None) -> str:
        value = self._get(key, default)
        self._check(key, isinstance(value, str), "text")
        return str(value)

    def strings(self, key: str) -> Strings:
        value: Strings = self._get(key)
        self._check(key, isinstance(value, Strings), "an array of strings")
        return value

    def expect(self, key: str, *allowed: object) -> None:
        """A setting that the engine implements in only these ways. An absent one is the default."""
        value = self._get(key, allowed[0])
        valid = not isinstance(value, np.ndarray) and value in allowed
        self._check(key, valid, " or ".join(map(str, allowed)))
