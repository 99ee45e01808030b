"""What ranks send each other, and the checks that it passes when it arrives."""

from __future__ import annotations

from array import array
from dataclasses import dataclass
from typing import Any

import numpy as np

from dsv41_stream.common.types import Bytes
from dsv41_stream.errors import DeviceError
from dsv41_stream.runtime.graph.batch import MAX_DECODE_ROWS, Batch, Phase, Segment
from dsv41_stream.runtime.graph.wave import MAX_WAVE_CHECKPOINTS, SPARE_ROWS
from dsv41_stream.runtime.models.base import Network

NO_PAYLOAD: Bytes = np.zeros(0, np.uint8)
MAX_ID = 1 << 62


@dataclass(eq=False)
class Message:
    header: dict[str, Any]  # JSON. "op" says what to do, and "kv" to which contexts
    payload: Bytes

    @classmethod
    def of(cls, op: str, *kv_ids: int, payload: Bytes = NO_PAYLOAD, **fields: Any) -> Message:
        return cls({"op": op, "kv": list(kv_ids), **fields}, payload)

    @property
    def op(self) -> str:
        return str(self.header.get("op"))

    @property
    def kv_ids(self) -> list[int]:
        return numbers(self.header.get("kv"), "contexts", 0, MAX_ID)

    def number(self, name: str, high: int = MAX_ID) -> int:
        return numbers([self.header.get(name)], name, 0, high)[0]


class PeerError(DeviceError):
    """Another rank was lost, has stopped, or sent what it should not have."""


class Finished(PeerError):
    """Rank 0 has closed its engine. For the other ranks, that is the ordinary end."""


class BadMessage(Exception):
    """It says what was wrong. Whoever knows the sender makes a `PeerError` of it."""

    def blaming(self, rank: int) -> PeerError:
        return PeerError(f"Rank {rank} sent a message with bad {self}. Is the link private?")


def require(holds: object, what: str) -> None:
    if not holds:
        raise BadMessage(what)


def numbers(values: Any, what: str, low: int, high: int) -> list[int]:
    require(isinstance(values, list), what)
    require(all(type(value) is int and low <= value <= high for value in values), what)
    return list(values)


def encode_batch(batch: Batch) -> dict[str, Any]:
    segments = [
        {
            "position": segment.position,
            "token_ids": list(segment.token_ids),
            "earlier_ids": list(segment.earlier_ids),
            "num_draft_tokens": segment.num_draft_tokens,
            "logits_from": segment.logits_from,
            "checkpoints": list(segment.checkpoints),
            "tail_start": segment.tail_start,
            "next_ids": list(segment.next_ids),
        }
        for segment in batch.segments
    ]
    return {"phase": batch.phase.value, "segments": segments}


def decode_batch(message: Message, network: Network) -> Batch:
    """Only a batch that fits the workspaces and the caches of `network` gets through."""
    kv_ids = message.kv_ids
    phase = message.header.get("phase")
    listed: Any = message.header.get("segments")
    require(phase in (Phase.PREFILL, Phase.DECODE), "phase")
    require(isinstance(listed, list) and len(listed) == len(kv_ids) == len(set(kv_ids)), "segments")
    segments = [_decode_segment(*pair, network) for pair in zip(kv_ids, listed, strict=True)]
    batch = Batch(Phase(str(phase)), tuple(segments))
    if batch.phase is Phase.DECODE:
        require(0 < batch.num_rows <= MAX_DECODE_ROWS, "rows")
        require(all(len(segment.token_ids) <= SPARE_ROWS for segment in segments), "rows")
        require(not any(segment.image_rows or segment.checkpoints for segment in segments), "rows")
        return batch
    require(len(segments) == 1, "segments")
    require(batch.num_rows <= max(network.sizes.wave, MAX_DECODE_ROWS), "rows")
    [segment] = segments
    lengths = segment.checkpoints
    require(lengths and list(lengths) == sorted(set(lengths)), "checkpoints")
    require(segment.position < lengths[0] and segment.end <= lengths[-1], "checkpoints")
    require(sum(length < segment.end for length in lengths) <= MAX_WAVE_CHECKPOINTS, "checkpoints")
    return batch


def _decode_segment(kv_id: int, fields: Any, network: Network) -> Segment:
    require(isinstance(fields, dict), "segments")
    context_length = network.sizes.context_length

    def ids(name: str) -> array[int]:
        """Those of an image are negative."""
        return array("i", numbers(fields.get(name), name, -1 << 31, network.model.vocab_size - 1))

    def length(name: str) -> int:
        return numbers([fields.get(name)], name, 0, context_length)[0]

    token_ids = ids("token_ids")
    segment = Segment(
        kv_id=kv_id,
        position=length("position"),
        token_ids=token_ids,
        earlier_ids=ids("earlier_ids"),
        num_draft_tokens=length("num_draft_tokens"),
        logits_from=length("logits_from"),
        checkpoints=tuple(numbers(fields.get("checkpoints"), "checkpoints", 0, context_length)),
        tail_start=length("tail_start"),
        next_ids=ids("next_ids"),
        image_rows=[0.0 for token in token_ids if token < 0],  # rank 0 has embedded them
    )
    require(len(segment.next_ids) <= max(network.sizes.wave, MAX_DECODE_ROWS), "next_ids")
    require(segment.num_draft_tokens < len(segment.token_ids), "rows")
    require(len(segment.earlier_ids) <= segment.position, "earlier_ids")
    require(segment.end <= context_length, "position")
    return segment
