"""The published encoder's geometry on one image: seconds and peak memory, beside llama.cpp's.

The weights are random. The text model has the published width and four small layers. Both engines
read the same mmproj, which takes 1 GB in the temporary folder.
"""

import argparse
import multiprocessing
import re
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path
from time import perf_counter

import numpy as np
from PIL import Image

from dsv41_stream import Engine
from dsv41_stream.common.sizes import format_size
from dsv41_stream.config import physical_cores
from dsv41_stream.tools.startup import peak_memory
from dsv41_stream.tools.synth import PROFILES, write_model
from dsv41_stream.tools.synth.profiles import Encoder


def write_files(folder: Path, args: argparse.Namespace) -> None:
    encoder = Encoder(blocks=args.blocks)
    profile = replace(PROFILES["small"], hidden_size=5120, n_routed_experts=8, encoder=encoder)
    write_model(folder / "model.gguf", profile, dialect="mainline")
    write_model(folder / "mmproj.gguf", profile, dialect="mainline", vision=True)
    pixels = np.random.default_rng(0).integers(0, 256, (args.height, args.width, 3), np.uint8)
    Image.fromarray(pixels).save(folder / "image.png")


def our_seconds(folder: Path, args: argparse.Namespace) -> float:
    """A second reading finds the image's rows, so the difference is the encoder's time."""
    with Engine.open(
        folder / "model.gguf",
        vision=folder / "mmproj.gguf",
        backend=args.backend,
        threads=args.threads,
        context_length=2048,
        contexts=1,
    ) as engine:
        engine.preload()
        image = engine.encode_image((folder / "image.png").read_bytes())
        readings = []
        for _ in range(2):
            with engine.context() as context:
                began = perf_counter()
                context.feed([image])
                readings.append(perf_counter() - began)
        seconds = readings[0] - readings[1]
        print(
            f"dsv41-stream ({engine.plan.backend}): {seconds:.1f} s for {len(image)} positions. "
            f"Peak memory {format_size(peak_memory())}, "
            f"of {format_size(engine.plan.total_bytes)} planned."
        )
    return seconds


def peer_seconds(folder: Path, args: argparse.Namespace) -> float:
    """What it reports for the encoder alone."""
    command = [args.llama_mtmd_cli, "-m", folder / "model.gguf", "--mmproj", folder / "mmproj.gguf"]
    command += ["--image", folder / "image.png", "-p", "?", "-n", "1", "-c", "2048"]
    command += ["-t", str(args.threads), "--chat-template", "deepseek3", "--no-warmup", "-v"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    times = re.findall(r"(?:encoding done|slice encoded) in (\d+) ms", done.stdout + done.stderr)
    if not times:
        raise SystemExit(f"llama-mtmd-cli encoded no image:\n{done.stderr[-2000:]}")
    return sum(map(int, times)) / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-mtmd-cli", type=Path)
    parser.add_argument("--width", type=int, default=1920)
    parser.add_argument("--height", type=int, default=1080)
    parser.add_argument("--blocks", type=int, default=Encoder().blocks)
    parser.add_argument("--threads", type=int, default=physical_cores())
    parser.add_argument("--backend", default="auto")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with multiprocessing.Pool(1) as pool:  # so that the peak memory is the engine's alone
            pool.apply(write_files, (folder, args))
        ours = our_seconds(folder, args)
        if args.llama_mtmd_cli:
            theirs = peer_seconds(folder, args)
            print(f"llama-mtmd-cli: {theirs:.1f} s, which is {theirs / ours:.2f} times as long.")


if __name__ == "__main__":
    main()
