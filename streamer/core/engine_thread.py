"""The one thread that opens, runs and closes an engine. Other threads only post to its inbox."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future

from dsv41_stream.common.types import FilePath
from dsv41_stream.config import EngineConfig
from dsv41_stream.distributed.messages import Finished
from dsv41_stream.errors import Cancelled, InputError, StreamError

from .job import Job
from .lifecycle import Callbacks, Lifecycle
from .sequence import SequenceState


class EngineThread:
    """Starts the thread, and returns once the model has loaded.

    It takes no lock, so a signal handler or a finalizer may call `post` and `close`.
    """

    def __init__(self, path: FilePath, config: EngineConfig, callbacks: Callbacks) -> None:
        self.closing = False
        # Set once no job can run any more: why the engine died, or None if it was closed.
        self.ended: Future[str | None] = Future()
        self.ended.set_running_or_notify_cancel()  # so that no waiter can cancel it
        self._life: Lifecycle | None = None
        self._inbox: queue.SimpleQueue[Job | SequenceState | None] = queue.SimpleQueue()
        self._stopped = False
        self._why_closed = "The engine is closed. Open another."
        self._close_error: Exception | None = None

        def progress(done: int, total: int) -> None:
            if self.closing:
                raise Cancelled("The engine was closed.")
            callbacks.progress(done, total)

        def load() -> Lifecycle:
            guarded = callbacks._replace(progress=progress)
            return Lifecycle(path, config, guarded, lambda: self.closing, self.wake)

        opened: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=self._run, args=(load, opened), name="dsv41-engine", daemon=True
        )
        self._thread.start()
        try:
            if error := opened.get():
                raise error
        except BaseException:
            self.close()
            raise

    @property
    def life(self) -> Lifecycle:
        """The open engine. Other threads may only read from it. Raises InputError once closed."""
        life = self._life
        self.check_open()
        assert life
        return life

    def check_open(self) -> None:
        if self.closing:
            raise InputError(self._why_closed)

    def follow_rank_0(self) -> None:
        """On any other rank: waits until rank 0 closes its engine, and then closes this one."""
        life = self.life
        if life.answers:
            return
        self._why_closed = "Only rank 0 answers. Use the engine there, where RANK is 0."
        try:
            life.stopped.wait()
        finally:
            self.close()
        if life.stopped_by and not isinstance(life.stopped_by, Finished):
            raise life.stopped_by

    def submit(self, job: Job) -> None:
        if failure := self.life.failure:
            raise StreamError(failure)
        if not self._thread.is_alive() and not self._stopped:
            raise StreamError("An engine does not survive a fork. Open it in the child process.")
        self.post(job)

    @property
    def _is_in_callback(self) -> bool:
        life = self._life
        return threading.current_thread() is self._thread or bool(
            life and life.kept.helpers.is_current
        )

    def check_may_wait(self) -> None:
        """Raises inside a callback, where waiting for the engine would deadlock."""
        if self._is_in_callback:
            raise InputError("A callback cannot run the engine. Call it once the step has ended.")

    def abort(self, job: Job) -> None:
        """Cancel a job. It is `finished` soon after, whether or not it was ever submitted."""
        job.aborted = True
        self.post(job)

    def wake(self) -> None:
        self._inbox.put(None)

    def post(self, message: Job | SequenceState) -> None:
        self._inbox.put(message)
        if self._stopped:
            self._refuse_the_rest()

    def close(self, wait: bool = True) -> None:
        """Close the engine, and wait for its thread unless a callback is the caller."""
        self.closing = True
        self.wake()
        if wait and not self._is_in_callback:
            self._thread.join()
            error = self._close_error
            self._close_error = None
            if error:
                raise error

    def _run(
        self, load: Callable[[], Lifecycle], opened: queue.SimpleQueue[BaseException | None]
    ) -> None:
        try:
            self._life = life = load()
        except BaseException as error:
            opened.put(error)
            return
        opened.put(None)
        try:
            self._loop(life)
            life.close()
        except Exception as error:
            self._close_error = None if life.failure else error
        finally:
            self._life = None  # so that a caller who keeps the engine keeps none of its memory
            self._stopped = True
            self._refuse_the_rest()
            self._announce_end(None)

    def _announce_end(self, failure: str | None) -> None:
        if not self.ended.done():
            self.ended.set_result(failure)

    def _loop(self, life: Lifecycle) -> None:
        busy = True
        while not self.closing:
            try:
                if not busy:
                    self._sleep(life)
                while not self._inbox.empty():
                    self._deliver(life, self._inbox.get())
                busy = not (life.failure or self.closing) and life.step()
            except BaseException as error:
                life.stop(error)
                self._announce_end(life.failure)

    def _sleep(self, life: Lifecycle) -> None:
        timeout = None if life.failure else life.sleep_seconds()
        try:
            message = self._inbox.get(timeout=timeout)
        except queue.Empty:
            return
        self._deliver(life, message)

    def _deliver(self, life: Lifecycle, message: Job | SequenceState | None) -> None:
        if message is not None and not life.failure:
            life.receive(message)
        elif isinstance(message, Job):
            message.finish(StreamError(life.failure))

    def _refuse_the_rest(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                if isinstance(message := self._inbox.get_nowait(), Job):
                    message.finish(Cancelled("The engine was closed."))
