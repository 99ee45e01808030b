"""Telemetry: the engine's counters, and a record of each route and step."""

from __future__ import annotations

import bisect
import itertools
import json
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .arena import ExpertId
from .record_file import RecordFile

FORMAT = "dsv41-stream telemetry"
VERSION = 3
ROWS_AT_ONCE = 256  # route records held as text

Record = dict[str, Any]
OnRecord = Callable[[Record], object]

_encode = json.JSONEncoder(separators=(",", ":")).encode


@dataclass
class SegmentRecord:
    """One context's rows in a step."""

    context: int
    position: int
    tokens: int
    drafted: int = 0  # of `tokens`, those that a draft proposed
    accepted: int = 0
    committed: bool = False

    @property
    def kept(self) -> int:
        """The tokens that the context gained."""
        if not self.committed:
            return 0
        return self.tokens - self.drafted + self.accepted


@dataclass(slots=True)
class StepRecord:
    """One batch, or one wave of a prompt. It is filled in while the step runs."""

    phase: str  # "prefill", "decode" or "draft"
    segments: list[SegmentRecord]  # in the order of the batch's rows
    seconds: float = 0.0  # without the pauses of a prefill
    expert_wait_seconds: float = 0.0
    row_wait_seconds: float = 0.0
    bytes_read: int = 0
    evictions: int = 0
    row_hits: int = 0
    row_misses: int = 0
    lap: float = field(default_factory=perf_counter)  # when its current layer began


@dataclass
class Stats:
    """Counters since the engine was opened."""

    prefill_tokens: int = 0
    prefill_seconds: float = 0.0
    decode_tokens: int = 0
    decode_seconds: float = 0.0
    decode_steps: int = 0
    decode_rows: int = 0  # divided by `decode_steps`, the mean size of a batch
    expert_hits: int = 0  # routes to an expert that did not have to be read for them
    expert_misses: int = 0
    decode_expert_hits: int = 0
    decode_expert_misses: int = 0
    expert_wait_seconds: float = 0.0
    evictions: int = 0
    row_hits: int = 0
    row_misses: int = 0
    row_wait_seconds: float = 0.0
    bytes_read: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    evicted_ms: int = 0  # for which the driver took this process's queues off the GPU


class _Visit(NamedTuple):
    """The routes of one step in one layer."""

    step: StepRecord
    rows: Sequence[int]
    layer: int
    chosen: NDArray[np.int32]  # [rows, experts_per_token]
    missed: list[ExpertId]
    seconds: float


