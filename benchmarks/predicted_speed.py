"""Records one answer under several budgets, and predicts each run's speed from the others."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

PROMPT = "Write a long essay on how rivers have shaped the cities that grew along them."


def command(*arguments: object) -> Any:
    line = [sys.executable, "-m", "dsv41_stream", *map(str, arguments), "--json"]
    done = subprocess.run(line, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--budgets", nargs="+", default=["800M", "1100M", "1400M", "1700M", "3G"])
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="for the recordings")
    args = parser.parse_args()
    model = [args.model] if args.model else []
    run = ["run", *model, "-p", PROMPT, "-n", args.tokens, "--seed", 0, "--ignore-eos"]
    with tempfile.TemporaryDirectory() as scratch:
        (folder := args.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        files, measured = {budget: folder / f"{budget}.jsonl" for budget in args.budgets}, {}
        for budget, file in files.items():
            figures = command(*run, "--no-warm-start", "--mem-budget", budget, "--telemetry", file)
            measured[budget] = figures["decode_tok_s"]
        print(f"| Tokens/s at | {' | '.join(files)} |\n|---|{'---|' * len(files)}")
        print(f"| Measured | {' | '.join(f'{speed:.1f}' for speed in measured.values())} |")
        for source, file in files.items():
            cells = []
            for budget, speed in measured.items():
                guess = command("telemetry", file, "--mem-budget", budget)["decode_tok_s"]
                cells.append("" if budget == source else f"{guess:.1f} ({guess / speed - 1:+.0%})")
            print(f"| Predicted from {source} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
