"""Graceful shutdown: on a signal, the command closes its engine, which saves its state.

Only the command line uses this. The library installs no signal handlers.
"""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType

from dsv41_stream import Engine

Handler = Callable[[int, FrameType | None], object]

# The signals that end a process by default, except SIGKILL, SIGINT and those of a crash.
ENDING = (
    signal.SIGHUP,
    signal.SIGTERM,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
    signal.SIGVTALRM,
    signal.SIGXCPU,
    signal.SIGPWR,
)


class Stopped(SystemExit):
    """Raised in the main thread by one of `ENDING`.

    As a SystemExit, it passes through event loops and a chat's own error handling.
    """

    def __init__(self, number: int) -> None:
        self.status = 128 + number  # as a shell reports a process that the signal killed
        super().__init__(self.status)


def _raise_stopped(number: int, frame: FrameType | None) -> None:
    if not isinstance(sys.exception(), Stopped):  # a second one must not cut the cleanup short
        raise Stopped(number)


@contextmanager
def stopping_at_signals() -> Iterator[None]:
    """Make each signal that would kill the process raise `Stopped` instead.

    An ignored signal, such as SIGHUP under `nohup`, stays ignored.
    """
    fatal = [number for number in ENDING if signal.getsignal(number) == signal.SIG_DFL]
    with _handled(fatal, _raise_stopped):
        yield


@contextmanager
def stopping_by(handler: Handler) -> Iterator[None]:
    """Make Ctrl-C and the `ENDING` signals call `handler`, which should end the command.

    If it was called, they are ignored after the block, so that the last save can finish.
    """
    numbers = _not_ignored()
    received: list[int] = []

    def receive(number: int, frame: FrameType | None) -> None:
        received.append(number)
        handler(number, frame)

    with _handled(numbers, receive, then_ignored=lambda: bool(received)):
        yield


@contextmanager
def closing_undisturbed(engine: Engine) -> Iterator[None]:
    """Close the engine after the block. Signals are held back until it has closed."""
    try:
        yield
    finally:
        held: list[int] = []
        with _handled(_not_ignored(), lambda number, frame: held.append(number)):
            engine.close()
        if held:
            signal.raise_signal(held[0])


def _not_ignored() -> list[int]:
    numbers = (signal.SIGINT, *ENDING)
    return [number for number in numbers if signal.getsignal(number) not in (signal.SIG_IGN, None)]


@contextmanager
def _handled(
    numbers: Iterable[int], handler: Handler, then_ignored: Callable[[], bool] = lambda: False
) -> Iterator[None]:
    """Install `handler`, then restore the earlier ones. A newly ignored signal stays ignored."""
    if threading.current_thread() is not threading.main_thread():  # only it receives signals
        yield
        return
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in before.items():
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, signal.SIG_IGN if then_ignored() else earlier)
