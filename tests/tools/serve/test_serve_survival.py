"""Crowds of connections, a hung drive, a dead engine, and signals."""

import contextlib
import json
import os
import re
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from chatting import wait_for
from serving import COMPLETIONS, Clients, serve_command, serving

from dsv41_stream import Engine
from dsv41_stream.api import health
from dsv41_stream.memory import requests
from dsv41_stream.tools.serve import connections

ASK = {"prompt": "12", "max_tokens": 1}
STALLS = (
    b"",
    b"POST /v1/completions HTTP/1.1\r\nHost: loc",
    b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{",
    b"GET /models HTTP/1.1\r\nHost: localhost\r\n\r\n",
)
WITH_A_DYING_DEVICE = """
import sys
from dsv41_stream.errors import DeviceError
from dsv41_stream.runtime.runner.model_runner import ModelRunner
from dsv41_stream.tools.cli import main

def lost(*arguments, **options):
    raise DeviceError("The GPU is gone.")

ModelRunner.write_inputs = lost
sys.exit(main())
"""


@pytest.fixture(scope="module")
def engine(small):
    with Engine.open(small, context_length=256, contexts=1, threads=1) as engine:
        yield engine


@contextlib.contextmanager
def crowd(port, count):
    """Connections that stop at each stage of a request."""
    with contextlib.ExitStack() as stack:
        for i in range(count):
            link = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            link.sendall(STALLS[i % len(STALLS)])
        yield


def accepted(pid, port):
    held = psutil.Process(pid).net_connections()
    return sum(each.laddr.port == port and bool(each.raddr) for each in held)


def test_a_crowd_is_held_to_the_plan_and_keeps_nobody_out(engine, monkeypatch):
    monkeypatch.setattr(requests, "SPARE_CONNECTIONS", 4)
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.05)
    with serving(engine, queue=1) as clients, crowd(clients.port, 32):
        assert clients.fetch(ASK, COMPLETIONS)[0] == 200
        assert 0 < accepted(os.getpid(), clients.port) <= 6
        many = {f"x-{i}": "" for i in range(200)}
        with clients.sent(ASK, COMPLETIONS, headers=many) as link:
            assert b"headers" in link.getresponse().read()


@pytest.mark.slow
def test_the_costliest_bodies_of_a_larger_limit_stay_inside_the_plan(small):
    def peak():
        status = Path(f"/proc/{clients.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) << 10

    text = "🌊" + "a" * ((3 << 20) - 200)  # 4 bytes a character, in each copy
    body = json.dumps({"messages": [{"role": "user", "content": text}]}).encode()
    with serve_command(small, "--context-length", 256, "--max-body", "3M") as clients:
        before = peak()
        with ThreadPoolExecutor(8) as threads:
            replies = threads.map(clients.fetch, [body] * 8, ["/apply-template"] * 8)
        assert 200 in {status for status, _ in replies}
        assert 64 << 20 < peak() - before < clients.metrics()["planned_bytes", "requests"]


def test_health_tells_of_a_hung_drive_and_the_server_does_not_wait_for_it(engine, monkeypatch):
    pread, answering, reads = os.pread, threading.Event(), []

    def hanging(*arguments):
        reads.append(arguments)
        answering.wait()
        return pread(*arguments)

    monkeypatch.setattr(health, "DRIVE_SECONDS", 0.1)
    monkeypatch.setattr(os, "pread", hanging)
    try:
        with serving(engine) as clients, ThreadPoolExecutor(4) as threads:
            for status, reply in threads.map(clients.get, ["/health"] * 8):
                assert status == 503 and "has not answered a read" in reply["error"]
            assert len(reads) == 1
            answering.set()
            wait_for(lambda: clients.get("/health")[0] == 200)
            answering.clear()
            assert clients.get("/health")[0] == 503
    finally:
        answering.set()


@pytest.mark.slow
def test_a_crowd_leaves_the_engine_its_descriptors_and_sighup_saves(small, tmp_path):
    flags = ("--context-length", 1024, "--contexts", 1, "--state-dir", tmp_path)
    asks = [ASK | {"prompt": [token] * 600} for token in (20, 21, 22)]
    with serve_command(small, *flags) as clients:
        resource.prlimit(clients.pid, resource.RLIMIT_NOFILE, (60, 60))
        with crowd(clients.port, 80):
            for ask in asks:
                clients.post(COMPLETIONS, **ask)
            assert psutil.Process(clients.pid).num_fds() < 50
        clients.terminate(signal.SIGHUP)
        while psutil.Process(clients.pid).status() != psutil.STATUS_ZOMBIE:
            clients.terminate()  # at every moment of the last save
            time.sleep(0.002)
    with serve_command(small, *flags) as clients:
        assert all(clients.post(COMPLETIONS, **ask)["timings"]["cache_n"] > 500 for ask in asks)


@pytest.mark.slow
def test_a_server_whose_engine_dies_answers_and_exits_with_1(small):
    command = [sys.executable, "-c", WITH_A_DYING_DEVICE, "serve", str(small), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(filter(None, (re.search(r"(http://\S+)/v1", x) for x in process.stderr)))[1]
            with contextlib.closing(Clients(url)) as clients:
                status, reply = clients.fetch(ASK, COMPLETIONS)
            assert status == 500 and "The GPU is gone" in json.dumps(reply)
            assert process.wait(30) == 1
            assert "The GPU is gone" in process.stderr.read().splitlines()[-1]
        finally:
            process.kill()
