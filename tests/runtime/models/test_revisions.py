"""September and 1017: telling them apart, and what follows from the answer."""

from contextlib import closing

import numpy as np
import pytest
from drafting import block_after
from mock_files import edited
from paths import SAMPLES

from dsv41_stream import Engine, InputError
from dsv41_stream.runtime.models.registry import open_model
from dsv41_stream.tools.synth import write_model

SOURCE = "general.source.revision"
SEPTEMBER_COMMIT = "df42c109f1defefcbfcedbe7d905718a12266e40"
COMMIT_1017 = "1bae0e1088993b9b82de08f59de5be5a34e42170"


def revision_of(path, **options):
    with closing(open_model(path, **options)) as model:
        return model.revision


@pytest.mark.parametrize(
    ("name", "keys", "revision"),
    [
        ("m.gguf", {}, "september"),
        ("m.gguf", {SOURCE: COMMIT_1017}, "1017"),
        ("m-1017.gguf", {SOURCE: SEPTEMBER_COMMIT, "general.version": "1017"}, "september"),
        ("m.gguf", {SOURCE: "a1017b"}, "september"),
        ("m.gguf", {SOURCE: "main", "general.version": "1017"}, "1017"),
        ("m.gguf", {"general.name": "DeepSeek V4.1 Flash 1017"}, "1017"),
        ("m.gguf", {"general.basename": "Flash_1017_x"}, "1017"),
        ("m.gguf", {"general.base_model.0.name": "1017-Flash"}, "1017"),
        ("Flash-1017-Q2.gguf", {}, "1017"),
        ("deepseek-v4.1-flash-1017.gguf", {}, "1017"),
        ("backup-2026-1017.gguf", {}, "september"),
        ("Flash-Q2.1017.gguf", {}, "september"),
        ("Flash-10172026.gguf", {}, "september"),
        ("m-20251017.gguf", {"general.name": "10170", "general.version": [1017]}, "september"),
    ],
    ids=str,
)
def test_a_file_is_recognized(tmp_path, name, keys, revision):
    folder = tmp_path / "1017"  # says nothing of the files in it
    folder.mkdir()
    assert revision_of(edited(folder / name, keys)) == revision


def test_a_link_keeps_the_mark_of_a_name_and_takes_none_from_a_hash(tmp_path):
    (tmp_path / "a.gguf").symlink_to(edited(tmp_path / "Flash-1017.gguf"))
    (tmp_path / "b.gguf").symlink_to(edited(tmp_path / "5e1017ab"))
    assert revision_of(tmp_path / "a.gguf") == "1017"
    assert revision_of(tmp_path / "b.gguf") == "september"


def test_another_architecture_has_no_revision(narrow_granite):
    assert revision_of(narrow_granite) is None
    with pytest.raises(InputError, match="has no revisions"):
        Engine.open(narrow_granite, revision="1017")


def test_1017_matches_its_reference_outputs_and_an_override_decides(small, tmp_path):
    marked = write_model(tmp_path / "m.gguf", "small", revision="1017")
    outputs = np.load(SAMPLES / "small_1017.npz")
    want = outputs["logits_f32"][0]

    def logits(path, **options):
        with Engine.open(
            path, backend="reference", kv="f32", context_length=256, **options
        ) as engine:
            return engine.context().feed(outputs["tokens"][0], all_logits=True)[
                outputs["positions"]
            ]

    def median_error(got):
        return np.median(np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1))

    assert median_error(logits(marked)) <= 1e-4
    assert median_error(logits(small, revision="1017")) <= 1e-4
    assert median_error(logits(marked, revision="september")) > 3e-3


def test_a_draft_rounds_as_its_target_does_whatever_its_own_mark(small, tmp_path):
    def draft_logits(revision, mark):
        draft = write_model(tmp_path / "draft.gguf", "small", draft=True, revision=mark)
        with Engine.open(small, draft=draft, revision=revision, context_length=64) as engine:
            context = engine.context()
            context.load(SAMPLES / "context-v1.bin")  # so that the target's own step plays no part
            return block_after(engine, context, 7).logits

    september = draft_logits("september", mark=None)
    np.testing.assert_array_equal(draft_logits("september", mark="1017"), september)
    assert not np.array_equal(draft_logits("1017", mark=None), september)


def test_a_saved_context_is_refused_under_another_revision(small, tmp_path):
    with Engine.open(small, revision="1017", context_length=64) as engine:
        context = engine.context()
        context.load(SAMPLES / "context-v1.bin")  # which records none
        assert len(context.tokens) == 30
        context.save(tmp_path / "saved")
        engine.context().load(tmp_path / "saved")
        with pytest.raises(InputError, match=r"under the revision 'september'.*as '1017'"):
            engine.context().load(SAMPLES / "context-v2.bin")

    with Engine.open(small, context_length=64) as engine:
        context = engine.context()
        with pytest.raises(InputError, match="under the revision '1017'"):
            context.load(tmp_path / "saved")
        context.load(SAMPLES / "context-v2.bin")
        assert context.tokens == list(range(3, 15))
        got = context.feed([15])
        want = engine.context().feed(range(3, 16))
    assert np.linalg.norm(got - want) < 0.06 * np.linalg.norm(want)  # another machine made it
