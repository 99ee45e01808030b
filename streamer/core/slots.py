"""What scheduling has to know about the expert cache and its reads."""

from __future__ import annotations

from dsv41_stream.runtime.graph.batch import MAX_DECODE_ROWS

from .loading import LoadedModel

STUCK_READ_SECONDS = 1.0


class Slots:
    def __init__(self, loaded: LoadedModel) -> None:
        self.hold_every_expert = loaded.all_experts_fit
        self._loaded = loaded

    def has_stuck_read(self) -> bool:
        return self._loaded.reader.pool.longest_read_seconds() > STUCK_READ_SECONDS

    def longest_wave(self) -> int:
        """The plan's wave, or a shorter one while a hung read keeps a slot from being lent."""
        network = self._loaded.networks.prefill
        rows = network.sizes.wave
        lendable = self._loaded.store.experts.lendable_bytes()
        if network.sizes.borrowed and network.work.size > lendable:
            while rows > MAX_DECODE_ROWS and network.for_wave(rows).work.size > lendable:
                rows = max(rows // 2, MAX_DECODE_ROWS)
        return rows
