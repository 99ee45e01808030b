from typing import Any

from numpy.typing import NDArray

def supports(path: str, /) -> bool: ...
def create(
    path: str,
    threads: int,
    work: NDArray[Any],
    dense: NDArray[Any],
    slots: NDArray[Any],
    slot_table: NDArray[Any],
    grids: bytes,
    scratch: NDArray[Any],
    /,
) -> object: ...
def run(runner: object, program: bytes, segments: tuple[tuple[Any, int, int], ...], /) -> None: ...
def quantize(
    path: str, buffer: NDArray[Any], start: int, blocks: int, source_dtype: int, dtype: int, /
) -> None: ...
def decode_loop(
    runner: object, stages: bytes, segments: tuple[Any, ...], visits: object, first: int, /
) -> tuple[int, bool]: ...
def set_timers(runner: object, timers: object, /) -> None: ...
