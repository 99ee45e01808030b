import errno
import os
import signal
import subprocess
import sys

import pytest

from dsv41_stream.common.atomic import replacing
from dsv41_stream.errors import InputError, StreamError


@pytest.fixture
def old(tmp_path):
    path = tmp_path / "files" / "kept"
    path.parent.mkdir()
    path.write_bytes(b"old")
    return path


@pytest.fixture(params=["unnamed", "named"])
def temporary_files(request, monkeypatch):
    if request.param == "named":  # opening a folder for writing fails, as O_TMPFILE does on NFS
        monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)


def assert_holds_only(path, content):
    assert {p: p.read_bytes() for p in path.parent.iterdir()} == {path: content}


def test_the_new_file_appears_at_the_end_with_the_old_permissions(old, temporary_files):
    old.chmod(0o600)
    with replacing(old) as file:
        file.write(b"new")
        file.flush()
        assert old.read_bytes() == b"old"
    assert_holds_only(old, b"new")
    assert old.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("call", ["fdatasync", "replace"])
def test_a_full_disk_keeps_the_old_file(old, temporary_files, monkeypatch, call):
    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, call, full)
    with pytest.raises(StreamError, match=r"kept.*No space.*Make room") as caught:  # noqa: SIM117
        with replacing(old) as file:
            file.write(b"new")
    assert not isinstance(caught.value, InputError)
    assert_holds_only(old, b"old")


def test_a_kill_leaves_nothing_behind(old):
    script = (
        "import os, sys\n"
        "from dsv41_stream.common.atomic import replacing\n"
        "with replacing(sys.argv[1]) as file:\n"
        "    file.write(bytes(1 << 20)); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, old]).returncode == -signal.SIGKILL
    assert [p for p in old.parent.iterdir() if p.suffix != ".partial"] == [old]
    assert old.read_bytes() == b"old"


def test_a_link_is_written_through(old, tmp_path):
    (tmp_path / "link").symlink_to(old)
    with replacing(tmp_path / "link") as file:
        file.write(b"new")
    assert_holds_only(old, b"new")


@pytest.mark.parametrize("name", ["files", "pipe", "absent/file"])
def test_only_a_regular_file_is_replaced(old, tmp_path, name):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match=name), replacing(tmp_path / name):
        pytest.fail("the block must not run")
