"""The roofline: the speeds that memory and disk bandwidth allow, whatever the kernels."""

import threading
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any

import numpy as np

from dsv41_stream.expert_store.memory import PAGE, allocate
from dsv41_stream.runtime.graph.batch import MAX_DECODE_ROWS
from dsv41_stream.runtime.models.base import Model

PROBE_BYTES = 1 << 30  # far more than any cache
STREAMS = 8  # one sequential read leaves a core's memory requests idle
ROUNDS = 5


def memory_bandwidth(threads: int, budget: int) -> float:
    """Bytes a second that `threads` threads read from memory: the best of a few rounds."""
    each = min(PROBE_BYTES, budget // 2) // threads // (STREAMS * PAGE) * STREAMS * PAGE
    start = threading.Barrier(threads)

    def rounds(_: int) -> list[tuple[float, float]]:
        spans = []
        memory = allocate(each)
        memory[:] = 1
        lines = memory.view(np.uint64).reshape(STREAMS, -1, 8)[..., 0]  # a word of each cache line
        for _ in range(ROUNDS):
            start.wait()
            began = perf_counter()
            np.einsum(",".join("i" * STREAMS) + "->", *lines)
            spans.append((began, perf_counter()))
        return spans

    with ThreadPoolExecutor(threads) as pool:
        times = np.array(list(pool.map(rounds, range(threads))))
    return float(each * threads / (times[..., 1].max(0) - times[..., 0].min(0)).min())


def speed_limits(model: Model, report: dict[str, Any], phase: str) -> dict[str, Any]:
    """A phase's highest possible speed, what limits it, and the share of it that was reached.

    A step is assumed to read all dense weights, and once each expert that its tokens pick at
    random.
    """
    own = report[phase]
    files = model.experts
    rows = min(report["parallel"], MAX_DECODE_ROWS)
    if phase == "prefill":
        rows = min(own["tokens"], report["wave"])
    step_bytes = report["dense_bytes"]
    for layer, count in zip(files.layers, files.counts, strict=True):
        share_unused = (1 - files.per_token / count) ** rows
        step_bytes += sum(tensor.size for tensor in layer) * (1 - share_unused)
    seconds = {  # for a token
        "memory": step_bytes / rows / report["memory_bytes_s"],
        "disk": own["bytes_read_per_token"] / report["disk_bytes_s"],
    }
    slower = max(seconds, key=seconds.__getitem__)
    share = report[f"{phase}_tok_s"] * seconds[slower]
    return {"limit_tok_s": 1 / seconds[slower], "limited_by": slower, "share_of_limit": share}
