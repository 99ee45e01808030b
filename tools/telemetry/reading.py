"""Reads a recording into arrays that are small enough to replay many times."""

from __future__ import annotations

import io
import json
import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import zstandard

from dsv41_stream.errors import InputError
from dsv41_stream.expert_store.arena import SlotLayout
from dsv41_stream.expert_store.record_target import ZSTD_MAGIC
from dsv41_stream.expert_store.telemetry import FORMAT, VERSION, Record

MAX_LINE_BYTES = 4 << 20
MAX_EXPERTS = 1 << 25
STEP_SUMS = (
    *("seconds", "compute_seconds", "expert_wait_seconds", "row_wait_seconds"),
    *("bytes_read", "evictions", "row_hits", "row_misses"),
)


@dataclass
class Tally:
    """The hits, misses and bytes read of a run or a replay."""

    hits: int = 0
    misses: int = 0
    decode_hits: int = 0
    decode_misses: int = 0
    decode_stalls: int = 0  # visits that missed at all
    decode_bytes: int = 0
    prefill_bytes: int = 0

    def add(self, decoding: bool, routes: int, misses: int, expert_bytes: int) -> None:
        self.hits += routes - misses
        self.misses += misses
        if decoding:
            self.decode_hits += routes - misses
            self.decode_misses += misses
            self.decode_stalls += misses > 0
            self.decode_bytes += misses * expert_bytes
        else:
            self.prefill_bytes += misses * expert_bytes

    @property
    def decode_hit_rate(self) -> float | None:
        routes = self.decode_hits + self.decode_misses
        return self.decode_hits / routes if routes else None


class BudgetStep(NamedTuple):
    """What the planner does with a budget of `least` or more."""

    least: int
    fixed_bytes: int  # beside the slots and the page tables
    most_slots: int = MAX_EXPERTS  # version 1 had no such limit


