"""The memory limits of constrained decoding. The plan and the grammar matcher both use them."""

from __future__ import annotations

MIB = 1 << 20
COMPILED_BYTES = 14 * MIB  # the largest compiled grammar of a running request
HISTORY_BYTES = 6 * MIB  # the Earley parser's state for the answer so far
HISTORY_BYTES_PER_TOKEN = 512  # more of that, for a long answer
MAX_HISTORY_TOKENS = 32_768
COMPILING_BYTES = 24 * MIB  # the libraries, and the one grammar that is being compiled


def history_bytes(num_tokens: int) -> int:
    """The most that the parser's state may take, for an answer of `num_tokens`."""
    return HISTORY_BYTES + HISTORY_BYTES_PER_TOKEN * min(num_tokens, MAX_HISTORY_TOKENS)


def grammar_bytes(context_length: int, contexts: int, serving: bool) -> int:
    """The bytes that the plan sets aside, so that every context can use a grammar at once."""
    running = contexts * (COMPILED_BYTES + history_bytes(context_length))
    # A server's `requests` part already covers compiling, and one compiled grammar.
    return running - COMPILED_BYTES if serving else running + COMPILING_BYTES
