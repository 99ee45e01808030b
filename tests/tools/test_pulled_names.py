"""What `pull` brings and removes, and its names as paths. It runs in this process."""

import hashlib
import shutil
from contextlib import closing
from pathlib import Path

import huggingface_hub
import pytest
from stand_in_hub import StandInHub

from dsv41_stream import Engine, InputError
from dsv41_stream.common.published import PUBLISHED, default_path, locate, pulled_drafts
from dsv41_stream.tools.cli import main
from dsv41_stream.tools.published import pulled_model
from dsv41_stream.tools.pull import hub_stream
from dsv41_stream.tools.synth import write_model


@pytest.fixture
def hub(monkeypatch):
    with closing(StandInHub("", b"")) as hub:
        template = hub.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(hub_stream, "RETRY_SECONDS", [])
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield hub


@pytest.fixture
def publish(hub, monkeypatch):
    """Pins a name to the given contents, one for each shard, and puts them on the hub."""

    def publish(name, *contents):
        (size, sha256), *later = [(len(c), hashlib.sha256(c).hexdigest()) for c in contents]
        published = PUBLISHED[name]._replace(size=size, sha256=sha256, later_shards=tuple(later))
        monkeypatch.setitem(PUBLISHED, name, published)
        root = Path("/", published.repository.name, "resolve", published.repository.commit)
        for file, content in zip(published.files(), contents, strict=True):
            hub.others[str(root / file.hub_folder / file.file_name)] = content

    return publish


def pull(*arguments):
    return main(["pull", *map(str, arguments)])


def contents_of(folder):
    return sorted(path.read_bytes() for path in folder.iterdir())


def test_a_model_brings_its_draft_and_does_not_depend_on_it(hub, publish, tmp_path, capsys):
    folder = tmp_path / "a drive"
    publish("q2", b"model")
    publish("draft", b"the draft")
    publish("q2-september", b"older")
    assert pull("q2", "--dir", folder, "--no-draft") == pull("q2-september") == 0
    assert pulled_drafts("1017") == []

    hub.wall = 4
    capsys.readouterr()
    assert pull("q2") == 0
    printed = capsys.readouterr()
    assert printed.out == f"{pulled_model()}\n" and f"pull draft --dir '{folder}'" in printed.err

    hub.wall, hub.bytes_sent = None, 0
    assert pull("q2") == 0
    assert hub.bytes_sent == 1 + len(b"draft")  # the first request asks for one byte
    assert contents_of(folder) == [b"model", b"the draft"]
    assert pulled_drafts("1017") == [locate("draft")] and pulled_drafts("september") == []


def test_v4_comes_alone_and_v41_stays_the_default(publish, capsys):
    for name in ("v4-flash", "iq1m", "draft"):
        publish(name, name.encode())
    assert pull("v4-flash") == 0
    assert pulled_model() == locate("v4-flash") and pulled_drafts("1017") == []
    assert pull("iq1m") == pull("v4-flash") == 0 and pulled_model() == locate("iq1m")
    assert capsys.readouterr().err.endswith("Now: dsv41-stream run v4-flash\n")


def test_a_file_without_a_pin_is_checked_against_the_hubs_hash(hub, publish):
    small = PUBLISHED["draft-small"]
    main_branch, commit = (
        f"/{small.repository.name}/resolve/{revision}/{small.file_name}"
        for revision in ("main", hub.commit)
    )
    assert pull("draft-small") == 1
    hub.others |= {main_branch: b"small", commit: b"smell"}
    assert pull("draft-small") == 1 and pulled_drafts("1017") == []
    hub.others[commit] = b"small"
    publish("draft", b"the draft")
    assert pull("draft-small") == pull("draft") == 0
    assert [path.read_bytes() for path in pulled_drafts("1017")] == [b"small", b"the draft"]


