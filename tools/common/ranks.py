"""On several machines, a verb does not outlive the other ranks."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from dsv41_stream import Engine, StreamError

GRACE_SECONDS = 1.0  # for failed requests to be answered, before the verb is interrupted
_WATCH_SECONDS = 0.2


class _Interrupted(SystemExit):
    """A SystemExit, so that neither an event loop nor a chat's own handlers catch it."""


def _interrupt(number: int, frame: object) -> None:
    raise _Interrupted


@contextmanager
def ending_with_peers(engine: Engine) -> Iterator[None]:
    """Once a rank is lost, interrupt the verb and raise the cause.

    Otherwise a server or a chat would wait on, with nothing to answer with.
    """
    ended = threading.Event()
    verb_thread = threading.get_ident()

    def watch() -> None:
        while not ended.wait(_WATCH_SECONDS):
            if engine.failure and not ended.wait(GRACE_SECONDS):
                signal.pthread_kill(verb_thread, signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, _interrupt)
    watcher = threading.Thread(target=watch, name="peers", daemon=True)
    watcher.start()
    try:
        yield
    except (_Interrupted, StreamError):
        if not engine.failure:
            raise
    finally:
        ended.set()
        watcher.join()
        signal.signal(signal.SIGUSR1, previous)
    if failure := engine.failure:
        raise StreamError(failure)
