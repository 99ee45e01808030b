"""`dsv41-stream synth`: write a V4.1 GGUF with random weights."""

import argparse
from pathlib import Path

from dsv41_stream.runtime.models.deepseek_v41.revisions import SOURCE_COMMITS
from dsv41_stream.tools.common.console import Progress

from .profiles import PROFILES
from .writer import write_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("profile", type=str.lower, choices=PROFILES)
    parser.add_argument("output", type=Path)
    parser.add_argument("--tokenizer", type=Path, help="tokenizer.json; default: 512 toy tokens")
    parser.add_argument("--dialect", type=str.lower, choices=("ds4", "mainline"), default="ds4")
    parser.add_argument("--shards", type=int, default=1, help="split the model into this many")
    parser.add_argument("--draft", action="store_true", help="write the profile's DSpark draft")
    parser.add_argument("--vision", action="store_true", help="write the profile's image encoder")
    parser.add_argument(
        "--revision",
        type=str.lower,
        choices=SOURCE_COMMITS,
        help="mark the file as this revision; the weights stay the same",
    )
    parser.add_argument("--force", action="store_true", help="replace the output, whatever it is")


def run(args: argparse.Namespace) -> None:
    with Progress("Writing", "B") as progress:
        written = write_model(
            args.output,
            args.profile,
            tokenizer=args.tokenizer,
            dialect=args.dialect,
            shards=args.shards,
            draft=args.draft,
            vision=args.vision,
            revision=args.revision,
            force=args.force,
            progress=progress,
        )
    print(written)
