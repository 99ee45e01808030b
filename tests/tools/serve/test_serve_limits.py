"""The server under strain: bad bodies, hang-ups, a full queue, signals and restarts."""

import contextlib
import http.client
import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
from chatting import END, Clients, Script, assistant, prose, serve_command, serving, user, wait_for
from hypothesis import given, settings
from hypothesis import strategies as st
from paths import ROOT

from dsv41_stream import Engine
from dsv41_stream.errors import ReadError

CHAT = "/v1/chat/completions"
HELLO = {"messages": [user("Hello")], "reasoning_effort": "none", "max_tokens": 4}


@pytest.fixture(scope="module")
def engine(small):
    with Engine.open(small, context_length=65536, contexts=1, threads=1) as engine:
        yield engine


@pytest.fixture(scope="module")
def clients(engine):
    with serving(engine, queue=1, max_body=1 << 16, keep_alive=0.05) as clients:
        yield clients


@contextlib.contextmanager
def sent(clients, body, path=CHAT, method="POST", headers=None):
    body = json.dumps(body) if isinstance(body, dict) else body
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", clients.port, 60)) as link:
        link.request(method, path, body, headers or {})
        yield link


def fetch(*arguments, **options):
    with sent(*arguments, **options) as link:
        response = link.getresponse()
        return response.status, json.load(response)


def active(clients):
    return fetch(clients, None, "/health", "GET")[1]["requests"]