def test_shards_are_resumed_and_count_only_when_all_are_there(hub, publish, tmp_path, capsys):
    shards = [b"1", b"22", b"3" * 30, b"4444", b"55555"]
    publish("iq1m", *shards)
    hub.wall = 20
    assert pull("iq1m", "--dir", tmp_path / "drive", "--no-draft") == 1
    assert "trades accuracy" in capsys.readouterr().err and pulled_model(unfinished=True) is None
    with pytest.raises(InputError, match="unfinished: `dsv41-stream pull iq1m`"):
        Engine.open("iq1m")

    hub.wall, hub.bytes_sent = None, 0
    assert pull("iq1m", "--no-draft") == 0
    assert hub.bytes_sent == 3 + 10 + 4 + 5
    assert contents_of(tmp_path / "drive") == shards
    assert pulled_model().name == "DeepSeek-V4.1-Flash-1017-UD-IQ1_M-00001-of-00005.gguf"
    assert pull("--remove", "iq1m") == 0 and contents_of(tmp_path / "drive") == []


def test_only_what_was_downloaded_is_removed(hub, publish, tmp_path):
    folder = tmp_path / "drive"
    folder.mkdir()
    names = {"q2": b"fetched", "draft": b"adopted", "vision": b"replaced", "q2-kyuz0": b"x" * 20}
    (folder / PUBLISHED["draft"].file_name).write_bytes(b"adopted")
    (folder / "notes.txt").write_bytes(b"notes")
    hub.wall = 10
    for name, content in names.items():
        publish(name, content)
        assert pull(name, "--dir", folder, "--no-draft") == (name == "q2-kyuz0")
    shutil.move(folder / "notes.txt", locate("vision"))

    assert [pull("--remove", name) for name in names] == [0] * 4
    assert contents_of(folder) == [b"adopted", b"notes"]
    assert contents_of(default_path(PUBLISHED["q2"]).parent) == []
    assert pull("--remove", "q2") == pull("--remove") == 2


def test_a_draft_that_a_model_needs_is_not_offered_for_removal(publish, capsys):
    models = "v4-flash", "iq1m", "q2"
    for name in ("draft", *models):
        publish(name, name.encode())
        assert pull(name) == 0
    for name in models:
        capsys.readouterr()
        assert pull("--remove", name) == 0
        assert ("--remove draft" in capsys.readouterr().err) == (name == "q2")


def test_a_peers_model_may_be_a_pulled_name(small, capsys):
    assert main(["bench", str(small), "--peer", "absent", "--peer-model", "iq1m"]) == 2
    assert "dsv41-stream pull iq1m" in capsys.readouterr().err


def test_a_pulled_name_is_a_path(small, encoder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="Run `dsv41-stream pull draft`"):
        Engine.open(small, draft="draft")
    write_model(tmp_path / "draft.gguf", "small", draft=True)
    default_path(PUBLISHED["q2"]).parent.mkdir(parents=True)
    files = {"q2": small, "draft": tmp_path / "draft.gguf", "vision": encoder}
    for name, path in files.items():  # as every release's `pull --dir` leaves them
        default_path(PUBLISHED[name]).symlink_to(path)
    (tmp_path / "vision").mkdir()  # a folder that holds no model does not hide the name

    with Engine.open("Q2", draft="draft", vision="vision", revision="1017") as engine:
        assert engine.name == small.stem
    copy = shutil.copy(small, tmp_path / "copy.gguf")
    assert main(["plan", str(copy), "--mirror", "q2", "--mirror", "iq1m"]) == 0
    [note] = [line for line in capsys.readouterr().err.splitlines() if "mirror" in line.lower()]
    assert "pull iq1m`" in note

    shutil.move(copy, "q2")
    assert locate("q2") == Path("q2")


def test_the_engine_takes_the_revision_from_pull(tmp_path, capsys):
    path = tmp_path / "unmarked.gguf"
    write_model(path, "small", dialect="mainline")
    default_path(PUBLISHED["q2"]).parent.mkdir(parents=True)
    default_path(PUBLISHED["q2"]).symlink_to(path)
    assert main(["plan", "q2"]) == 0
    assert "Revision 1017" in capsys.readouterr().out
