"""The engine's side of a benchmark. As a program, it takes a job and prints a report, in JSON."""

from __future__ import annotations

import json
import statistics
import sys
from dataclasses import replace
from typing import Any

from dsv41_stream import EngineConfig, StreamError
from dsv41_stream.common.text_files import read_text
from dsv41_stream.tools.common.console import Progress
from dsv41_stream.tools.startup import load_engine, preload

from .workload import Run, Workload

PROFILED_TOKENS = 16
Json = dict[str, Any]


def measure(job: Json) -> Json:
    """Run the job and return its report.

    With a draft, a second engine without one gives the baseline, the limits and the breakdown.
    """
    text = read_text(job["file"]) if job["file"] else None
    config = EngineConfig(**job["options"])
    config.contexts = max(config.contexts or 1, job["parallel"] or 1)
    if text is None and not config.context_length:
        config.context_length = job["prompt_tokens"] + job["max_tokens"] + 3
    if config.draft == "off" or config.distributed:  # the other machines follow one engine only
        return _measure_engine(job, config, text)

    report = _measure_engine(job | {"profile": False}, config, text)
    plain = _measure_engine(job, replace(config, draft="off", telemetry=None), text)
    plain_runs = plain["decode"]["runs_tok_s"]
    speedup = statistics.median(report["decode"]["runs_tok_s"]) / statistics.median(plain_runs)
    report["draft"] |= {"speedup": speedup, "plain_runs_tok_s": plain_runs}
    report["dense_bytes"] = plain["dense_bytes"]
    for phase in ("prefill", "decode"):
        report[phase] = plain[phase] | report[phase]
    return report


def _measure_engine(job: Json, config: EngineConfig, text: str | None) -> Json:
    with load_engine(job["model"], config) as engine, Progress("Measuring", "run") as progress:
        workload = Workload(engine, job["parallel"], job["prompt_tokens"], text)
        if not job["cold"]:
            preload(engine)
            workload.prefill()
            workload.decode(2)
        prefills = []
        decodes = []
        for number in range(job["repeats"]):
            progress(number, job["repeats"])
            prefills.append(workload.prefill())
            decodes.append(workload.decode(job["max_tokens"]))

        plan = engine.plan
        names = ("backend", "budget_bytes", "slots", "kv", "wave")
        report: Json = {name: getattr(plan, name) for name in names}
        report["parallel"] = len(workload.contexts)
        report["dense_bytes"] = plan.parts["dense weights"]
        report["memory_bytes_s"] = workload.profiler.device_read_speed()
        report["prefill"] = _summary(prefills, workload.prompt_length)
        report["decode"] = _summary(decodes, job["max_tokens"])
        report["decode"]["rows_per_step"] = statistics.mean(run.rows_per_step for run in decodes)
        if config.draft != "off":
            stats = engine.stats()
            report["draft"] = {
                "drafted_tokens": stats.drafted_tokens,
                "accepted_tokens": stats.accepted_tokens,
            }
        if job["profile"]:
            for phase, shares in workload.breakdown(min(job["max_tokens"], PROFILED_TOKENS)):
                report[phase]["breakdown"] = shares
        return report


def _summary(runs: list[Run], tokens: int) -> Json:
    """A phase's results. `tokens` is for one conversation, and the speeds are for all together."""
    return {
        "tokens": tokens,
        "runs_tok_s": [run.tokens / run.seconds for run in runs],
        "bytes_read_per_token": statistics.mean(run.bytes_read / run.tokens for run in runs),
    }


if __name__ == "__main__":
    try:
        print(json.dumps(measure(json.loads(sys.argv[1]))))
    except StreamError as error:
        sys.exit(str(error))
