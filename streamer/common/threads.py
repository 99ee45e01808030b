"""Keeps background threads from slowing the engine's thread."""

import ctypes

_PR_SET_TIMERSLACK = 29
_SLACK_NANOSECONDS = 2_000_000
_libc = ctypes.CDLL(None)


def lower_gil_priority() -> None:
    """Make the calling thread wait up to 2 ms longer before it forces another to yield the GIL.

    A thread takes the GIL as soon as it is free, and demands it when a timer expires. This lets the
    kernel run that thread's timers late. It affects no other thread.
    """
    _libc.prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(_SLACK_NANOSECONDS))
