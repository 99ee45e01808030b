"""Generates one answer: streams it, lets Ctrl-C stop it, and ends with its statistics."""

from __future__ import annotations

import argparse
import contextlib
import json
import signal
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from dsv41_stream import (
    Cancelled,
    Event,
    Finished,
    InputError,
    Reasoning,
    SamplingParams,
    Stats,
    Text,
)
from dsv41_stream.common.options import options_of
from dsv41_stream.common.sizes import format_size
from dsv41_stream.tools.common.console import Progress
from dsv41_stream.tools.common.flags import values_of
from dsv41_stream.tools.startup import peak_memory

from .conversation import Message
from .display import Display, say
from .remote import AnyEngine, RemoteEngine, RemoteFinished


@dataclass
class AnswerOptions:
    """The flags that decide how an answer is generated and printed."""

    sampling: dict[str, Any]
    think: str | None
    raw: bool
    as_json: bool

    @classmethod
    def from_flags(cls, args: argparse.Namespace) -> Self:
        sampling = values_of(SamplingParams, args)
        SamplingParams(**sampling)  # refuses bad values
        if args.raw and (args.system or "think" in args.given):
            raise InputError("--raw uses no chat template. Leave out --system and --think.")
        if args.server is not None:  # leave the others to the server's defaults
            unchanged = {
                o.name for o in options_of(SamplingParams) if sampling.get(o.name) == o.default
            }
            sampling = {name: sampling[name] for name in sampling.keys() - (unchanged - args.given)}
        return cls(sampling, args.think, args.raw, args.json)


@dataclass
class Answer:
    """A finished answer. Its fields are keys of `--json`."""

    text: str = ""
    reasoning: str = ""
    tokens: list[int] = field(default_factory=list)
    prompt_tokens: int = 0
    completion_tokens: int = 0
    finish_reason: str = "cancelled"

    def add(self, event: Event) -> None:
        if isinstance(event, Reasoning):
            self.reasoning += event.text
        elif isinstance(event, Text):
            self.text += event.text
        elif isinstance(event, Finished):
            self.tokens = list(event.tokens)
            self.prompt_tokens = event.prompt_tokens
            self.completion_tokens = len(event.tokens)
            if isinstance(event, RemoteFinished):
                self.completion_tokens = event.completion_tokens
            self.finish_reason = event.reason

    @property
    def is_stopped_unseen(self) -> bool:
        """Whether Ctrl-C came before any of it."""
        return self.finish_reason == "cancelled" and not (self.text or self.reasoning)

    def filled_the_context(self, engine: AnyEngine) -> bool:
        used = self.prompt_tokens + self.completion_tokens
        return self.finish_reason == "length" and used >= engine.plan.context_length


def answer(engine: AnyEngine, options: AnswerOptions, messages: list[Message]) -> Answer:
    """Generate and print the answer to `messages`, and return it."""
    result = Answer()
    before = engine.stats()
    with (
        _ctrl_c(raises=isinstance(engine, RemoteEngine)) as cancel,
        Progress("Prefill", "tok") as progress,
        contextlib.closing(Display(sys.stdout, sys.stderr)) as display,
        contextlib.suppress(Cancelled),
    ):
        for event in _events(engine, options, messages, cancel, progress):
            result.add(event)
            if not options.as_json:
                display.show(event)
    stats = stats_since(before, engine)
    if options.as_json:
        print(json.dumps(vars(result) | stats), flush=True)
    elif not sys.stdout.isatty():
        print(flush=True)
    if result.filled_the_context(engine):
        say("The context is full. Raise --context-length for longer answers.")
    say(stats_line(stats))
    return result


def _events(
    engine: AnyEngine,
    options: AnswerOptions,
    messages: list[Message],
    cancel: threading.Event,
    progress: Progress,
) -> Iterator[Event]:
    if isinstance(engine, RemoteEngine):
        body = {"messages": messages, "reasoning_effort": options.think}
        if options.raw:
            body = {"prompt": messages[-1]["content"]}
        unlimited = {"max_tokens": -1} if options.raw else {}  # Completions would stop at 16
        sampling = {name: value for name, value in options.sampling.items() if value is not None}
        return engine.generate(body | unlimited | sampling, progress)
    if options.raw:
        request = engine.prepare(messages[-1]["content"], **options.sampling)
        return engine.run(request, cancel=cancel, progress=progress)
    return engine.chat(
        messages, think=options.think, cancel=cancel, progress=progress, **options.sampling
    )


@contextlib.contextmanager
def _ctrl_c(raises: bool) -> Iterator[threading.Event]:
    """Yield an event that the first Ctrl-C sets. A second one raises KeyboardInterrupt.

    With `raises`, the first also raises Cancelled, to end a read from a socket.
    """
    pressed = threading.Event()

    def press(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        pressed.set()
        if raises:
            raise Cancelled

    before = signal.signal(signal.SIGINT, press)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, before)


def stats_since(before: Stats, engine: AnyEngine) -> dict[str, Any]:
    """The engine's counters since `before`, with speeds and peak memory."""
    now = engine.stats()
    spent = {name: value - getattr(before, name) for name, value in vars(now).items()}
    of_process = {"bytes_read": now.bytes_read, "peak_memory_bytes": peak_memory()}  # with loading
    return {
        "prefill_tok_s": spent["prefill_tokens"] / (spent["prefill_seconds"] or 1),
        "decode_tok_s": spent["decode_tokens"] / (spent["decode_seconds"] or 1),
        **spent,
        **({} if isinstance(engine, RemoteEngine) else of_process),
    }


def stats_line(stats: dict[str, Any]) -> str:
    """The line of statistics that follows an answer."""
    parts = [f"prefill {stats['prefill_tok_s']:.1f} tokens/s"]
    hits = stats["expert_hits"]
    misses = stats["expert_misses"]
    if stats["decode_tokens"]:  # prefill reads an expert once for many tokens: ignore it
        parts.append(f"decode {stats['decode_tok_s']:.1f} tokens/s")
        hits = stats["decode_expert_hits"]
        misses = stats["decode_expert_misses"]
    parts.append(f"hit rate {hits / (hits + misses or 1):.1%}")
    parts.append(f"{format_size(stats['bytes_read'])} read")
    if peak := stats.get("peak_memory_bytes"):
        parts.append(f"peak memory {format_size(peak)}")
    if drafted := stats["drafted_tokens"]:
        parts.append(f"{stats['accepted_tokens']} of {drafted} drafted tokens accepted")
    return f"[{', '.join(parts)}]"
