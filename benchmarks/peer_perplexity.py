"""Perplexity beside llama-perplexity's, on the same file and text.

Like llama.cpp, this cuts the text into chunks and scores the second half of each. Use a text
without digits: llama.cpp splits the demo model's numbers differently from its own tokenizer.
"""

import argparse
import math
import re
import subprocess
from pathlib import Path

import numpy as np

from dsv41_stream import Engine

CHUNK = 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("llama_perplexity", "model", "text"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    with Engine.open(args.model, context_length=CHUNK) as engine, engine.context() as context:
        tokens, scores = engine.encode(args.text.read_text()), []
        for at in range(0, len(tokens) - CHUNK + 1, CHUNK):
            context.reset()
            scores.append(context.score(tokens[at : at + CHUNK])[CHUNK // 2 :])
    command = [args.llama_perplexity, "-m", args.model, "-f", args.text, "-c", str(CHUNK)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    theirs = float(re.findall(r"PPL = ([\d.]+)", done.stdout + done.stderr)[-1])
    ours = math.exp(-np.mean(scores))
    print(
        f"{np.size(scores)} tokens: {ours:.4f}, llama.cpp {theirs:.4f} ({ours / theirs - 1:+.2%})"
    )


if __name__ == "__main__":
    main()
