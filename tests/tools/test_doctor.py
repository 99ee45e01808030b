import errno
import grp
import hashlib
import json
import os
import platform
import re
import resource
import shutil
import socket
from pathlib import Path

import pytest
from hosts import HOSTS, write_tree
from recordings import SAMPLES

from dsv41_stream.memory import host
from dsv41_stream.tools.cli import main
from dsv41_stream.tools.common import drive
from dsv41_stream.tools.doctor import bug_report, system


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


def test_it_checks_the_kernel_firmware_groups_and_limits(tmp_path, monkeypatch):
    def problems(kernel="6.18.4-1", firmware="0x00000086", memlock=resource.RLIM_INFINITY):
        files = {"sys/class/drm/card1/device/fw_version/mes_fw_version": firmware, "dev/kfd": ""}
        monkeypatch.setattr(platform, "release", lambda: kernel)
        monkeypatch.setattr(resource, "getrlimit", lambda which: (memlock, memlock))
        facts = system.facts(write_tree(tmp_path, HOSTS["stock GTT"] | files))
        found = system.findings(facts | {"io_uring": True}, 125 << 30)
        return " ".join(problem + fix for problem, fix in found)

    assert problems() == problems(kernel="7.0") == ""
    assert "6.18.4 or later" in problems(kernel="6.8.0-90-generic")
    assert "20251125" in problems(firmware="0x00000083")
    assert "RLIMIT_MEMLOCK is 8" in problems(memlock=8 << 20)
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    assert f"usermod -aG {grp.getgrgid(os.getegid()).gr_name} " in problems()


def test_a_report_names_nobody(monkeypatch):
    monkeypatch.setenv("HOME", "/home/Ada L")
    monkeypatch.setenv("LOGNAME", "ada")
    monkeypatch.setattr(socket, "gethostname", lambda: "halo.example")
    model = Path("/mnt/my disk/private name.gguf")
    said = f"{model}: no. ada@halo: '/home/Ada L/.triton/x' and /opt/a.so read 5 GB/s"
    assert bug_report.anonymous({"model": "x", "notes": [said], "n": 3}, model) == {
        "notes": ["[path]: no. [name]@[name]: '[path]' and [path] read 5 GB/s"],
        "n": 3,
    }


@pytest.mark.slow
def test_a_report_has_a_benchmark_and_no_path(small, tmp_path):
    path = tmp_path / "report.json"
    assert main(["doctor", str(small), "--report", str(path)]) == 0
    written = json.loads(path.read_text())
    assert written["version"] == 1 and written["system"]["kernel"] and written["drive"]
    assert written["bench"]["decode_tok_s"] > 0
    assert not re.search(r'[" ]/\w|small\.gguf', path.read_text())


def test_a_report_is_written_when_time_runs_out(small, tmp_path, monkeypatch):
    monkeypatch.setattr(bug_report, "SECONDS", 0)
    monkeypatch.setattr(drive, "SECONDS", 0.01)
    shutil.copy(SAMPLES / "doctor-report-v1.json", tmp_path / "report.json")
    for _ in range(2):  # each replaces the one before
        assert main(["doctor", str(small), "--report", str(tmp_path / "report.json")]) == 0
    written = json.loads((tmp_path / "report.json").read_text())
    assert written["gpu"]["problem"] == written["bench"]["problem"] == "stopped after 0 seconds"


def test_a_report_that_cannot_be_written_is_refused_first(small, tmp_path, capsys):
    (tmp_path / "notes.json").write_text('{"version": 1}')
    (tmp_path / "link.json").symlink_to(small)
    names = "", "absent/report.json", "notes.json", "link.json"
    for path in (*(tmp_path / name for name in names), small):
        assert main(["doctor", "--report", str(path)]) == 2
        assert str(path) in capsys.readouterr().err
