"""Remembers a model's hot experts between runs, and reads them while the engine is idle.

The file is JSON: `version`, and `hot`, a list of `[layer, expert]` with the hottest first.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent import futures
from pathlib import Path

from dsv41_stream.errors import Cancelled, StreamError
from dsv41_stream.expert_store.arena import ExpertFiles, ExpertId
from dsv41_stream.expert_store.atomic import replacing
from dsv41_stream.expert_store.cache import WARM_START, ExpertCache
from dsv41_stream.expert_store.folders import cache_folder
from dsv41_stream.expert_store.memory import PAGE
from dsv41_stream.expert_store.readers import THREADS

from .turns import Turns

VERSION = 1
BATCH = (THREADS - 1) // 3  # three reads each, and a reader is left for a step's own
BYTES_PER_ENTRY = 32  # of the file, at most

Hot = list[tuple[int, ExpertId]]


class WarmStart:
    """Loads begin only between steps, a batch at a time: a step never queues behind many.

    `check_room(bytes)` raises if the host can no longer spare that much.
    """

    def __init__(
        self,
        files: ExpertFiles,
        cache: ExpertCache,
        turns: Turns,
        check_room: Callable[[int], object],
    ) -> None:
        self._files, self._cache, self._turns, self._check_room = files, cache, turns, check_room
        self._path = _path_for(files)
        self._hot = _read(self._path, files)
        self._stopping = threading.Event()
        self._tell_policy()
        self._thread = threading.Thread(target=self._load, name="dsv41-warm", daemon=True)
        self._thread.start()

    def _tell_policy(self) -> None:
        """So that a prompt which comes before the loads keeps the hot experts that it reads."""
        shares: dict[int, dict[ExpertId, float]] = defaultdict(dict)
        for place, (layer, expert) in enumerate(self._hot):
            shares[layer][expert] = max(round(1 - place / len(self._hot), 6), 1e-6)
        for layer, own in sorted(shares.items()):
            experts, values = list(own), list(own.values())
            self._cache.policy.hint(layer * self._cache.per_layer, experts, values)
            self._cache.note("hint", layer=layer, experts=experts, shares=values)

    def _poll(self) -> None:
        if self._stopping.is_set():
            raise Cancelled("The warm start was stopped.")

    def _load(self) -> None:
        waiting = iter(self._hot)
        # A step meets a failed read again, and reports it. RuntimeError: Python is exiting.
        with contextlib.suppress(StreamError, OSError, RuntimeError):
            while self._hot and (reads := self._start_batch(waiting)):
                for read in reads:
                    read.result()

    def _start_batch(self, waiting: Iterator[tuple[int, ExpertId]]) -> list[futures.Future[None]]:
        self._check_room(BATCH * max(self._cache.layout.sizes))
        cache, started = self._cache, []
        with self._turns.take(self._poll):
            self._poll()
            full: set[int] = set()
            for layer, expert in waiting:
                if layer in full or cache.resident(layer, [expert]):
                    continue
                if reads := cache.load(layer, [expert], WARM_START):
                    started.append(reads)
                else:
                    full.add(layer)
                if len(started) == BATCH:
                    break
        return [read for reads in started for read in reads]

    def stop(self) -> None:
        self._stopping.set()
        if self._thread is not threading.current_thread():
            self._thread.join()

    def remember(self) -> None:
        """This run's order, then what it did not use. Failing only makes the next start cold."""
        heat, per_layer = self._cache.policy.heat().tolist(), self._cache.per_layer
        used = [number for number, own in enumerate(heat) if own > 0]
        used.sort(key=heat.__getitem__, reverse=True)
        order = [(number // per_layer, ExpertId(number % per_layer)) for number in used]
        hot = list(dict.fromkeys(order + self._hot))
        if hot != self._hot:
            with contextlib.suppress(StreamError, OSError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                with replacing(self._path, mode=0o600) as file:
                    file.write(json.dumps({"version": VERSION, "hot": hot}).encode())


def _path_for(files: ExpertFiles) -> Path:
    """Named by content, so that a model keeps its file when it is moved."""
    digest = hashlib.sha256(repr([[t.size for t in layer] for layer in files.layers]).encode())
    for tensor in files.layers[0]:
        sample = memoryview(bytearray(min(PAGE, tensor.size)))
        tensor.file.read_into(sample, tensor.offset)
        tensor.file.drop_pages(tensor.offset, len(sample))
        digest.update(sample)
    return cache_folder() / "warm" / f"{digest.hexdigest()[:32]}.json"


def _read(path: Path, files: ExpertFiles) -> Hot:
    """Empty if the file is missing, damaged or of another version."""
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
