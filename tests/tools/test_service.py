"""`service`: its units, as systemd reads them."""

import os
import pwd
import re
import shutil
import subprocess
import sys

import pytest

from dsv41_stream.tools import cli
from dsv41_stream.tools.service import command

AWKWARD = """a b %n 100% $HOME ${X} "q" 'r' \\ ; é"""
needs_systemd = pytest.mark.skipif(
    not (shutil.which("systemd-analyze") or os.environ.get("CI")), reason="needs systemd"
)


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.setattr(command, "SYSTEM_FOLDER", tmp_path / "system")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv("SUDO_UID", raising=False)
    monkeypatch.chdir(tmp_path)


def service(*flags):
    return cli.main(["service", *map(str, flags)])


def verified(*units):
    """What systemd makes of the units. It must have no complaint about them."""

    def verify(level):
        arguments = ["systemd-analyze", "verify", "--man=no", *units]
        environment = os.environ | {"SYSTEMD_LOG_LEVEL": level}
        return subprocess.run(arguments, env=environment, capture_output=True, text=True)

    quiet = verify("info")
    assert quiet.returncode == 0 and "dsv41" not in quiet.stderr, quiet.stderr
    return verify("debug").stdout


@needs_systemd
@pytest.mark.parametrize("program", ["my python=50%", AWKWARD])
def test_systemd_reads_back_the_command_whatever_the_paths(tmp_path, monkeypatch, program):
    python = tmp_path / program
    python.symlink_to(sys.executable)
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.setattr(os.path, "ismount", lambda path: True)
    monkeypatch.setenv("HF_HOME", f"/{AWKWARD}")
    (tmp_path / "keys").write_text("secret")
    flags = ["--alias=-a\nUser=nobody", "--api-key-file", "keys", "--no-warm-start", "--no-reuse"]
    flags += ["--max-body", "2M", "--host", "0.0.0.0", "--drain", 200, "--mem-budget", "80%"]
    flags += ["-c", 0, "-n", -1, "--presence-penalty", -1]
    assert service(f"{AWKWARD}.gguf", *flags, "--system", "--socket", "--install") == 0
    units = sorted((tmp_path / "system").iterdir())
    assert "secret" not in units[0].read_text()
    dump = verified(*units)

    # systemd prints the command for a shell, and replaces $$ only when it runs it.
    line = next(x for x in re.findall(r"Command Line: (.*)", dump) if "dsv41_stream" in x)
    split = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {line}"], text=True)
    words = split.replace("$$", "$").split("\0")[:-1]
    assert words[words.index("-P") - 1] == str(python)
    args = cli._parse(words[words.index("serve") :])
    assert args.model == f"{tmp_path}/{AWKWARD}.gguf"
    assert args.alias.replace("\\n", "\n") == "-a\nUser=nobody"
    assert args.api_key_files == [f"{tmp_path}/keys"]
    assert (args.warm_start, args.reuse, args.max_body) == (False, False, 2 << 20)
    assert (args.mem_budget, args.state_dir) == ("80%", "/var/lib/dsv41-stream/conversations")
    assert (args.context_length, args.max_tokens, args.presence_penalty) == (None, None, -1)
    for setting in (
        f"RequiresMountsFor: {tmp_path}/{AWKWARD}.gguf ",
        f"Environment: HF_HOME=/{AWKWARD}\n",
        f"User: {pwd.getpwuid(os.geteuid()).pw_name}\n",
        "SupplementaryGroups: ",
        f"LimitMEMLOCK: {(1 << 64) - 1}",
        "TimeoutStopSec: 5min 20s",
        "Restart: on-failure",
        "Type: notify",
        "ListenStream: 0.0.0.0:8000",
    ):
        assert setting in dump


def test_a_users_unit_leaves_the_config_files_options_there(tmp_path, capsys):
    (tmp_path / "my.toml").write_text('api_keys = ["secret"]\nhost = "::"\nstate_dir = "state"')
    assert service("q.gguf", "--config", "my.toml", "--user") == 0
    unit = capsys.readouterr().out
    assert f" serve {tmp_path}/q.gguf --config {tmp_path}/my.toml\n" in unit
    assert "User=" not in unit and "Groups=" not in unit and "=default.target" in unit
    assert not (tmp_path / "systemd").exists()


def test_a_missing_model_is_pointed_out(tmp_path, capsys):
    assert service("q.gguf") == 0
    assert "q.gguf does not exist" in capsys.readouterr().err
    (tmp_path / "q.gguf").touch()
    assert service("q.gguf") == 0
    assert "does not exist" not in capsys.readouterr().err


def test_a_unit_carries_settings_from_the_environment_and_no_secret(capsys, monkeypatch):
    for name in ("DSV41_API_KEY", "DSV41_CLUSTER_KEY", "DSV41_ANY_OTHER", "HF_TOKEN"):
        monkeypatch.setenv(name, "secret")
    monkeypatch.setenv("DSV41_BACKEND", "cpu")
    assert service("--no-api-key") == 0
    unit = capsys.readouterr().out
    assert "Environment=DSV41_BACKEND=cpu\n" in unit and "secret" not in unit


def test_install_says_that_an_earlier_socket_still_decides_the_address(capsys):
    assert service("--user", "--install", "--socket") == 0
    assert "disable" not in capsys.readouterr().err
    assert service("--user", "--install", "--port", 9) == 0
    assert "systemctl --user disable --now dsv41-stream.socket" in capsys.readouterr().err


def test_install_replaces_only_its_own_unit(tmp_path, capsys):
    unit = tmp_path / "systemd/user/dsv41-stream.service"
    assert service("--user", "--install") == service("--user", "--install", "--port", 9) == 0
    assert "--port 9" in unit.read_text()
    unit.write_text("[Service]\n")
    assert service("--user", "--install", "--socket") == 2
    assert "--force" in capsys.readouterr().err
    assert [file.read_text() for file in unit.parent.iterdir()] == ["[Service]\n"]
    assert service("--user", "--install", "--force") == 0
    assert "ExecStart" in unit.read_text()


@pytest.mark.parametrize(
    ("flags", "key", "remedy"),
    [
        (["--api-key", "secret"], None, "--api-key-file"),
        ([], "secret", "--api-key-file"),
        (["--host", "0.0.0.0"], None, "--no-api-key"),
        (["--api-key-file", "missing"], None, "No such file"),
        (["--mem-budget", "lots"], None, "not a size"),
        (["--distributed"], None, "one machine"),
    ],
)
def test_a_unit_that_would_leak_or_fail_is_refused(capsys, monkeypatch, flags, key, remedy):
    if key:
        monkeypatch.setenv("DSV41_API_KEY", key)
    assert service(*flags) == 2
    out, err = capsys.readouterr()
    assert not out and remedy in err and "secret" not in err
