"""A server whose model is loading, and what it tells systemd. The test decides when loads end."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from chatting import wait_for
from serving import CHAT, COMPLETIONS, MESSAGES, Clients, server_log

from dsv41_stream import Engine, EngineConfig, ReadError
from dsv41_stream.server import ServerConfig, create_app, loading
from dsv41_stream.tools.serve.connections import listen, url_of
from dsv41_stream.tools.serve.http_server import HttpServer

HELLO = [{"role": "user", "content": "Hello"}]
ASK = {"messages": HELLO, "max_tokens": 3, "temperature": 0}
KEY = {"x-api-key": "key"}
# The command line, with a load that stops halfway until a line comes on stdin.
WITH_A_HELD_LOAD = """
import select, sys
from dsv41_stream import Engine, ReadError
from dsv41_stream.tools.cli import main

def held(*path, progress, open=Engine.open, **options):
    progress(1, 2)
    select.select([sys.stdin], [], [])
    if input() == "fail":
        raise ReadError("The drive is gone.")
    return open(*path, progress=progress, **options)

Engine.open = held
sys.exit(main())
"""
# As systemd does it: the sockets from descriptor 3 on, and the process's own id.
ACTIVATING = """
import os, sys
sockets = [os.dup2(int(fd), 100 + i) for i, fd in enumerate(sys.argv[1].split(","))]
for i, fd in enumerate(sockets):
    os.dup2(fd, 3 + i)
