"""The engine's options. Each is a keyword of `Engine.open` and a command-line flag."""

from __future__ import annotations

import os
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dsv41_stream.common.options import Size, check_options, option
from dsv41_stream.common.types import FilePath
from dsv41_stream.expert_store.policies import DEFAULT_POLICY, POLICIES
from dsv41_stream.expert_store.readers import READERS
from dsv41_stream.runtime.backends import BACKENDS
from dsv41_stream.runtime.models.base import KV_FORMATS

from .errors import InputError

MAX_THREADS = 256
DEFAULT_QUEUE = 16
MAX_QUEUE = 1024
_TOKENS_PER_CHECK = 2048
DRAFT_MODES = ("auto", "copy", "off")  # any other value of `draft` names a file


def checked_tokens(tokens: Iterable[Any], vocab_size: int) -> array[int]:
    """Return token ids as an array. Raises InputError if one is not in the vocabulary."""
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


def checked_chunks(tokens: Iterable[Any], vocab_size: int) -> Iterator[list[int]]:
    """`checked_tokens` a few at a time. For a long list, one call would hold the GIL for long."""
    if not isinstance(tokens, list | memoryview):
        tokens = checked_tokens(tokens, vocab_size).tolist()
    for start in range(0, len(tokens), _TOKENS_PER_CHECK):
        yield checked_tokens(tokens[start : start + _TOKENS_PER_CHECK], vocab_size).tolist()


def physical_cores() -> int:
    """How many cores this process may use. Hyper-threads only slow the kernels down."""
    cores = set()
    for cpu in os.sched_getaffinity(0):
        try:
            cores.add(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/core_cpus").read_text())
        except OSError:
            cores.add(str(cpu))
    return min(max(len(cores), min(len(os.sched_getaffinity(0)), 2)), MAX_THREADS)


@dataclass(kw_only=True)
class EngineConfig:
    """The options of an engine, checked before any file is read. None lets the planner choose."""

    # Memory
    mem_budget: Size | None = option(
        None, "the most memory to use, such as 96G or 80% (default: what the host can spare)"
    )
    context_length: int | None = option(
        None,
        "the most tokens in a context, such as 32768 or 32K (default: chosen by the budget)",
        low=1,
        high=1 << 30,
        aliases=["-c", "--ctx-size", "--max-model-len"],
        unset=["0", "-1", "auto"],
        units=True,
    )
    contexts: int | None = option(
        None,
        "how many conversations stay in memory (default: up to 4, or 8 for serve)",
        low=1,
        high=1 << 12,
        aliases=["-np", "--parallel", "--max-num-seqs"],
        unset=["-1"],
    )
    cache_slots: int | None = option(
        None, "how many experts stay in memory (default: as many as fit)", low=1, unset=["-1"]
    )
    wave: int | None = option(
        None,
        "prefill batch size: prompt tokens that go through a layer together (default: chosen by "
        "the budget)",
        low=1,
        high=1 << 16,
        units=True,
    )
    slot_memory: str = option(
        "auto",
        "where a GPU keeps the cached experts: pinned host memory, or its own",
        choices=("auto", "host", "device"),
    )

    # Speed. None of these changes an answer.
    backend: str = option("auto", "the compute backend; triton is the GPU", choices=BACKENDS)
    threads: int | None = option(
        None,
        "threads of the cpu backend (default: one for each core)",
        low=1,
        high=MAX_THREADS,
        aliases=["-t"],
        unset=["-1"],
    )
    draft: FilePath | None = option(
        "auto",
        "speculative decoding: a DSpark draft file, `copy` for n-gram lookup in the context, `off`,"
        " or `auto` for the pulled draft where it pays, and else copy",
        aliases=["-md", "--model-draft"],
    )
    policy: str = option(DEFAULT_POLICY, "eviction policy of the expert cache", choices=POLICIES)
    io: str = option("auto", "how the model file is read", choices=READERS)
    mirrors: Sequence[FilePath] = option(
        (),
        "a copy of the model on another drive, which shares the reads",
        flags=["--mirror"],
        metavar="PATH",
    )
    warm_start: bool = option(
        False, "remember the most used experts, and load them first at the next start"
    )
    state_dir: FilePath | None = option(
        None, "save conversations' KV caches in this folder, to reuse them later", metavar="FOLDER"
    )
    state_size: Size = option("8G", "the size limit of that folder")
    distributed: bool = option(
        False, "split the layers between the machines that torchrun's variables describe"
    )

    # These three trade accuracy for speed or memory.
    kv: str = option("native", "format of the KV cache", choices=KV_FORMATS)
    dense: str = option(
        "file",
        "quantize the large dense matrices while loading: faster, and a little less accurate",
        choices=("file", "q6_k", "q5_k"),
    )
    tail: str = option(
        "exact",
        "bounded runs the late layers on only the end of a prompt: faster, and approximate",
        choices=("exact", "bounded"),
    )

    # The model, and what is recorded
    revision: str = option(
        "auto",
        "which of DeepSeek's revisions the file holds",
        choices=("auto", "1017", "september", "current", "preview"),
    )
    vision: FilePath | None = option(
        None, "the image encoder's file, for prompts with images", aliases=["-mm", "--mmproj"]
    )
    telemetry: FilePath | None = option(
        None, "record expert routing and timings in this JSON Lines file; .zst compresses it"
    )
    telemetry_size: int | None = option(
        None,
        "rotate that file, and delete its oldest parts to stay in this size (default: no limit)",
        low=64 << 10,
        metavar="SIZE",
        units=True,
    )

    # A server's requests take memory too, so the plan needs these.
    serving: bool = option(False, "set memory aside for a server's requests", flags=())
    queue: int = option(
        DEFAULT_QUEUE,
        "how many requests may wait for a context; more get status 429",
        high=MAX_QUEUE,
        group="server",
    )
    max_body: int | None = option(
        None,
        "the size limit of a request (default: chosen by the context length)",
        low=1,
        metavar="SIZE",
        units=True,
        group="server",
    )

    def __post_init__(self) -> None:
        if self.backend in (None, "auto"):
            self.backend = os.environ.get("DSV41_BACKEND") or "auto"
        if isinstance(self.draft, str | None):
            word = str(self.draft).strip().lower()
            mode = "off" if word == "none" else word
            self.draft = mode if mode in DRAFT_MODES else self.draft
        check_options(self)

    @property
    def draft_file(self) -> FilePath | None:
        """The draft model that was asked for, if any. `Plan.draft` says what `auto` chose."""
        return None if self.draft in DRAFT_MODES else self.draft

    @property
    def thread_count(self) -> int:
        return self.threads or physical_cores()
