"""What the store did, as counters and as records."""

from __future__ import annotations

import json
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .arena import ExpertId
from .record_file import RecordFile

FORMAT, VERSION = "dsv41-stream telemetry", 1
ROWS_AT_ONCE = 256  # route records held as text

Record = dict[str, Any]
OnRecord = Callable[[Record], object]


@dataclass(slots=True)
class StepRecord:
    """Filled in while a step runs."""

    context: int
    phase: str  # "prefill", "decode" or "draft"
    position: int
    tokens: int
    committed: bool = False
    seconds: float = 0.0
    expert_wait_seconds: float = 0.0
    row_wait_seconds: float = 0.0
    bytes_read: int = 0
    evictions: int = 0
    row_hits: int = 0
    row_misses: int = 0
    drafted: int = 0  # of `tokens`, those that a draft proposed
    accepted: int = 0
    lap: float = field(default_factory=perf_counter)  # when its latest layer ended


@dataclass
class Stats:
    """Counters since the engine was opened."""

    prefill_tokens: int = 0
    prefill_seconds: float = 0.0
    decode_tokens: int = 0
    decode_seconds: float = 0.0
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


class Recorder:
    """Counts always, and makes records for a file, a callback or both. Its callers take turns."""

    def __init__(
        self, path: str | os.PathLike[str] | None = None, on_record: OnRecord | None = None
    ) -> None:
        self.stats, self._on_record = Stats(), on_record
        self._callback_error: str | None = None
        self._file = None if path is None else RecordFile(path)
        self._close = self._file and weakref.finalize(self, self._file.close)  # at exit, too
        self.recording = path is not None or on_record is not None
        self._visits: list[_Visited] = []  # made into text together, which costs half as much

    @property
    def error(self) -> str | None:
        """Why records are missing, if any are."""
        return (self._file and self._file.error) or self._callback_error

    def begin(self, header: Mapping[str, Any]) -> None:
        self.note("header", format=FORMAT, version=VERSION, **header)
        # DuckDB takes a file's columns from its first lines, and a long prompt fills those.
        step = _step_fields(StepRecord(0, "", 0, 0))
        rare = {key: step[key] for key in step.keys() - {"context", "phase", "position"}}
        rare |= {"reason": "", "read": [0], "counts": [0], "served": 0}
        self.note("columns", **dict(sorted(rare.items())), shares=[0.0])
        if self._file:
            self._file.flush()

    def route(
        self,
        step: StepRecord,
        position: int,
        layer: int,
        chosen: NDArray[np.int32],
        missed: list[ExpertId],
    ) -> None:
        """One visit to a layer, by the tokens from `position` on: a row of `chosen` for each."""
        stats, misses = self.stats, len(missed)
        stats.expert_hits += chosen.size - misses
        stats.expert_misses += misses
        if step.phase != "prefill":
            stats.decode_expert_hits += chosen.size - misses
            stats.decode_expert_misses += misses
        if self.recording:
            began, step.lap = step.lap, perf_counter()
            self._visits.append((step, position, layer, chosen, missed, step.lap - began))
            if step.phase == "prefill":
                self._emit_visits()
                step.lap = perf_counter()

    def step(self, step: StepRecord) -> None:
        stats = self.stats
        kept = (step.tokens - step.drafted + step.accepted) * step.committed
        if step.phase != "prefill":
            stats.decode_tokens += kept if step.phase == "decode" else 0
            stats.decode_seconds += step.seconds
        else:
            stats.prefill_tokens += kept
            stats.prefill_seconds += step.seconds
        stats.expert_wait_seconds += step.expert_wait_seconds
        stats.row_wait_seconds += step.row_wait_seconds
        stats.evictions += step.evictions
        stats.row_hits += step.row_hits
        stats.row_misses += step.row_misses
        stats.drafted_tokens += step.drafted
        stats.accepted_tokens += step.accepted
        if self.recording:
            self.note("step", **_step_fields(step))

    def note(self, kind: str, **fields: Any) -> None:
        if self.recording:
            self._emit_visits()
            self._emit([_encode({"type": kind, **fields}) + "\n"])

    def _emit_visits(self) -> None:
        visits, self._visits = self._visits, []
        lines = []
        for step, position, layer, chosen, missed, seconds in visits:
            batch = len(chosen)
            start = f'{{"type":"route","context":{step.context},"phase":"{step.phase}","position":'
            end = f',"batch":{batch},"seconds":{seconds / batch:.6f}}}\n'
            unnamed = set(missed)  # a read belongs to the first token that needed it
            for at in range(0, batch, ROWS_AT_ONCE):
                for place, row in enumerate(chosen[at : at + ROWS_AT_ONCE].tolist(), position + at):
                    own: Sequence[int] = []
                    if unnamed:
                        own = sorted(unnamed.intersection(row))
                        unnamed.difference_update(own)
                    lines.append(
                        f'{start}{place},"layer":{layer},"experts":{row},"missed":{own}{end}'
                    )
                if len(lines) >= ROWS_AT_ONCE:
                    self._emit(lines)
                    lines = []
        if lines:
            self._emit(lines)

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
        self.recording, self._on_record = False, None
        if self._close:
            self._close()


_Visited = tuple[StepRecord, int, int, NDArray[np.int32], list[ExpertId], float]
_encode = json.JSONEncoder(separators=(",", ":")).encode


def _step_fields(step: StepRecord) -> Record:
    waits = step.expert_wait_seconds + step.row_wait_seconds
    return {
        "context": step.context,
        "phase": step.phase,
        "position": step.position,
        "tokens": step.tokens,
        "committed": step.committed,
        "seconds": round(step.seconds, 6),
        "compute_seconds": round(max(step.seconds - waits, 0.0), 6),
        "expert_wait_seconds": round(step.expert_wait_seconds, 6),
        "row_wait_seconds": round(step.row_wait_seconds, 6),
        "bytes_read": step.bytes_read,
        "evictions": step.evictions,
        "row_hits": step.row_hits,
        "row_misses": step.row_misses,
        "drafted": step.drafted,
        "accepted": step.accepted,
    }
