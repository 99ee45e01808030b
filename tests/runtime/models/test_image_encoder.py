"""The encoder's file, and its results against NeMo AutoModel's float32 outputs."""

from dataclasses import replace

import numpy as np
import pytest
from mock_files import edited, write
from picturing import NARROWED, assert_conforms, errors, png

from dsv41_stream import Engine, InputError
from dsv41_stream.runtime.models.deepseek_v41.vision.config import VisionConfig
from dsv41_stream.tools.common.gguf_writer import Entry
from dsv41_stream.tools.synth import PROFILES, vision, write_model
from dsv41_stream.tools.synth.profiles import Encoder
from dsv41_stream.tools.synth.vocabulary import toy_vocabulary

DS4 = "deepseek4-vision."


@pytest.mark.slow
@pytest.mark.parametrize("kv", NARROWED)
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_conformance(shared, small, encoder, backend, kv):
    assert_conforms(shared, small, encoder, backend, kv)


@pytest.mark.slow
def test_canvas_sizes(shared):
    config = VisionConfig(32, 1024, 16, 2816, 14, 3, 1e4, 1e-6, 1024, 295936, 5120)
    for width, height, *canvas in np.load(shared / "conformance/small_vision.npz")[
        "sizes"
    ].tolist():
        patches = config.patches(width, height)
        assert [14 * patches.columns, 14 * patches.rows] == canvas


def test_both_layouts_on_another_geometry(small, tmp_path):
    """Several tiles of patches and of cells, with heads that fill no vector."""
    geometry = Encoder(blocks=2, width=36, heads=3, ffn_width=50, patch_size=3, cell_size=2)
    profile = replace(PROFILES["small"], encoder=replace(geometry, min_pixels=0))
    spans = {}
    for dialect, backend in [("ds4", "reference"), ("mainline", "reference"), ("mainline", "cpu")]:
        path = write_model(tmp_path / f"{dialect}.gguf", profile, vision=True, dialect=dialect)
        with Engine.open(small, vision=path, backend=backend, context_length=1024) as engine:
            image = engine.encode_image(png(141, 125))
            canvas = engine._core.vision.reader.decode(image).result()
            spans[dialect, backend] = finished(engine._core.vision._runner.encode(canvas))
    want = spans["ds4", "reference"]
    assert want.shape == (21 * 25 + 2, 256)
    np.testing.assert_array_equal(spans["mainline", "reference"], want)
    assert errors(spans["mainline", "cpu"], want).max() <= NARROWED["f32"]


def finished(steps):
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value


def edited_encoder(path, keys=None, tensors=None, mmproj=False):
    """`small`'s, with holes for weights. A value of None removes a key or tensor."""
    profile = PROFILES["small"]
    list_keys = vision.mmproj_metadata if mmproj else vision.encoder_metadata
    list_tensors = vision.mmproj_tensors if mmproj else vision.encoder_tensors
    shapes = {t.name: (t.shape, t.type) for t in list_tensors(profile, 512)} | (tensors or {})
    entries = [Entry(name, *shape, ()) for name, shape in shapes.items() if shape]
    return write(path, list_keys(profile, "small", toy_vocabulary()) | (keys or {}), entries)


@pytest.mark.parametrize(
    ("edits", "words"),
    [
        ({"keys": {DS4 + "checkpoint_variant": "vision-exp"}}, "not the image encoder"),
        ({"keys": {"general.architecture": "llama"}}, "not the image encoder"),
        ({"keys": {"clip.projector_type": "deepseek4v"}, "mmproj": True}, "not the image encoder"),
        ({"keys": {"clip.use_silu": False}, "mmproj": True}, "use_silu"),
        ({"keys": {"clip.vision.image_std": np.ones(3, "<f4")}, "mmproj": True}, "image_std"),
        ({"keys": {DS4 + "image.max_width_height_ratio": 8}}, "max_width_height_ratio"),
        ({"keys": {DS4 + "patch_size": None}}, "patch_size is missing"),
        ({"keys": {DS4 + "attention.head_count": 32}}, "multiple of 4"),
        ({"keys": {DS4 + "image.max_tokens": 16000}}, "too many patches"),
        ({"keys": {DS4 + "projection_length": 512}}, "another model"),
        ({"keys": {DS4 + "language.expert_count": 384}}, "another model"),
        ({"keys": {DS4 + "image.token_id": 129264}}, "another model"),
        ({"tensors": {"image_end": None}}, "image_end is missing"),
        ({"tensors": {"image_pad": ((256,), "BF16")}}, "image_pad is extra"),
        ({"tensors": {"aligner.w1.weight": ((576, 256), "BF16")}}, "has the shape"),
        ({"tensors": {"aligner.w2.weight": ((256, 256), "Q8_0")}}, "weight type Q8_0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_encoder_is_refused(small, tmp_path, edits, words):
    with pytest.raises(InputError, match=words):
        Engine.open(small, vision=edited_encoder(tmp_path / "bad.gguf", **edits))


def test_a_bad_pair_is_refused(small, narrow_granite, encoder, tmp_path):
    marked = write_model(tmp_path / "marked.gguf", "small", vision=True, revision="1017")
    without_bias = {f"blk.{layer}.exp_probs_b_vl.bias": None for layer in range(4)}
    cut_short = tmp_path / "short.gguf"
    cut_short.write_bytes(encoder.read_bytes()[:-5000])
    for model, options, words in [
        (small, {"vision": marked, "revision": "september"}, "encoder of revision 1017"),
        (narrow_granite, {"vision": encoder}, "takes no images"),
        (edited(tmp_path / "early.gguf", tensors=without_bias), {"vision": encoder}, "b_vl"),
        (small, {"vision": cut_short}, "short.gguf"),
        (small, {"vision": tmp_path / "absent.gguf"}, "absent.gguf"),
        (encoder, {}, "--vision"),
    ]:
        with pytest.raises(InputError, match=words):
            Engine.open(model, **options)
    Engine.open(small, vision=marked, context_length=64).close()  # the model has no mark