class Recording:
    """Visit `n` went to `layers[n]` for `experts[starts[n] : starts[n + 1]]`."""

    def __init__(self, header: Record) -> None:
        model, plan = header["model"], header["plan"]
        self.name, self.policy = str(model["name"]), str(header["policy"])
        self.backend, self.budget = str(plan["backend"]), _whole(plan["budget_bytes"], 1)
        host = dict(header.get("host", {}))  # earlier releases did not record it
        self.hardware = str(plan.get("device")), str(host.get("processor"))
        self.most_budget = _whole(host["most_budget_bytes"]) if host else None
        self.per_token = _whole(model["experts_per_token"], 1)
        self.per_layer = [_whole(count) for count in model["experts_per_layer"]]  # 0: elsewhere
        self.expert_bytes = [_whole(size) for size in model["expert_bytes"]]
        self.slot_bytes = [_whole(size, 1) for size in model["slot_bytes"]]
        self.budgets = [BudgetStep(*map(_whole, step)) for step in header["budgets"]]
        self.page_table_ratio = _whole(header["page_table_ratio"], 1)
        keys = ("class_of_layer", "sizes", "counts")
        classes, sizes, counts = (tuple(map(_whole, plan["layout"][key])) for key in keys)
        draft_class = _whole(dict(plan["layout"]).get("draft_class", 0))
        _require(draft_class < len(sizes) and (not draft_class or min(sizes)))
        self.layout = SlotLayout(classes, sizes, counts, draft_class)
        self.version = header["version"]
        self.width = max(self.per_layer)
        lists = self.per_layer, self.expert_bytes, self.slot_bytes, self.layout.class_of_layer
        _require(len(set(map(len, lists))) == 1 and self.budgets)
        _require(len(self.per_layer) * self.width <= MAX_EXPERTS and self.per_token <= self.width)
        _require(len(self.layout.sizes) == len(self.layout.counts))
        for size_class, count in zip(self.layout.class_of_layer, self.per_layer, strict=True):
            _require(self.layout.counts[size_class] or not count)
        _require(self.layout.slots <= sum(self.per_layer))
        _require(not draft_class or self.layout.spares(self.layout.givable) <= MAX_EXPERTS)

        self.layers, self.batches, self.decoding = array("i"), array("i"), array("b")
        self.starts, self.experts, self.counts = array("q", [0]), array("i"), array("i")
        self.served: dict[int, int] = {}  # of the visits that were given up
        self.notes: dict[int, list[Record]] = defaultdict(list)  # ahead of each visit
        self.tally, self.cut_short = Tally(), False
        self.uses = {phase: [0] * (len(self.per_layer) * self.width) for phase in (False, True)}
        self.misses = [0] * (len(self.per_layer) * self.width)
        self.prefill: dict[str, float] = dict.fromkeys(("tokens", *STEP_SUMS), 0)
        self.decode, self.transfers = dict(self.prefill), dict(self.prefill)
        self.decode_steps = 0
        self.decode_segments = 0
        self.loaded: Counter[str] = Counter()
        # While decoding, for each (layer, batch) and count of misses: visits, and their seconds.
        self.timings: dict[tuple[int, int], dict[int, list[float]]] = defaultdict(dict)
        self._rows: list[Record] = []
        self._borrowers = 0
        self._continues = bool(header.get("continues"))  # a later part of a rotating recording

    def add(self, record: Record) -> None:
        """Types of record that this release does not know are passed over."""
        kind = record["type"]
        if kind == "route":
            is_first = self._continues and not self.layers
            if is_first and self._rows and not _is_same_visit(record, self._rows[0]):
                self._rows = []  # their visit began in the part before
            self._rows.append(record)
            _require(record["layer"] == self._rows[0]["layer"])
            if len(self._rows) == _whole(record["batch"], 1):
                self._add_routes(self._rows)
                self._rows = []
            return
        self._rows = []  # an interrupt can come between the rows of a batch
        if kind == "step":
            totals = self.prefill if record["phase"] == "prefill" else self.decode
            for key in STEP_SUMS:
                totals[key] += _amount(record[key])
            segments = record.get("segments", [record])  # version 1: a step is its segment
            if record["phase"] == "decode":
                self.decode_steps += 1
                self.decode_segments += len(segments)
            for segment in segments:
                if segment["committed"] and record["phase"] != "draft":
                    kept = segment["tokens"] - segment["drafted"] + segment["accepted"]
                    totals["tokens"] += _whole(kept)
        elif kind == "transfer":
            for key in ("bytes_read", "seconds"):
                self.transfers[key] += _amount(record[key])
        elif kind == "abort":
            self.served[len(self.layers)] = _whole(record["served"])
            counts = dict(zip(record["experts"], record["counts"], strict=True))
            decoding = bool(record.get("decoding"))
            self._add_visit(record["layer"], counts, _whole(record["batch"], 1), decoding)
        elif kind in ("load", "hint", "drop", "foretell", "guess"):
            self._add_note(record)
        elif kind == "share":
            self.notes[len(self.layers)].append(record | {"size": _whole(record["size"])})
        elif kind == "reclaim" and self._continues and not self._borrowers:
            pass  # its `lend` is in the part before
        elif kind in ("lend", "reclaim", "abandon"):
            self._borrowers += {"lend": 1, "reclaim": -1}.get(kind, 0)
            _require(self._borrowers >= 0)
            _require(kind != "lend" or _whole(record["size"]))
            self.notes[len(self.layers)].append(record)

    def _add_note(self, record: Record) -> None:
        self._check(record["layer"], record["experts"])
        if record["type"] == "load":
            self.loaded[str(record["reason"])] += len(record["read"])
        elif record["type"] == "hint":
            _require(len(record["shares"]) == len(record["experts"]))
            _require(all(0 < share <= 1 for share in record["shares"]))
        self.notes[len(self.layers)].append(record)

    def _add_routes(self, rows: list[Record]) -> None:
        layer, decoding = rows[0]["layer"], rows[0]["phase"] != "prefill"
        counts = Counter([expert for row in rows for expert in row["experts"]])
        missed = [expert for row in rows for expert in row["missed"]]
        self._add_visit(layer, counts, len(rows), decoding)
        self.tally.add(decoding, counts.total(), len(missed), self.expert_bytes[layer])
        base, uses = layer * self.width, self.uses[decoding]
        if self._continues:  # an expert whose first use hits was in the cache when this part began
            unused = [e for e in counts if not any(each[base + e] for each in self.uses.values())]
            if cached := [expert for expert in unused if expert not in missed]:
                note = {"type": "load", "layer": layer, "experts": cached, "reason": "continued"}
                self.notes[0].append(note)
        for expert, count in counts.items():
            uses[base + expert] += count
        for expert in missed:
            _require(expert in counts)
            self.misses[base + expert] += 1
        if decoding:
            timing = self.timings[layer, len(rows)].setdefault(len(missed), [0, 0])
            timing[0] += 1
            timing[1] += _amount(rows[0]["seconds"]) * len(rows)

    def _add_visit(self, layer: int, counts: dict[int, int], batch: int, decoding: bool) -> None:
        experts = sorted(counts)
        self._check(layer, experts)
        _require(min(counts.values()) > 0)
        self.layers.append(layer)
        self.batches.append(batch)
        self.decoding.append(decoding)
        self.experts.extend(experts)
        self.counts.extend(map(counts.__getitem__, experts))
        self.starts.append(len(self.experts))

    def _check(self, layer: int, experts: list[int]) -> None:
        limit = self.per_layer[_whole(layer)]
        _require(all(type(expert) is int and 0 <= expert < limit for expert in experts))


