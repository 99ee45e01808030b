"""Ranks for tests. Rank 0 is the test's own process; the others follow one engine after another.

As a program, this file is such a follower: for each line of JSON it opens an engine, and prints how
that ended. Importing torch takes seconds, so a follower serves many tests.
"""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from unittest import mock

from dsv41_stream import Engine


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def variables(rank, size, port, address="127.0.0.1", key=""):
    return {
        "RANK": str(rank),
        "WORLD_SIZE": str(size),
        "MASTER_ADDR": address,
        "MASTER_PORT": str(port),
        "DSV41_CLUSTER_KEY": key,
    }


class Followers:
    """`preamble` is Python that each follower runs first."""

    def __init__(self, preamble=""):
        self._preamble = preamble
        self.processes = []
        self.endings = []  # of the last engine, by rank less one

    @contextmanager
    def engine(self, size, path, others=None, keys=None, **options):
        """Rank 0's engine. `others` has options, or a `path`, that differ on other ranks."""
        keys = keys or [""] * size
        while len(self.processes) < size - 1:
            command = [sys.executable, __file__, self._preamble]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self.processes.append(subprocess.Popen(command, text=True, **pipes))
        port = free_port()
        options = {"threads": 1, "distributed": True} | options
        followers = self.processes[: size - 1]
        for rank, process in enumerate(followers, 1):
            own = {"path": path} | options | (others or {}).get(rank, {})
            environment = variables(rank, size, port, key=keys[rank])
            environment["XDG_CACHE_HOME"] = os.environ["XDG_CACHE_HOME"]
            print(json.dumps([environment, own], default=str), file=process.stdin, flush=True)
        try:
            with mock.patch.dict(os.environ, variables(0, size, port, key=keys[0])):
                engine = Engine.open(path, **options)
            with engine:
                yield engine
        finally:
            self.endings = [json.loads(process.stdout.readline()) for process in followers]

    def close(self):
        for process in self.processes:
            process.kill()
            process.communicate()


def _follow(options):
    try:
        engine = Engine.open(**options)
    except Exception as error:
        return {"error": str(error), "kind": type(error).__name__}
    plan = engine.plan
    return {"parts": plan.parts, "notes": plan.notes, "bytes_read": engine.stats().bytes_read}


if __name__ == "__main__":
    exec(sys.argv[1])
    for line in sys.stdin:
        environment, options = json.loads(line)
        os.environ.update(environment)
        print(json.dumps(_follow(options)), flush=True)
