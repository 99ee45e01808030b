"""`dsv41-stream eval`: perplexity, and the KL divergence from the exact settings."""

from __future__ import annotations

import argparse
import itertools
import json
import math
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

from dsv41_stream import Engine, InputError
from dsv41_stream.common.text_files import file_chunks
from dsv41_stream.common.types import Floats
from dsv41_stream.tools.common.console import Progress
from dsv41_stream.tools.common.tokenizing import tokenized
from dsv41_stream.tools.startup import add_engine_options, open_engine, preload

from .divergence import Divergence, log_softmax

MAX_TOKENS = 1 << 21  # 8 MiB of ids, held inside the budget
EXACT = {"dense": "file", "tail": "exact", "kv": "native"}
SCORED_AFTER_PROMPT = 256  # with a bounded tail, whose effect fades with distance
Report = dict[str, Any]


class Window(NamedTuple):
    """Tokens `start` to `end` of the text, which fit one context. The last `scored` count."""

    start: int
    end: int
    scored: int


class Text(NamedTuple):
    """The tokenized text."""

    prefix: array[int]  # the BOS token, which starts each window
    tokens: array[int]
    windows: list[Window]

    @property
    def scored(self) -> int:
        return sum(window.scored for window in self.windows)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_options(parser, warm_start=False)
    add = parser.add_argument
    add(
        "-f",
        "--file",
        required=True,
        help="the text to score; it is split to fit the context length",
    )
    add(
        "--compare",
        action="store_true",
        help="score it again with the default --dense, --tail and --kv, and report the KL "
        "divergence and how often the top token agrees",
    )
    add("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    if args.compare and all(getattr(args, name) == value for name, value in EXACT.items()):
        raise InputError("These are the exact settings. To compare, give --dense, --tail or --kv.")
    if args.compare and args.distributed:
        raise InputError("--compare opens two engines in turn. Leave out --distributed.")
    chunks = file_chunks(args.file)
    chunks = itertools.chain([next(chunks, "")], chunks)  # refuses a bad file before the load
    report = _compare(args, chunks) if args.compare else _score(args, chunks)
    print(json.dumps(report) if args.json else "\n".join(_describe(report)))


def _score(args: argparse.Namespace, chunks: Iterable[str]) -> Report:
    with open_engine(args) as engine:
        text = _read_text(engine, chunks, args)
        return {"perplexity": _perplexity(engine, text), "tokens": text.scored}


def _compare(args: argparse.Namespace, chunks: Iterable[str]) -> Report:
    """Score with these settings, then the exact ones: in turn, so each has the whole budget."""
    with closing(Divergence()) as divergence:
        with open_engine(args) as engine:
            text = _read_text(engine, chunks, args)
            divergence.check_room(text.scored, engine.vocab_size)
            perplexity = _perplexity(engine, text, divergence.keep)
        longest = len(text.prefix) + text.windows[0].end
        changes = EXACT | {"context_length": longest, "contexts": 1, "telemetry": None}
        with open_engine(argparse.Namespace(**vars(args) | changes)) as engine:
            exact_perplexity = _perplexity(engine, text, divergence.compare)
    report = {"perplexity": perplexity, "tokens": text.scored, "exact_perplexity": exact_perplexity}
    return report | divergence.summary()


def _read_text(engine: Engine, chunks: Iterable[str], args: argparse.Namespace) -> Text:
    tokens = array("i")
    for _, ids in tokenized(engine, chunks):
        tokens.extend(ids)
        if len(tokens) > MAX_TOKENS:
            raise InputError(
                f"{args.file} is longer than {MAX_TOKENS:,} tokens. Score it in parts."
            )
    prefix = array("i", engine.prefix)
    size = engine.plan.context_length - len(prefix)
    if len(prefix) + min(len(tokens), size) < 2:
        raise InputError(f"{args.file} gives no token to predict. Use a longer text or context.")
    windows = []
    for start in range(0, len(tokens), size):
        end = min(start + size, len(tokens))
        length = len(prefix) + end - start
        scored = length - 1
        if args.tail == "bounded":  # it only affects prefill, so score what follows a prompt
            scored = min(length // 2, SCORED_AFTER_PROMPT)
        windows.append(Window(start, end, scored))
    return Text(prefix, tokens, windows)


def _perplexity(
    engine: Engine, text: Text, observe: Callable[[Floats], object] | None = None
) -> float:
    """The text's perplexity. `observe` gets each position's log probabilities, [vocab]."""
    preload(engine)
    log_probability = 0.0

    def take(targets: Iterator[int], rows: Floats) -> None:
        nonlocal log_probability
        for logits, target in zip(rows, targets, strict=False):  # the last row predicts nothing
            prediction = log_softmax(logits)
            log_probability += float(prediction[target])
            if observe:
                observe(prediction)

    with engine.context() as context, Progress("Scoring", "tok") as bar:

        def report(before: int, done: int, _: int) -> None:
            bar(before + done, len(text.tokens))

        for window in text.windows:
            ids = text.prefix + text.tokens[window.start : window.end]
            targets = iter(ids[len(ids) - window.scored :])
            context.reset()
            progress = partial(report, window.start)
            on_rows = partial(take, targets)
            context.stream_logits(ids, on_rows, last=window.scored + 1, progress=progress)
    return math.exp(min(-log_probability / text.scored, 700))


def _describe(report: Report) -> Iterator[str]:
    yield f"Perplexity {report['perplexity']:.4f} over {report['tokens']:,} tokens"
    if "exact_perplexity" in report:
        rise = report["perplexity"] / report["exact_perplexity"] - 1
        yield f"That is {rise:+.2%} on the {report['exact_perplexity']:.4f} of the exact settings"
        largest = report["max_kl_divergence"]
        yield f"KL divergence {report['kl_divergence']:.3g}, at most {largest:.3g}"
        yield f"The top token agrees {report['top_token_agreement']:.2%} of the time"
