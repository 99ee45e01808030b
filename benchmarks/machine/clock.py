"""The modelled time, and when each part of the machine was busy."""

from time import thread_time

import numpy as np

SHADES = " ░▒▓█"


class Spans:
    """Stretches of time, in order, that do not overlap."""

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

    The stand-ins do their own work inside `with clock:`, which stops it.
    """

    def __init__(self):
        self.busy = Spans()
        self.now = 0.0  # current while it is stopped
        self._stops = 0
        self._started = thread_time()

    def __enter__(self):
        if not self._stops:
            self.now = self.busy.add(self.now, thread_time() - self._started)
        self._stops += 1

    def __exit__(self, *exception):
        self._stops -= 1
        if not self._stops:
            self._started = thread_time()

    def read(self):
        """In place of `perf_counter`."""
        with self:
            return self.now

    def wait_until(self, time):
        with self:
            self.now = max(self.now, time)
