"""What `/metrics` says of requests: the queue, latency, and how much of the prompts was reused."""

from __future__ import annotations

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from dsv41_stream.api.engine import Engine
from dsv41_stream.chat.events import Finished
from dsv41_stream.core.generation import Generation

from .refusals import Refusal

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000)
_OUTCOMES = ("answered", "hung_up", "refused", "busy", "failed")


class RequestMetrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"dsv41_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)

        running = Gauge(
            "dsv41_requests_running", "Requests that have a context.", registry=registry
        )
        running.set_function(lambda: engine.request_counts().running)
        waiting = Gauge("dsv41_requests_waiting", "Requests that wait for one.", registry=registry)
        waiting.set_function(lambda: engine.request_counts().waiting)
        self._requests = Counter(
            "dsv41_requests", "Requests, by how they ended.", ["outcome"], registry=registry
        )
        for outcome in _OUTCOMES:
            self._requests.labels(outcome)
        self._prompt = Counter("dsv41_prompt_tokens", "Tokens of prompts.", registry=registry)
        self._reused = Counter(
            "dsv41_reused_tokens", "Of those, the ones that were not read again.", registry=registry
        )
        self._queue = histogram("queue", "An answer's wait for a context.")
        self._first_token = histogram("time_to_first_token", "That wait, and reading the prompt.")
        self._per_token = histogram("time_per_output_token", "An answer's mean time for a token.")
        self._answer = histogram("answer", "From the start of the wait to the last token.")

    def count(self, outcome: str) -> None:
        self._requests.labels(outcome).inc()

    def count_refusal(self, refusal: Refusal) -> None:
        if refusal.status == 429:
            self.count("busy")
        else:
            self.count("failed" if refusal.status >= 500 else "refused")

    def observe(self, generation: Generation, end: Finished) -> None:
        timings = generation.timings
        first_token = timings.queue_seconds + timings.prefill_seconds
        self._prompt.inc(end.prompt_tokens)
        self._reused.inc(end.cached_tokens)
        self._queue.observe(timings.queue_seconds)
        self._first_token.observe(first_token)
        self._answer.observe(first_token + timings.decode_seconds)
        if len(end.tokens) > 1:
            self._per_token.observe(timings.decode_seconds / (len(end.tokens) - 1))
