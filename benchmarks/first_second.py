"""How soon `dsv41-stream serve` answers `/health`, and its slowest answer while the model loads.

Exits with 1 if either takes over a second. The arguments are those of `serve`.

    python benchmarks/first_second.py MODEL --mem-budget 16G
"""

import http.client
import json
import socket
import subprocess
import sys
import time
from contextlib import closing
from typing import Any

TARGET_SECONDS = 1.0


def health(port: int) -> tuple[int, Any]:
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as link:
        link.request("GET", "/health")
        reply = link.getresponse()
        return reply.status, json.load(reply)


def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "dsv41_stream", "serve", *sys.argv[1:], "--port", str(port)]
    answers: list[tuple[float, float, str]] = []  # when asked, when answered, and the stage
    began = time.perf_counter()
    with subprocess.Popen(command) as server:
        try:
            while server.poll() is None:
                time.sleep(0.02)
                asked = time.perf_counter() - began
                try:
                    status, body = health(port)
                except ConnectionError:
                    continue
                if (status, body["status"]) != (503, "loading"):
                    break
                answers.append((asked, time.perf_counter() - began, body["stage"]))
        finally:
            server.terminate()
    if server.returncode or not answers:
        sys.exit("The server failed, or it never said that it was loading.")
    first = answers[0][1]
    slowest, stage = max((answered - asked, stage) for asked, answered, stage in answers)
    print(f"The first 503 came {first:.2f} s after the start. The load ended at {asked:.1f} s.")
    print(f"Of {len(answers)} answers, the slowest took {slowest:.2f} s, in the stage {stage}.")
    sys.exit(max(first, slowest) > TARGET_SECONDS)


if __name__ == "__main__":
    main()
