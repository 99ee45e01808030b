"""Runs every code block of the README and the guide, with a small model in V4.1's place."""

import contextlib
import hashlib
import json
import re
import shutil
from pathlib import Path

import gguf
import huggingface_hub.constants
import numpy as np
import pytest
from fastapi.testclient import TestClient
from manual import GUIDE, blocks, prose
from PIL import Image
from reader import Reader
from stand_in_hub import StandInHub

from dsv41_stream import Engine, TokenLogprobs
from dsv41_stream.tools.demo import demo_path
from dsv41_stream.tools.published import PUBLISHED
from dsv41_stream.tools.synth import write_model
from dsv41_stream.tools.verify import published as answers

FILES = {"q2": "model.gguf", "draft": "draft.gguf", "vision": "encoder.gguf"}
QUICK_PAGES = ("library",)
END_TOKEN = 1
Q8_0_BLOCK = np.dtype([("scale", "<f2"), ("codes", "i1", 32)])


def make_answers_short(model):
    """Random weights would write thousands of tokens. This makes the end token likelier."""
    [output] = [
        each for each in gguf.GGUFReader(model, "r+").tensors if each.name == "output.weight"
    ]
    output.data[END_TOKEN].view(Q8_0_BLOCK)["scale"] *= 4
    output.data.flush()


def write_service_answers(model, root):
    """The model's own answer, laid out as `verify` downloads the service's."""
    question = "Why is the sky blue?"
    with Engine.open(model, context_length=128) as engine:
        messages = [{"role": "user", "content": question}]
        options = {"think": "off", "max_tokens": 8, "logit_bias": {END_TOKEN: -np.inf}}
        *events, finished = engine.chat(messages, temperature=0, logprobs=20, **options)

        def spell(token, logprob):
            return {"token": "", "logprob": logprob, "bytes": list(engine.token_bytes(token))}

        content = [
            spell(event.token, event.logprob) | {"top_logprobs": [spell(*top) for top in event.top]}
            for event in events
            if isinstance(event, TokenLogprobs)
        ]
    usage = {"prompt_tokens": finished.prompt_tokens}
    folder = root / answers.COMMIT / answers.FOLDER
    folder.mkdir(parents=True)
    (folder / "prompt").write_text(question)
    (folder / "reply").write_text(
        json.dumps({"choices": [{"logprobs": {"content": content}}], "usage": usage})
    )
    paths = [str(answers.FOLDER / name) for name in ("prompt", "unused", "reply")]
    (folder / "manifest.tsv").write_text("\t".join(["sky", *paths]))


@pytest.fixture(scope="module")
def stand_ins(small, encoder, tmp_path_factory):
    """The files that the guide names."""
    folder = tmp_path_factory.mktemp("stand-ins")
    make_answers_short(shutil.copy(small, folder / "model.gguf"))
    write_model(folder / "draft.gguf", "small", draft=True)
    shutil.copy(encoder, folder / "encoder.gguf")
    write_service_answers(folder / "model.gguf", folder / "answers")
    (folder / "notes.txt").write_text("The tide turns twice a day, and the moon is why.\n")
    Image.new("RGB", (64, 48), "teal").save(folder / "screenshot.png")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def home(stand_ins, private_cache, tmp_path, monkeypatch):
    """The reader's folder. The demo and the service's answers are already in the cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for file in stand_ins.iterdir():
        (tmp_path / file.name).symlink_to(file)
    (tmp_path / "mnt" / "second").mkdir(parents=True)
    demo_path().parent.mkdir()
    demo_path().symlink_to(stand_ins / "model.gguf")
    (demo_path().parent / "answers").symlink_to(stand_ins / "answers")
    yield tmp_path
    shutil.rmtree(tmp_path / "mnt")
    shutil.rmtree(private_cache)


@pytest.fixture
def publish(home, monkeypatch):
    """Points `pull` at a stand-in hub. The result makes that hub serve one of `FILES`."""
    with contextlib.closing(StandInHub("", b"")) as hub:
        template = hub.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("DSV41_ANSWERS_SERVER", hub.endpoint)
        monkeypatch.setenv("no_proxy", "127.0.0.1")

        def publish(name):
            for each in (name, "draft"):  # a model brings its draft
                content = (home / FILES[each]).read_bytes()
                digest = hashlib.sha256(content).hexdigest()
                file = PUBLISHED[each]._replace(size=len(content), sha256=digest)
                monkeypatch.setitem(PUBLISHED, each, file)
                repository, commit = file.repository
                url = huggingface_hub.hf_hub_url(repository, file.file_name, revision=commit)
                assert url.startswith(hub.endpoint)
                hub.others[url.removeprefix(hub.endpoint)] = content

        yield publish


def check_mounted_server(app):
    with TestClient(app, base_url="http://localhost") as client:
        assert client.get("/count", params={"text": "123"}).json() == 3
        body = {"messages": [{"role": "user", "content": "Hello"}]}
        assert client.post("/llm/v1/chat/completions", json=body).json()["choices"]


def as_parameter(page):
    return pytest.param(
        page, id=page.stem, marks=[] if page.stem in QUICK_PAGES else pytest.mark.slow
    )


@pytest.mark.parametrize("page", [as_parameter(page) for page in GUIDE])
def test_every_block_of_a_page_runs(page, publish, capfd):
    with Reader(page, publish, capfd) as reader:
        for block in blocks(page):
            reader.follow(block)
            if app := reader.python_names.pop("app", None):
                check_mounted_server(app)
    for block in blocks(page):
        for promised in re.findall(r"# writes ([\w.]+)", block.text):
            assert Path(promised).stat().st_size


@pytest.mark.parametrize("page", GUIDE, ids=lambda page: page.stem)
def test_no_block_of_a_page_is_missed(page):
    """An indented or otherwise unusual block would not be run."""
    text = page.read_text()
    assert text.count("```") == 2 * len(blocks(page)) > 0
    assert "~~~" not in text and not re.search(r"\n\n {4}", prose(page))
