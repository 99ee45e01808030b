"""`plan`'s estimate, its advice, and the command that it ends with."""

import json
import os
import shlex
import shutil

import pytest
import sparse_files

from dsv41_stream.common.published import PUBLISHED, default_path
from dsv41_stream.memory import hardware
from dsv41_stream.tools.cli import main

STRIX_HALO = ("--backend", "triton", "--host-memory", "128G", "--revision", "1017")


@pytest.fixture
def plan(capsys):
    def plan(*arguments):
        assert main(["plan", *map(str, arguments)]) == 0
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in arguments else printed

    return plan


def test_a_strix_halo_gets_each_lever_in_order(plan, tmp_path):
    model = sparse_files.write_model(tmp_path)
    report = plan(model, *STRIX_HALO, "--mem-budget", "96G", "--json")
    # benchmarks/machine gives about 14, and memory bandwidth allows no more than 21.6.
    assert report["estimate"]["tokens_per_second"] == pytest.approx(14.3, rel=0.1)
    steps = [(step["name"], step["changes_answers"]) for step in report["advice"]]
    exact = [("budget", False), ("draft", False), ("mirror", False)]
    assert steps == [*exact, *((name, True) for name in ("dense", "dense", "file", "tail"))]
    assert all(step["gain"] > 0 for step in report["advice"][:-1])
    assert "--mem-budget 114G" in report["command"] and "--dense" not in report["command"]

    default_path(PUBLISHED["draft"]).parent.mkdir(parents=True)
    default_path(PUBLISHED["draft"]).symlink_to(sparse_files.write_draft(tmp_path))
    drafted = plan(model, *STRIX_HALO, "--mem-budget", "114G", "--draft", "off", "--json")
    [foretold], found = (
        [step["tokens_per_second"] for step in each["advice"] if step["name"] == "draft"]
        for each in (report, drafted)
    )
    assert found == [pytest.approx(foretold, rel=0.05)] and "--draft auto" in drafted["command"]


def test_the_last_line_runs_and_needs_no_more_advice(plan, small, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = shutil.copy(small, "-it's a $model.gguf")
    flags = "--cache-slots", 6, "--context-length", "1K", "--no-warm-start", "--state-dir=-a b"
    printed = plan(*flags, "--", model)
    assert "Estimate: about" in printed and "Leave out --cache-slots" in printed

    program, verb, *arguments = shlex.split(printed.splitlines()[-1])
    assert (program, verb) == ("dsv41-stream", "run") and "--no-warm-start" in arguments
    assert main([verb, *arguments, "-p", "Hi", "-n", "1"]) == 0 and os.path.isdir("-a b")
    capsys.readouterr()
    best = plan(*arguments, "--json")
    assert (best["slots"], best["context_length"], best["estimate"]["hit_rate"]) == (96, 1024, 1)
    assert all(step["changes_answers"] for step in best["advice"])


@pytest.mark.parametrize(
    ("drive", "files", "speed"),
    [
        ("nvme0n1", {"current_link_speed": "16.0 GT/s PCIe", "current_link_width": "4"}, 7e9),
        ("nvme0n1", {"current_link_speed": "Unknown", "current_link_width": "0"}, None),
        ("sda", {"../../queue/rotational": "1"}, 0.15e9),
        ("vda", {"../../queue/rotational": "1"}, None),  # as virtual drives claim
    ],
)
def test_a_drives_speed_is_read_from_its_link(tmp_path, drive, files, speed):
    folder = tmp_path / "sys/devices" / drive
    for name in ("device/device", "queue", "p1/partition", "../../dev/block"):
        (folder / name).mkdir(parents=True)
    for name, text in files.items():
        (folder / "device/device" / name).write_text(text)
    device = tmp_path.stat().st_dev
    (tmp_path / f"sys/dev/block/{os.major(device)}:{os.minor(device)}").symlink_to(folder / "p1")
    assert hardware.drive_speed(tmp_path, root=tmp_path) == speed
