"""The same command on every machine. Some of the machines are network namespaces."""

import json
import os
import re
import signal
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest
from ranks import free_port, variables

from dsv41_stream.tools.cli import main

pytestmark = pytest.mark.slow
pytest.importorskip("torch")

FLAGS = ["--distributed", "--threads", "1", "--context-length", "32K", "--contexts", "2"]
ENDLESS = ["--raw", "-p", "1", "--ignore-eos", "--seed", "0", "--temperature", "1"]
ADDRESSES = ("10.41.0.1", "10.41.0.2")
LIMIT_SECONDS = 30


class Rank:
    def __init__(self, words, environment, folder, before=()):
        self._out = folder / f"out{environment['RANK']}"
        self._log = folder / f"log{environment['RANK']}"
        command = [*before, sys.executable, "-m", "dsv41_stream", *map(str, words), *FLAGS]
        with self._out.open("w") as out, self._log.open("w") as log:
            self.process = subprocess.Popen(
                command,
                env=os.environ | environment,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=log,
            )

    @property
    def out(self):
        return self._out.read_text(errors="replace")

    @property
    def log(self):
        return self._log.read_text()

    def wait_for(self, condition):
        while not (found := condition()):
            assert self.process.poll() is None, self.log
            time.sleep(0.1)
        return found

    def status(self, seconds=LIMIT_SECONDS):
        status = self.process.wait(seconds)
        assert "Traceback" not in self.log, self.log
        return status


@contextmanager
def ranks_of(words, size, folder, namespaces=None):
    """With `namespaces`, rank 0 is in the first, and all others in the second."""
    port = free_port()
    with ExitStack() as stack:
        ranks = []
        for number in range(size):
            environment = variables(number, size, port)
            before = []
            if namespaces:
                environment |= {"MASTER_ADDR": ADDRESSES[0], "GLOO_SOCKET_IFNAME": "cable"}
                environment["DSV41_CLUSTER_KEY"] = "a secret of both machines"
                before = ["ip", "netns", "exec", namespaces[min(number, 1)]]
            ranks.append(Rank(words, environment, folder, before))
            stack.callback(ranks[-1].process.wait)
            stack.callback(ranks[-1].process.kill)
        yield ranks


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@contextmanager
def two_machines(name):
    """Two network namespaces, joined by nothing but a cable."""
    first = f"dsv41-{os.getpid()}-{name}-0"
    second = f"dsv41-{os.getpid()}-{name}-1"
    with ExitStack() as stack:
        try:
            for namespace in (first, second):
                ip("netns", "add", namespace)
                stack.callback(ip, "netns", "delete", namespace)
            peer = ["peer", "name", "cable", "netns", second]
            ip("link", "add", "name", "cable", "netns", first, "type", "veth", *peer)
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("needs iproute2, and the right to make network namespaces")
        for namespace, address in zip((first, second), ADDRESSES, strict=True):
            ip("-n", namespace, "address", "add", f"{address}/24", "dev", "cable")
            ip("-n", namespace, "link", "set", "cable", "up")
            ip("-n", namespace, "link", "set", "lo", "up")
        yield first, second


def listening_on(rank):
    connections = psutil.Process(rank.process.pid).net_connections()
    return {each.laddr.ip for each in connections if each.status == psutil.CONN_LISTEN}


def peak_memory(rank):
    status = Path(f"/proc/{rank.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) << 10


def test_a_peer_that_is_killed_stopped_or_cut_off_in_mid_step_is_named(small, tmp_path):
    def lose_a_peer(fault, size):
        folder = tmp_path / fault
        folder.mkdir()
        with (
            two_machines(fault) as machines,
            ranks_of(["run", small, *ENDLESS], size, folder, machines) as ranks,
        ):
            ranks[0].wait_for(lambda: len(ranks[0].out) > 10)  # from here on, steps never cease
            lost = ranks[-1]
            if fault == "kill":
                lost.process.kill()
            elif fault == "stop":
                lost.process.send_signal(signal.SIGSTOP)
            else:
                ip("-n", machines[1], "link", "set", "cable", "down")
            for rank in ranks[:-1]:
                assert rank.status() == 1
                assert f"Rank {size - 1} was lost" in rank.log
            if fault != "kill":
                lost.process.send_signal(signal.SIGCONT)
                assert lost.status() == 1
                assert "Rank 0 was lost" in lost.log

    with ThreadPoolExecutor(3) as pool:  # two of them spend their time waiting
        list(pool.map(lose_a_peer, ["kill", "stop", "cut"], [3, 2, 2]))


def test_ranks_on_a_network_need_a_key(small):
    command = [sys.executable, "-m", "dsv41_stream", "plan", str(small), *FLAGS]
    with two_machines("keyless") as machines:
        for changes in ({"MASTER_ADDR": ADDRESSES[0]}, {"GLOO_SOCKET_IFNAME": "cable"}):
            done = subprocess.run(
                ["ip", "netns", "exec", machines[0], *command],
                env=os.environ | variables(0, 2, 29500, key=" ") | changes,
                capture_output=True,
                text=True,
                timeout=LIMIT_SECONDS,
            )
            assert done.returncode == 2 and "need DSV41_CLUSTER_KEY" in done.stderr


def complete(url):
    body = json.dumps({"prompt": "12", "max_tokens": 3, "ignore_eos": True}).encode()
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/completions", body, headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)


@pytest.mark.parametrize("ending", ["ctrl-c", "lost peer"])
def test_a_server_ends_with_its_ranks(small, tmp_path, ending, capsys):
    assert main(["plan", str(small), "--json", "--ranks", "2", *FLAGS]) == 0
    planned = json.loads(capsys.readouterr().out)["ranks"][1]["total_bytes"]
    with ranks_of(["serve", small, "--port", "0"], 2, tmp_path) as (first, second):
        url = first.wait_for(lambda: re.search(r"http://\S+/v1", first.log))[0]
        assert complete(url)["usage"]["completion_tokens"] == 3
        assert listening_on(first) == listening_on(second) == {"127.0.0.1"}
        assert "rank 1 of 2, with layers 1-2" in second.log
        assert peak_memory(second) <= planned
        if ending == "ctrl-c":
            first.process.send_signal(signal.SIGINT)
            assert [first.status(), second.status()] == [0, 0]
        else:
            second.process.kill()  # while nothing is asked
            assert first.status() == 1
            assert "Rank 1 was lost" in first.log


def test_plan_asks_every_rank(small, tmp_path):
    with ranks_of(["plan", small, "--json"], 2, tmp_path) as ranks:
        assert [rank.status(None) for rank in ranks] == [0, 0], ranks[0].log
        assert [share["layers"] for share in json.loads(ranks[0].out)["ranks"]] == [[0, 3], [1, 2]]
        assert not ranks[1].out


def test_bench_under_torchrun(small):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    launcher += ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    words = ["bench", str(small), "-p", "20", "-n", "3", "-r", "1", "--parallel", "2", "--json"]
    done = subprocess.run(
        [*launcher, "-m", "dsv41_stream", *words, *FLAGS], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["decode_tok_s"] > 0
