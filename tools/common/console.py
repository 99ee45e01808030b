"""Notices and progress bars on stderr."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import NoReturn, Self

from tqdm import tqdm

tqdm.monitor_interval = 0  # its thread would wake every 10 s for good. `miniters` replaces it


def notice(text: str) -> None:
    """Print a line on stderr, without breaking a progress bar."""
    tqdm.write(text, file=sys.stderr)


class Progress:
    """A progress bar, called with (done, total). It shows only on a terminal, after 0.5 s."""

    def __init__(
        self, label: str, unit: str = "B", also: Callable[[int, int], object] | None = None
    ) -> None:
        self._also = also  # another listener
        self._label = label
        self._unit = unit
        self._bar: tqdm[NoReturn] | None = None

    def __call__(self, done: int, total: int) -> None:
        if self._also:
            self._also(done, total)
        if self._bar is None:
            self._bar = tqdm(
                desc=self._label,
                total=total,
                unit=self._unit,
                unit_scale=self._unit == "B",
                unit_divisor=1024,
                delay=0.5,
                miniters=1,
                leave=False,
                disable=None,
            )
        self._bar.update(done - self._bar.n)
        if done >= total:
            self.__exit__()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
