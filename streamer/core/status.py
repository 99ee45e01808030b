"""The states of a job, and every transition between them."""

from __future__ import annotations

import enum


class Status(enum.Enum):
    WAITING = enum.auto()  # for a context
    STARTING = enum.auto()  # it is getting its context, or it is a command that runs
    PREFILLING = enum.auto()
    DECODING = enum.auto()
    PREEMPTED = enum.auto()  # a stalled chat, whose context went to another job
    DRAINING = enum.auto()  # `generate` has made its last token, and lasts until that is read
    COMPLETE = enum.auto()
    CANCELLED_IN_PREFILL = enum.auto()  # a chat's retry may go on from there
    FAILED = enum.auto()
    FINISHED = enum.auto()  # the engine has let go of it, and has told its caller


# A job that has one of these gives its context back once the current step is over.
ENDED = frozenset({Status.COMPLETE, Status.CANCELLED_IN_PREFILL, Status.FAILED})

_NEXT = {
    Status.WAITING: {Status.STARTING, Status.FAILED},
    Status.STARTING: {Status.PREFILLING, Status.DECODING, Status.COMPLETE, Status.FAILED},
    Status.PREFILLING: {Status.DECODING, Status.CANCELLED_IN_PREFILL, Status.FAILED},
    Status.DECODING: {Status.PREEMPTED, Status.DRAINING, Status.COMPLETE, Status.FAILED},
    Status.PREEMPTED: {Status.STARTING, Status.COMPLETE, Status.FAILED},
    Status.DRAINING: {Status.COMPLETE, Status.FAILED},
    Status.COMPLETE: {Status.FINISHED, Status.FAILED},
    Status.CANCELLED_IN_PREFILL: {Status.FINISHED},
    Status.FAILED: {Status.FINISHED},
    Status.FINISHED: set(),
}


def check_transition(old: Status, new: Status) -> None:
    assert new in _NEXT[old], f"a job cannot go from {old.name} to {new.name}"
