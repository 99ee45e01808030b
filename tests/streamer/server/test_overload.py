"""The server under strain: bad bodies, hang-ups, a full queue, signals and restarts."""

import base64
import contextlib
import http.client
import itertools
import json
import os
import select
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
from chatting import END, Script, assistant, prose, user, wait_for
from paths import ROOT
from serving import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Clients, serve_command, serving

from dsv41_stream import Engine
from dsv41_stream.errors import ReadError
from dsv41_stream.server.http import bodies
from dsv41_stream.tools.synth import write_model

LIMIT = 1 << 16
HELLO = {"messages": [user("Hello")], "reasoning_effort": "none", "max_tokens": 4}


@pytest.fixture(scope="module")
def engine(small):
    with Engine.open(small, context_length=65536, contexts=1, threads=1) as engine:
        yield engine


@pytest.fixture(scope="module")
def clients(engine):
    with serving(engine, queue=1, max_body=LIMIT, keep_alive=0.05) as clients:
        yield clients


def active(clients):
    return clients.fetch(None, "/health", "GET")[1]["requests"]


@pytest.mark.parametrize(
    ("body", "status", "complaint"),
    [
        (b"", 400, "not valid JSON"),
        (b"\xff\xfe\xfd", 400, "not valid JSON"),
        (b"[]", 400, "JSON object"),
        (b"[" * 1000, 400, "not valid JSON"),
        (b'{"messages": ' + b'[{"content":' * 400 + b"1" + b"}]" * 400 + b"}", 400, "request"),
        ({}, 400, "messages"),
        (HELLO | {"n": 129}, 400, "from 1 to 128"),
        (HELLO | {"top_logprobs": 21}, 400, "logprobs"),
        (HELLO | {"stream": "yes"}, 400, "stream is a string. It must be a boolean"),
        (HELLO | {"temperature": 10**400}, 400, "temperature"),
        (HELLO | {"max_tokens": 4.5}, 400, "max_tokens"),
        (HELLO | {"guided_regex": "a", "grammar": 'root ::= "a"'}, 400, "only one"),
        (HELLO | {"temperature": float("nan")}, 400, "temperature"),
        (HELLO | {"padding": [[]] * 9000}, 413, "values"),
        (HELLO | {"padding": "x" * 70000}, 413, "--max-body"),
        ([b" " * 40000] * 2, 413, "--max-body"),  # chunked, so of no stated length
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_bad_body_is_refused(clients, body, status, complaint):
    found, reply = clients.fetch(body)
    assert found == status and complaint in reply["error"]["message"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_saved_on_windows_is_read(clients, encoding):
    assert clients.fetch(json.dumps(HELLO).encode(encoding))[0] == 200


def test_unknown_paths_and_methods_get_json_errors(clients):
    assert clients.fetch(None, "/nothing", "GET")[0] == 404
    status, reply = clients.fetch(None, "/v1/messages", "GET")
    assert (status, reply["type"]) == (405, "error")


def test_pages_of_other_sites_are_refused(clients):
    assert clients.fetch(HELLO, headers={"Origin": "https://localhost.example"})[0] == 403
    assert clients.fetch(HELLO, headers={"Origin": "http://localhost:3000"})[0] == 200


def test_cors_lets_in_the_origins_that_it_names(engine):
    def allowed(origin, body, method="POST", **headers):
        with clients.sent(body, method=method, headers={"Origin": origin, **headers}) as link:
            response = link.getresponse()
            return response.status, response.getheader("access-control-allow-origin")

    page = "https://chat.example"
    preflight = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "a"}
    with serving(engine, cors=(page,)) as clients:
        assert allowed(page, HELLO) == (200, page)
        assert allowed(page, {}) == (400, page)
        assert allowed("https://other.example", HELLO) == (403, None)
    with serving(engine, cors=(page,), api_keys=("secret",)) as clients:
        assert allowed(page, None, "OPTIONS", **preflight) == (200, page)
        assert allowed(page, HELLO) == (401, page)


def test_health_fails_while_the_model_cannot_be_read_and_recovers(small, tmp_path):
    copy = shutil.copy(small, tmp_path)
    with Engine.open(copy, context_length=256, threads=1) as engine, serving(engine) as clients:
        assert clients.get("/health")[0] == 200
        os.truncate(copy, 4096)
        status, health = clients.get("/health")
        assert (status, health["status"]) == (503, "error") and "truncated" in health["error"]
        assert clients.fetch(HELLO)[0] == 500
        assert clients.get("/health")[0] == 503
        shutil.copyfile(small, copy)
        wait_for(lambda: clients.get("/health")[0] == 200)
        assert clients.fetch(HELLO)[0] == 200


def test_the_api_key_guards_all_but_health(engine):
    ask = {"model": "any", "messages": [user("?")], "max_tokens": 1}
    with serving(engine, api_keys=("key",)) as good, contextlib.closing(Clients(good.url)) as bad:
        assert good.openai.chat.completions.create(**ask).usage.completion_tokens == 1
        assert good.anthropic.messages.create(**ask).usage.output_tokens == 1
        with pytest.raises(openai.AuthenticationError):
            bad.openai.models.list()
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            bad.anthropic.messages.create(**ask)
        assert (active(bad), bad.fetch(HELLO)[0]) == (0, 401)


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
        (CHAT, True, b'"delta":{"content":""}'),
        (RESPONSES, True, b"event: response.in_progress"),
        (MESSAGES, True, b"event: content_block_delta"),
        (CHAT, False, b"\n"),
    ],
)
def test_a_long_prompt_sends_events_and_a_hang_up_ends_it(engine, clients, path, stream, sign):
    messages = [user(prose(path + str(stream), 60_000))]
    before = engine.stats().prefill_tokens
    long = HELLO | {"input" if path == RESPONSES else "messages": messages, "stream": stream}
    with clients.sent(long, path) as link, link.getresponse() as response:
        signs = (line for line in iter(response.readline, b"") if sign in line)
        assert len(list(itertools.islice(signs, 3))) == 3
    assert clients.fetch(HELLO)[0] == 200  # on the only context
    assert engine.stats().prefill_tokens - before < 60_000


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_ends_an_answer_within_a_step(engine, monkeypatch, stream):
    """The engine stands still meanwhile, so only the closed socket can tell the server."""
    script = Script(engine, monkeypatch)
    script.text = prose(0, 600)
    script.gate.clear()
    with serving(engine, keep_alive=600) as clients:
        before = engine.stats()
        try:
            with clients.sent(
                HELLO | {"max_tokens": None, "stream": stream, "cache_prompt": False}
            ):
                wait_for(lambda: engine.stats().prefill_tokens > before.prefill_tokens)
            wait_for(lambda: any("finish_reason=hung_up" in line for line in clients.log))
        finally:
            script.gate.set()
        assert clients.fetch(HELLO | {"max_tokens": 0})[0] == 200
    assert engine.stats().decode_tokens <= before.decode_tokens + 1


