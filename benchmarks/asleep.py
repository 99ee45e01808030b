"""What a sleeping server holds and uses, and whether cycles of sleep under requests leak.

    python benchmarks/asleep.py [--cycles 50] [MODEL and other flags of serve]

It fails if the sleeping server holds 200 MiB, uses the processor, or changes an answer.
"""

import argparse
import json
import re
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import psutil

MIB = 1 << 20
MOST_BYTES = 200 * MIB
PROMPTS = ["The sky is blue because", "A short history of tides:", "def fibonacci(n):"]


def post(url, **body):
    with urllib.request.urlopen(url, json.dumps(body).encode()) as response:
        return json.load(response)


def timed(url):
    began = time.perf_counter()
    post(url)
    return time.perf_counter() - began


def context_switches(process):
    """Each is a time that one of its threads ran, however briefly."""
    threads = [psutil.Process(thread.id) for thread in process.threads()]
    return sum(sum(thread.num_ctx_switches()) for thread in threads)


def describe(label, process):
    size = process.memory_info().rss
    print(
        f"{label}: {size / MIB:.0f} MiB, {process.num_fds()} descriptors, "
        f"{process.num_threads()} threads"
    )
    return size


def measure(url, process, cycles, quiet_seconds):
    def ask(prompt):
        reply = post(f"{url}/completions", prompt=prompt, max_tokens=4, temperature=0)
        return reply["choices"][0]["text"]

    expected = [ask(prompt) for prompt in PROMPTS]
    describe("Awake", process)
    seconds = timed(f"{url}/sleep")
    sizes = [describe(f"Asleep after {seconds:.2f} s", process)]
    print(f"Warm again after {timed(f'{url}/wake_up'):.2f} s")
    with ThreadPoolExecutor(len(PROMPTS)) as threads:
        for cycle in range(1, cycles + 1):
            answers = threads.map(ask, PROMPTS)
            post(f"{url}/sleep")
            if list(answers) != expected:
                sys.exit(f"An answer changed in cycle {cycle}.")
            post(f"{url}/sleep")
            if cycle % 10 == 0 or cycle == cycles:
                sizes.append(describe(f"Asleep after cycle {cycle}", process))
    time.sleep(1)  # for the last connection to close
    before = context_switches(process)
    time.sleep(quiet_seconds)
    switches = context_switches(process) - before
    print(f"Asleep, its threads ran {switches} times in {quiet_seconds:g} s")
    if max(sizes) >= MOST_BYTES or switches:
        sys.exit("The target is under 200 MiB, and no use of the processor.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--cycles", type=int, default=50)
    parser.add_argument("--quiet-seconds", type=float, default=10)
    args, flags = parser.parse_known_args()
    command = [sys.executable, "-m", "dsv41_stream", "serve", "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            while not (found := re.search(r"Serving .* (http://\S+/v1)", log)):
                log += server.stderr.readline() or sys.exit(log)
            threading.Thread(target=server.stderr.read, daemon=True).start()
            measure(found[1], psutil.Process(server.pid), args.cycles, args.quiet_seconds)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
