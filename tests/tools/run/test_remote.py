"""`run --server`, against the real server."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from picturing import png
from serving import serve_command, serving

from dsv41_stream import Engine
from dsv41_stream.tools.cli import main

GREEDY = ["--temperature", 0, "-n", 20, "--ignore-eos", "--json"]


@pytest.fixture(scope="module")
def server(small, encoder):
    with (
        Engine.open(small, vision=encoder, context_length=1024, threads=1) as engine,
        serving(engine, api_keys=["secret"], temperature=2) as server,
    ):
        yield server


@pytest.fixture
def run(capsys):
    return lambda *flags: (main(["run", *map(str, flags)]), *capsys.readouterr())


@pytest.mark.parametrize(
    "flags", [["--think", "medium", "--system", "Be"], ["--raw"], ["--think", "none", "--image"]]
)
def test_the_answer_is_the_same_as_with_a_second_copy(run, server, small, encoder, flags, tmp_path):
    if "--image" in flags:
        (tmp_path / "a.png").write_bytes(png())
        flags = [*flags, tmp_path / "a.png"]
    flags = ["-p", "Why é?", *GREEDY, *flags]
    remote = json.loads(run("--server", f"{server.url}/v1/", "--api-key", "secret", *flags)[1])
    local = json.loads(run(small, "--vision", encoder, "-c", 1024, "-t", 1, *flags)[1])
    for name in ("text", "reasoning", "prompt_tokens", "completion_tokens", "finish_reason"):
        assert remote[name] == local[name]
    assert remote["completion_tokens"] == 20 and remote["decode_tok_s"] > 0


def test_the_config_file_gives_the_port_and_the_key(run, server, tmp_path):
    (tmp_path / "keys").write_text("# mine\nsecret\n")
    config = tmp_path / "config.toml"
    config.write_text(f'port = {server.port}\napi_key_files = "keys"\nmem_budget = "1M"')
    assert run("--server", "--config", config, "-p", "a", "-n", 1)[0] == 0


@pytest.mark.parametrize(
    "host, flags, sent",
    [
        ("127.0.0.1", [], "mine"),
        ("127.0.0.2", [], None),
        ("127.0.0.2", ["--api-key", "theirs"], "theirs"),
    ],
)
def test_another_host_never_gets_the_config_files_key(run, tmp_path, host, flags, sent):
    received = []

    class Listening(BaseHTTPRequestHandler):
        def do_GET(self):
            received.append(self.headers["x-api-key"])
            self.send_error(404)

    config = tmp_path / "config.toml"
    config.write_text('api_keys = ["mine"]')
    with HTTPServer((host, 0), Listening) as other:
        threading.Thread(target=other.handle_request, daemon=True).start()
        run("--server", f"{host}:{other.server_port}", "--config", config, "-p", "a", *flags)
    assert received == [sent]


def test_each_failure_gets_one_line(run, server, small):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        key = ["--api-key", "secret"]
        for flags, status, cause in [
            ([server.url, "--api-key", "wrong"], 2, "needs an API key"),
            ([server.url, *key, "-m", small], 2, "has chosen MODEL"),
            ([f"{server.url}/elsewhere", *key], 1, "Nothing answers"),
            (["ftp://127.0.0.1"], 2, "is no address"),
            ([f"127.0.0.1:{closed.getsockname()[1]}"], 1, "Connection refused"),
        ]:
            done, output, errors = run("-p", "a", "--server", *flags)
            assert (done, output, errors.count("\n")) == (status, "", 1) and cause in errors


@pytest.mark.slow
def test_a_refusal_for_memory_points_to_a_running_server(run, small):
    with serve_command(small, "-c", 64):
        status, _, errors = run(small, "-p", "a", "--mem-budget", "20M")
    assert status == 2 and "add --server " in errors
