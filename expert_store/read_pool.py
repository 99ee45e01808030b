"""The readers' threads, on the queue of csrc/queue.c. A read that goes well never takes the GIL."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from dsv41_stream.common.types import Bytes
from dsv41_stream.errors import ReadError

from . import _store
from .files import ModelFile, Source

THREADS = 12
THREAD_NAME = "dsv41-read"
BACKGROUND_DEPTH = 8  # enough to keep a drive busy; the other threads are free for urgent reads
MAX_HUNG = 3 * THREADS  # threads that are replaced because their read never came back
WAIT_SECONDS = 0.05  # between two checks of Ctrl-C, `cancel` and the reads' time limits
CLOSE_SECONDS = 1.0  # a read that is this old is left behind by `close`

Poll = Callable[[], object]  # raises to stop waiting


class Read(Protocol):
    """A read in progress, with a `Future`'s methods. Use `wait_all`, not `futures.wait`."""

    def result(self, timeout: float | None = None) -> Any: ...
    def exception(self, timeout: float | None = None) -> BaseException | None: ...
    def done(self) -> bool: ...
    def cancel(self) -> bool: ...
    def cancelled(self) -> bool: ...
    def add_done_callback(self, fn: Callable[[Any], object]) -> None: ...


class ExtentRead(NamedTuple):
    """A direct read of whole pages, for a reader thread to do in C."""

    file: ModelFile
    source: Source
    offset: int
    needed: int  # bytes; the last page of a file may be partial
    counted: int  # towards `bytes_read`
    room: Bytes


class RowsRead(NamedTuple):
    """`RowCache.gather_into`, for a reader thread to do in C."""

    file: ModelFile
    source: Source
    cache: _store.Rows
    ids: NDArray[Any]
    order: NDArray[Any]
    out: Bytes


class ReadTimeout(ReadError):
    """A read passed its time limit. The kernel may write to its memory until `is_over`."""

    def __init__(self, file: ModelFile | None, is_hung: Callable[[], bool] = lambda: False) -> None:
        self.file = file
        self._is_hung = is_hung
        problem = "The drive has stopped answering reads"
        if file:
            problem = f"{file.path}: a read got no answer in {file.timeout_seconds:g} s"
        super().__init__(f"{problem}. Check the drive and its cable, then retry.")

    def is_over(self) -> bool:
        return not self._is_hung()


def wait_all(reads: Iterable[Read], poll: Poll | None = None) -> None:
    """Wait until each has ended, however it ends. `poll` is called while one takes long."""
    for read in reads:
        while not read.done():
            try:
                read.exception(WAIT_SECONDS if poll else None)
            except CancelledError:
                break
            except TimeoutError:
                assert poll
                poll()


def timeouts_of(reads: Iterable[Read]) -> list[ReadTimeout]:
    """The errors of those reads that timed out."""
    errors = [read.exception() for read in reads if read.done() and not read.cancelled()]
    return [error for error in errors if isinstance(error, ReadTimeout)]


class Priority(threading.local):
    in_background = False


class _Running(threading.local):
    task: Task | None = None


_running = _Running()


class Task(_store.Job):
    """A `Read` on the pool. Its Python `work` runs only if C could not do the read."""

    file: ModelFile | None = None  # the one that it is reading
    _result: Any = None
    _error: BaseException | None = None

    def __init__(
        self, pool: ReadPool, work: Callable[..., object], arguments: tuple[object, ...]
    ) -> None:
        self._pool = pool
        self.set_work(work, arguments)
        self._callbacks: list[Callable[[Any], object]] = []

    def set_work(self, work: Callable[..., object], arguments: tuple[object, ...]) -> None:
        self._work = work
        self._arguments = arguments

    def run(self, was_read: bool) -> None:
        _running.task = self
        try:
            if not (was_read or self.timed_out()):
                self._result = self._work(*self._arguments)
        except BaseException as error:
            self._error = error
        _running.task = None
        self._arguments = ()
        self.finish()
        self.call_back()
        del self  # an error's traceback holds this frame

    def exception(self, timeout: float | None = None) -> BaseException | None:
        left = math.inf if timeout is None else timeout
        while not self.wait(min(left, WAIT_SECONDS)):
            self._pool.give_up_late_reads()
            if self._pool.has_no_thread_left() and self.withdraw():
                self._error = ReadTimeout(self.file)
                self.call_back()
            left -= WAIT_SECONDS
            if left <= 0 and not self.done():
                raise TimeoutError
        if self.timed_out():
            return ReadTimeout(self.file, self.is_hung)
        if self.cancelled():
            raise CancelledError
        return self._error

    def result(self, timeout: float | None = None) -> Any:
        if error := self.exception(timeout):
            try:
                raise error
            finally:
                del self, error  # as in `run`
        return self._result

    def cancelled(self) -> bool:
        return super().cancelled() and not (self._error or self.timed_out())

    def cancel(self) -> bool:
        if not self.withdraw():
            return False
        self.call_back()
        return True

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        self._callbacks.append(fn)
        if not self.ask_for_callback():
            self.call_back()

    def call_back(self) -> None:
        while self._callbacks:
            with suppress(IndexError):  # two threads may be here, and only one gets each
                self._callbacks.pop()(self)


