"""A model on disk, as one file or a set of shards, with checked access to its metadata."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dsv41_stream.errors import InputError
from dsv41_stream.expert_store.files import ModelFile

from .gguf_header import Strings, Tensor, read_header

_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
_TINY, _HUGE = 1e-38, 3e38  # kernels compute in float32


def _shard_in(folder: Path) -> Path:
    names = [child.name for child in folder.iterdir()]
    sets = {(match[1], match[3]): match[0] for match in map(_SHARD.fullmatch, names) if match}
    if len(sets) != 1:
        models = sorted(name for name in names if name.lower().endswith(".gguf"))
        hint = f"such as {folder / models[0]}" if models else "there is none in it"
        raise InputError(f"{folder} is a folder. Name a GGUF file: {hint}.")
    return folder / sets.popitem()[1]


def _shard_paths(path: Path) -> list[Path]:
    """Links are followed one at a time, as download caches name the link and not its target."""
    chain = [_shard_in(path) if path.is_dir() else path]
    while chain[-1].is_symlink() and len(chain) < 40:
        chain.append(chain[-1].parent / chain[-1].readlink())
    missing = []
    for link in chain:
        if (match := _SHARD.fullmatch(link.name)) and int(match[3]):
            stem, _, count, suffix = match.groups()
            paths = [
                link.with_name(f"{stem}-{i + 1:05}-of-{count}{suffix}") for i in range(int(count))
            ]
            absent = [shard for shard in paths if not shard.exists()]
            if not absent:
                return paths
            missing += absent
    if missing:
        raise InputError(f"Shard {missing[0]} is missing. Download it beside the others.")
    return [path]


class ModelFiles:
    def __init__(self, path: Path) -> None:
        self.files: list[ModelFile] = []
        self.tensors: dict[str, Tensor] = {}
        self.metadata: dict[str, Any] = {}
        try:
            paths = _shard_paths(path)
            self.path = paths[0]
            for number, shard in enumerate(paths):
                self._add_shard(shard, number, len(paths))
            if self.metadata.get("split.tensors.count", len(self.tensors)) != len(self.tensors):
                raise self.invalid("its shards do not add up to split.tensors.count")
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise InputError(f"{path}: {error.strerror}. Check the path.") from error
            raise

    def _add_shard(self, path: Path, number: int, count: int) -> None:
        self.files.append(ModelFile(path))
        header = read_header(self.files[-1])
        self.metadata = self.metadata or header.metadata
        keys = ("split.no", "split.count", "split.tensors.count")
        found = [header.metadata.get(key, 0) for key in keys]
        if any(type(value) is not int for value in found):
            raise self.invalid("its split.* keys are not whole numbers")
        if count == 1 and found[1] > 1:
            raise InputError(
                f"{path} is one of {found[1]} shards. Name them NAME-00001-of-{found[1]:05}.gguf "
                "and so on, in one folder."
            )
        expected = [number, count, self.metadata.get(keys[2], 0)]
        if count > 1 and (found != expected or self.tensors.keys() & header.tensors.keys()):
            raise InputError(
                f"{path} is not shard {number + 1} of the same set as {self.path.name}. "
                "Download it again."
            )
        self.tensors |= header.tensors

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
    """Metadata under a prefix. `renamed` gives this file's spelling of the names asked for."""

    def __init__(self, files: ModelFiles, prefix: str, renamed: dict[str, str] | None = None):
        self._files, self._prefix, self._renamed = files, prefix, renamed or {}

    def name(self, key: str) -> str:
        return self._prefix + self._renamed.get(key, key)

    def __contains__(self, key: str) -> bool:
        return self.name(key) in self._files.metadata

    def _get(self, key: str, default: Any = None) -> Any:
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
        self._check(
            key, len(value) >= count and (value[:count] > 0).all(), "positive for each layer"
        )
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
