import codecs
import itertools
import random

import pytest
from recordings import SAMPLES

from dsv41_stream import Engine, InputError
from dsv41_stream.common.text_files import CHUNK_BYTES, read_text
from dsv41_stream.tools.common import tokenizing
from dsv41_stream.tools.common.tokenizing import read_prompt, tokenized

TEXT = "Grüße, 一世界 🌍\nsecond line\n"
SAVED_AS = [
    ("utf-8", b""),
    ("utf-8", codecs.BOM_UTF8),
    ("utf-16-le", codecs.BOM_UTF16_LE),
    ("utf-16-be", codecs.BOM_UTF16_BE),
    ("utf-32-le", codecs.BOM_UTF32_LE),
    ("utf-32-be", codecs.BOM_UTF32_BE),
]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(("encoding", "mark"), SAVED_AS)
def test_every_way_of_saving_gives_the_same_text(tmp_path, encoding, mark, newline):
    path = tmp_path / "my prompt.txt"
    path.write_bytes(mark + TEXT.replace("\n", newline).encode(encoding))
    assert read_text(path) == TEXT
    long = "a" + TEXT * CHUNK_BYTES  # pieces end inside characters and inside CRLF
    path.write_bytes(mark + long.replace("\n", newline).encode(encoding))
    assert read_text(path) == long


@pytest.mark.parametrize("text", ["hi", "1+1=?\n", "```\n", "\x1b[31mFAIL\x1b[m\x0f it\n", "é"])
@pytest.mark.parametrize(("encoding", "mark"), SAVED_AS)
def test_short_texts_and_symbols_are_not_taken_for_another_script(tmp_path, encoding, mark, text):
    (tmp_path / "prompt").write_bytes(mark + text.encode(encoding))
    assert read_text(tmp_path / "prompt") == text


@pytest.mark.parametrize("text", ["plain words", "é", "一心一意", "一二三 四\n", "Καλημέρα κόσμε"])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_needs_its_byte_order_mark(tmp_path, encoding, text):
    (tmp_path / "prompt").write_bytes(("\ufeff" + text).encode(encoding))
    assert read_text(tmp_path / "prompt") == text
    (tmp_path / "prompt").write_bytes(text.encode(encoding))
    with pytest.raises(InputError, match="byte order mark"):
        read_text(tmp_path / "prompt")


def test_utf_8_is_never_second_guessed(tmp_path):
    (tmp_path / "prompt").write_text(text := "\x01a\x02b\x03c")  # as a FIX or mIRC log has them
    assert read_text(tmp_path / "prompt") == text


@pytest.mark.parametrize(
    "data", ["Grüße".encode("cp1252"), b"GGUF\3\0\0\0", b"\xff\xfea", b"one\0two!"]
)
def test_what_is_not_text_is_refused_by_name(tmp_path, data):
    (tmp_path / "prompt").write_bytes(data)
    with pytest.raises(InputError, match="prompt is not"):
        read_text(tmp_path / "prompt")


def test_a_folder_a_missing_file_and_a_huge_one_are_refused(tmp_path):
    (tmp_path / "huge").write_text("x" * 1001)
    for name, cause in [
        ("", "directory"),
        ("absent", "No such file"),
        ("huge", "longer than 1,000"),
    ]:
        with pytest.raises(InputError, match=cause):
            read_text(tmp_path / name, most=1000)


def test_a_text_in_chunks_has_the_ids_of_the_whole(small):
    text = (SAMPLES / "prose.txt").read_text("utf-8") + "the  \n\n rain<｜User｜> in"
    with Engine.open(small, context_length=64) as engine:
        pieces = [text[start : start + 7] for start in range(0, len(text), 7)]
        stretches = list(tokenized(engine, pieces))
        assert "".join(stretch for stretch, _ in stretches) == text
        assert [token for _, ids in stretches for token in ids] == engine.encode(text)
        assert read_prompt(engine, ["1" * 63]) == "1" * 63
        for endless in ("the rain ", "1" * 1000):
            with pytest.raises(InputError, match="context length of 64"):
                read_prompt(engine, itertools.repeat(endless))


@pytest.mark.parametrize("letters", ["etaoin", "et潮"])
def test_a_long_text_with_no_spaces_has_the_ids_of_the_whole(small, letters, monkeypatch):
    monkeypatch.setattr(tokenizing, "CHUNK_BYTES", 1024)
    text = "".join(random.Random(1).choices(letters, k=60_000))
    with Engine.open(small, context_length=64) as engine:
        stretches = list(tokenized(engine, [text]))
        assert len(stretches) > 4 and "".join(stretch for stretch, _ in stretches) == text
        assert [token for _, ids in stretches for token in ids] == engine.encode(text)
