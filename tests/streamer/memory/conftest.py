from dataclasses import replace

import pytest

from dsv41_stream.runtime.models.registry import open_model
from dsv41_stream.tools.common.gguf_writer import Entry, write_gguf
from dsv41_stream.tools.synth import PROFILES, ds4
from dsv41_stream.tools.synth.vocabulary import toy_vocabulary


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """The published geometry and vocabulary size: a header, and a hole of 365 GB."""
    path = tmp_path_factory.mktemp("published") / "full.gguf"
    profile = PROFILES["full"]
    vocabulary = replace(toy_vocabulary(), tokens=["a"] * 129280, engram_map=[0] * 129280)
    with path.open("wb") as out:
        entries = [Entry(t.name, t.shape, t.type, ()) for t in ds4.tensors(profile, 129280)]
        write_gguf(out, ds4.metadata(profile, "full", vocabulary), entries)
    model = open_model(path)
    yield model
    model.files.close()
    path.unlink()
