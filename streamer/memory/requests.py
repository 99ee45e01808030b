"""The memory limits of a server's requests and connections, for the plan and the server."""

from __future__ import annotations

from typing import NamedTuple

from dsv41_stream.config import EngineConfig

MIB = 1 << 20
BUFFERED_BODIES = 8  # of the largest size, that all open requests may hold together
BODY_BYTES_PER_TOKEN = 12  # Chinese text takes about 10, as JSON escapes
# For each byte of the body limit: 8 bodies, 8 replies, and the copies of one body while it is read.
# One emoji makes Python keep 4 bytes for each character of a text. The worst measured is 40.
BYTES_PER_BODY_BYTE = 48
REQUEST_BYTES = BYTES_PER_BODY_BYTE * MIB  # at the least
SPARE_CONNECTIONS = 80  # beside those of accepted requests: idle ones, uploads, health checks
CONNECTION_BYTES = 128 << 10  # its buffers in both directions, and its objects
QUEUED_BYTES = 128 << 10  # a waiting request's sampler: a penalty takes a byte for each token id
EXTRA_CHOICES = 32  # of all requests with `n` or many prompts, that run beside each one's first


class RequestLimits(NamedTuple):
    max_body: int  # bytes
    queue: int  # requests that may wait for a context
    connections: int  # open at once
    buffer_bytes: int  # of all open requests' bodies together. Their replies get as many
    extra_choices: int = EXTRA_CHOICES


def request_limits(config: EngineConfig, context_length: int, contexts: int) -> RequestLimits:
    max_body = config.max_body or default_max_body(context_length)
    connections = max_connections(contexts, config.queue)
    return RequestLimits(max_body, config.queue, connections, BUFFERED_BODIES * max_body)


def default_max_body(context_length: int) -> int:
    return max(MIB, BODY_BYTES_PER_TOKEN * context_length)


def max_connections(contexts: int, queue: int) -> int:
    return contexts + queue + SPARE_CONNECTIONS


def request_bytes(context_length: int, contexts: int, max_body: int | None, queue: int) -> int:
    """The plan's room for all open requests and connections. None stands for a default."""
    bodies = BYTES_PER_BODY_BYTE * max(max_body or 0, default_max_body(context_length))
    samplers = (queue + EXTRA_CHOICES) * QUEUED_BYTES
    return bodies + samplers + max_connections(contexts, queue) * CONNECTION_BYTES