@contextmanager
def reading(file: ModelFile) -> Iterator[None]:
    """Wrap a read made in Python. On a reader thread, the file's time limit then applies."""
    task = _running.task
    if task is None:
        yield
        return
    task.file = file
    task.set_reading(True)
    try:
        yield
    finally:
        task.set_reading(False)
        if task.timed_out():  # nobody wants the rest of the task's work
            raise ReadTimeout(file)


class ReadPool:
    """Urgent work goes before background work, and each in the order that it came.

    A read cannot be interrupted. One that passes its file's time limit fails for whoever waits
    for it, and a new thread takes the place of the one that is stuck in it.
    """

    def __init__(self, on_timeout: Callable[[ReadTimeout], object]) -> None:
        self.priority = Priority()
        self.queue = _store.Queue(BACKGROUND_DEPTH)
        self.count = self.queue.count
        self.check_at = self.queue.check_at
        self._on_timeout = on_timeout
        self._threads: list[threading.Thread] = []
        self._hung: list[Task] = []
        self._lock = threading.Lock()
        self._closed = False

    def submit(
        self,
        work: Callable[..., object],
        *arguments: object,
        direct: ExtentRead | RowsRead | None = None,
    ) -> Read:
        """Queue `work`. Given `direct`, C tries that read first, and `work` is the fallback."""
        self.start_threads()
        task = Task(self, work, arguments)
        if direct:
            task.file = direct.file
            prepare = task.read_extent if isinstance(direct, ExtentRead) else task.read_rows
            prepare(*direct[1:])
        task.submit(self.queue, self.priority.in_background)
        return task

    def start_threads(self) -> None:
        if len(self._threads) >= THREADS and not self._hung:
            return
        with self._lock:
            self._hung = [task for task in self._hung if task.is_hung()]
            wanted = THREADS + min(len(self._hung), MAX_HUNG)
            while len(self._threads) < wanted and not self._closed:
                name = f"{THREAD_NAME}_{len(self._threads)}"
                thread = threading.Thread(target=_serve, args=[self.queue], name=name, daemon=True)
                thread.start()
                self._threads.append(thread)

    def longest_read_seconds(self) -> float:
        """The age of the oldest read that is under way and has not been given up."""
        return max((seconds for _, seconds in self.queue.reading()), default=0.0)

    def give_up_late_reads(self, limit: float | None = None) -> None:
        """Fails the reads that are older than `limit`, or than their file's own."""
        for task, seconds in self.queue.reading():
            if seconds < (limit or task.file.timeout_seconds) or not task.give_up():
                continue
            with self._lock:
                self._hung.append(task)
            if not limit:
                self._on_timeout(ReadTimeout(task.file, task.is_hung))
            task.call_back()
        if self._hung:
            self.start_threads()

    def hung_files(self) -> list[ModelFile]:
        """Those with a read that has passed its time limit, and has still not come back."""
        self.give_up_late_reads()
        return [task.file for task in self._hung if task.file and task.is_hung()]

    def has_no_thread_left(self) -> bool:
        return len(self._hung) >= len(self._threads)

    def close(self) -> None:
        """Cancels what has not started, and waits for the rest unless a read hangs."""
        with self._lock:
            self._closed = True
        self.queue.close()
        while alive := [thread for thread in self._threads if thread.is_alive()]:
            self.give_up_late_reads(CLOSE_SECONDS)
            if len(alive) <= sum(task.is_hung() for task in self._hung):
                break
            alive[0].join(WAIT_SECONDS)
        self.queue.close()  # lets go of those that ended meanwhile


def _serve(queue: _store.Queue) -> None:
    while job := queue.serve():
        Task.run(*job)
        del job  # an idle thread keeps no buffer alive
