"""What an open page costs decoding. Exits with 1 if it is 1% or more.

Rounds alternate between no page, a page on another device (its requests alone), and a page in a
headless chromium on this machine, which draws without a GPU. Flags that it does not know go to
`serve`. With --no-browser it needs no chromium or playwright.

    python benchmarks/open_page.py [MODEL] --rounds 15
"""

import argparse
import http.client
import json
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

TARGET = 0.01
POLL_SECONDS = 1  # as in the page's server.js


def call(port: int, path: str, body: object = None) -> Any:
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as link:
        link.request("POST" if body else "GET", path, body and json.dumps(body))
        return json.load(link.getresponse())


def decode_speed(port: int, tokens: int) -> float:
    ask = {"prompt": "The tide", "max_tokens": tokens, "ignore_eos": True, "seed": 1}
    began = time.perf_counter()
    call(port, "/v1/completions", ask)
    return tokens / (time.perf_counter() - began)


@contextmanager
def polling(port: int) -> Iterator[None]:
    stop = threading.Event()

    def poll() -> None:
        while not stop.wait(POLL_SECONDS):
            call(port, "/live")

    thread = threading.Thread(target=poll)
    thread.start()
    yield
    stop.set()
    thread.join()


@contextmanager
def showing(page: Any, port: int) -> Iterator[None]:
    page.goto(f"http://127.0.0.1:{port}/")
    page.wait_for_selector("#map canvas")
    yield
    page.goto("about:blank")
    time.sleep(1)


def start_server(stack: ExitStack, flags: list[str]) -> int:
    log = Path(stack.enter_context(tempfile.TemporaryDirectory()), "log")
    command = [sys.executable, "-m", "dsv41_stream", "serve", "--port", "0", "-c", "4096", *flags]
    output = stack.enter_context(log.open("w"))
    server = stack.enter_context(subprocess.Popen([*command, "--draft", "off"], stderr=output))
    stack.callback(server.terminate)
    while not (found := re.search(r"Serving .*:(\d+)/v1", log.read_text())):
        if server.poll() is not None:
            sys.exit(log.read_text())
        time.sleep(0.1)
    return int(found[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--no-browser", action="store_true")
    args, flags = parser.parse_known_args()
    with ExitStack() as stack:
        port = start_server(stack, flags)
        cases: dict[str, Callable[[], AbstractContextManager[None]]] = {
            "no page": nullcontext,
            "another device": partial(polling, port),
        }
        if not args.no_browser:
            sys.path.append(str(Path(__file__).parents[1] / "tests"))
            from browsing import DESKTOP, chromium

            page = stack.enter_context(chromium()).new_page(**DESKTOP)
            cases["this machine"] = partial(showing, page, port)

        decode_speed(port, args.tokens)  # fills the cache
        speeds: dict[str, list[float]] = {name: [] for name in cases}
        for round_ in range(args.rounds):
            for name in list(cases)[:: -1 if round_ % 2 else 1]:
                with cases[name]():
                    speeds[name].append(decode_speed(port, args.tokens))
        began = time.perf_counter()
        for _ in range(100):
            call(port, "/live")
        print(
            f"One request for /live: {10 * (time.perf_counter() - began):.2f} ms, client included"
        )

    quiet = speeds.pop("no page")
    print(f"No page: {statistics.median(quiet):.1f} tokens/s")
    worst = 0.0
    for name, loaded in speeds.items():
        costs = [1 - speed / base for speed, base in zip(loaded, quiet, strict=True)]
        low, median, high = statistics.quantiles(costs, method="inclusive")
        print(f"A page on {name} costs {median:.2%} (quartiles {low:.2%} and {high:.2%})")
        worst = max(worst, median)
    sys.exit(worst >= TARGET)


if __name__ == "__main__":
    main()
