import errno
import hashlib
import json
import os

import pytest
from hosts import HOSTS, write_tree

from dsv41_stream.memory import host
from dsv41_stream.tools.cli import main


def report(capsys, *args):
    assert main(["doctor", "--json", *map(str, args)]) == 0
    return json.loads(capsys.readouterr().out)


def test_with_no_model_it_downloads_nothing(cli, private_cache):
    done = cli("doctor", env={"HF_HUB_OFFLINE": "1"})
    assert done.returncode == 0, done.stderr
    assert "available memory" in done.stdout
    assert "not measured" in done.stdout
    assert not list(private_cache.rglob("*.gguf"))


def test_each_limit_comes_with_its_fix(tmp_path, monkeypatch, capsys):
    probed = host.probe(write_tree(tmp_path, HOSTS["stock GTT"]), gpu=True)
    monkeypatch.setattr(host, "probe", lambda gpu: probed)
    found = report(capsys)
    assert found["binding"] == "GTT limit"
    assert "ttm.pages_limit" in found["findings"][0]["fix"]


@pytest.mark.parametrize("behaviour", ["direct", "buffered", "refused"])
def test_it_sees_whether_reads_are_direct(small, monkeypatch, capsys, behaviour):
    if report(capsys, small)["drive"]["direct_reads"] != "direct":
        pytest.skip("the temporary folder has no direct reads")

    def open_as(path, flags, *rest, real=os.open, **named):
        if flags & os.O_DIRECT and behaviour == "refused":
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(
            path, flags & ~os.O_DIRECT if behaviour == "buffered" else flags, *rest, **named
        )

    monkeypatch.setattr(os, "open", open_as)
    found = report(capsys, small)
    assert found["drive"]["direct_reads"] == behaviour
    assert found["drive"]["expert_bytes_per_second"] > 0 < found["drive"]["rows_per_second"]
    advised = any("direct reads" in finding["problem"].lower() for finding in found["findings"])
    assert advised == (behaviour != "direct")


def test_it_verifies_a_digest(small, narrow_granite, capsys):
    for path in (small, narrow_granite):
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        assert report(capsys, path, "--sha256", digest.upper())["sha256"] == digest
    for wrong, cause in [(digest, f"{small} has the sha256"), ("abc", "64 hexadecimal")]:
        assert main(["doctor", str(small), "--sha256", wrong]) == 2
        assert cause in capsys.readouterr().err
