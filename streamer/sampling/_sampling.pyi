from typing import Any

from numpy.typing import NDArray

def draw(
    logits: NDArray[Any],
    scratch: NDArray[Any],
    highest: float,
    temperature: float,
    widest_gap: float,
    top_k: int,
    top_p: float,
    random: float,
    /,
) -> int:
    """The token that `random`, from 0 to 1, picks. `highest` must be the finite maximum."""

def argmax(logits: NDArray[Any], /) -> int:
    """The lowest id with the highest logit, or the first NaN."""

def all_finite(logits: NDArray[Any], /) -> bool: ...
