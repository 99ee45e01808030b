"""How much of the plan a context takes, so that several short chats can share the room of one.

In host memory, a KV cache costs only the pages that it has written. A GPU allocates each in full.
"""

from __future__ import annotations

import resource
from collections import Counter
from pathlib import Path

from dsv41_stream.expert_store.memory import PAGE, round_up
from dsv41_stream.kv_cache.checkpoints import MAX_CHECKPOINTS, checkpoint_bytes
from dsv41_stream.memory.parts import BYTES_PER_CONTEXT_TOKEN
from dsv41_stream.memory.requests import QUEUED_BYTES
from dsv41_stream.runtime.models.base import Network

MAX_SHARING = 64  # conversations in memory at once, however short
_OVERCOMMIT = Path("/proc/sys/vm/overcommit_memory")


def has_free_address_space() -> bool:
    """Whether memory that is mapped but never written counts against no limit."""
    is_strict = _OVERCOMMIT.exists() and _OVERCOMMIT.read_text().strip() == "2"
    return not is_strict and resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY


class ContextRoom:
    """The plan's bytes for its `contexts`. Without `is_shared`, each chat takes a whole one."""

    def __init__(self, network: Network, contexts: int, is_shared: bool) -> None:
        self.context_length = network.sizes.context_length
        self._vocab_size = network.model.vocab_size
        self._is_shared = is_shared
        self._caches = Counter(  # by shape, since most layers are alike
            (cache.view.stride, cache.view.ratio, cache.view.rows if cache.window else 0)
            for cache in network.caches
        )
        self._checkpoint_bytes = (MAX_CHECKPOINTS + 1) * checkpoint_bytes(network)
        token_bytes = self.context_length * BYTES_PER_CONTEXT_TOKEN
        self.whole_bytes = network.state.size + self._checkpoint_bytes + token_bytes
        self.total_bytes = contexts * self.whole_bytes

    def length_for(self, wanted: int) -> int:
        """The tokens that a context gets room for, when it asks for `wanted`."""
        return wanted if self.bytes_of(wanted) < self.whole_bytes else self.context_length

    def bytes_of(self, length: int) -> int:
        if not self._is_shared or length >= self.context_length:
            return self.whole_bytes
        size = self._checkpoint_bytes + length * BYTES_PER_CONTEXT_TOKEN
        size += 4 * self._vocab_size + QUEUED_BYTES  # its last logits, its sampler
        for (stride, ratio, ring_rows), count in self._caches.items():
            # Each may start inside a page, and needs a page table.
            size += count * (round_up((ring_rows or length // ratio) * stride, PAGE) + 2 * PAGE)
        return min(max(size, self.total_bytes // MAX_SHARING), self.whole_bytes)
