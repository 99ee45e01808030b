"""`Step`: a batch while it runs, with the callbacks that take its results."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field

from dsv41_stream.common.types import Floats
from dsv41_stream.expert_store.telemetry import SegmentRecord, StepRecord
from dsv41_stream.runtime.backends.base import (
    BoundSegment,
    State,
)
from dsv41_stream.runtime.graph.batch import Batch
from dsv41_stream.runtime.graph.views import View
from dsv41_stream.runtime.models.base import Network

from .table_rows import Fetched

Poll = Callable[[], object]  # raises to cancel
TakeLogits = Callable[[int, Floats], object]  # a batch row, and [rows from it on, vocab]
SaveRing = Callable[[int, View, int], object]  # a segment's number, a ring, a checkpoint's length
Pauses = Generator[None, None, None]  # work that yields wherever it can be paused


def ignore(*arguments: object) -> None:
    pass


@dataclass
class Step:
    """A batch in progress."""

    batch: Batch
    bound: list[BoundSegment]
    record: StepRecord
    poll: Poll = ignore
    take_logits: TakeLogits = ignore
    save_ring: SaveRing = ignore
    share_done: float = 0.0
    segment: int = 0  # in prefill, the one that is bound
    table_rows: dict[int, Fetched] = field(default_factory=dict)  # by Engram table
    # Between pipeline stages. Each is given the network whose workspace the step runs in.
    receive: Callable[[Network], object] | None = None  # writes activations in place of embeddings
    send: Callable[[Network], object] | None = None  # reads them after the last layer

    @classmethod
    def of(cls, batch: Batch, states: Sequence[State]) -> Step:
        bound = []
        records = []
        for segment, state in zip(batch.segments, states, strict=True):
            rows = len(segment.token_ids)
            bound.append(BoundSegment(state, segment.position, rows))
            records.append(
                SegmentRecord(segment.kv_id, segment.position, rows, segment.num_draft_tokens)
            )
        return cls(batch, bound, StepRecord(batch.phase.value, records))