@pytest.mark.parametrize("share_sent", [0, 0.99])
def test_uploads_that_stall_keep_nobody_out(engine, monkeypatch, share_sent):
    monkeypatch.setattr(bodies, "STALL_SECONDS", 0.05)
    with serving(engine, queue=1, max_body=LIMIT) as clients, contextlib.ExitStack() as stack:
        headers = {"content-length": str(LIMIT)}
        start = b" " * int(LIMIT * share_sent)
        stalled = [stack.enter_context(clients.sent(start, headers=headers)) for _ in range(8)]
        assert active(clients) == 0
        time.sleep(0.2)
        assert clients.fetch(HELLO | {"padding": "x" * 60_000})[0] == 200
        ended = select.select([link.sock for link in stalled], [], [], 0)[0]
        assert len(ended) == (1 if share_sent else 0)
        assert all(b" 408 " in link.recv(100) for link in ended)


def test_an_image_in_a_result_does_not_count_towards_the_body(clients):
    data = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(20 * LIMIT)).decode()
    image = {"type": "image", "source": {"type": "base64", "data": data}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [image]}
    assert clients.fetch(HELLO | {"messages": [user([result])]}, MESSAGES)[0] == 200
    output = [{"type": "input_image", "image_url": f"data:image/png;base64,{data}"}]
    item = {"type": "function_call_output", "call_id": "1", "output": output}
    assert clients.fetch(HELLO | {"input": [item]}, RESPONSES)[0] == 200
    quoted = HELLO | {"messages": [user(json.dumps(image))]}  # text is never dropped
    assert clients.fetch(quoted)[0] == 413
    call = {"type": "tool_use", "id": "1", "name": "save", "input": image}
    assert clients.fetch(HELLO | {"messages": [assistant([call])]}, MESSAGES)[0] == 413


def test_a_reply_that_outgrows_its_buffer_is_refused(engine):
    ask = HELLO | {"max_tokens": 40, "ignore_eos": True, "top_logprobs": 20}
    with serving(engine, max_body=4096) as clients:
        status, reply = clients.fetch(ask)
        assert status == 413 and "stream it" in reply["error"]["message"]
        before = engine.stats().prefill_tokens
        echo = {"prompt": [7] * 300, "echo": True, "logprobs": 20}
        assert clients.fetch(echo, COMPLETIONS)[0] == 413
        assert engine.stats().prefill_tokens == before


def test_a_failure_after_keep_alives_is_not_taken_for_an_answer(engine, clients, monkeypatch):
    script = Script(engine, monkeypatch)
    script.error = ReadError("The disk failed.")
    script.gate.clear()
    with clients.sent(HELLO) as link, link.getresponse() as response:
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
        (("--port", 70000), "port is 70000"),
        (("--api-key", " "), "API key"),
        (("--cors", "chat.example"), "no origin"),
        (("--state-dir", tmp_path / "file"), "another folder"),
    ]:
        result = cli("serve", str(tmp_path / "absent.gguf"), *map(str, flags))
        assert result.returncode == 2 and complaint in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("effort", ["none", "high"])
def test_follow_ups_to_a_long_document_prefill_only_what_is_new(small, effort):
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
    subprocess.run([sys.executable, soak, small, "--seconds", "30"], check=True)


@pytest.mark.slow
def test_fuzzed_and_costly_requests_do_no_harm(small, tmp_path):
    encoder = write_model(tmp_path / "encoder.gguf", "small", vision=True)
    flags = ["--requests", "400", "--seconds", "240", "--vision", encoder, "--mem-budget", "420M"]
    subprocess.run([sys.executable, ROOT / "benchmarks/fuzz.py", small, *flags], check=True)
