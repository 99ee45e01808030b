"""Computes a prefix once, although the chats that share it arrive together.

The first chat leads. The others wait without a context until its prefill has passed the prefix,
and then find that in the prefix cache. If the leader fails, the next of them leads.
"""

from __future__ import annotations

from dsv41_stream.chat.prompts import shared_length

from .context_pool import ContextPool
from .job import Status
from .request import ChatRequest, Leader
from .scheduler import SHORT_PROMPT
from .stepper import MIN_SHARED_TOKENS, Stepper

MAX_WAIT_RATIO = 16  # a short prompt waits for this many tokens at most, for each that it saves


def waits_for_leader(chat: ChatRequest, stepper: Stepper, pool: ContextPool) -> bool:
    """Whether another chat's prefill is about to put much of this one's prompt in the cache."""
    if chat.leader and chat.leader.is_on_its_way:
        return True
    chat.leader = None
    if chat.reuse and chat.compared_at != stepper.num_prompts:  # only a new prompt can lead
        chat.compared_at = stepper.num_prompts
        chat.leader = _find_leader(chat, stepper, pool)
    return chat.leader is not None


def _find_leader(chat: ChatRequest, stepper: Stepper, pool: ContextPool) -> Leader | None:
    prompt = chat.generation.prompt
    size = len(prompt.tokens)
    candidates = [
        Leader(other, shared_length(prompt.tokens, other.generation.prompt.tokens))
        for other in stepper.running.values()
        if isinstance(other, ChatRequest)
        and other.status is Status.PREFILLING
        and other.reuse
        and other.generation.prompt.salt == prompt.salt
    ]
    for other, length in candidates:
        if length == size == len(other.tokens):
            chat.has_twin = True
            return Leader(other, length)
    other, length = max(candidates, key=lambda each: each.length, default=(chat, 0))
    if length < MIN_SHARED_TOKENS:
        return None
    cached = pool.cached_length(prompt)
    is_short = size - cached <= SHORT_PROMPT  # so it could pass the leader's wave
    if is_short and len(other.tokens) - other.num_computed > MAX_WAIT_RATIO * (length - cached):
        return None
    length = stepper.keep_prefix(other, min(length, stepper.reusable_length(size)), cached)
    leader = Leader(other, length)
    return leader if length - cached >= MIN_SHARED_TOKENS and leader.is_on_its_way else None
