"""Type aliases that every layer shares."""

import os
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
Progress = Callable[[int, int], object]  # called with (done, total)
FilePath = str | os.PathLike[str]
