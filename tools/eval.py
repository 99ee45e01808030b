"""`dsv41-stream eval`."""

import argparse
import json
import math
from functools import partial

from dsv41_stream import InputError

from .options import Progress, add_engine_options, open_engine, preload
from .text_files import read_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_options(parser, warm_start=False)
    parser.add_argument(
        "-f", "--file", required=True, help="the text; one longer than the context is cut in pieces"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    text = read_text(args.file)
    with open_engine(args) as engine, engine.context() as context:
        start, tokens = engine.prefix, engine.encode(text)
        size = engine.plan.context_length - len(start)
        if min(len(tokens), size) + len(start) < 2:
            raise InputError(
                f"{args.file} gives no token to predict. Use a longer text or context."
            )
        preload(engine)
        total, scored = 0.0, 0
        with Progress("Scoring", "tok") as bar:

            def report(before: int, done: int, _: int) -> None:
                bar(before + done, len(tokens))

            for at in range(0, len(tokens), size):
                context.reset()
                scores = context.score(start + tokens[at : at + size], progress=partial(report, at))
                total, scored = total + float(scores.sum(dtype=float)), scored + len(scores)
    perplexity = math.exp(min(-total / scored, 700))
    if args.json:
        print(json.dumps({"perplexity": perplexity, "tokens": scored}))
    else:
        print(f"Perplexity {perplexity:.4f} over {scored:,} tokens")
