"""A server that sleeps and wakes."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from chatting import prose, user, wait_for
from serving import CHAT, COMPLETIONS, MESSAGES, serve_command, serving

from dsv41_stream import Engine
from dsv41_stream.memory import host

ASK = {"prompt": "12", "max_tokens": 4, "temperature": 0}
STATUS_PATHS = ("/health", "/metrics", "/props", "/v1/models", "/live", "/")


@pytest.fixture
def engine(small):
    with Engine.open(small, context_length=512, contexts=3, threads=1, serving=True) as engine:
        yield engine


def status(server):
    code, body = server.get("/health")
    assert code == 200
    return body["status"]


def look_at_everything(server):
    for path in STATUS_PATHS:
        with server.sent(None, path, "GET") as link:
            assert link.getresponse().status == 200


def test_it_sleeps_when_idle_however_much_it_is_watched(engine):
    with serving(engine, sleep_idle_seconds=1) as server:
        expected = server.post(COMPLETIONS, **ASK)["choices"]
        wait_for(lambda: look_at_everything(server) or status(server) == "sleeping")
        read = engine.stats().bytes_read
        look_at_everything(server)
        assert server.post("/tokenize", content="12")["tokens"]
        assert server.get("/props")[1]["is_sleeping"]
        assert server.metrics()["sleeping",] == 1
        assert (status(server), engine.stats().bytes_read) == ("sleeping", read)
        assert server.post(COMPLETIONS, **ASK)["choices"] == expected


def test_only_those_who_may_use_the_model_may_put_it_to_sleep(engine):
    with serving(engine) as server:
        assert server.fetch(None, "/sleep", headers={"origin": "https://other.test"})[0] == 403
        assert server.get("/sleep")[0] == 405
    with serving(engine, api_keys=["secret"]) as server:
        for path, before, after in ("/sleep", "ok", "sleeping"), ("/wake_up", "sleeping", "ok"):
            assert server.fetch(None, path)[0] == 401
            assert status(server) == before
            reply = server.fetch(None, path, headers={"x-api-key": "secret"})
            assert reply == (200, {"status": after})
            assert status(server) == after


def test_without_memory_it_answers_503_and_can_still_wake(engine, monkeypatch):
    chat = {"messages": [user("1")], "max_tokens": 2, "stream": True}
    with serving(engine) as server:
        server.post("/sleep")
        with monkeypatch.context() as patch:
            patch.setattr(host, "probe", lambda gpu: host.of_size(0))
            for body, path in (ASK, COMPLETIONS), (chat, CHAT), (chat, MESSAGES), ({}, "/wake_up"):
                code, reply = server.fetch(body, path)
                assert code == 503
                assert "needs at least" in reply["error"]["message"]
        assert status(server) == "sleeping"
        assert server.post(COMPLETIONS, **ASK)["usage"]["completion_tokens"] == 4


@pytest.mark.parametrize("path", [COMPLETIONS, "/wake_up"])
def test_a_request_that_wakes_it_gets_keep_alives(engine, monkeypatch, path):
    heard = threading.Event()

    def probe(gpu, real=host.probe):
        assert heard.wait(60)
        return real(gpu=gpu)

    with serving(engine, keep_alive=0.02) as server:
        server.post("/sleep")
        monkeypatch.setattr(host, "probe", probe)
        with server.sent(ASK, path) as link:
            response = link.getresponse()
            assert response.read(2) == b"\n\n"
            heard.set()
            assert "error" not in json.load(response)


@pytest.mark.slow
def test_fifty_cycles_under_requests_lose_nothing_and_leak_nothing(small, tmp_path):
    flags = ["--context-length", 512, "--state-dir", tmp_path, "--telemetry", tmp_path / "t.jsonl"]
    with serve_command(small, *flags) as server, ThreadPoolExecutor(3) as threads:
        process = psutil.Process(server.pid)

        def ask(seed):
            return server.post(COMPLETIONS, **ASK | {"prompt": prose(seed, 20)})["choices"]

        def held_after(cycles):
            for _ in range(cycles):
                answers = threads.map(ask, range(3))
                server.post("/sleep")
                assert list(answers) == expected
                server.post("/sleep")
            wait_for(lambda: len(process.net_connections()) == 1)  # only the listener is left
            return process.memory_info().rss, process.num_fds(), process.num_threads()

        expected = [ask(seed) for seed in range(3)]
        memory, *counts = held_after(10)
        later_memory, *later_counts = held_after(40)
        assert later_memory - memory < 8 << 20
        assert later_counts == counts
        assert server.metrics()["requests_total", "answered"] == 3 + 50 * 3
