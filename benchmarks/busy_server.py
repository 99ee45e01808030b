"""Decode speed of `dsv41-stream serve` while it parses large requests without pause.

Quiet and loaded rounds alternate, for each shape of body. The engine has one thread, so run it with
a second core to spare. Exits with 1 if any shape leaves less than 80% of the quiet speed.

    python benchmarks/busy_server.py [MODEL] --rounds 3
"""

import argparse
import base64
import http.client
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Any

TARGET = 0.8
CONTEXT_LENGTH = 4096
CHAT = "/v1/chat/completions"
WORDS = [
    "the",
    "tide",
    "comes",
    "in",
    "at",
    "noon,",
    "and",
    "boats",
    '"go"',
    "out",
    "with",
    "it.\n",
]


def shapes(size: int) -> dict[str, tuple[str, dict[str, Any]]]:
    """Paths and bodies of about `size` bytes. None is run: each is counted, or is too long."""
    rng = random.Random(0)

    def prose(length: int) -> str:
        return " ".join(rng.choices(WORDS, k=length // 5))

    def chat(content: object) -> dict[str, Any]:
        return {"messages": [{"role": "user", "content": content}]}

    turns = [
        {"role": ("user", "assistant")[i % 2], "content": prose(220)} for i in range(size // 300)
    ]
    schema = {"type": "object", "properties": {"path": {"type": "string"}}}
    tools = [
        {"name": f"tool{i}", "description": prose(600), "input_schema": schema}
        for i in range(size // 800)
    ]
    png = base64.b64encode(b"\x89PNG\r\n\x1a\n" + rng.randbytes(6 * size)).decode()
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{png}"}}
    chinese = "".join(rng.choices("潮水中午涨来，船随之出海。🌊", k=size // 7))
    return {
        "one long text": (CHAT, chat(prose(size))),
        "counted text": ("/v1/messages/count_tokens", chat(prose(size))),
        "escaped Chinese": (CHAT, chat(chinese)),
        "a hex dump": ("/tokenize", {"content": rng.randbytes(size // 2).hex()}),
        "many turns": ("/v1/responses", {"input": turns}),
        "many tools": ("/v1/messages", chat("Hello") | {"tools": tools}),
        "token ids": ("/v1/completions", {"prompt": rng.choices(range(256), k=size // 11)}),
        "an image": (CHAT, chat([image])),
    }


def connect(port: int) -> closing[http.client.HTTPConnection]:
    return closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600))


def decode_speed(port: int, tokens: int) -> float:
    """Tokens a second, as a client sees them arrive."""
    ask = {"prompt": "The tide", "max_tokens": tokens, "ignore_eos": True, "seed": 1}
    with connect(port) as link:
        link.request("POST", "/v1/completions", json.dumps(ask | {"stream": True}))
        times = [time.perf_counter() for line in link.getresponse() if b'"choices"' in line]
    return (tokens - 1) / (times[-1] - times[0])


def loaded_speed(port: int, tokens: int, path: str, body: bytes, statuses: Counter[int]) -> float:
    """With two senders, one body waits while the other is parsed."""
    stop = threading.Event()

    def send() -> None:
        with connect(port) as link:
            while not stop.is_set():
                link.request("POST", path, body)
                reply = link.getresponse()
                reply.read()
                statuses[reply.status] += 1

    senders = [threading.Thread(target=send) for _ in range(2)]
    for sender in senders:
        sender.start()
    try:
        return decode_speed(port, tokens)
    finally:
        stop.set()
        for sender in senders:
            sender.join()


def measure(port: int, args: argparse.Namespace) -> float:
    """Prints each shape's median ratio, and returns the lowest."""
    decode_speed(port, args.tokens)  # reads the experts that this answer needs
    lowest = float("inf")
    for name, (path, fields) in shapes(args.size).items():
        body = json.dumps(fields).encode()
        statuses: Counter[int] = Counter()
        quiet, ratios = [], []
        for _ in range(args.rounds):
            quiet.append(decode_speed(port, args.tokens))
            ratios.append(loaded_speed(port, args.tokens, path, body, statuses) / quiet[-1])
        if not statuses or not statuses.keys() <= {200, 400}:
            sys.exit(f"{name}: the server did not parse the body. Its statuses: {dict(statuses)}")
        lowest = min(lowest, statistics.median(ratios))
        print(
            f"{name:16} {len(body) >> 10:6,} KiB x {statuses.total():4}: "
            f"{statistics.median(ratios):4.0%} of {statistics.median(quiet):.1f} tokens/s "
            f"(rounds: {min(ratios):.0%} to {max(ratios):.0%})",
            flush=True,
        )
    return lowest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="*", help="default: the one that `serve` would take")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=64, help="decoded in each round")
    parser.add_argument("--size", type=int, default=900_000, help="of a body's text, in bytes")
    args = parser.parse_args()
    command = [sys.executable, "-m", "dsv41_stream", "serve", *args.model, "--port", "0"]
    command += ["--backend", "cpu", "--threads", "1", "--context-length", str(CONTEXT_LENGTH)]
    command += ["--max-body", f"{max(args.size * 9 // 8, 1 << 20) >> 10}K", "--no-warm-start"]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        with log.open("w") as out, subprocess.Popen(command, stderr=out) as server:
            try:
                while not (found := re.search(r":(\d+)/v1", log.read_text())):
                    if server.poll() is not None:
                        sys.exit(log.read_text())
                    time.sleep(0.1)
                lowest = measure(int(found[1]), args)
            finally:
                server.terminate()
    print(f"Under load the server keeps {lowest:.0%} of its speed. The target is {TARGET:.0%}.")
    sys.exit(lowest < TARGET)


if __name__ == "__main__":
    main()
