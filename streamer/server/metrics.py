"""An engine's counters and plan, in Prometheus's text format."""

from collections.abc import Iterator

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from dsv41_stream import Engine

COUNTERS = {
    "prefill_tokens": "Prompt tokens computed.",
    "prefill_seconds": "Time spent on prompts.",
    "decode_tokens": "Tokens decoded.",
    "decode_steps": "Steps that decoded, each a batch of rows.",
    "decode_rows": "Rows in those steps. Over the steps, it is the mean batch size.",
    "decode_seconds": "Time spent decoding.",
    "expert_hits": "Routes to an expert that did not have to be read for them.",
    "expert_misses": "Experts read from disk for a route.",
    "decode_expert_hits": "Of the hits, those while decoding.",
    "decode_expert_misses": "Of the misses, those while decoding.",
    "expert_wait_seconds": "Time that steps waited for experts.",
    "evictions": "Experts that lost their slot.",
    "row_hits": "Table rows found in the row caches.",
    "row_misses": "Table rows read from disk.",
    "row_wait_seconds": "Time that steps waited for table rows.",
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
        stopped = self._engine.telemetry_error is not None
        yield GaugeMetricFamily("dsv41_telemetry_stopped", "1 if recording failed.", int(stopped))


def render(engine: Engine, more: CollectorRegistry | None = None) -> tuple[bytes, str]:
    """The body of `/metrics`, and its content type. It never waits for a step."""
    registry = CollectorRegistry()
    registry.register(_EngineCollector(engine))
    body = generate_latest(registry)
    if more is not None:
        body += generate_latest(more)
    return body, CONTENT_TYPE_LATEST
