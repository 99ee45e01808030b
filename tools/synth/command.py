"""`dsv41-stream synth`: write a V4.1 or V4 GGUF with random weights."""

import argparse
from pathlib import Path

from dsv41_stream.runtime.models.deepseek_v41.revisions import SOURCE_COMMITS
from dsv41_stream.tools.common.console import Progress

from .profiles import PROFILES
from .writer import write_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("profile", type=str.lower, choices=PROFILES, help="the model's size and geometry")
    add("output", type=Path, help="the GGUF file to write")
    add("--tokenizer", type=Path, metavar="FILE", help="a tokenizer.json (default: 512 toy tokens)")
    add(
        "--dialect",
        type=str.lower,
        choices=("ds4", "mainline", "lucebox"),
        default="ds4",
        help="whose tensor names and metadata to use; mainline is llama.cpp's, and lucebox is for "
        "drafts (default: ds4)",
    )
    add("--shards", type=int, default=1, metavar="N", help="split the model into this many files")
    add("--draft", action="store_true", help="write the profile's DSpark draft model")
    add("--vision", action="store_true", help="write the profile's image encoder")
    add(
        "--revision",
        type=str.lower,
        choices=SOURCE_COMMITS,
        help="mark the file as this revision; the weights stay the same",
    )
    add(
        "--force", action="store_true", help="replace the output even if it is another kind of file"
    )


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
