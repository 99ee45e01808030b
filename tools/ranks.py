"""On several machines, a verb does not outlive the other ranks."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from dsv41_stream import Engine, StreamError

LAST_WORDS_SECONDS = 1.0  # for failed requests to be answered, before the verb is interrupted
_WATCH_SECONDS = 0.2


@contextmanager
def ending_with_peers(engine: Engine) -> Iterator[None]:
    """Once a rank is lost, ends the verb as Ctrl-C would, and raises the cause.

    Otherwise a server or a chat would wait on, with nothing to answer with.
    """
    core = engine._core
    if not core.loaded.member:
        yield
        return
    ended = threading.Event()

    def watch() -> None:
        while not ended.wait(_WATCH_SECONDS):
            if core.stopped.is_set() and not ended.wait(LAST_WORDS_SECONDS):
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    # A shell starts background jobs with Ctrl-C ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    watcher = threading.Thread(target=watch, name="peers", daemon=True)
    watcher.start()
    try:
        yield
    except (KeyboardInterrupt, StreamError):
        if not core.stopped.is_set():
            raise
    finally:
        ended.set()
        watcher.join()
        signal.signal(signal.SIGINT, previous)
    if core.stopped.is_set():
        raise StreamError(str(core.stopped_by)) from core.stopped_by
