"""Decode speed with the default draft, against `--draft off`, on prose and on an edit.

Each run opens a new engine, so the steps in which the controller learns count too. The two
settings alternate, and their texts must be the same.
"""

import argparse
import statistics
import sys
from pathlib import Path
from time import perf_counter

from dsv41_stream import Engine
from dsv41_stream.tools.demo import demo_model

HERE = Path(__file__).parent
PROMPTS = {
    "prose": "Write a story about a lighthouse keeper who finds a map.",
    "explanation": "Explain why the sky is blue, and why sunsets are red.",
    "edit": (HERE / "edit_prompt.txt").read_text(),
}


def answer(args, draft, prompt):
    """Returns the answer's tokens, the seconds from the first to the last, and the counters."""
    times = []

    def note_time(generated, logits):
        times.append(perf_counter())
        return logits

    options = {"mem_budget": args.mem_budget, "threads": args.threads, "draft": draft}
    with Engine.open(args.model or demo_model(), **options) as engine:
        engine.preload()
        messages = [{"role": "user", "content": prompt}]
        if args.background:
            messages.insert(0, {"role": "system", "content": args.background.read_text()})
        sampling = {"temperature": args.temperature, "seed": 0, "logits_processors": [note_time]}
        end = engine.complete(messages, max_tokens=args.tokens, think="off", **sampling)
        return tuple(end.tokens), times[-1] - times[0], engine.stats()


def compare(args, name):
    """Prints one prompt's result. Returns whether all its texts were the same."""
    texts, speeds, ratios = set(), [], []
    for number in range(args.rounds):
        order = ("off", args.draft) if number % 2 else (args.draft, "off")
        runs = {draft: answer(args, draft, PROMPTS[name]) for draft in order}
        plain, plain_seconds, _ = runs["off"]
        drafted, seconds, stats = runs[args.draft]
        texts |= {plain, drafted}
        speeds.append((len(plain) - 1) / plain_seconds)
        ratios.append(plain_seconds / seconds)
    print(
        f"{name}: {statistics.median(ratios):.3f} times as fast ({min(ratios):.2f} to "
        f"{max(ratios):.2f}) as {statistics.median(speeds):.1f} tokens/s. "
        f"{len(plain)} tokens in {stats.decode_steps} steps, with {stats.accepted_tokens} "
        f"of {stats.drafted_tokens} drafts accepted. "
        f"{'The same text.' if len(texts) == 1 else 'THE TEXTS DIFFER.'}"
    )
    return len(texts) == 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", nargs="?")
    add("--draft", default="auto")
    add("--prompts", nargs="+", choices=PROMPTS, default=list(PROMPTS))
    add("--background", type=Path, help="a text that comes first, to make the context long")
    add("--mem-budget")
    add("--threads", type=int)
    add("--tokens", type=int, default=160)
    add("--temperature", type=float, default=0)
    add("--rounds", type=int, default=7)
    args = parser.parse_args()
    same = [compare(args, name) for name in args.prompts]
    sys.exit(0 if all(same) else 1)


if __name__ == "__main__":
    main()
