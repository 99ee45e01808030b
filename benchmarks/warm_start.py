"""The first answer of a cold engine and of a warm one, which learned from another request."""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from dsv41_stream import Engine
from dsv41_stream.tools.demo import demo_model

EARLIER = "Explain how a refrigerator works, for a curious teenager."
ASKED = "Why do leaves change colour in autumn?"


def answer(
    args: argparse.Namespace, prompt: str, tokens: int, warm: bool, pause: float
) -> tuple[float, float, int]:
    """Seconds to the first token and to the last, and the experts that steps had to read."""
    options = {"cache_slots": args.slots, "context_length": 2048, "draft": "off"}
    with Engine.open(args.model, warm_start=warm, **options) as e:
        e.encode(prompt)  # builds the tokenizer
        time.sleep(pause)
        began, messages = time.perf_counter(), [{"role": "user", "content": prompt}]
        events = e.chat(messages, max_tokens=tokens, temperature=0, ignore_eos=True)
        times = [time.perf_counter() - began for _ in events]
        return times[0], times[-1], e.stats().expert_misses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--slots", type=int, default=576)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--pause", type=float, default=2.0, help="before the request, in seconds")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    args.model = args.model or demo_model()
    starts = {
        "Cold": (False, args.pause),
        "Warm, asked at once": (True, 0.0),
        f"Warm, asked after {args.pause:g} s": (True, args.pause),
    }
    results: dict[str, list[tuple[float, float, int]]] = {name: [] for name in starts}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = f"{folder}/learned"
        answer(args, EARLIER, 4 * args.tokens, True, 0)
        os.environ["XDG_CACHE_HOME"] = f"{folder}/copy"
        for _ in range(args.rounds):
            for name, (warm, pause) in starts.items():
                shutil.copytree(f"{folder}/learned", f"{folder}/copy", dirs_exist_ok=True)
                results[name].append(answer(args, ASKED, args.tokens, warm, pause))
    print(f"| Start | First token | {args.tokens} tokens | Misses |\n|---|---|---|---|")
    for name, rounds in results.items():
        first, last, misses = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {name} | {first:.2f} s | {last:.2f} s | {misses:,.0f} |")


if __name__ == "__main__":
    main()
