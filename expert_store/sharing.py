"""Lets a draft's experts compete with the model's for memory, although their slots differ in size.

In one cache of equal slots, every kind of expert would stay about as long. So memory moves to the
side that replaces its experts faster: an idle draft gives up its slots, and a busy one takes them
back.
"""

from math import ceil

from .cache import ExpertCache

LEARNING_RATE = 1 / 16  # for each decode step
TOLERANCE = 2  # a move evicts experts, so one side must be this many times as fast as the other
STEPS_TO_GIVE_ALL = 48
STEPS_TO_TAKE_ALL = 8


class SlotSharing:
    """Call it after each pass, when no program is using a slot."""

    def __init__(self, cache: ExpertCache) -> None:
        self._cache = cache
        self._draft_reads = 0.0  # experts in a decode step, as a running average
        self._model_evictions = 0.0  # the same

    def after_draft_pass(self, bytes_read: int) -> None:
        layout = self._cache.layout
        self._draft_reads += LEARNING_RATE * (bytes_read / layout.sizes[layout.draft_class])

    def after_decode_step(self, evictions: int) -> None:
        cache = self._cache
        layout = cache.layout
        self._draft_reads *= 1 - LEARNING_RATE
        self._model_evictions += LEARNING_RATE * (evictions - self._model_evictions)

        draft_slots = layout.counts[layout.draft_class]
        draft_turnover = self._draft_reads / (draft_slots - cache.given)
        model_turnover = self._model_evictions / (layout.slots - draft_slots)
        if draft_turnover > TOLERANCE * model_turnover:
            cache.share(cache.given - ceil(layout.givable / STEPS_TO_TAKE_ALL))
        elif evictions and model_turnover > TOLERANCE * draft_turnover:
            cache.share(cache.given + ceil(layout.givable / STEPS_TO_GIVE_ALL))