class Recorder:
    """Counts always, and makes records for a file, a callback or both. One thread at a time."""

    def __init__(
        self, path: str | os.PathLike[str] | None = None, on_record: OnRecord | None = None
    ) -> None:
        self.stats = Stats()
        self.recording = path is not None or on_record is not None
        self._on_record = on_record
        self._callback_error: str | None = None
        self._visits: list[_Visit] = []  # made into text together, which costs half as much
        self._file = None if path is None else RecordFile(path)
        self._close_file = self._file and weakref.finalize(self, self._file.close)  # at exit, too

    @property
    def error(self) -> str | None:
        """Why records are missing, if any are."""
        if self._file and self._file.error:
            return self._file.error
        return self._callback_error

    def begin(self, header: Mapping[str, Any]) -> None:
        """Record the first two lines. With a `size_limit` in `header`, the file will rotate."""
        header = {"format": FORMAT, "version": VERSION, **header}
        # DuckDB takes a file's columns from its first lines, and a long prompt fills those.
        columns = _step_fields(StepRecord("", [SegmentRecord(0, 0, 0)]))
        for name in ("context", "phase", "position"):  # routes have these
            del columns[name]
        columns.update(reason="", read=[0], counts=[0], served=0, decoding=False, shares=[0.0])
        columns.update(size=0)
        if self._file and header.get("size_limit"):
            head = _line("header", {**header, "continues": True}) + _line("columns", columns)
            self._file.rotate_within(header["size_limit"], head)
        self.note("header", **header)
        self.note("columns", **columns)
        if self._file:
            self._file.flush()

    def route(
        self,
        step: StepRecord,
        rows: Sequence[int],
        layer: int,
        chosen: NDArray[np.int32],
        missed: list[ExpertId],
        seconds: float | None = None,
    ) -> None:
        """One visit to a layer. `chosen[i]` are the experts of the batch's row `rows[i]`.

        Without `seconds`, it took the time since the last visit.
        """
        self.count(step, chosen.size, len(missed))
        if not self.recording:
            return
        if self._file:
            self._file.start()
        now = perf_counter()
        seconds = now - step.lap if seconds is None else seconds
        self._visits.append(_Visit(step, rows, layer, chosen, missed, seconds))
        step.lap = now
        if step.phase == "prefill":  # a wave's routes are too many to hold
            self._emit_visits()
            step.lap = perf_counter()

    def count(self, step: StepRecord, routes: int, misses: int) -> None:
        """Adds routes to the counters, and makes no record of them."""
        stats = self.stats
        stats.expert_hits += routes - misses
        stats.expert_misses += misses
        if step.phase != "prefill":
            stats.decode_expert_hits += routes - misses
            stats.decode_expert_misses += misses

    def step(self, step: StepRecord) -> None:
        stats = self.stats
        if step.phase == "prefill":
            stats.prefill_seconds += step.seconds
        else:
            stats.decode_seconds += step.seconds
        if step.phase == "decode":
            stats.decode_steps += 1
        for segment in step.segments:
            if step.phase == "prefill":
                stats.prefill_tokens += segment.kept
            elif step.phase == "decode":
                stats.decode_tokens += segment.kept
                stats.decode_rows += segment.tokens
            stats.drafted_tokens += segment.drafted
            stats.accepted_tokens += segment.accepted
        stats.expert_wait_seconds += step.expert_wait_seconds
        stats.row_wait_seconds += step.row_wait_seconds
        stats.evictions += step.evictions
        stats.row_hits += step.row_hits
        stats.row_misses += step.row_misses
        if self.recording:
            if self._file:
                self._file.start()
            self.note("step", **_step_fields(step))

    def note(self, kind: str, **fields: Any) -> None:
        if self.recording:
            self._emit_visits()
            self._emit([_line(kind, fields)])

    def _emit_visits(self) -> None:
        visits = self._visits
        self._visits = []
        lines = itertools.chain.from_iterable(map(_route_lines, visits))
        while some := list(itertools.islice(lines, ROWS_AT_ONCE)):
            self._emit(some)

    def _emit(self, lines: list[str]) -> None:
        if self._file:
            self._file.write("".join(lines))
        if self._on_record:
            try:
                for line in lines:
                    self._on_record(json.loads(line))
            except Exception as error:  # watching a step must not cost its answer
                self._on_record = None
                self._callback_error = f"on_record raised {error!r}, and was not called again."

    def close(self) -> None:
        self.recording = False
        self._on_record = None
        if self._close_file:
            self._close_file()


def _line(kind: str, fields: Mapping[str, Any]) -> str:
    return _encode({"type": kind, **fields}) + "\n"


def _route_lines(visit: _Visit) -> Iterator[str]:
    """One line of JSON for each row, formatted by hand: `json` takes several times as long."""
    step, rows, layer, chosen, missed, seconds = visit
    first_rows = [0]  # of each segment
    for segment in step.segments:
        first_rows.append(first_rows[-1] + segment.tokens)
    ending = f'"batch":{len(rows)},"seconds":{seconds / len(rows):.6f}}}\n'
    unlisted = set(missed)  # a read is listed under the first row that needed it
    for i, row in enumerate(rows):
        index = bisect.bisect_right(first_rows, row) - 1
        segment = step.segments[index]
        position = segment.position + row - first_rows[index]
        experts = chosen[i].tolist()
        read: list[ExpertId] = []
        if unlisted:
            read = sorted(unlisted.intersection(experts))
            unlisted.difference_update(read)
        yield (
            f'{{"type":"route","context":{segment.context},"phase":"{step.phase}",'
            f'"position":{position},"layer":{layer},"experts":{experts},"missed":{read},{ending}'
        )


def _step_fields(step: StepRecord) -> Record:
    segments = step.segments
    alone = len(segments) == 1
    waits = step.expert_wait_seconds + step.row_wait_seconds
    return {
        "context": segments[0].context if alone else None,
        "phase": step.phase,
        "position": segments[0].position if alone else None,
        "tokens": sum(segment.tokens for segment in segments),
        "committed": all(segment.committed for segment in segments),
        "seconds": round(step.seconds, 6),
        "compute_seconds": round(max(step.seconds - waits, 0.0), 6),
        "expert_wait_seconds": round(step.expert_wait_seconds, 6),
        "row_wait_seconds": round(step.row_wait_seconds, 6),
        "bytes_read": step.bytes_read,
        "evictions": step.evictions,
        "row_hits": step.row_hits,
        "row_misses": step.row_misses,
        "drafted": sum(segment.drafted for segment in segments),
        "accepted": sum(segment.accepted for segment in segments),
        "segments": [vars(segment) for segment in segments],
    }
