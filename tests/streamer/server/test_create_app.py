"""`create_app` inside a host application."""

import asyncio
import contextlib
import gc
import os
import runpy
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import uvicorn
from chatting import Answer, user, wait_for
from fastapi import FastAPI
from fastapi.testclient import TestClient
from paths import ROOT
from serving import CHAT, COMPLETIONS, MESSAGES, Clients
from starlette.websockets import WebSocketDisconnect

from dsv41_stream import AsyncEngine, BudgetError, Engine, InputError
from dsv41_stream.server import create_app

OPTIONS = {"context_length": 512, "contexts": 3, "threads": 1}
ASK = {"prompt": "12", "max_tokens": 2}


@pytest.fixture(scope="module")
def engine(small):
    with Engine.open(small, **OPTIONS) as engine:
        yield engine


def mounted(app, prefix="/llm"):
    """A client of a host. Each request gets a new event loop, and the app no lifespan events."""
    host = FastAPI()
    host.mount(prefix, app)
    return TestClient(host)


@contextlib.contextmanager
def running(host):
    server = uvicorn.Server(uvicorn.Config(host, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


def test_both_sdks_and_the_hosts_own_route_share_one_engine(small, engine):
    """The host is examples/fastapi_host.py."""
    messages = [user("Summarize in one sentence:\n\ntides")]
    expected = Answer(engine.chat(messages, think="off", temperature=0, max_tokens=64)).text
    ask = {"model": "any", "messages": messages, "max_tokens": 64}
    shared = Engine.open(small, serving=True, **OPTIONS)
    host = runpy.run_path(ROOT / "examples/fastapi_host.py")["make_host"](AsyncEngine(shared))

    def by_openai():
        chunks = llm.openai.chat.completions.create(
            **ask, temperature=0, reasoning_effort="none", stream=True
        )
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    def by_anthropic():
        return llm.anthropic.messages.create(**ask, extra_body={"temperature": 0}).content[0].text

    def by_host():
        return llm.get("/summary?text=tides")[1]["summary"]

    with (
        running(host) as port,
        contextlib.closing(Clients(f"http://127.0.0.1:{port}/llm")) as llm,
        ThreadPoolExecutor(3) as threads,
    ):
        answers = [threads.submit(each) for each in (by_openai, by_anthropic, by_host)]
        assert expected and [answer.result() for answer in answers] == [expected] * 3
    assert "closed" in shared.check_health()


@pytest.mark.parametrize("prefix", ["/v1", "/a/messages"])
def test_keys_health_and_error_shapes_do_not_depend_on_the_prefix(engine, prefix):
    client = mounted(create_app(engine, api_keys="secret"), prefix)
    key = {"x-api-key": "secret"}
    assert client.get(f"{prefix}/health").status_code == 200
    assert client.post(prefix + CHAT, json={}).json()["error"]["code"] == "invalid_api_key"
    assert client.post(prefix + MESSAGES, json={}, headers=key).json()["type"] == "error"
    assert client.post(prefix + COMPLETIONS, json=ASK, headers=key).status_code == 200
    assert prefix + CHAT in client.get(f"{prefix}/absent", headers=key).text
    with pytest.raises(WebSocketDisconnect), client.websocket_connect(f"{prefix}/health"):
        pass


def test_a_host_names_the_sites_that_it_answers_to(engine):
    def status(name, **options):
        client = mounted(create_app(engine, **options))
        return client.get("/llm/models", headers={"host": name}).status_code

    assert status("app.test") == status("other.test", allowed_hosts=["app.test"]) == 403
    assert status("App.test:8443", allowed_hosts=["app.test"]) == 200
    assert status("other.test", allowed_hosts=["*"]) == 200


def test_limits_follow_the_engines_plan(small, engine):
    body = ASK | {"padding": "x" * 5000}
    with TestClient(create_app(engine, max_body=4096)) as alone:  # with lifespan events
        assert alone.post(COMPLETIONS, json=body).status_code == 413
    with Engine.open(small, serving=True, max_body=2 << 20, queue=2, **OPTIONS) as planned:
        read = planned.stats().bytes_read
        assert create_app(planned).limits[:2] == (2 << 20, 2)
        assert planned.stats().bytes_read == read  # it was not loaded again
    for bad in ({"queue": -1}, {"keep_alive": 0}, {"api_keys": [""]}, {"think": "hard"}):
        with pytest.raises(InputError):
            create_app(engine, **bad)


def test_an_engine_with_a_full_plan_makes_room_for_requests_or_refuses(small):
    with Engine.open(small, serving=True, wave=32, **OPTIONS) as engine:
        served = engine.plan
    budget = served.total_bytes - served.parts["slots"] // 2
    with Engine.open(small, mem_budget=budget, wave=32, **OPTIONS) as engine:
        before = engine.plan
        client = mounted(create_app(engine))
        assert engine.plan.parts["requests"] == served.parts["requests"]
        assert engine.plan.total_bytes <= budget
        assert engine.plan.slots < before.slots
        with pytest.raises(BudgetError, match=r"requests need memory too.*--mem-budget"):
            create_app(engine, max_body=budget)
        assert client.post("/llm" + COMPLETIONS, json=ASK).status_code == 200


def test_it_prints_nothing_changes_nothing_and_leaves_nothing_behind(small, capfd):
    def process_state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return handlers, sys.getswitchinterval(), gc.get_freeze_count(), dict(os.environ)

    state, threads = process_state(), set(threading.enumerate())
    engine = asyncio.run(AsyncEngine.open(small, **OPTIONS))
    client = mounted(create_app(engine))
    assert client.post("/llm" + COMPLETIONS, json=ASK | {"unknown": 1}).status_code == 200
    assert client.post("/llm" + COMPLETIONS, json={}).status_code == 400
    assert client.get("/llm/health").status_code == 200
    asyncio.run(engine.close())
    wait_for(lambda: set(threading.enumerate()) <= threads)
    assert client.post("/llm" + COMPLETIONS, json=ASK).status_code == 503
    assert client.get("/llm/health").status_code == 503
    assert process_state() == state and capfd.readouterr() == ("", "")
