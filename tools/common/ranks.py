"""On several machines, a verb does not outlive the other ranks."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from dsv41_stream import Engine, StreamError

LAST_WORDS_SECONDS = 1.0  # for failed requests to be answered, before the verb is interrupted
_WATCH_SECONDS = 0.2


class _Interrupted(SystemExit):
    """Of this kind, so that it passes through an event loop and a chat's own handlers."""


def _interrupt(number: int, frame: object) -> None:
    raise _Interrupted


@contextmanager
def ending_with_peers(engine: Engine) -> Iterator[None]:
    """Once a rank is lost, ends the verb and raises the cause.

    Otherwise a server or a chat would wait on, with nothing to answer with.
    """
    core = engine._core
    if not core.loaded.member:
        yield
        return
    ended = threading.Event()
    verb_thread = threading.get_ident()

    def watch() -> None:
        while not ended.wait(_WATCH_SECONDS):
            if core.stopped.is_set() and not ended.wait(LAST_WORDS_SECONDS):
                signal.pthread_kill(verb_thread, signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, _interrupt)
    watcher = threading.Thread(target=watch, name="peers", daemon=True)
    watcher.start()
    try:
        yield
    except (_Interrupted, StreamError):
        if not core.stopped.is_set():
            raise
    finally:
        ended.set()
        watcher.join()
        signal.signal(signal.SIGUSR1, previous)
    if core.stopped.is_set():
        raise StreamError(str(core.stopped_by)) from core.stopped_by
