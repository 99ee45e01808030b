"""The part of a backend that a model's own host code may call."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from numpy.typing import NDArray

from dsv41_stream.common.types import Bytes

from .ops import Op
from .views import View


class Device(Protocol):
    """Every `Backend` is one. See that class for what each method promises."""

    def compile(self, ops: Sequence[Op], *, decoding: bool) -> Callable[[], None]: ...

    def read(self, view: View) -> Bytes: ...

    def write(self, view: View, rows: NDArray[Any]) -> None: ...

    def finish(self) -> None: ...
