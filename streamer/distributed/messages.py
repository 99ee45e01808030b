"""What ranks send each other. msgspec checks the types and ranges of what arrives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import numpy as np

from dsv41_stream.common.types import Bytes
from dsv41_stream.errors import DeviceError, StreamError
from dsv41_stream.runtime.graph.batch import MAX_DECODE_ROWS, Batch, Phase, Segment
from dsv41_stream.runtime.graph.wave import MAX_WAVE_CHECKPOINTS, SPARE_ROWS
from dsv41_stream.runtime.models.base import Network

NO_PAYLOAD: Bytes = np.zeros(0, np.uint8)
MAX_COUNT = 1 << 62
MAX_TEXT = 2000
Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_COUNT)]


class Message(msgspec.Struct, tag=True, eq=False):
    """Anything that goes over a link."""


class Heartbeat(Message):
    """Sent on an idle link, so that silence means a lost rank."""


class Goodbye(Message):
    """The last message on a link. It has no reason when rank 0 has closed its engine."""

    reason: str | None
    is_input_error: bool


class Gather(Message):
    """Part of `Peers.gather`: one value for each rank so far."""

    values: list[Any]
    problem: str | None = None  # why one of those ranks cannot wake


class Switch(Message):
    """Rank 0 falls asleep, or wakes. Each rank passes it on, and does the same."""

    asleep: bool
    least_contexts: Count = 1  # that the new plan must have


class Command(Message):
    """Work that rank 0 starts. It passes through every stage, and ends on rank 0 again."""

    id: Count  # increasing. A batch's Begin, Run and Commit share one
    kv_ids: list[Count]  # the contexts that it concerns


class Counters(msgspec.Struct):
    """The fields of `Stats` that rank 0 adds up over all ranks."""

    expert_hits: int = 0
    expert_misses: int = 0
    decode_expert_hits: int = 0
    decode_expert_misses: int = 0
    expert_wait_seconds: float = 0.0
    evictions: int = 0
    row_hits: int = 0
    row_misses: int = 0
    row_wait_seconds: float = 0.0
    bytes_read: int = 0


class Begin(Command):
    """Prepare the KV caches for a batch. Unlike its Run, it never waits for a workspace."""

    batch: Batch


class Run(Command):
    """Run a batch through a stage's layers."""

    payload: Bytes = NO_PAYLOAD  # the activations from the stage before
    skipped: bool = False  # it has failed or was dropped, so no later stage runs it
    error: str | None = None  # from a rank other than 0
    is_read_error: bool = False
    counters: dict[int, Counters] = {}  # by rank


class Commit(Command):
    """End a batch."""

    lengths: list[Count | None]  # each context's new length, or None to keep nothing


class Allocate(Command):
    """Make an empty KV cache."""


class Free(Command):
    """Delete a KV cache."""


class Truncate(Command):
    """Shorten a KV cache."""

    length: Count


class Copy(Command):
    """Copy the start of the first KV cache into the second."""

    length: Count


class KeepCheckpoint(Command):
    """Let a KV cache come back to its present length later."""


class Preload(Command):
    """Start to read every expert."""


class Sync(Command):
    """Do nothing. Once it is back, every rank has finished its Preload."""

    counters: dict[int, Counters] = {}  # by rank


class ReadRows(Command):
    """For a save: rows of an append-only cache. The first stage that has them fills `payload`."""

    cache: Count  # an index into `Network.caches`
    first: Count
    count: Count
    payload: Bytes = NO_PAYLOAD


class WriteRows(ReadRows):
    """For a load: `payload` goes into every stage that has the cache."""


class ReadCheckpoint(Command):
    """For a save: each stage fills its own sliding windows' part of `payload`."""

    index: Count
    payload: Bytes


class WriteCheckpoint(Command):
    """For a load: a `Checkpoint`, with the sliding windows of all stages in `payload`."""

    end: Count
    floor: Count
    top: Count
    is_whole: bool
    is_last: bool  # the last one is the live state
    payload: Bytes


CacheTransfer = ReadRows | WriteRows | ReadCheckpoint | WriteCheckpoint
_BatchCommand = Begin | Run | Commit | Preload | Sync
_CacheCommand = Allocate | Free | Truncate | Copy | KeepCheckpoint | CacheTransfer
_Frame = list[Heartbeat | Goodbye | Gather | Switch | _BatchCommand | _CacheCommand]


