"""`dsv41-stream eval`."""

import argparse
import itertools
import json
import math
from array import array
from collections.abc import Iterable
from functools import partial

from dsv41_stream import Engine, InputError

from .options import Progress, add_engine_options, open_engine, preload
from .text_files import file_pieces
from .tokenizing import tokenized

MAX_TOKENS = 1 << 21  # 8 MiB of ids, held inside the budget


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_options(parser, warm_start=False)
    parser.add_argument(
        "-f", "--file", required=True, help="the text; one longer than the context is cut in pieces"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    pieces = file_pieces(args.file)
    first_piece = next(pieces, "")  # a bad file is refused before the model is loaded
    with open_engine(args) as engine, engine.context() as context:
        tokens = _read_tokens(engine, itertools.chain([first_piece], pieces), args.file)
        prefix = engine.prefix
        size = engine.plan.context_length - len(prefix)
        if len(prefix) + min(len(tokens), size) < 2:
            raise InputError(
                f"{args.file} gives no token to predict. Use a longer text or context."
            )
        preload(engine)
        log_probability = 0.0
        scored = 0
        with Progress("Scoring", "tok") as bar:

            def report(before: int, done: int, _: int) -> None:
                bar(before + done, len(tokens))

            for start in range(0, len(tokens), size):
                context.reset()
                ids = prefix + tokens[start : start + size].tolist()
                scores = context.score(ids, progress=partial(report, start))
                log_probability += float(scores.sum(dtype=float))
                scored += len(scores)
    perplexity = math.exp(min(-log_probability / scored, 700))
    if args.json:
        print(json.dumps({"perplexity": perplexity, "tokens": scored}))
    else:
        print(f"Perplexity {perplexity:.4f} over {scored:,} tokens")


def _read_tokens(engine: Engine, pieces: Iterable[str], name: str) -> "array[int]":
    tokens = array("i")
    for _, ids in tokenized(engine, pieces):
        tokens.extend(ids)
        if len(tokens) > MAX_TOKENS:
            raise InputError(f"{name} is longer than {MAX_TOKENS:,} tokens. Score it in parts.")
    return tokens
