"""The engine's options, checked before any file is read."""

from __future__ import annotations

import operator
import os
from array import array
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dsv41_stream.expert_store.policies import DEFAULT_POLICY, POLICIES
from dsv41_stream.expert_store.readers import READERS
from dsv41_stream.runtime.backends import BACKENDS
from dsv41_stream.runtime.models.base import KV_FORMATS

from .errors import InputError

MAX_THREADS = 256
MAX_WAVE = 1 << 16
DEFAULT_STATE_SIZE = "8G"
UNLIMITED = 1 << 62
CHOICES: dict[str, Collection[str]] = {
    "kv": KV_FORMATS,
    "backend": BACKENDS,
    "policy": POLICIES,
    "io": READERS,
    "revision": ("auto", "1017", "september"),
    "slot_memory": ("auto", "host", "device"),
    "dense": ("file", "q6_k", "q5_k"),
    "tail": ("exact", "bounded"),
}
_HIGHEST = {
    "context_length": 1 << 30,
    "contexts": 1 << 12,
    "cache_slots": UNLIMITED,
    "wave": MAX_WAVE,
    "threads": MAX_THREADS,
}


def whole_number(name: str, value: Any, low: int, high: int = UNLIMITED) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not low <= value <= high:
        limits = f"from {low:,} to {high:,}" if high < UNLIMITED else f"of {low} or more"
        raise InputError(f"{name} is {str(value)[:40]}. Give a whole number {limits}.")
    return operator.index(value)


def checked_tokens(tokens: Iterable[Any], vocab_size: int) -> array[int]:
    try:
        if isinstance(tokens, str | bytes):
            raise TypeError
        ids = array("i", iter(tokens))
    except (TypeError, OverflowError):
        raise InputError("Give tokens as a list of ids, as `Engine.encode` makes them.") from None
    if ids and not 0 <= min(ids) <= max(ids) < vocab_size:
        outside = next(token for token in ids if not 0 <= token < vocab_size)
        raise InputError(f"There is no token {outside}. Give ids from 0 to {vocab_size - 1}.")
    return ids


def _paths(name: str, given: Any) -> tuple[str | os.PathLike[str], ...]:
    """One path stands for a list of one."""
    if given is None:
        return ()
    paths = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise InputError(f"{name} is {given!r}. Give a list of paths.")
    return paths


def physical_cores() -> int:
    """Of those this process may use. A second thread on a core only slows these kernels."""
    cores = set()
    for cpu in os.sched_getaffinity(0):
        try:
            cores.add(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/core_cpus").read_text())
        except OSError:
            cores.add(str(cpu))
    return min(max(len(cores), min(len(os.sched_getaffinity(0)), 2)), MAX_THREADS)


@dataclass
class EngineConfig:
    """None leaves a choice to the plan."""

    mem_budget: str | int | None = None
    context_length: int | None = None
    contexts: int | None = None
    kv: str = "native"
    backend: str = "auto"
    cache_slots: int | None = None
    wave: int | None = None
    policy: str = DEFAULT_POLICY
    io: str = "auto"
    threads: int | None = None
    telemetry: str | os.PathLike[str] | None = None
    warm_start: bool = False
    draft: str | os.PathLike[str] | None = None
    revision: str = "auto"
    slot_memory: str = "auto"
    state_dir: str | os.PathLike[str] | None = None
    state_size: str | int = DEFAULT_STATE_SIZE
    dense: str = "file"
    tail: str = "exact"
    mirrors: Sequence[str | os.PathLike[str]] = ()
    vision: str | os.PathLike[str] | None = None
    distributed: bool = False
    serving: bool = False  # the plan then has room for requests
    max_body: int | None = None  # bytes of the largest of them
    queue: int | None = None  # how many of them may wait for a context

    def __post_init__(self) -> None:
        if not isinstance(self.state_dir, str | os.PathLike | None):
            raise InputError(f"state_dir is {self.state_dir!r}. Give the name of a folder.")
        if not isinstance(self.vision, str | os.PathLike | None):
            raise InputError(f"vision is {self.vision!r}. Give the path of an image encoder.")
        self.mirrors = _paths("mirrors", self.mirrors)
        if self.backend in (None, "auto"):
            self.backend = os.environ.get("DSV41_BACKEND") or "auto"
        for name, allowed in CHOICES.items():
            given = getattr(self, name)
            value = getattr(EngineConfig, name) if given is None else str(given).strip().lower()
            if value not in allowed:
                raise InputError(f"{name} is {given!r}. Choose one of {', '.join(allowed)}.")
            setattr(self, name, value)
        for name, high in _HIGHEST.items():
            if getattr(self, name) is not None:
                setattr(self, name, whole_number(name, getattr(self, name), 1, high))

    @property
    def draft_file(self) -> str | os.PathLike[str] | None:
        copies = isinstance(self.draft, str) and self.draft.lower() == "copy"
        return None if copies else self.draft

    @property
    def thread_count(self) -> int:
        return self.threads or physical_cores()
