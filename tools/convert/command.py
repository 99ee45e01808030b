"""`dsv41-stream convert`: convert the demo model from safetensors to GGUF."""

import argparse
from pathlib import Path

from dsv41_stream.common.outputs import check_output
from dsv41_stream.tools import demo
from dsv41_stream.tools.common.console import Progress
from dsv41_stream.tools.demo.converter import TYPES, conversion_of, convert


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, nargs="?", help="a granitemoe model's folder (default: the demo's)")
    add("output", type=Path, nargs="?", help="the file to write (default: NAME-TYPE.gguf)")
    add("-o", "--output", dest="named_output", type=Path, metavar="OUTPUT", help="as `output`")
    add(
        "--type",
        type=str.upper,
        choices=TYPES,
        default="Q8_0",
        help="the type of the matrices (default: %(default)s)",
    )
    add("--force", action="store_true", help="replace OUTPUT even if it is another kind of file")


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
