"""Drives that only keep time, behind a stand-in for the pool of reader threads."""

import heapq
import itertools
import math
from collections import deque
from concurrent.futures import CancelledError
from time import thread_time
from typing import NamedTuple

import constants
from clock import Spans

from dsv41_stream.expert_store.memory import PAGE
from dsv41_stream.expert_store.read_pool import BACKGROUND_DEPTH, THREADS, Priority

ROWS_IN_FLIGHT = 256  # for one thread, as in csrc/rows.c


class Drive:
    """A read takes one of a few places for its latency. Its bytes then wait their turn."""

    def __init__(self):
        self.busy = Spans()
        self._places = Spans()

    def read(self, time, count, size):
        """When these reads, of `size` bytes in all, will have ended."""
        in_places = count * constants.READ_SECONDS / constants.READS_AT_ONCE
        last_begins = self._places.add(time, in_places)
        first_arrives = last_begins - in_places + constants.READ_SECONDS
        transferred = self.busy.add(first_arrives, transfer_seconds(count, size))
        return max(transferred, last_begins + constants.READ_SECONDS)


def transfer_seconds(count, size):
    return max(size / constants.DRIVE_BYTES_PER_SECOND, count / constants.READS_PER_SECOND)


class TaskStep(NamedTuple):
    """What a reader thread does next. It ends when all of these have."""

    not_before: float = 0.0  # the time of a device's event
    processor_seconds: float = 0.0
    reads: int = 0
    size: int = 0
    drive: int = 0


class Task:
    """A `Read`. Its work is done at once, and its steps then take their modelled time."""

    def __init__(self, pool, steps, in_background):
        self._pool = pool
        self.steps = steps
        self.in_background = in_background
        self.ended = False
        self._cancelled = False

    def done(self):
        self._pool.catch_up()
        return self.ended

    def exception(self, timeout=None):
        if self._cancelled:
            raise CancelledError
        if not self.done() and not self._pool.wait(self, timeout):
            raise TimeoutError

    result = exception

    def cancel(self):
        if self._pool.withdraw(self):
            self._cancelled = True
            self.ended = True
        return self._cancelled

    def cancelled(self):
        return self._cancelled


class Pool:
    """`ReadPool`'s threads and its two priorities, as a queue of events."""

    def __init__(self, clock, drives):
        self.priority = Priority()
        self.drives = [Drive() for _ in range(drives)]
        self.row_seconds = 0.0  # of the drive's time
        self.noted = None  # the steps of the work that is being submitted
        self._clock = clock
        self._bytes_read = 0
        self._urgent = deque()
        self._background = deque()
        self._running = []  # a heap of (the end of its step, number, task)
        self._numbers = itertools.count()
        self._shared = (None, deque())  # the latest work, and its steps

    def count(self, size):
        self._bytes_read += size
        return self._bytes_read

    def check_at(self, total):
        pass

    def close(self):
        pass

    def start_threads(self):
        pass

    def hung_files(self):
        return []

    def longest_read_seconds(self):
        return 0.0

    def has_no_thread_left(self):
        return False

    def submit(self, work, *arguments, direct=None):
        with self._clock:
            # Threads that are given the same work take its pieces in turn.
            latest, steps = self._shared
            self.noted = steps if work == latest and not arguments else deque()
            self._shared = (work, self.noted)
            work(*arguments)
            task = Task(self, self.noted, self.priority.in_background)
            self.noted = None
            self.catch_up()
            (self._background if task.in_background else self._urgent).append(task)
            self._start_tasks(self._clock.now)
        return task

    def note_read(self, size, drive=0):
        self.noted.append(TaskStep(reads=1, size=size, drive=drive))

    def note_rows(self, gather, row_bytes):
        """Really runs `gather`, on the sparse file, for its misses and its processor time."""
        before = self._bytes_read
        began = thread_time()
        gather()
        seconds = thread_time() - began
        misses = (self._bytes_read - before) // row_bytes
        if not misses:
            self.noted.append(TaskStep(processor_seconds=seconds))
        for first in range(0, misses, ROWS_IN_FLIGHT):
            reads = min(ROWS_IN_FLIGHT, misses - first)
            size = reads * (PAGE + row_bytes)  # whole pages, on average
            self.row_seconds += transfer_seconds(reads, size)
            self.noted.append(TaskStep(0.0, seconds * reads / misses, reads, size))

    def catch_up(self):
        with self._clock:
            while self._running and self._running[0][0] <= self._clock.now:
                self._next_event()

    def wait(self, task, timeout):
        """Whether the task ended in time. Waiting for one makes it urgent."""
        with self._clock:
            deadline = self._clock.now + (math.inf if timeout is None else timeout)
            if self.withdraw(task):
                task.in_background = False
                self._urgent.append(task)
                self._start_tasks(self._clock.now)
            while not task.ended and self._running[0][0] <= deadline:
                self._clock.wait_until(self._next_event())
            self._clock.sleep_until(self._clock.now if task.ended else deadline)
        return task.ended

    def withdraw(self, task):
        """Whether it had yet to start."""
        with self._clock:
            self.catch_up()
            queue = self._background if task.in_background else self._urgent
            is_queued = task in queue
            if is_queued:
                queue.remove(task)
        return is_queued

    def _next_event(self):
        time, _, task = heapq.heappop(self._running)
        self._next_step(time, task)
        self._start_tasks(time)
        return time

    def _start_tasks(self, time):
        while len(self._running) < THREADS:
            in_background = sum(task.in_background for _, _, task in self._running)
            if self._urgent:
                self._next_step(time, self._urgent.popleft())
            elif self._background and in_background < BACKGROUND_DEPTH:
                self._next_step(time, self._background.popleft())
            else:
                return

    def _next_step(self, time, task):
        if not task.steps:
            task.ended = True
            return
        step = task.steps.popleft()
        end = max(time + step.processor_seconds, step.not_before)
        if step.reads:
            end = max(end, self.drives[step.drive].read(time, step.reads, step.size))
        heapq.heappush(self._running, (end, next(self._numbers), task))
