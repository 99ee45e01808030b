"""Judges the eviction policies on the demo model's routes. It takes no timings.

Each trace is one engine that answers three requests, so that the subject changes under the cache.
The constants in expert_store/policies.py were chosen on the `tuning` traces alone.
"""

import argparse
import bisect
import colorsys
import inspect
import sched
from pathlib import Path

from dsv41_stream import Engine
from dsv41_stream.expert_store.policies import DEFAULT_POLICY
from dsv41_stream.expert_store.telemetry import VERSION
from dsv41_stream.tools.demo import demo_model
from dsv41_stream.tools.telemetry.reading import read
from dsv41_stream.tools.telemetry.replay import BELADY, layout_of, replay

ROOT = Path(__file__).parents[1]


def about(task: str, document: str) -> str:
    return f"{task}\n\n{document[:1500]}"


PROMPTS = {
    "tuning": {
        "prose": [
            "Write a story about a lighthouse keeper who finds a letter in the fog.",
            "Explain in an essay why the printing press changed European politics.",
            "Describe a night market in a river town, with its smells and sounds.",
        ],
        "code": [
            "Write a Python class for a binary search tree, with insert and delete.",
            "Write a C function that parses a line of CSV. Give only the code.",
            "Write SQL that creates tables for a library and lists the overdue loans.",
        ],
        "chat": [
            "I'm planning three days in Lisbon with two small children. Any ideas?",
            "One of them can't eat dairy. What should we look for in restaurants?",
            "Thanks! How would I split 840 euros over those days?",
        ],
        "documents": [
            about("Summarize this.", (ROOT / "tests/samples/prose.txt").read_text()),
            about("Translate this code into C.", inspect.getsource(colorsys)),
            about("Explain this licence to a child.", (ROOT / "LICENSE").read_text()),
        ],
    },
    "judging": {
        "prose": [
            "Tell a fable about a heron who refuses to fly south for the winter.",
            "Write an article on how volcanic islands form and how life reaches them.",
            "Write a letter from a retired violin maker to her last apprentice.",
        ],
        "code": [
            "Write a JavaScript function that debounces another, with tests.",
            "Implement Dijkstra's algorithm in Rust. Give only the code.",
            "Write a bash script that rotates log files and compresses the old ones.",
        ],
        "chat": [
            "My sourdough keeps coming out flat and dense. What am I doing wrong?",
            "My kitchen is about 17 degrees. Does that matter, and what can I do?",
            "Good to know. Unrelated: how do I ask my manager for a raise?",
        ],
        "documents": [
            about("Write unit tests for this.", inspect.getsource(bisect)),
            about("Put this into French.", sched.__doc__ or ""),
            (ROOT / "benchmarks/edit_prompt.txt").read_text(),
        ],
    },
}


def record(path: Path, model: Path, prompts: list[str], one_chat: bool, tokens: int) -> None:
    with Engine.open(
        model, backend="cpu", threads=1, context_length=2048, draft=None, telemetry=path
    ) as engine:
        history: list[dict[str, str]] = []
        for seed, prompt in enumerate(prompts):
            history = [*(history if one_chat else []), {"role": "user", "content": prompt}]
            *_, finished = engine.chat(history, max_tokens=tokens, seed=seed)
            history.append({"role": "assistant", "content": engine.decode(finished.tokens)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps the traces, which are recorded once")
    parser.add_argument("--model", type=Path)
    parser.add_argument("--traces", choices=list(PROMPTS), default="judging")
    parser.add_argument("--tokens", type=int, default=200, help="in each answer")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    print(f"| Trace | Slots | `lru` | `{DEFAULT_POLICY}` | `belady` | Gap closed |")
    print("|---|---|---|---|---|---|")
    for kind, prompts in PROMPTS[args.traces].items():
        path = args.folder / f"{args.traces}-{kind}.jsonl.zst"
        if not path.exists():
            record(path, args.model or demo_model(), prompts, kind == "chat", args.tokens)
        recording = read(path)
        recording.version = VERSION  # an old trace is judged by today's policy too
        for eighths in (1, 4, 6):
            layout = layout_of(recording, sum(recording.per_layer) * eighths // 8)
            lru, ours, best = (
                replay(recording, layout, policy).decode_hit_rate or 0
                for policy in ("lru", DEFAULT_POLICY, BELADY)
            )
            rates = " | ".join(f"{rate:.1%}" for rate in (lru, ours, best))
            print(f"| {kind} | {layout.slots} | {rates} | {(ours - lru) / (best - lru):.0%} |")


if __name__ == "__main__":
    main()
