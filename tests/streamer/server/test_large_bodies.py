"""Large bodies are read in pieces. Wherever the cuts fall, the result is that of one call."""

import base64
import json
import random
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dsv41_stream.chat.messages import images
from dsv41_stream.common import json_data
from dsv41_stream.server.http import inline_images, json_reader

TEXTS = st.text(st.sampled_from([*'a\\"\\u0,[{\n潮🌊', "\ud83c", "\udf0a"]), max_size=60)
VALUES = st.recursive(
    TEXTS | st.integers() | st.none(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=8,
)


def outcome(load, raw):
    try:
        return ascii(load(raw))
    except ValueError:
        return None


def separators(value):
    if isinstance(value, dict):
        value = list(value.values())
    return max(len(value), 1) + sum(map(separators, value)) if isinstance(value, list) else 0


@settings(max_examples=100)
@given(VALUES, st.booleans(), st.sampled_from(["utf-8-sig", "utf-16"]), st.integers(20, 40))
def test_json_is_parsed_and_counted_as_in_one_call(value, escaped, encoding, size):
    text = json.dumps(value, ensure_ascii=escaped)
    cut = len(text) * size // 41
    with (
        mock.patch.multiple(json_reader, PIECE_BYTES=size, _FIRST_PIECE=size),
        mock.patch.object(json_data, "PIECE_BYTES", size - 19),
    ):
        for variant in (text, text[:cut], text[:cut] + text[cut + 1 :]):
            raw = variant.encode(encoding, "surrogatepass")
            assert outcome(json_reader.load_json, raw) == outcome(json.loads, raw)
        assert json_data.count_values(text.encode("utf-8", "surrogatepass")) == separators(value)


@pytest.mark.parametrize("seed", range(4))
def test_images_are_found_dropped_and_decoded_across_pieces(seed):
    rng = random.Random(seed)
    files = [b"\x89PNG\r\n\x1a\n\0" + rng.randbytes(rng.randrange(60_000)) for _ in range(3)]
    parts = [
        {"text": "t" * (json_data.PIECE_BYTES - rng.randrange(50)), "data": data.decode()}
        for data in map(base64.encodebytes, files)
    ]
    raw = bytearray(json.dumps(parts).replace("/", r"\/").replace("+", r"\u002B").encode())
    found = [inline_images.image_data(raw, *span) for span in inline_images.image_spans(raw)]
    assert list(map(images._decoded, found)) == files

    kept, at, searched = bytearray(), 0, 0
    while at < len(raw):
        kept += raw[at : (at := at + rng.randrange(1, 3000))]
        searched = inline_images.drop_images(kept, searched)
    assert json.loads(kept) == [part | {"data": part["data"][:12]} for part in parts]