@pytest.mark.parametrize(
    ("body", "status", "complaint"),
    [
        (b"", 400, "not valid JSON"),
        (b"\xff\xfe\xfd", 400, "not valid JSON"),
        (b"[]", 400, "JSON object"),
        (b"[" * 1000, 400, "not valid JSON"),
        (b'{"messages": ' + b'[{"content":' * 400 + b"1" + b"}]" * 400 + b"}", 400, "request"),
        ({}, 400, "messages"),
        (HELLO | {"n": 2}, 400, "one answer"),
        (HELLO | {"logprobs": True}, 400, "not supported"),
        (HELLO | {"stream": "yes"}, 400, "true or false"),
        (HELLO | {"temperature": float("nan")}, 400, "temperature"),
        (HELLO | {"padding": [[]] * 9000}, 413, "values"),
        (HELLO | {"padding": "x" * 70000}, 413, "--max-body"),
        ([b" " * 40000] * 2, 413, "--max-body"),  # chunked, so of no stated length
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_bad_body_is_refused(clients, body, status, complaint):
    found, reply = fetch(clients, body)
    assert found == status and complaint in reply["error"]["message"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_saved_on_windows_is_read(clients, encoding):
    assert fetch(clients, json.dumps(HELLO).encode(encoding))[0] == 200


KEYS = [
    "messages",
    "input",
    "prompt",
    "tools",
    "tool_choice",
    "stop",
    "stop_sequences",
    "temperature",
    "top_k",
    "seed",
    "thinking",
    "reasoning",
    "reasoning_effort",
    "output_config",
    "chat_template_kwargs",
    "response_format",
    "stream_options",
    "system",
    "instructions",
    "text",
    "echo",
    "n",
    "role",
    "content",
    "type",
    "source",
    "output",
    "effort",
    "name",
    "function",
]
WORDS = st.sampled_from(["user", "assistant", "text", "document", "function", "", "\ud800"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.sampled_from([CHAT, "/v1/completions", "/v1/responses", "/v1/messages"]),
    st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=2),
)
def test_no_body_makes_a_server_error(clients, path, odd):
    status, reply = fetch(
        clients, HELLO | {"input": "a", "prompt": "a", "max_tokens": 1} | odd, path
    )
    assert (status, "error" in reply and bool(reply["error"])) in ((200, False), (400, True)), reply


def test_unknown_paths_and_methods_get_json_errors(clients):
    assert fetch(clients, None, "/nothing", "GET")[0] == 404
    status, reply = fetch(clients, None, "/v1/messages", "GET")
    assert (status, reply["type"]) == (405, "error")


def test_metrics_count_the_tokens(engine, clients):
    fetch(clients, HELLO)
    with sent(clients, None, "/metrics", "GET") as link:
        lines = link.getresponse().read().decode().splitlines()
    assert f"dsv41_prefill_tokens_total {float(engine.stats().prefill_tokens)}" in lines


def test_pages_of_other_sites_are_refused(clients):
    assert fetch(clients, HELLO, headers={"Origin": "https://localhost.example"})[0] == 403
    assert fetch(clients, HELLO, headers={"Origin": "http://localhost:3000"})[0] == 200


def test_the_api_key_guards_all_but_health(engine):
    ask = {"model": "any", "messages": [user("?")], "max_tokens": 1}
    with serving(engine, api_key="secret") as good, contextlib.closing(Clients(good.url)) as bad:
        assert good.openai.chat.completions.create(**ask).usage.completion_tokens == 1
        assert good.anthropic.messages.create(**ask).usage.output_tokens == 1
        with pytest.raises(openai.AuthenticationError):
            bad.openai.models.list()
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            bad.anthropic.messages.create(**ask)
        assert (active(bad), fetch(bad, HELLO)[0]) == (0, 401)


def test_requests_queue_up_to_the_limit(engine, clients, monkeypatch):
    script = Script(engine, monkeypatch)
    script.text = f"Yes.{END}"
    script.gate.clear()
    with ThreadPoolExecutor(2) as threads:
        taken = [threads.submit(clients.chat, [user("?")], reasoning_effort="none") for _ in "ab"]
        try:
            wait_for(lambda: active(clients) == 2)
            with pytest.raises(openai.RateLimitError) as caught:
                clients.chat([user("?")])
            with pytest.raises(anthropic.RateLimitError, match="rate_limit_error"):
                clients.anthropic.messages.create(model="any", messages=[user("?")], max_tokens=1)
        finally:
            script.gate.set()
    assert caught.value.response.headers["retry-after"] == "1"
    assert [reply.result().choices[0].message.content for reply in taken] == ["Yes."] * 2


@pytest.mark.parametrize(
    ("path", "stream", "sign"),
    [
        (CHAT, True, b": keep-alive\n"),
        ("/v1/messages", True, b"event: ping\n"),
        (CHAT, False, b"\n"),
    ],
)
def test_a_long_prompt_sends_keep_alives_and_a_hang_up_ends_it(engine, clients, path, stream, sign):
    long = HELLO | {"messages": [user(prose(0, 60_000))], "stream": stream}
    with sent(clients, long, path) as link, link.getresponse() as response:
        lines = iter(response.readline, b"")
        assert sign in lines and sign in lines
    assert fetch(clients, HELLO)[0] == 200  # on the only context
    assert engine.stats().prefill_tokens < 60_000


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_ends_an_answer_within_a_step(engine, clients, stream):
    endless = HELLO | {"max_tokens": 60_000, "ignore_eos": True, "stream": stream}
    before = engine.stats().decode_tokens
    with sent(clients, endless):
        wait_for(lambda: engine.stats().decode_tokens > before + 3)
    wait_for(lambda: not active(clients))
    noticed = engine.stats().decode_tokens
    assert fetch(clients, HELLO | {"max_tokens": 0})[0] == 200
    assert engine.stats().decode_tokens <= noticed + 1


def test_a_failure_after_keep_alives_is_not_taken_for_an_answer(engine, clients, monkeypatch):
    script = Script(engine, monkeypatch)
    script.error = ReadError("The disk failed.")
    script.gate.clear()
    with sent(clients, HELLO) as link, link.getresponse() as response:
        script.gate.set()
        with pytest.raises(http.client.IncompleteRead) as caught:
            response.read()
    assert b"The disk failed." in caught.value.partial


def is_listening(clients):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", clients.port)) == 0


@pytest.mark.slow
def test_sigterm_drains_and_a_restart_goes_on_from_the_state_folder(small, tmp_path):
    flags = ("--state-dir", tmp_path / "my state", "--context-length", 4096)
    chat, options = [user(prose(0, 200))], {"extra_body": {"ignore_eos": True}}
    with serve_command(small, *flags) as clients:
        assert clients.url.startswith("http://127.0.0.1:")
        usage = {"stream": True, "stream_options": {"include_usage": True}}
        chunks = clients.chat(chat, max_tokens=300, **usage, **options)
        clients.terminate()
        first = list(chunks)[-1].usage
    assert first.completion_tokens == 300
    with serve_command(small, *flags) as clients:
        second = clients.chat([*chat, assistant("Yes."), user("More")], max_tokens=1).usage
        assert second.prompt_tokens_details.cached_tokens >= first.prompt_tokens - 4
        chunks = clients.chat(chat, stream=True, **options)
        clients.terminate()
        wait_for(lambda: not is_listening(clients))
        clients.terminate()  # a second signal ends the drain
        with pytest.raises(openai.APIError, match="shutting down"):
            list(chunks)


@pytest.mark.slow
def test_bad_flags_are_refused_before_the_model_is_opened(cli, clients, tmp_path):
    (tmp_path / "file").touch()
    for flags, complaint in [
        (("--port", clients.port), "in use"),
        (("--port", 70000), "--port"),
        (("--api-key", " "), "API key"),
        (("--state-dir", tmp_path / "file"), "another folder"),
    ]:
        result = cli("serve", str(tmp_path / "absent.gguf"), *map(str, flags))
        assert result.returncode == 2 and complaint in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("effort", ["none", "high"])
def test_follow_ups_to_a_long_document_read_only_what_is_new(small, effort):
    options = {"seed": 1, "max_tokens": 40, "reasoning_effort": effort}
    options["extra_body"] = {"ignore_eos": True}
    flags = ("--context-length", 16384, "--backend", "cpu")
    with serve_command(small, *flags) as warm, serve_command(small, *flags, "--no-reuse") as cold:
        chat, read = [], 0
        for turn, length in enumerate([12_000, 550, 550, 550, 550]):
            chat.append(user(prose(turn, length)))
            reply, expected = warm.chat(chat, **options), cold.chat(chat, **options)
            said, usage = reply.choices[0].message.to_dict(), reply.usage
            assert said == expected.choices[0].message.to_dict()
            assert said["content"] or said["reasoning_content"]
            assert expected.usage.prompt_tokens_details.cached_tokens == 0
            assert usage.prompt_tokens_details.cached_tokens >= read - 1
            assert usage.prompt_tokens >= read + length
            chat.append(said)
            read = usage.prompt_tokens


@pytest.mark.slow
def test_a_short_soak(small):
    soak = ROOT / "benchmarks/soak.py"
    subprocess.run([sys.executable, soak, small, "--seconds", "45"], check=True)
