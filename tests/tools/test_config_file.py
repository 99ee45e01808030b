"""--config, through `plan` and through the flags that each verb ends up with."""

import codecs
import json
import shlex

import pytest

from dsv41_stream import Engine
from dsv41_stream.tools import cli
from dsv41_stream.tools.doctor import bug_report


@pytest.fixture
def config(tmp_path, monkeypatch):
    """The default file, which does not exist yet."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "dsv41-stream").mkdir()
    return tmp_path / "dsv41-stream" / "config.toml"


def parsed(*arguments):
    return cli._parse(list(map(str, arguments)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_default_file_is_read_and_flags_outrank_it(config, small, capsys, encoding):
    (config.parent / "é 100%.gguf").symlink_to(small)
    lines = ['model = "é 100%.gguf"', 'context_length = "1K"', "Contexts = 2", "port = 1"]
    config.write_bytes(codecs.encode("\r\n".join(lines), encoding))
    assert cli.main(["plan", "--json", "--contexts", "3"]) == 0
    out, err = capsys.readouterr()
    assert (json.loads(out)["context_length"], json.loads(out)["contexts"]) == (1024, 3)
    assert str(config) in err


def test_the_library_reads_no_file(config, small):
    config.write_text("contexts = 3")
    with Engine.open(small, context_length=64, threads=1) as engine:
        assert engine.config.contexts is None


def test_each_verb_takes_its_own_options(config, monkeypatch):
    config.write_text("""
        model = "q2"
        mem_budget = "9G"
        mirrors = ["~/a.gguf", "../b.gguf"]
        draft = "copy"
        warm_start = false
        policy = "lru"
        max_tokens = 7
        think = "low"
        api_keys = "secret"
    """)
    serve = parsed("serve")
    home = config.parents[1] / "home"
    assert serve.mirrors == [f"{home}/a.gguf", f"{config.parent}/../b.gguf"]
    assert (serve.model, serve.draft, serve.warm_start) == ("q2", "copy", False)
    assert serve.api_keys == ("secret",)
    assert (parsed("run").max_tokens, parsed("run").think) == (7, "low")
    assert parsed("bench").max_tokens == 64
    assert parsed("doctor").mem_budget == "9G"
    assert parsed("serve", "--config", "/dev/null").model is None

    # A flag wins even with the default's value, and replaces a list.
    flags = ["m.gguf", "--warm-start", "--policy=frequency", "--mirror", "c", "--no-api-key"]
    serve = parsed("serve", *flags)
    assert (serve.model, serve.warm_start, serve.policy) == ("m.gguf", True, "frequency")
    assert (serve.mirrors, serve.api_keys) == (["c"], [])
    monkeypatch.setenv("DSV41_MODEL", "other.gguf")
    assert parsed("serve").model is None


def test_a_folder_does_not_hide_a_pulled_name(config):
    config.write_text('model = "q2"\nvision = "vision"\nmirrors = ["q2", "second"]')
    (config.parent / "q2").mkdir()
    (config.parent / "vision").touch()
    run = parsed("run")
    assert (run.model, run.vision) == ("q2", f"{config.parent}/vision")
    assert run.mirrors == ["q2", f"{config.parent}/second"]


def test_raw_passes_over_the_files_reasoning_effort(config, small):
    config.write_text('think = "low"\ncontext_length = 64')
    raw = ["run", str(small), "--raw", "-p", "Hi", "-n", "1"]
    assert (cli.main(raw), cli.main([*raw, "--think", "low"])) == (0, 2)


def test_the_best_command_still_outranks_the_file(config, small, capsys):
    config.write_text('dense = "q6_k"\ncontext_length = 64\ncache_slots = 6')
    assert cli.main(["plan", str(small), "--dense", "file", "-c", "0", "--json"]) == 0
    best = parsed(*shlex.split(json.loads(capsys.readouterr().out)["command"])[1:])
    assert (best.dense, best.context_length, best.cache_slots) == ("file", None, None)


def test_a_report_runs_its_verbs_with_the_same_file(config, small, tmp_path, monkeypatch):
    config.write_text('dense = "q6_k"')
    (tmp_path / "other.toml").write_text('dense = "q5_k"')
    dense = {}

    def run(arguments, deadline):
        if arguments[1] == "dsv41_stream":
            dense[arguments[2]] = parsed(*arguments[2:]).dense
        return {}, None

    monkeypatch.setattr(bug_report, "_run", run)
    flags = "--report", tmp_path / "r.json", "--answers", tmp_path, "--json"
    args = parsed("doctor", small, *flags, "--config", tmp_path / "other.toml")
    args.verb(args)
    assert dense == {"bench": "q5_k", "verify": "q5_k"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("mem_budgte = '9G'", "Did you mean mem_budget?"),
        ("api_key_file = 'k'", "Did you mean api_key_files?"),
        ("zzzz = 1", "serve --help"),
        ("[serve]\nport = 1", "top level"),
        ("mem_budget = 96G", "line 1"),
        ("mem_budget = 96", "Did you mean 96G?"),
        ("mem_budget = 'lots'", "mem_budget: 'lots' is not a size"),
        ("port = 70000", "port is 70000"),
        ("policy = 'mru'", "Choose one of"),
        ("warm_start = 'yes'", "warm_start is 'yes'"),
        ("state_dir = 3", "Give a path"),
        (None, "No such file"),
    ],
)
def test_a_wrong_file_gets_one_line(tmp_path, capsys, text, cause):
    path = tmp_path / "my.toml"
    if text:
        path.write_text(text)
    assert cli.main(["plan", "--config", str(path)]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert str(path) in line and cause in line