class PeerError(DeviceError):
    """Another rank was lost, has stopped, or sent what it should not have."""


class Finished(PeerError):
    """Rank 0 has closed its engine. For the other ranks, that is the ordinary end."""


class CannotWake(StreamError):
    """Some rank could not load after a sleep. All of them know, and stay asleep."""


class BadMessage(Exception):
    """Names the part of a message that is wrong. Whoever knows the sender calls `sent_by`."""

    def sent_by(self, rank: int) -> PeerError:
        return PeerError(f"Rank {rank} sent a message with bad {self}. Is the link private?")


def require(holds: object, what: str) -> None:
    if not holds:
        raise BadMessage(what)


def printable(text: object) -> str:
    """Return `text` shortened and without control characters, for another machine's terminal."""
    return "".join(each if each.isprintable() else " " for each in str(text)[:MAX_TEXT])


def payload_of(message: Message) -> Bytes:
    return getattr(message, "payload", NO_PAYLOAD)


def encode(messages: list[Message]) -> bytes:
    """Return MessagePack with only the size of each payload. The link sends its bytes uncopied."""

    def plain(value: Bytes | Sequence[int]) -> int | list[int]:
        return len(value) if isinstance(value, np.ndarray) else list(value)

    return msgspec.msgpack.encode(messages, enc_hook=plain)


def decode(data: memoryview, max_payload: int) -> list[Message]:
    """Undo `encode`. Only the last message may have a payload, which the link then fills."""

    def empty_payload(kind: type, size: object) -> Bytes:
        if type(size) is not int or not 0 <= size <= max_payload:
            raise BadMessage("sizes")
        return np.empty(size, np.uint8)

    try:
        messages: list[Message] = msgspec.msgpack.decode(data, type=_Frame, dec_hook=empty_payload)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise BadMessage(f"fields ({printable(error)})") from error
    require(messages and not any(len(payload_of(each)) for each in messages[:-1]), "sizes")
    return messages


def check_batch(begin: Begin, network: Network) -> None:
    """Raise BadMessage unless the batch fits the workspaces and the KV caches of `network`."""
    batch = begin.batch
    segments = batch.segments
    require([segment.kv_id for segment in segments] == begin.kv_ids, "contexts")
    require(len(set(begin.kv_ids)) == len(segments), "contexts")
    for segment in segments:
        _check_segment(segment, network)
    if batch.phase is Phase.DECODE:
        require(0 < batch.num_rows <= MAX_DECODE_ROWS, "rows")
        for segment in segments:
            require(len(segment.token_ids) <= SPARE_ROWS and not segment.checkpoints, "rows")
            require(min(segment.token_ids) >= 0, "token ids")
        return
    require(batch.phase is Phase.PREFILL and segments, "phase")
    for segment in segments:
        lengths = segment.checkpoints
        require(lengths and list(lengths) == sorted(set(lengths)), "checkpoints")
        require(segment.position < lengths[0] and segment.end <= lengths[-1], "checkpoints")
        require(sum(end < segment.end for end in lengths) <= MAX_WAVE_CHECKPOINTS, "checkpoints")
    most_rows = max(network.sizes.wave, MAX_DECODE_ROWS)
    require(batch.num_rows <= most_rows and network.fits(segments), "rows")


def _check_segment(segment: Segment, network: Network) -> None:
    most_rows = max(network.sizes.wave, MAX_DECODE_ROWS)
    require(0 <= segment.num_draft_tokens < len(segment.token_ids) <= most_rows, "rows")
    require(len(segment.next_ids) <= most_rows, "rows")
    positions = (segment.end, segment.logits_from, segment.tail_start, *segment.checkpoints)
    require(0 <= min(positions) <= max(positions) <= network.sizes.context_length, "position")
    require(len(segment.earlier_ids) <= segment.position, "position")
    ids = [*segment.earlier_ids, *segment.token_ids, *segment.next_ids]  # an image's are negative
    require(-(1 << 31) <= min(ids) <= max(ids) < network.model.vocab_size, "token ids")
