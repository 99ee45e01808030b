"""What recording costs decoding at worst: with every expert resident, steps are shortest.

One engine decodes the same tokens with recording on and off in turn. Two engines would differ by
more than the cost does, through where their memory lies. Each turn pays for its own write.
"""

import argparse
import statistics
import tempfile
from pathlib import Path
from time import perf_counter

from dsv41_stream import Engine
from dsv41_stream.tools.demo import demo_model


def costs(model: Path, path: Path, rounds: int, tokens: int) -> tuple[list[float], float]:
    with Engine.open(model, context_length=1024, draft="off", telemetry=path) as engine:
        engine.preload()
        recorder, context = engine._core.loaded.recorder, engine.context()
        assert recorder._file
        context.feed(range(100, 132))

        def turn(recording: bool) -> float:
            with context.fork() as own:
                recorder.recording, began = recording, perf_counter()
                list(own.generate(max_tokens=tokens + 1, temperature=0, ignore_eos=True))
                recorder._file.flush()
                return perf_counter() - began

        turn(True)
        times = [[turn(on) for on in (False, True, True, False)] for _ in range(rounds)]
    speed = tokens / statistics.median(off for off, *_ in times)
    return [(b + c) / (a + d) - 1 for a, b, c, d in times], speed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--tokens", type=int, default=12, help="in each turn")
    args = parser.parse_args()
    print("| File | Tokens/s unrecorded | Median cost | Middle half |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name in ("run.jsonl", "run.jsonl.zst"):
            model = args.model or demo_model()
            found, speed = costs(model, Path(folder, name), args.rounds, args.tokens)
            low, median, high = statistics.quantiles(found, n=4)
            print(f"| `{name}` | {speed:.1f} | {median:.1%} | {low:.1%} to {high:.1%} |")


if __name__ == "__main__":
    main()