os.environ.update(LISTEN_PID=str(os.getpid()), LISTEN_FDS=str(len(sockets)))
os.execv(sys.executable, [sys.executable, *sys.argv[2:]])
"""


@pytest.fixture(scope="module")
def engine(small):
    with Engine.open(small, context_length=256, contexts=2, threads=1, serving=True) as engine:
        yield engine


@contextlib.contextmanager
def loading_server(engine, queue=8, **options):
    """Its clients have `finish`, which ends the load."""
    config = ServerConfig(api_keys=["key"], **options)
    front = loading.LoadingApp(config, EngineConfig(contexts=1, queue=queue))
    server = HttpServer(front, drain=5)
    with listen("127.0.0.1", 0) as listener, server_log() as log:
        clients = Clients(url_of(listener), "key")
        clients.log = log
        clients.progress_of = front.progress_of
        clients.finish = lambda: server.attach(create_app(engine, **vars(config)), engine)
        with contextlib.closing(clients), server.running([listener]):
            yield clients


def waiting(clients):
    return clients.get("/health")[1]["requests"]


def test_health_and_the_page_answer_at_once_and_requests_wait(engine):
    with loading_server(engine, keep_alive=60) as clients, ThreadPoolExecutor(3) as threads:
        starting = {"status": "loading", "stage": "starting", "progress": 0, "requests": 0}
        assert clients.get("/health") == (503, starting)
        clients.progress_of("weights")(1, 2)
        assert clients.get("/v1/health")[1] == starting | {"stage": "weights", "progress": 0.4}
        with clients.sent(None, "/", "GET") as link:
            assert b"<html" in link.getresponse().read()
        assert clients.fetch(ASK)[0] == 401
        assert clients.fetch(None, "/metrics", "GET", KEY)[0] == 503

        with clients.sent(ASK, headers=KEY):
            wait_for(lambda: waiting(clients) == 1)
        wait_for(lambda: waiting(clients) == 0)  # it hung up

        answer = threads.submit(clients.fetch, ASK, headers=KEY)
        refusal = threads.submit(clients.fetch, {"messages": 1}, headers=KEY)
        models = threads.submit(clients.openai.models.list)
        wait_for(lambda: waiting(clients) == 3)
        clients.finish()
        assert (answer.result()[0], refusal.result()[0]) == (200, 400)
        assert models.result().data[0].id == "small"
        assert clients.get("/health")[1]["status"] == "ok"
    statuses = sorted(re.search(r"status=(\d+)", line)[1] for line in clients.log)
    assert statuses == ["200", "200", "400", "401", "499"]


def test_no_path_lets_a_caller_without_the_key_take_a_waiting_place(engine):
    with loading_server(engine, keep_alive=0.02) as clients:
        for path in ("/", "/health", "/v1/page/main.js"):
            with clients.sent(ASK, path) as link:
                assert link.getresponse().status == 401


def test_the_sdks_get_keep_alives_and_then_the_answer_or_the_error(engine):
    with loading_server(engine, keep_alive=0.02) as clients, contextlib.ExitStack() as stack:
        # Each of these returns once the first keep-alive has brought the headers.
        chunks = clients.chat(HELLO, max_tokens=3, temperature=0, stream=True)
        refused = clients.chat(HELLO, temperature=-1, stream=True)
        message = stack.enter_context(
            clients.anthropic.messages.stream(model="any", max_tokens=3, messages=HELLO)
        )
        response = stack.enter_context(
            clients.openai.responses.stream(model="any", input="Hello", max_output_tokens=3)
        )
        plain = stack.enter_context(clients.sent(ASK, headers=KEY)).getresponse()
        assert plain.read(2) == b"\n\n" and plain.headers["content-type"] == "application/json"
        clients.finish()

        expected = clients.fetch(ASK, headers=KEY)[1]["choices"]
        assert json.load(plain)["choices"] == expected
        deltas = [chunk.choices[0].delta for chunk in chunks]
        thought = "".join(getattr(delta, "reasoning_content", "") for delta in deltas)
        assert thought == expected[0]["message"]["reasoning_content"]
        assert message.get_final_message().usage.output_tokens == 3
        assert [event.type for event in response][-1] == "response.incomplete"
        with pytest.raises(openai.APIError, match="temperature"):
            list(refused)


def test_waiting_requests_are_bounded_and_get_a_failed_loads_cause(engine, monkeypatch):
    monkeypatch.setattr(loading, "MAX_WAITING_BYTES", 1000)
    with ThreadPoolExecutor(2) as threads:
        with pytest.raises(ReadError), loading_server(engine, queue=1, keep_alive=60) as clients:
            assert clients.fetch({"prompt": "a" * 1000}, COMPLETIONS, headers=KEY)[0] == 429
            replies = [
                threads.submit(clients.fetch, ASK, to, headers=KEY) for to in (CHAT, MESSAGES)
            ]
            wait_for(lambda: waiting(clients) == 2)
            assert clients.fetch(ASK, headers=KEY)[0] == 429
            raise ReadError("The drive is gone.")
        for status, body in (reply.result() for reply in replies):
            assert status == 503 and "The drive is gone" in body["error"]["message"]
        assert replies[1].result()[1]["type"] == "error"  # Anthropic's shape


@contextlib.contextmanager
def activated(model, listeners, *flags, **variables):
    """`serve`, started with these sockets. Write a line to it, and it loads."""
    descriptors = [listener.fileno() for listener in listeners]
    command = [sys.executable, "-c", ACTIVATING, ",".join(map(str, descriptors))]
    command += ["-c", WITH_A_HELD_LOAD, "serve", model, "--context-length", "256", "--threads", "1"]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "bufsize": 1}
    environment = os.environ | variables
    with subprocess.Popen(
        [*command, *flags], pass_fds=descriptors, env=environment, **pipes
    ) as run:
        try:
            yield run
        finally:
            run.kill()


@pytest.mark.slow
@pytest.mark.parametrize("address", ["{}/notify", "@{}"])
def test_activation_readiness_and_the_watchdog(small, tmp_path, address):
    def received_up_to(word):
        messages = [systemd.recv(4096).decode()]
        while word not in messages[-1]:
            messages.append(systemd.recv(4096).decode())
        return messages

    model = tmp_path / "model.gguf"
    model.write_bytes(small.read_bytes())
    address = address.format(tmp_path)
    with contextlib.ExitStack() as stack:
        systemd = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        systemd.bind(address.replace("@", "\0"))
        systemd.settimeout(60)
        tcp = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        unix = stack.enter_context(socket.create_server(f"{tmp_path}/s", family=socket.AF_UNIX))
        clients = stack.enter_context(contextlib.closing(Clients(url_of(tcp))))
        first = stack.enter_context(clients.sent(ASK))  # before there is a process
        variables = {"NOTIFY_SOCKET": address, "WATCHDOG_USEC": "300000"}
        server = stack.enter_context(activated(model, [tcp, unix], **variables))

        while_loading = received_up_to("STATUS=Loading: 40%")
        assert all("EXTEND_TIMEOUT_USEC=" in each and "READY" not in each for each in while_loading)
        assert clients.get("/health")[1]["status"] == "loading"
        print("go", file=server.stdin)
        received_up_to("READY=1")
        with socket.socket(socket.AF_UNIX) as link:
            link.connect(f"{tmp_path}/s")
            link.sendall(b"GET /health HTTP/1.0\r\n\r\n")
            assert link.recv(4096).startswith(b"HTTP/1.1 200")
        assert json.load(first.getresponse())["usage"]["completion_tokens"] == 3
        assert "STATUS=Serving" in received_up_to("WATCHDOG=1")[-1]

        os.truncate(model, 4096)
        assert "WATCHDOG" not in received_up_to("STATUS=Failing")[-1]
        server.terminate()
        assert "WATCHDOG" not in "".join(received_up_to("STOPPING=1"))
        assert server.wait(60) == 0
        assert re.search(r"^20\d\d-\S+ id=req_.* status=200 ", server.stderr.read(), re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("end", "status", "cause"),
    [("fail", 1, "drive is gone"), (signal.SIGTERM, 0, "shutting"), (signal.SIGINT, 0, "shutting")],
)
def test_a_load_that_fails_or_is_stopped_answers_those_who_wait(small, end, status, cause):
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        activated(small, [listener], "--keep-alive", "60") as server,
        contextlib.closing(Clients(url_of(listener))) as clients,
        clients.sent(ASK) as link,
    ):
        wait_for(lambda: waiting(clients) == 1 and clients.get("/health")[1]["progress"])
        if end == "fail":
            print(end, file=server.stdin)
        else:
            server.send_signal(end)
        response = link.getresponse()
        assert response.status == 503 and cause in json.load(response)["error"]["message"]
        assert server.wait(60) == status and "Traceback" not in server.stderr.read()


@pytest.mark.slow
def test_an_activated_socket_on_a_network_needs_a_key(small):
    with socket.create_server(("0.0.0.0", 0)) as listener, activated(small, [listener]) as server:
        assert server.wait(60) == 2 and "--api-key-file" in server.stderr.read()
