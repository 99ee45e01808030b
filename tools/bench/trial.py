"""One engine's side of a benchmark. As a program, it takes a job and gives a report, in JSON."""

from __future__ import annotations

import json
import random
import statistics
import sys
from collections.abc import Callable
from contextlib import closing
from time import perf_counter, thread_time
from typing import Any, NamedTuple, cast

from deepseek_recipe import ChatCompletionRequest

from dsv41_stream import Context, Engine, StreamError
from dsv41_stream.chat.messages import read_request
from dsv41_stream.config import EngineConfig
from dsv41_stream.core.decode import Decoder
from dsv41_stream.core.engine_core import EngineCore
from dsv41_stream.runtime.backends.base import Backend
from dsv41_stream.runtime.model_runner import ModelRunner
from dsv41_stream.sampling.params import SamplingParams

from ..options import Progress, notice, preload
from ..text_files import read_text
from .breakdown import TimedBackend

PROFILED_TOKENS = 16


class Run(NamedTuple):
    tokens: int
    seconds: float
    waiting: float
    on_core: float
    bytes_read: int


class Trial:
    """Random tokens as llama-bench feeds them, each phase in an empty context; or a real answer."""

    def __init__(
        self, engine: Engine, context: Context, job: dict[str, Any], text: str | None
    ) -> None:
        self._engine, self._context, self._job = engine, context, job
        self._random, self._vocabulary = random.Random(0), engine._core.model.vocab_size
        self._kernels = TimedBackend(engine._core.backend)  # in use for the breakdown alone
        self._prompt: list[int] = []
        if text is not None:
            body = {"messages": [{"role": "user", "content": text}]}
            request = read_request(ChatCompletionRequest, body, "off")
            self._prompt = list(engine._frontend.chat(request, SamplingParams()).prompt.tokens)

    def _random_token(self, logits: object = None) -> int:
        return self._random.randrange(self._vocabulary)

    def _timed(self, tokens: int, work: Callable[[], object]) -> Run:
        self._kernels.seconds.clear()
        before, ran, began = self._engine.stats(), thread_time(), perf_counter()
        work()
        seconds, on_core = perf_counter() - began, thread_time() - ran
        after = self._engine.stats()
        waits = [s.expert_wait_seconds + s.row_wait_seconds for s in (before, after)]
        return Run(
            tokens, seconds, waits[1] - waits[0], on_core, after.bytes_read - before.bytes_read
        )

    def prefill(self) -> Run:
        prompt = self._prompt or [self._random_token() for _ in range(self._job["prompt_tokens"])]
        self._context.reset()
        return self._timed(len(prompt), lambda: self._context.feed(prompt))

    def decode(self, count: int) -> Run:
        """`count` steps, after the first token, which the prompt's logits give."""
        context = self._context
        if self._prompt:
            context.rewind(len(self._prompt))
            tokens = context.generate(max_tokens=count + 1, temperature=0, ignore_eos=True)
        else:
            context.reset()
            context.feed([self._random_token()])
            tokens = Decoder(context._transcript, self._random_token, frozenset(), None).generate(
                count + 1
            )
        context._transcript.check_room(count + 1)
        next(tokens)
        return self._timed(count, lambda: list(tokens))

    def breakdown(self) -> dict[str, dict[str, float]]:
        core = self._engine._core
        timed, core.drafting = self._kernels, None
        core.runner = ModelRunner(core.network, cast(Backend, timed), core.store, core.recorder)
        run = self.prefill()
        prefill = timed.shares(run.seconds, run.waiting, run.on_core)
        self.decode(1)  # compiles
        run = self.decode(min(self._job["max_tokens"], PROFILED_TOKENS))
        return {"prefill": prefill, "decode": timed.shares(run.seconds, run.waiting, run.on_core)}


def _summary(runs: list[Run]) -> dict[str, Any]:
    return {
        "tokens": runs[0].tokens,
        "runs_tok_s": [run.tokens / run.seconds for run in runs],
        "bytes_read_per_token": statistics.mean(run.bytes_read / run.tokens for run in runs),
    }


def measure(job: dict[str, Any]) -> dict[str, Any]:
    text, count = read_text(job["file"]) if job["file"] else None, job["max_tokens"]
    options = job["options"] | {"contexts": job["options"]["contexts"] or 1}
    if text is None and not options["context_length"]:
        options["context_length"] = max(job["prompt_tokens"], count + 2)
    with Progress("Loading") as progress:
        engine = Engine(
            EngineCore(job["model"], EngineConfig(**options), progress, announce=notice)
        )
    with engine, closing(engine.context()) as context, Progress("Measuring", "run") as progress:
        trial, core = Trial(engine, context, job, text), engine._core
        drafting, prefills, decodes, plain = core.drafting, [], [], []
        if not job["cold"]:
            preload(engine)
            trial.prefill()
            trial.decode(2)
        for number in range(job["repeats"]):
            progress(number, job["repeats"])
            prefills.append(trial.prefill())
            decodes.append(trial.decode(count))
            if drafting:
                core.drafting = None
                plain.append(trial.decode(count))
                core.drafting = drafting
        plan, stats = engine.plan, engine.stats()
        report: dict[str, Any] = {
            name: getattr(plan, name) for name in ("backend", "budget_bytes", "slots", "kv", "wave")
        }
        report |= {"prefill": _summary(prefills), "decode": _summary(decodes)}
        report["memory_bytes_s"] = core.backend.read_speed()
        if drafting:
            report["draft"] = {
                "speedup": statistics.median(
                    a.seconds / b.seconds for a, b in zip(plain, decodes, strict=True)
                ),
                "drafted_tokens": stats.drafted_tokens,
                "accepted_tokens": stats.accepted_tokens,
            }
        for phase, shares in trial.breakdown().items() if job["profile"] else ():
            report[phase]["breakdown"] = shares
        return report


if __name__ == "__main__":
    try:
        print(json.dumps(measure(json.loads(sys.argv[1]))))
    except StreamError as error:
        sys.exit(str(error))
