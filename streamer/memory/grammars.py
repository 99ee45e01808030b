"""What following a grammar may hold. The plan and the matcher both go by this."""

from __future__ import annotations

MIB = 1 << 20
COMPILED_BYTES = 14 * MIB  # the heaviest grammar that a running request may follow
HISTORY_BYTES = 6 * MIB  # the parser's rows for the answer so far
HISTORY_BYTES_PER_TOKEN = 512  # more of them, for a long answer
MAX_HISTORY_TOKENS = 32_768
COMPILING_BYTES = 24 * MIB  # the libraries, and the one grammar that is being compiled


def history_bytes(num_tokens: int) -> int:
    """The room for the parser's rows, in an answer of that length."""
    return HISTORY_BYTES + HISTORY_BYTES_PER_TOKEN * min(num_tokens, MAX_HISTORY_TOKENS)


def grammar_bytes(context_length: int, contexts: int, serving: bool) -> int:
    """The plan's room for a grammar in every context."""
    running = contexts * (COMPILED_BYTES + history_bytes(context_length))
    # A server's room for requests has the compiling, and one compiled grammar.
    return running - COMPILED_BYTES if serving else running + COMPILING_BYTES
