"""Who gets in, and whose conversations are reused for whom."""

import os
import subprocess
import sys

import pytest
from chatting import prose, user
from serving import CHAT, COMPLETIONS, MESSAGES, RESPONSES, serve_command, serving

from dsv41_stream import Engine
from dsv41_stream.tools.cli import main
from dsv41_stream.tools.serve.api_keys import unsalted_key

OPTIONS = {"context_length": 512, "contexts": 2, "threads": 1}


def reused(clients, path, key, **fields):
    text = prose(path, 300)
    prompt = {COMPLETIONS: {"prompt": text}, RESPONSES: {"input": text}}
    body = prompt.get(path, {"messages": [user(text)]}) | {"max_tokens": 1} | fields
    headers = {"x-api-key": key} if path == MESSAGES else {"authorization": f"Bearer {key}"}
    before = clients.engine.stats().prefill_tokens
    assert clients.fetch(body, path, headers=headers)[0] == 200
    return clients.engine.stats().prefill_tokens - before < 300


def test_each_key_works_and_has_conversations_of_its_own(small, tmp_path):
    options = OPTIONS | {"state_dir": tmp_path}
    with Engine.open(small, **options) as engine, serving(engine, api_keys=("a", "b")) as clients:
        for path in (COMPLETIONS, RESPONSES, MESSAGES, CHAT):
            assert [reused(clients, path, key) for key in "abab"] == [False, False, True, True]
        assert [reused(clients, CHAT, "a", cache_salt="b") for _ in range(2)] == [False, True]
        assert clients.fetch({}, headers={"x-api-key": "ab"})[0] == 401
    with Engine.open(small, **options) as engine:
        with serving(engine, api_keys=("c", "a")) as clients:
            assert [reused(clients, CHAT, key) for key in "ca"] == [False, True]
        with serving(engine) as clients:
            assert not reused(clients, CHAT, "b", cache_salt='["b", null]')


def test_one_key_inherits_the_conversations_that_were_saved_under_none(small, tmp_path):
    def reuse_for(*keys):
        owner = unsalted_key(str(tmp_path), keys)
        with serving(engine, api_keys=keys, unsalted_key=owner) as clients:
            return [reused(clients, COMPLETIONS, key) for key in keys or [""]]

    with Engine.open(small, **OPTIONS) as engine:
        assert reuse_for() == [False]
        assert reuse_for("a") == [True]
        assert reuse_for("b", "a") == [False, True]
        assert reuse_for("c") == reuse_for() == [False]
    digest_of_a = "ca978112ca1bbdcafac231b39a23dc4da786eff8147c4e72b9807785afee48bb"
    assert (tmp_path / "v1.heir").read_text() == digest_of_a


def test_without_a_key_only_names_that_no_other_site_controls_are_answered(small):
    def statuses(*hosts, path="/v1/models", **headers):
        return {clients.fetch(None, path, "GET", {"Host": h, **headers})[0] for h in hosts}

    others = ("rebound.test", "localhost.rebound.test:80", "127.0.0.1.rebound.test", "[::1].x", "")
    with Engine.open(small, **OPTIONS) as engine:
        with serving(engine, cors=("https://chat.test:8443", "null")) as clients:
            assert statuses("LOCALHOST.:1", "[::1]:80", "[::1]", "10.1.2.3", "chat.test") == {200}
            assert statuses(*others, "null") == statuses(*others, path="/health") == {403}
        with serving(engine, api_keys=("a",)) as clients:
            assert statuses(*others, authorization="Bearer a") == {200}


def test_keys_that_would_guard_nothing_are_refused(tmp_path, capsys):
    (tmp_path / "empty").write_text("# none yet\n\n")
    for flags, complaint in [
        (("--api-key-file", tmp_path / "empty"), "holds no API key"),
        (("--api-key-file", tmp_path / "absent"), "absent"),
        (("--api-key", "a", "--api-key", ""), "empty"),
        (("--api-key", "a", "--no-api-key"), "contradicts"),
    ]:
        assert main(["serve", "absent.gguf", "--port", "0", *map(str, flags)]) == 2
        assert complaint in capsys.readouterr().err


@pytest.mark.slow
def test_keys_come_from_flags_and_files_before_the_environment(small, tmp_path, monkeypatch):
    monkeypatch.setenv("DSV41_API_KEY", "unused")
    path = tmp_path / "my keys.txt"
    path.write_bytes("first\r\n\r\n# old\r\n second \r\n".encode("utf-16"))
    with serve_command(small, "--api-key-file", path, "--api-key", "x", "--api-key", "y") as c:
        keys = ("first", "second", "x", "y", "# old", "unused", "")
        found = [c.fetch(None, "/models", "GET", {"x-api-key": key})[0] for key in keys]
    assert found == [200] * 4 + [401] * 3


@pytest.mark.slow
def test_an_address_of_a_network_needs_a_key_or_the_flag(monkeypatch):
    """In a network namespace that leads nowhere. Those that pass fail at the missing model."""
    isolated = ["unshare", "--map-root-user", "--net"]
    if subprocess.run([*isolated, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make a network namespace")
    monkeypatch.delenv("DSV41_API_KEY", raising=False)
    command = [*isolated, sys.executable, "-m", "dsv41_stream", "serve", "absent.gguf"]
    for flags, environment, said in [
        ((), {}, "--no-api-key"),
        (("--cors", "*"), {}, "--no-api-key"),
        (("--no-api-key",), {}, "absent.gguf"),
        ((), {"DSV41_API_KEY": "a"}, "absent.gguf"),
    ]:
        done = subprocess.run(
            [*command, "--host", "0.0.0.0", *flags],
            env=os.environ | environment,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 2 and said in done.stderr
