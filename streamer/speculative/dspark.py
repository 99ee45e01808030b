"""Draft tokens from DSpark, V4.1's draft model."""

import math

from dsv41_stream.runtime.models.base import Block

from .controller import DraftToken

LEVELS = 8  # of confidence; the controller learns what each is really worth


def draft_tokens(block: Block) -> list[DraftToken]:
    """The draft model's tokens, each with its confidence rounded to a level."""
    draft = []
    for token, confidence in zip(block.tokens, block.confidence, strict=True):
        sigmoid = (1 + math.tanh(confidence / 2)) / 2 if math.isfinite(confidence) else 0
        level = min(int(sigmoid * LEVELS), LEVELS - 1)
        draft.append(DraftToken(token, chance=(level + 0.5) / LEVELS))
    return draft
