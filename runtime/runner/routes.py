"""Brings a layer's routes to the host, and counts them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
from numpy.typing import NDArray

from dsv41_stream.common.types import Bytes
from dsv41_stream.expert_store.arena import ExpertId
from dsv41_stream.runtime.backends.base import Backend
from dsv41_stream.runtime.graph.batch import MAX_DECODE_ROWS
from dsv41_stream.runtime.graph.views import View

ONE_COPY_BYTES = 4096  # a GPU's copy costs the same up to this size


def start_reads(backend: Backend, views: Sequence[View]) -> Callable[[], list[Bytes]]:
    """`start_read` for unpadded views of 32-bit values. Close neighbours share one copy."""
    first = min(view.offset for view in views)
    size = max(view.offset + view.rows * view.stride for view in views) - first
    if size > ONE_COPY_BYTES:
        reads = [backend.start_read(view) for view in views]
        return lambda: [finish_read() for finish_read in reads]
    read = backend.start_read(views[0]._replace(offset=first, rows=1, cols=size // 4, stride=size))

    def finish() -> list[Bytes]:
        [data] = read()
        return [data[v.offset - first :][: v.rows * v.stride].reshape(v.rows, -1) for v in views]

    return finish


def tally(expert_ids: NDArray[np.int32]) -> tuple[list[ExpertId], list[int]]:
    """The distinct experts, ascending, and how many tokens chose each."""
    if len(expert_ids) == 1:
        return expert_ids[0].tolist(), [1] * expert_ids.size
    if len(expert_ids) <= MAX_DECODE_ROWS:  # numpy would release the GIL
        uses = Counter(cast(list[ExpertId], expert_ids.reshape(-1).tolist()))
        ascending = sorted(uses)
        return ascending, [uses[expert] for expert in ascending]
    counts = np.bincount(expert_ids.reshape(-1))
    experts = counts.nonzero()[0]
    return cast(list[ExpertId], experts.tolist()), counts[experts].tolist()


def likeliest_first(expert_ids: NDArray[np.int32]) -> list[ExpertId]:
    experts, counts = tally(expert_ids)
    return [experts[i] for i in np.argsort(np.negative(counts), kind="stable")]