def _is_same_visit(row: Record, other: Record) -> bool:
    return all(row[key] == other[key] for key in ("layer", "phase", "batch"))


def read(path: Path) -> Recording:
    recording, number = None, 0
    try:
        for number, line in enumerate(_lines(path), 1):  # noqa: B007 (an error names it)
            if not recording:
                recording = Recording(_header(path, line))
            elif line.strip():
                try:
                    record = json.loads(line)
                except ValueError:
                    if line.endswith(b"\n") or len(line) == MAX_LINE_BYTES:
                        raise
                    recording.cut_short = True
                else:
                    recording.add(record)
    except OSError as error:
        raise InputError(f"{path} could not be read: {error.strerror}. Check the path.") from error
    except InputError:
        raise
    except zstandard.ZstdError as error:
        raise InputError(f"{path} is damaged after line {number:,}. Record it again.") from error
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
        raise InputError(f"{path} is damaged at line {number:,}. Record it again.") from error
    if not recording:
        raise InputError(f"{path} is empty. Record one with --telemetry FILE.")
    return recording


def _lines(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        source = file
        if file.peek(len(ZSTD_MAGIC)).startswith(ZSTD_MAGIC):
            frames: Any = zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True)
            source = io.BufferedReader(frames)
        while line := source.readline(MAX_LINE_BYTES):
            yield line


def _header(path: Path, line: bytes) -> Record:
    try:
        header = json.loads(line)
    except ValueError:
        header = None
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise InputError(f"{path} is not a recording. Name a file that --telemetry wrote.")
    if header["version"] not in range(1, VERSION + 1):
        raise InputError(
            f"{path} is in format {str(header['version'])[:20]}, and this release reads "
            f"up to {VERSION}. Upgrade dsv41-stream."
        )
    return header


def _require(holds: object) -> None:
    if not holds:
        raise ValueError


def _whole(value: Any, least: int = 0) -> int:
    _require(type(value) is int and least <= value < 1 << 53)
    return int(value)


def _amount(value: float) -> float:
    _require(math.isfinite(value) and value >= 0)
    return value
