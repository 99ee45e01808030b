"""`pull` as a command, against a stand-in hub. Its table says that `small` is the Q2 file."""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
from stand_in_hub import StandInHub

from dsv41_stream import Engine, InputError
from dsv41_stream.tools.cli import main
from dsv41_stream.tools.published import PUBLISHED, pulled_model

Q2 = PUBLISHED["q2"]
MIB = 1 << 20
COMMAND = """
import json, resource, sys
from dsv41_stream.tools import cli, published
from dsv41_stream.tools.pull import hub_stream

setup = json.loads(sys.argv[1])
q2 = published.PUBLISHED["q2"]
published.PUBLISHED["q2"] = q2._replace(size=setup["size"], sha256=setup["sha256"])
hub_stream.RANGE_BYTES = 1 << 20
hub_stream.RETRY_SECONDS = [0.02] * setup.get("retries", 3)
if "room" in setup:
    resource.setrlimit(resource.RLIMIT_FSIZE, (setup["room"], setup["room"]))
sys.exit(cli.main(sys.argv[2:]))
"""


@pytest.fixture
def content(small):
    return small.read_bytes()


@pytest.fixture
def hub(content):
    path = f"/{Q2.repository.name}/resolve/{Q2.repository.commit}/{Q2.file_name}"
    server = StandInHub(path, content)
    yield server
    server.close()


