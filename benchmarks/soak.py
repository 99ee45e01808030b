"""Clients hold conversations with `dsv41-stream serve`, and some of them hang up.

Every answer must equal that of a cold read, and the server's memory must stay flat and inside
its budget. Exits with 1 otherwise. Needs the `openai` and `anthropic` packages.

    python benchmarks/soak.py small.gguf --seconds 600 --clients 16
"""

import argparse
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import anthropic
import openai

from dsv41_stream import Engine
from dsv41_stream.chat.events import Text
from dsv41_stream.common.sizes import parse_size

CONVERSATIONS = 24
TURNS = 4
TOKENS = 32
CONTEXT_LENGTH = 4096
HANG_UPS = 0.25
MOST_GROWTH_MIB = 8
SAMPLING = {"temperature": 1.0, "seed": 7, "ignore_eos": True}
WORDS = ["the", "tide", "comes", "in", "at", "noon", "and", "boats", "go", "out", "with", "it"]

Turn = tuple[list[Any], str]  # the messages, and their answer


def cold_answers(model: str) -> list[list[Turn]]:
    """Conversations that share three system prompts."""
    rng = random.Random(0)

    def text(words: int) -> str:
        return " ".join(rng.choices(WORDS, k=words))

    rules = [text(60) for _ in range(3)]
    conversations = []
    with Engine.open(model, context_length=CONTEXT_LENGTH, backend="cpu", threads=1) as engine:
        for _ in range(CONVERSATIONS):
            messages = [{"role": "system", "content": rng.choice(rules)}]
            turns = []
            for _ in range(TURNS):
                messages = [*messages, {"role": "user", "content": text(rng.randint(3, 120))}]
                events = engine.chat(
                    messages, think="off", max_tokens=TOKENS, reuse=False, **SAMPLING
                )
                answer = "".join(event.text for event in events if isinstance(event, Text))
                turns.append((messages, answer))
                messages = [*messages, {"role": "assistant", "content": answer}]
            conversations.append(turns)
    return conversations


class Client:
    def __init__(self, url: str, seed: int) -> None:
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0)
        self.rng = random.Random(seed)

    def pieces(self, messages: list[Any], way: int) -> Generator[str, None, None]:
        """One answer: whole for way 0, else streamed by one of three APIs. Closing hangs up."""
        common: dict[str, Any] = {"model": "any", "extra_body": SAMPLING | {"max_tokens": TOKENS}}
        chats = self.openai.chat.completions
        if way == 0:
            yield chats.create(messages=messages, **common).choices[0].message.content
        elif way == 1:
            with chats.create(messages=messages, stream=True, **common) as chunks:
                yield from (chunk.choices[0].delta.content or "" for chunk in chunks)
        elif way == 2:
            with self.openai.responses.create(input=messages, stream=True, **common) as events:
                yield from (getattr(event, "delta", "") for event in events)
        else:
            common |= {"system": messages[0]["content"], "max_tokens": TOKENS}
            with self.anthropic.messages.stream(messages=messages[1:], **common) as stream:
                yield from stream.text_stream

    def run(self, conversations: list[list[Turn]], until: float) -> Counter[str]:
        counts: Counter[str] = Counter()
        while time.monotonic() < until:
            for messages, expected in self.rng.choice(conversations):
                if self.rng.random() < HANG_UPS:
                    with closing(self.pieces(messages, self.rng.randrange(1, 4))) as pieces:
                        start = "".join(islice(pieces, self.rng.randint(1, 8)))
                    counts["hung up" if expected.startswith(start) else "wrong"] += 1
                answer = "".join(self.pieces(messages, self.rng.randrange(4)))
                counts["empty" if not answer else "right" if answer == expected else "wrong"] += 1
        return counts


def memory_mib(pid: int, field: str) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def main() -> int:
    parser = argparse.ArgumentParser(description="Soak the server with clients that hang up.")
    parser.add_argument("model")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--mem-budget", default="400M")
    args = parser.parse_args()
    conversations = cold_answers(args.model)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(args.clients) as threads:
        command = [sys.executable, "-m", "dsv41_stream"]
        command += ["serve", args.model, "--port", "0", "--threads", "1", "--backend", "cpu"]
        command += ["--mem-budget", args.mem_budget, "--context-length", str(CONTEXT_LENGTH)]
        command += ["--think", "off", "--state-dir", f"{folder}/state", "--state-size", "8M"]
        # A client that has hung up can be back before its last request has left the queue.
        command += ["--queue", str(2 * args.clients)]
        log = Path(folder, "log")
        with log.open("w") as out, subprocess.Popen(command, stderr=out) as server:
            try:
                while not (url := re.search(r"(http://\S+)/v1", log.read_text())):
                    if server.poll() is not None:
                        sys.exit(log.read_text())
                    time.sleep(0.1)
                until = time.monotonic() + args.seconds
                resident = []
                clients = [Client(url[1], seed) for seed in range(args.clients)]
                jobs = [threads.submit(client.run, conversations, until) for client in clients]
                while time.monotonic() < until:
                    resident.append(memory_mib(server.pid, "VmRSS"))
                    time.sleep(args.seconds / 400)
                counts = sum((job.result() for job in jobs), Counter())
                peak = memory_mib(server.pid, "VmHWM")
            finally:
                server.terminate()
        tracebacks = log.read_text().count("Traceback")
    quarter = len(resident) // 4
    quarters = [statistics.median(resident[i * quarter :][:quarter]) for i in range(4)]
    budget = parse_size(args.mem_budget, 0) / 2**20
    report = {
        **{name: counts[name] for name in ("right", "wrong", "empty", "hung up")},
        "resident MiB by quarter": [round(size, 1) for size in quarters],
        "peak MiB": round(peak, 1),
        "budget MiB": budget,
        "tracebacks": tracebacks,
        "exit status": server.returncode,
    }
    print(json.dumps(report, indent=2))
    faults = counts["wrong"] or counts["empty"] or tracebacks or server.returncode
    flat = quarters[3] - quarters[1] <= MOST_GROWTH_MIB
    return 0 if counts["right"] and not faults and flat and peak <= budget else 1


if __name__ == "__main__":
    sys.exit(main())
