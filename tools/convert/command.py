"""`dsv41-stream convert`."""

import argparse
from pathlib import Path

from dsv41_stream.common.outputs import check_output
from dsv41_stream.tools import demo
from dsv41_stream.tools.common.console import Progress
from dsv41_stream.tools.demo.converter import TYPES, conversion_of, convert


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=Path, nargs="?", help="holds config.json; default: download the demo"
    )
    parser.add_argument(
        "output", type=Path, nargs="?", help="the file to write; default: NAME-TYPE.gguf here"
    )
    parser.add_argument("-o", "--output", dest="named_output", type=Path, metavar="OUTPUT")
    parser.add_argument("--type", type=str.upper, choices=TYPES, default="Q8_0")
    parser.add_argument("--force", action="store_true", help="replace OUTPUT, whatever it is")


def run(args: argparse.Namespace) -> None:
    folder = args.folder
    output = args.named_output or args.output
    if folder and not output and folder.suffix.lower() == ".gguf" and not folder.is_dir():
        output = folder  # the one argument is the file to write
        folder = None
    if not folder and not output and args.type == "Q8_0":
        print(demo.demo_model())
        return
    name = folder.resolve().name if folder else demo.NAME
    output = output or Path(f"{name}-{args.type}.gguf")
    if not folder:
        check_output(output, conversion_of(name), force=args.force)  # before the download
        folder = demo.download()
    with Progress("Converting", "B") as progress:
        convert(folder, output, args.type, name=name, force=args.force, progress=progress)
    print(output)
