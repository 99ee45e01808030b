"""`/metrics`: the engine's counters and plan, request latencies and the process, for Prometheus."""

from collections.abc import Iterator

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from dsv41_stream import Engine, Finished, PreparedRequest

from .errors import HttpError

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000)
_OUTCOMES = ("answered", "hung_up", "refused", "busy", "failed")
# The fields of `Stats`, with their help texts.
COUNTERS = {
    "prefill_tokens": "Prompt tokens computed.",
    "prefill_seconds": "Time spent in prefill.",
    "decode_tokens": "Tokens decoded.",
    "decode_steps": "Decode steps.",
    "decode_rows": "Rows in decode steps. Divided by the steps, it is the mean batch size.",
    "decode_seconds": "Time spent decoding.",
    "expert_hits": "Expert cache hits.",
    "expert_misses": "Expert cache misses: experts read from disk.",
    "decode_expert_hits": "Expert cache hits while decoding.",
    "decode_expert_misses": "Expert cache misses while decoding.",
    "expert_wait_seconds": "Time that steps waited for experts.",
    "evictions": "Experts evicted from the cache.",
    "row_hits": "Engram rows found in the cache.",
    "row_misses": "Engram rows read from disk.",
    "row_wait_seconds": "Time that steps waited for Engram rows.",
    "bytes_read": "Bytes read from the model file.",
    "drafted_tokens": "Tokens that a draft proposed.",
    "accepted_tokens": "Drafted tokens that were accepted.",
}


class _EngineCollector(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        plan = self._engine.plan
        for field, meaning in COUNTERS.items():
            name = "read_bytes" if field == "bytes_read" else field  # the unit comes last
            yield CounterMetricFamily(f"dsv41_{name}", meaning, getattr(stats, field))
        meaning = "Time that the GPU's driver has kept the engine's work stopped."
        yield CounterMetricFamily("dsv41_gpu_evicted_seconds", meaning, stats.evicted_ms / 1000)
        yield GaugeMetricFamily("dsv41_cache_slots", "Experts that fit in memory.", plan.slots)
        yield GaugeMetricFamily("dsv41_budget_bytes", "The memory budget.", plan.budget_bytes)
        planned = GaugeMetricFamily("dsv41_planned_bytes", "The memory plan.", labels=["part"])
        for part, size in plan.parts.items():
            planned.add_metric([part], size)
        yield planned
        asleep = self._engine.is_sleeping
        yield GaugeMetricFamily("dsv41_sleeping", "1 while the memory is given back.", int(asleep))
        stopped = self._engine.telemetry_error is not None
        yield GaugeMetricFamily("dsv41_telemetry_stopped", "1 if recording failed.", int(stopped))


class Metrics:
    """One app's metrics. They have a registry of their own, apart from its host's."""

    def __init__(self, engine: Engine) -> None:
        self._registry = registry = CollectorRegistry()
        registry.register(_EngineCollector(engine))
        ProcessCollector(registry=registry)  # memory, processor time and descriptors

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"dsv41_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)

        running = Gauge(
            "dsv41_requests_running", "Requests that have a context.", registry=registry
        )
        running.set_function(lambda: engine.request_counts().running)
        waiting = Gauge(
            "dsv41_requests_waiting", "Requests that wait for a context.", registry=registry
        )
        waiting.set_function(lambda: engine.request_counts().waiting)
        self._requests = Counter(
            "dsv41_requests", "Requests, by how they ended.", ["outcome"], registry=registry
        )
        for outcome in _OUTCOMES:
            self._requests.labels(outcome)
        self._prompt = Counter("dsv41_prompt_tokens", "Tokens of prompts.", registry=registry)
        self._reused = Counter(
            "dsv41_reused_tokens", "Prompt tokens found in the prefix cache.", registry=registry
        )
        self._queue = histogram("queue", "An answer's wait for a context.")
        self._first_token = histogram("time_to_first_token", "The wait for a context, and prefill.")
        self._per_token = histogram("time_per_output_token", "An answer's mean time for a token.")
        self._answer = histogram("answer", "From joining the queue to the last token.")

    def render(self) -> tuple[bytes, str]:
        """The body of `/metrics`, and its content type. It never waits for a step."""
        return generate_latest(self._registry), CONTENT_TYPE_LATEST

    def count(self, outcome: str) -> None:
        self._requests.labels(outcome).inc()

    def count_error(self, error: HttpError) -> None:
        if error.status == 429:
            self.count("busy")
        else:
            self.count("failed" if error.status >= 500 else "refused")

    def observe(self, request: PreparedRequest, end: Finished) -> None:
        """Record one finished answer."""
        timings = request.timings
        first_token = timings.queue_seconds + timings.prefill_seconds
        self._prompt.inc(end.prompt_tokens)
        self._reused.inc(end.cached_tokens)
        self._queue.observe(timings.queue_seconds)
        self._first_token.observe(first_token)
        self._answer.observe(first_token + timings.decode_seconds)
        if len(end.tokens) > 1:
            self._per_token.observe(timings.decode_seconds / (len(end.tokens) - 1))
