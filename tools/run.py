"""`dsv41-stream run`."""

from __future__ import annotations

import argparse
import contextlib
import json
import signal
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from dsv41_stream import Cancelled, Engine, Finished, InputError, Reasoning, StreamError, Text
from dsv41_stream.chat.events import Event
from dsv41_stream.memory.sizes import format_size
from dsv41_stream.sampling.params import SamplingParams

from .options import Progress, add_engine_options, count, notice, open_engine, peak_memory, preload
from .text_files import decode_text, read_text

SAMPLING = ("max_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "ignore_eos")
MAX_STDIN_BYTES = 64 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-p",
        "--prompt",
        metavar="TEXT",
        help="the prompt (default: stdin, or a chat on a terminal)",
    )
    add("-f", "--file", help="a file to use as the prompt, after any TEXT; - is stdin")
    add("-n", "--max-tokens", type=count, metavar="N", help="most tokens in an answer")
    add("--system", metavar="TEXT", help="the system prompt")
    add(
        "--think",
        choices=("off", "low", "high"),
        type=str.lower,
        help="V4.1's reasoning (default: high)",
    )
    add("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    add(
        "--temperature",
        type=float,
        help="0 always takes the likeliest token (default: the model's)",
    )
    add("--top-p", type=float, default=1.0, help="sample among the tokens that make up this share")
    add("--top-k", type=count, default=0, help="sample among this many tokens")
    add("--min-p", type=float, default=0.0, help="skip tokens below this share of the likeliest")
    add("--seed", type=int, help="makes sampling repeatable")
    add("--ignore-eos", action="store_true", help="go on past the end-of-sentence token")
    add("--json", action="store_true", help="print one JSON object in place of the streamed text")
    add_engine_options(parser)


@dataclass
class Answer:
    text: str = ""
    reasoning: str = ""
    tokens: list[int] = field(default_factory=list)
    prompt_tokens: int = 0
    finish_reason: str = "cancelled"


def run(args: argparse.Namespace) -> None:
    settings = {name: getattr(args, name) for name in SAMPLING}
    SamplingParams(**settings)  # refuses bad values before the model is loaded
    if args.raw and (args.system or args.think):
        raise InputError("--raw uses no chat template. Leave out --system and --think.")
    prompt = _prompt(args)
    history = [{"role": "system", "content": args.system}] if args.system else []
    with open_engine(args) as engine:
        preload(engine)
        if prompt is not None:
            if _reply(engine, args, settings, history, prompt).finish_reason == "cancelled":
                raise KeyboardInterrupt
            return
        notice("Ctrl-C stops an answer, /reset starts afresh, and Ctrl-D leaves.")
        start = len(history)
        for line in _typed_lines():
            if line.strip().lower() == "/reset":
                del history[start:]
                continue
            try:
                answer = _reply(engine, args, settings, history, line)
            except StreamError as error:
                notice(str(error))
                continue
            history += [
                {"role": "user", "content": line},
                {"role": "assistant", "content": answer.text},
            ]


def _prompt(args: argparse.Namespace) -> str | None:
    parts = [] if args.prompt is None else [args.prompt]
    if args.file not in (None, "-"):
        parts.append(read_text(args.file))
    elif args.file or not (parts or (sys.stdin and sys.stdin.isatty())):
        data = sys.stdin.buffer.read(MAX_STDIN_BYTES + 1) if sys.stdin else b""
        if len(data) > MAX_STDIN_BYTES:
            raise InputError(f"stdin holds more than {format_size(MAX_STDIN_BYTES)}. Shorten it.")
        parts.append(decode_text(data, "stdin"))
    if parts and not "".join(parts).strip():
        raise InputError("The prompt is empty. Give one with -p TEXT, -f FILE or on stdin.")
    return "\n\n".join(parts) if parts else None


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives `input` editing and history)
    while True:
        try:
            line = input("\n> ")
        except EOFError:
            return print()
        except KeyboardInterrupt:
            notice("\nCtrl-D leaves.")
            continue
        if line.strip():
            yield line


@contextlib.contextmanager
def _ctrl_c() -> Iterator[threading.Event]:
    """The first press cancels between two layers. A second interrupts at once."""
    pressed = threading.Event()

    def press(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        pressed.set()

    before = signal.signal(signal.SIGINT, press)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, before)


def _reply(
    engine: Engine,
    args: argparse.Namespace,
    settings: dict[str, Any],
    history: list[dict[str, str]],
    prompt: str,
) -> Answer:
    answer, before = Answer(), engine.stats()
    with (
        _ctrl_c() as cancel,
        Progress("Reading", "tok") as progress,
        contextlib.suppress(Cancelled),
    ):
        events: Iterator[Event]
        if args.raw:
            generation = engine._frontend.completion(prompt, SamplingParams(**settings))
            events = engine._answer(generation, cancel, progress)
        else:
            messages = [*history, {"role": "user", "content": prompt}]
            events = engine.chat(
                messages, think=args.think, cancel=cancel, progress=progress, **settings
            )
        for event in events:
            _take(answer, event, show=not args.json)
    spent = {name: value - getattr(before, name) for name, value in vars(engine.stats()).items()}
    figures = {
        "prefill_tok_s": spent["prefill_tokens"] / (spent["prefill_seconds"] or 1),
        "decode_tok_s": spent["decode_tokens"] / (spent["decode_seconds"] or 1),
        **spent,
        "bytes_read": engine.stats().bytes_read,
        "peak_memory_bytes": peak_memory(),
    }
    print(json.dumps(vars(answer) | figures) if args.json else "", flush=True)
    if answer.finish_reason == "length" and len(answer.tokens) != args.max_tokens:
        notice("The context is full. Raise --context-length for longer answers.")
    notice(_closing_line(figures))
    return answer


def _take(answer: Answer, event: Event, show: bool) -> None:
    """Reasoning goes to stderr, so that a pipe gets the answer alone."""
    if isinstance(event, Reasoning):
        answer.reasoning += event.text
        if show:
            dim = "\x1b[2m{}\x1b[0m" if sys.stderr.isatty() else "{}"
            print(dim.format(event.text), end="", file=sys.stderr, flush=True)
    elif isinstance(event, Text):
        if show and answer.reasoning and not answer.text:
            print("\n", file=sys.stderr)
        answer.text += event.text
        if show:
            print(event.text, end="", flush=True)
    elif isinstance(event, Finished):
        answer.tokens, answer.prompt_tokens = list(event.tokens), event.prompt_tokens
        answer.finish_reason = event.reason


def _closing_line(figures: dict[str, Any]) -> str:
    phase = "decode_" if figures["decode_tokens"] else ""  # a prompt shares its reads
    hits, misses = figures[f"{phase}expert_hits"], figures[f"{phase}expert_misses"]
    parts = [
        f"prefill {figures['prefill_tok_s']:.1f} tokens/s",
        *([f"decode {figures['decode_tok_s']:.1f} tokens/s"] if phase else []),
        f"hit rate {hits / (hits + misses or 1):.1%}",
        f"{format_size(figures['bytes_read'])} read",
        f"peak memory {format_size(figures['peak_memory_bytes'])}",
    ]
    if drafted := figures["drafted_tokens"]:
        parts.append(f"{figures['accepted_tokens']} of {drafted} drafted tokens accepted")
    return f"[{', '.join(parts)}]"
