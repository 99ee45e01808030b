"""What a server's requests and connections may hold. The plan and the server both go by this."""

from __future__ import annotations

MIB = 1 << 20
DEFAULT_QUEUE = 16
MAX_QUEUE = 1024
BODY_BYTES_PER_TOKEN = 12  # Chinese text takes about 10, as JSON escapes
REQUEST_BYTES = 48 * MIB  # the worst bodies and replies, where the largest body is 1 MiB
BYTES_PER_BODY_BYTE = 32  # the same, for each byte of a larger limit
SPARE_CONNECTIONS = 80  # beside those of accepted requests: idle ones, uploads, health checks
CONNECTION_BYTES = 128 << 10  # its buffers in both directions, and its objects


def default_max_body(context_length: int) -> int:
    return max(MIB, BODY_BYTES_PER_TOKEN * context_length)


def max_connections(contexts: int, queue: int) -> int:
    return contexts + queue + SPARE_CONNECTIONS


def request_bytes(
    context_length: int, contexts: int, max_body: int | None, queue: int | None
) -> int:
    """The plan's room for all open requests and connections. None stands for a default."""
    queue = DEFAULT_QUEUE if queue is None else queue
    default = default_max_body(context_length)
    bodies = max(REQUEST_BYTES, BYTES_PER_BODY_BYTE * default)
    bodies += BYTES_PER_BODY_BYTE * max((max_body or default) - default, 0)
    return bodies + max_connections(contexts, queue) * CONNECTION_BYTES
