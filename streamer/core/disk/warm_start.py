"""Remembers a model's most used (hot) experts between runs, and prefetches them at the start.

The file is JSON: `version`, and `hot`, a list of `[layer, expert]` with the hottest first.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from dsv41_stream.common.atomic import replacing
from dsv41_stream.common.folders import cache_folder
from dsv41_stream.errors import StreamError
from dsv41_stream.expert_store.arena import ExpertFiles, ExpertId
from dsv41_stream.expert_store.cache import WARM_START, ExpertCache
from dsv41_stream.expert_store.memory import PAGE
from dsv41_stream.expert_store.read_pool import THREADS, Read

VERSION = 1
BATCH = (THREADS - 1) // 3  # three reads each, and a reader is left for a step's own
BYTES_PER_ENTRY = 32  # of the file, at most

Hot = list[tuple[int, ExpertId]]


class WarmStart:
    """Prefetches a few experts at a time between steps, so that a step never waits for many.

    `check_room(bytes)` raises if the host can no longer spare that much. `wake` is called when a
    read ends, for an idle engine to call `advance` again. `identity` is the model's, or None to
    use no file. `hot` is what `hottest` gave before a sleep.
    """

    def __init__(
        self,
        files: ExpertFiles,
        cache: ExpertCache,
        check_room: Callable[[int], object],
        wake: Callable[[], object],
        identity: str | None,
        hot: Hot | None = None,
    ) -> None:
        self._cache = cache
        self._check_room = check_room
        self._wake = wake
        self._path: Path | None = None
        self._written: Hot = []
        if identity:
            # As earlier releases named it. A wrong one costs only time.
            unstamped = _path_for(files)
            self._path = unstamped.with_stem(f"{unstamped.stem}-{identity[:32]}")
            self._written = _read(self._path if os.path.exists(self._path) else unstamped, files)
        # Ranks may have split the layers differently before the sleep.
        self._hot = [each for each in hot if files.counts[each[0]]] if hot else self._written
        self._waiting = iter(self._hot)
        self._reads: list[Read] = []
        self.loading = bool(self._hot)
        self._tell_policy()

    def _tell_policy(self) -> None:
        """Give the eviction policy the ranking, so that an early prefill keeps the hot experts."""
        shares: dict[int, dict[ExpertId, float]] = defaultdict(dict)
        for place, (layer, expert) in enumerate(self._hot):
            shares[layer][expert] = max(round(1 - place / len(self._hot), 6), 1e-6)
        for layer, by_expert in sorted(shares.items()):
            experts = list(by_expert)
            values = list(by_expert.values())
            self._cache.policy.hint(layer * self._cache.per_layer, experts, values)
            self._cache.note("hint", layer=layer, experts=experts, shares=values)

    def advance(self) -> None:
        """Starts the next batch, if the last one has ended."""
        if not self.loading or not all(read.done() for read in self._reads):
            return
        try:
            for read in self._reads:
                read.result()
            self._check_room(BATCH * max(self._cache.layout.sizes))
            self._reads = self._start_batch()
        except (StreamError, OSError):  # a step meets a failed read again, and reports it
            self._reads = []
        self.loading = bool(self._reads)
        for read in self._reads:
            read.add_done_callback(lambda _: self._wake())

    def _start_batch(self) -> list[Read]:
        started = []
        full_layers: set[int] = set()
        for layer, expert in self._waiting:
            if layer in full_layers or self._cache.resident(layer, [expert]):
                continue
            if reads := self._cache.load(layer, [expert], WARM_START):
                started.append(reads)
            else:
                full_layers.add(layer)
            if len(started) == BATCH:
                break
        return [read for reads in started for read in reads]

    def hottest(self) -> Hot:
        """The experts that were used, hottest first, and then those of earlier runs."""
        heat = self._cache.policy.heat().tolist()
        per_layer = self._cache.per_layer
        used = [number for number, value in enumerate(heat) if value > 0]
        used.sort(key=heat.__getitem__, reverse=True)
        order = [(number // per_layer, ExpertId(number % per_layer)) for number in used]
        return list(dict.fromkeys(order + self._hot))

    def unsaved(self) -> Hot | None:
        """What to `write`. None if the file has that already, or there is to be no file."""
        return hot if self._path and (hot := self.hottest()) != self._written else None

    def write(self, hot: Hot) -> None:
        """Safe on any thread. A failure only makes the next start cold."""
        assert self._path
        with contextlib.suppress(StreamError, OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self._path, mode=0o600) as file:
                file.write(json.dumps({"version": VERSION, "hot": hot}).encode())
            self._written = hot


def _path_for(files: ExpertFiles) -> Path:
    """The file's path. It is named by the model's content, so moving the model keeps it."""
    digest = hashlib.sha256(repr([[t.size for t in layer] for layer in files.layers]).encode())
    if 0 in files.counts:  # one rank's layers
        digest.update(repr(list(files.counts)).encode())
    for tensor in files.layers[0]:
        sample = memoryview(bytearray(min(PAGE, tensor.size)))
        tensor.file.read_into(sample, tensor.offset)
        tensor.file.drop_pages(tensor.offset, len(sample))
        digest.update(sample)
    return cache_folder() / "warm" / f"{digest.hexdigest()[:32]}.json"


def _read(path: Path, files: ExpertFiles) -> Hot:
    """The saved experts. Empty if the file is missing, damaged or of another version."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
        if path.is_file() and path.stat().st_size <= (files.count + 1) * BYTES_PER_ENTRY:
            saved = json.loads(path.read_bytes())
            hot = list(dict.fromkeys((layer, expert) for layer, expert in saved["hot"]))
            if saved["version"] == VERSION and all(
                type(layer) is type(expert) is int
                and 0 <= layer < len(files.layers)
                and 0 <= expert < files.counts[layer]
                for layer, expert in hot
            ):
                return hot
    return []
