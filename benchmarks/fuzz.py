"""Sends `dsv41-stream serve` seeded mutations of good requests, and requests built to be costly.

Every reply must be well formed, come in time, and be an answer or a 4xx. The server must stay
inside its budget and exit cleanly. Exits with 1 otherwise.

    python benchmarks/fuzz.py small.gguf --requests 5000 --seed 1
"""

import argparse
import copy
import http.client
import json
import random
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

from fuzz_requests import EXAMPLES, ODD_VALUES, SETTINGS, costly_requests

from dsv41_stream.common.sizes import parse_size

CLIENTS = 4
CONTEXT_LENGTH = 4096
HARD_CAP_BYTES = 1 << 30  # beyond the budget: a runaway dies, and does not take the machine along

Case = tuple[str, str, bytes]  # its name, the path, the body


def places(value: Any) -> Iterator[tuple[Any, Any]]:
    """Every (container, key) inside a JSON value."""
    keys = list(value) if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def mutate(body: dict[str, Any], rng: random.Random) -> None:
    container, key = rng.choice([*places(body), (body, "model")])
    way = rng.randrange(6)
    if way == 0 and key != "model":
        del container[key]
    elif way == 1:
        container[key] = copy.deepcopy(rng.choice(ODD_VALUES))
    elif way == 2 and isinstance(container, list):
        container.insert(rng.randrange(len(container)), copy.deepcopy(container[key]))
    elif way == 3:  # a piece of another request, perhaps of another API
        other, other_key = rng.choice(list(places(rng.choice(EXAMPLES)[1])))
        container[
            other_key if isinstance(container, dict) and isinstance(other_key, str) else key
        ] = copy.deepcopy(other[other_key])
    else:
        name = rng.choice(list(SETTINGS))
        body[name] = copy.deepcopy(SETTINGS[name] if way != 4 else rng.choice(ODD_VALUES))


def mutations(seed: int, count: int) -> Iterator[Case]:
    for number in range(count):
        rng = random.Random(f"{seed} {number}")
        path, example = rng.choice(EXAMPLES)
        body = copy.deepcopy(example) | {"stream": rng.random() < 0.5}
        for _ in range(rng.randint(1, 3)):
            mutate(body, rng)
        body["max_completion_tokens"] = rng.choice([0, 1, 12])  # it outranks the other limits
        data = bytearray(json.dumps(body).encode())
        if rng.random() < 0.03:
            data[rng.randrange(len(data) - 40)] = rng.randrange(256)
        yield f"mutation {number}", path, bytes(data)


def refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def send(port: int, case: Case, seconds: float) -> tuple[str, float]:
    """The status, or what was wrong; and the time that it took."""
    name, path, body = case
    began = time.monotonic()
    try:
        with closing(http.client.HTTPConnection("127.0.0.1", port, seconds)) as link:
            link.request("POST", path, body)
            response = link.getresponse()
            data = response.read()
        texts = [data]
        if "event-stream" in response.getheader("content-type", ""):
            texts = [line[6:] for line in data.split(b"\n") if line.startswith(b"data: {")]
        last = [json.loads(text, parse_constant=refuse_constant) for text in texts][-1]
        error = last.get("error") or last.get("response", {}).get("error")
        if response.status >= 500 or bool(error) != (response.status != 200):
            raise ValueError(f"{response.status} {error}")
        if time.monotonic() - began > seconds:
            raise TimeoutError("too slow")
    except (OSError, ValueError, IndexError, http.client.HTTPException) as fault:
        print(f"{name}: {fault!r}\n  {path} {body[:1500]!r}", file=sys.stderr)
        return "faults", time.monotonic() - began
    return str(response.status), time.monotonic() - began


def status_bytes(pid: int, field: str) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) << 10


def main() -> int:
    parser = argparse.ArgumentParser(description="Fuzz the server's APIs.")
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--mem-budget", default="200M")
    parser.add_argument("--seconds", type=float, default=60, help="the most that a request takes")
    parser.add_argument("--vision", metavar="FILE", help="an encoder; it needs a larger budget")
    args = parser.parse_args()
    budget = parse_size(args.mem_budget, 0)
    command = [sys.executable, "-m", "dsv41_stream", "serve", args.model, "--port", "0"]
    command += ["--threads", "1", "--backend", "cpu", "--mem-budget", args.mem_budget]
    command += ["--context-length", str(CONTEXT_LENGTH)]
    if args.vision:
        command += ["--vision", args.vision]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(CLIENTS) as threads:
        log = Path(folder, "log")
        with log.open("w") as out, subprocess.Popen(command, stderr=out) as server:
            try:
                while not (port := re.search(r"http://\S+:(\d+)/v1", log.read_text())):
                    if server.poll() is not None:
                        sys.exit(log.read_text())
                    time.sleep(0.1)
                cap = status_bytes(server.pid, "VmData") + budget + HARD_CAP_BYTES
                resource.prlimit(server.pid, resource.RLIMIT_DATA, (cap, cap))
                cases = [*costly_requests(), *mutations(args.seed, args.requests)]
                results = list(threads.map(lambda c: send(int(port[1]), c, args.seconds), cases))
                peak = status_bytes(server.pid, "VmHWM") if server.poll() is None else 0
            finally:
                server.terminate()
        tracebacks = log.read_text().count("Traceback")
    counts = Counter(outcome for outcome, _ in results)
    slowest = max(range(len(cases)), key=lambda index: results[index][1])
    report = {
        "replies": dict(sorted(counts.items())),
        "slowest": f"{cases[slowest][0]}, {results[slowest][1]:.1f} s",
        "peak MiB": round(peak / 2**20, 1),
        "budget MiB": budget / 2**20,
        "tracebacks": tracebacks,
        "exit status": server.returncode,
    }
    print(json.dumps(report, indent=2))
    faults = counts["faults"] or tracebacks or server.returncode
    return 0 if counts["200"] and not faults and peak <= budget else 1


if __name__ == "__main__":
    sys.exit(main())
