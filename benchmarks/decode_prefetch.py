"""What prefetching gains in decoding on `cpu`. Runs with and without it take turns.

python benchmarks/decode_prefetch.py --mem-budget 900M
"""

import argparse
import statistics
from collections import defaultdict

from dsv41_stream import Engine
from dsv41_stream.expert_store.cache import FULL_TRUST
from dsv41_stream.runtime.runner import model_runner
from dsv41_stream.tools.bench.workload import Workload
from dsv41_stream.tools.demo import demo_model

NEVER = 1000  # rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?")
    parser.add_argument("--mem-budget", default="900M")
    parser.add_argument("--parallel", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    options = {"backend": "cpu", "draft": None, "warm_start": False, "context_length": 256}
    options |= {"mem_budget": args.mem_budget, "contexts": args.parallel}
    least_rows = {"with": model_runner.MIN_GUESS_ROWS, "without": NEVER}
    runs = defaultdict(list)
    for _ in range(args.repeats):
        for name, rows in least_rows.items():
            model_runner.MIN_GUESS_ROWS = rows
            with Engine.open(args.model or demo_model(), **options) as engine:
                workload = Workload(engine, args.parallel, prompt_tokens=8, text=None)
                workload.prefill()
                runs[name].append(workload.decode(args.tokens))
                if name == "with":
                    *_, trust = engine._core.loaded.store.experts.guess
    for name, own in runs.items():
        speed = statistics.median(run.tokens / run.seconds for run in own)
        read = statistics.median(run.bytes_read / run.tokens for run in own)
        print(f"{name}: {speed:.1f} tokens/s, {read / 1e6:.1f} MB read for each")
    print(f"{trust / FULL_TRUST:.0%} of the last guesses were right")


if __name__ == "__main__":
    main()
