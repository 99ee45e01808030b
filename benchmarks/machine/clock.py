"""The modelled time, and when each part of the machine was busy."""

from time import thread_time

import constants
import numpy as np

SHADES = " ░▒▓█"


class Spans:
    """Intervals of time, in order, that do not overlap."""

    def __init__(self):
        self._edges = [0.0, 0.0]  # start, end, start, end...

    @property
    def end(self):
        return self._edges[-1]

    def add(self, earliest, seconds):
        """After all the others. Returns its end."""
        if earliest > self.end:
            self._edges += [earliest, earliest]
        self._edges[-1] += seconds
        return self.end

    def seconds_between(self, times):
        """How much of each interval between these times is covered."""
        lengths = np.diff(self._edges, prepend=0)
        lengths[::2] = 0  # the gaps
        return np.diff(np.interp(times, self._edges, lengths.cumsum()))


def shaded(shares):
    return "".join(SHADES[round(share * (len(SHADES) - 1))] for share in shares)


class Clock:
    """The engine thread's time: the processor time that it really takes, and its modelled waits.

    The stand-ins do their own work inside `with clock:`, which stops it. `count_releases()` gives
    this thread's releases of the GIL so far.
    """

    def __init__(self, count_releases=lambda: 0):
        self.busy = Spans()
        self.now = 0.0  # current while it is stopped
        self.releases = 0  # of the GIL, by the engine's own code
        self.has_busy_thread = False  # a Python thread that never sleeps
        self._count_releases = count_releases
        self._held = 0.0  # seconds since the engine last took the GIL
        self._stops = 0
        self._start()

    def _start(self):
        self._releases_before = self._count_releases()
        self._started = thread_time()

    def __enter__(self):
        if not self._stops:
            seconds = thread_time() - self._started
            self.now = self.busy.add(self.now, seconds)
            self._hold(seconds)
            self._release(self._count_releases() - self._releases_before)
        self._stops += 1

    def __exit__(self, *exception):
        self._stops -= 1
        if not self._stops:
            self._start()

    def _hold(self, seconds):
        """A busy thread that has waited for one interval takes the GIL for the next."""
        turns, self._held = divmod(self._held + seconds, constants.GIL_SWITCH_SECONDS)
        self.now += self.has_busy_thread * turns * constants.GIL_SWITCH_SECONDS

    def _release(self, count):
        self.releases += count
        self.now += self.has_busy_thread * count * constants.GIL_SWITCH_SECONDS
        if count:
            self._held = 0.0

    def read(self):
        """In place of `perf_counter`."""
        with self:
            return self.now

    def wait_until(self, time):
        with self:
            self.now = max(self.now, time)

    def poll_until(self, time):
        """A wait that keeps the GIL."""
        with self:
            seconds = max(time - self.now, 0)
            self.now += seconds
            self._hold(seconds)

    def sleep_until(self, time):
        """A wait that gives the GIL up. Only after it does the engine ask for the GIL again."""
        with self:
            self.wait_until(time)
            self._release(1)