@pytest.fixture
def start(hub, content, tmp_path):
    def start(*arguments, **setup):
        setup = {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()} | setup
        environment = {name: value for name, value in os.environ.items() if "HF_" not in name}
        environment["HF_ENDPOINT"] = hub.endpoint
        environment["HF_HOME"] = str(tmp_path / "no login")
        environment["HF_HUB_DISABLE_TELEMETRY"] = "1"
        environment["no_proxy"] = "127.0.0.1"
        arguments = ["--no-draft", *map(str, arguments)]
        return subprocess.Popen(
            [sys.executable, "-c", COMMAND, json.dumps(setup), "pull", *arguments],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    return start


@pytest.fixture
def pull(start):
    """Gives the exit status, and the last line of stderr."""

    def pull(*arguments, **setup):
        process = start(*arguments, **setup)
        _, errors = process.communicate(timeout=300)
        assert "Traceback" not in errors, errors
        return process.returncode, errors.splitlines()[-1]

    return pull


def test_a_download_survives_cuts_and_is_found_by_a_bare_command(
    hub, pull, content, tmp_path, capsys
):
    folder = tmp_path / "a drive" / "models"
    hub.cuts = {5, 3 * MIB + 17, 3 * MIB + 999, len(content) - 1}
    hub.refusals = [503, 403, 429]  # 403: a signed address has expired
    assert pull("Q2", "--dir", folder) == (0, "The sha256 matches. Now: dsv41-stream run")
    assert not hub.cuts and not hub.refusals
    assert hub.bytes_sent == len(content) + 1  # the first request asks for one byte
    assert [path.name for path in folder.iterdir()] == [Q2.file_name]
    assert (folder / Q2.file_name).read_bytes() == content
    assert pulled_model() == folder / Q2.file_name

    assert main(["pull"]) == 0
    assert f"pulled: {folder / Q2.file_name}" in capsys.readouterr().out


def test_a_full_disk_keeps_what_arrived(hub, pull, content, tmp_path):
    room = 9 * MIB + 5
    status, message = pull("q2", "--dir", tmp_path, room=room)
    assert status == 1 and "make room" in message
    partial = tmp_path / f"{Q2.file_name}.partial"
    assert partial.read_bytes() == content[:room]
    assert pulled_model() is None and pulled_model(unfinished=True) == partial

    hub.bytes_sent = 0
    assert pull("q2")[0] == 0  # it remembers the folder
    assert (tmp_path / Q2.file_name).read_bytes() == content
    assert hub.bytes_sent == len(content) - room + 1


def test_a_wrong_hash_is_set_aside(hub, pull, content, tmp_path):
    hub.content = content[:-1] + bytes([content[-1] ^ 1])
    status, message = pull("q2", "--dir", tmp_path)
    assert status == 1 and hashlib.sha256(hub.content).hexdigest() in message
    assert [path.name for path in tmp_path.glob("*.gguf*")] == [f"{Q2.file_name}.damaged"]
    assert pulled_model(unfinished=True) is None


@pytest.mark.parametrize(
    "changed",
    [
        3 * MIB - 1,
        pytest.param(0, marks=pytest.mark.slow),
        pytest.param(100_000, marks=pytest.mark.slow),  # between two samples
    ],
)
def test_another_file_of_that_name_is_left_as_it_is(pull, content, tmp_path, changed):
    mine = bytearray(content[: 3 * MIB])
    mine[changed] ^= 1
    path = tmp_path / "models" / Q2.file_name
    path.parent.mkdir()
    path.write_bytes(mine)
    status, message = pull("q2", "--dir", path.parent)
    assert status and "left as it is" in message
    assert {each: each.read_bytes() for each in path.parent.iterdir()} == {path: mine}


@pytest.mark.parametrize(
    ("status", "code", "said"),
    [
        (402, "EgressLimitReached", "allowance (its egress limit, 402) is used up: 'Over 1 TB'"),
        pytest.param(403, "GatedRepo", "403 Forbidden", marks=pytest.mark.slow),
    ],
)
def test_the_hubs_own_refusal_is_final_and_named(hub, pull, status, code, said):
    hub.denial = status, {"X_Error_Code": code, "X_Error_Message": "Over 1 TB"}
    exit_status, message = pull("q2", retries=100_000)
    assert exit_status == 1 and said in message and "The same command continues" in message


@pytest.mark.slow
def test_holes_in_a_file_with_the_right_hash_are_real_zeros(pull, narrow_granite, tmp_path):
    whole = narrow_granite.read_bytes().replace(b"Random weights", b"Learnt weights")
    path = tmp_path / Q2.file_name
    path.write_bytes(whole[: -128 << 10])
    os.truncate(path, len(whole))
    with pytest.raises(InputError, match="holes"):
        Engine.open(path)
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    assert pull("q2", "--dir", tmp_path, size=len(whole), sha256=digest)[0] == 0
    Engine.open(path).close()


def test_free_space_is_checked_before_anything_is_fetched(hub, pull, tmp_path):
    size = 2 * shutil.disk_usage(tmp_path).total
    status, message = pull("q2", "--dir", tmp_path, size=size)
    assert status == 2 and "free. Make room" in message
    assert hub.bytes_sent == 0 and not list(tmp_path.glob("*.gguf*"))


def test_the_list_has_every_name(capsys):
    assert main(["pull"]) == 0
    listing = capsys.readouterr().out
    for name, published in PUBLISHED.items():
        assert f"\n{name} " in f"\n{listing}" and published.file_name in listing
    assert "341 GiB" in listing and "pulled:" not in listing


@pytest.mark.slow
def test_a_connection_that_stays_cut_is_given_up_and_resumed_later(hub, pull, content):
    hub.wall = 5 * MIB + 123
    status, message = pull("q2")
    assert status == 1 and "The same command continues" in message
    assert pulled_model(unfinished=True).read_bytes() == content[: hub.wall]
    hub.wall = None
    assert pull("q2")[0] == 0
    assert pulled_model().read_bytes() == content


@pytest.mark.slow
@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_one_pull_writes_at_a_time_and_may_be_stopped(hub, start, pull, content, stop, status):
    hub.wall = 5 * MIB
    first = start("q2", retries=100_000)
    try:
        assert hub.at_wall.wait(120)
        while pulled_model(unfinished=True).stat().st_size < hub.wall and first.poll() is None:
            time.sleep(0.05)
        second_status, message = pull("q2")
        assert second_status == 2 and "Another `pull`" in message
    finally:
        first.send_signal(stop)
        first.communicate(timeout=120)
    assert first.returncode == status
    hub.wall = None
    assert pull("q2")[0] == 0
    assert pulled_model().read_bytes() == content


@pytest.mark.slow
def test_a_file_from_another_tool_is_continued_or_checked(hub, pull, content, tmp_path):
    path = tmp_path / Q2.file_name
    path.write_bytes(content[: 7 * MIB])
    assert pull("q2", "--dir", tmp_path)[0] == 0
    assert pull("q2")[0] == 0
    assert path.read_bytes() == content and hub.bytes_sent < len(content) - 6 * MIB

    path.write_bytes(content[::-1])
    status, message = pull("q2")
    assert status == 1 and "has the sha256" in message
    assert path.read_bytes() == content[::-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"resolve_path": "/elsewhere"}, "404 Not Found"),
        ({"honours_ranges": False}, "'no range' came"),
        ({"content": b"another file"}, "'bytes 0-0/12' came"),
    ],
    ids=["absent", "no ranges", "another size"],
)
def test_a_hub_that_cannot_serve_the_file_leaves_nothing(hub, pull, tmp_path, change, cause):
    vars(hub).update(change)
    status, message = pull("q2", "--dir", tmp_path, retries=100_000)
    assert status == 1 and cause in message
    assert not list(tmp_path.glob("*.gguf*"))


@pytest.mark.slow
def test_a_folder_that_has_gone_is_not_made_again(pull, tmp_path):
    assert pull("q2", "--dir", tmp_path / "drive")[0] == 0
    shutil.rmtree(tmp_path / "drive")
    status, message = pull("q2")
    assert status == 2 and "Mount its drive" in message
    assert pull("q2", "--dir", tmp_path / "other")[0] == 0
    assert pulled_model() == tmp_path / "other" / Q2.file_name


@pytest.mark.slow
def test_a_cache_folder_that_cannot_be_written_costs_only_the_link(pull, tmp_path, private_cache):
    (private_cache / "dsv41-stream").write_text("in the way")
    status, message = pull("q2", "--dir", tmp_path)
    assert status == 0 and message.endswith(f"dsv41-stream run {tmp_path / Q2.file_name}")
