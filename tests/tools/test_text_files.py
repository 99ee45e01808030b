import codecs

import pytest

from dsv41_stream.errors import InputError
from dsv41_stream.tools.text_files import read_text

TEXT = "Grüße, 一世界 🌍\nsecond line\n"
SAVED_AS = [
    ("utf-8", b""),
    ("utf-8", codecs.BOM_UTF8),
    ("utf-16-le", codecs.BOM_UTF16_LE),
    ("utf-16-be", codecs.BOM_UTF16_BE),
    ("utf-16-le", b""),
    ("utf-16-be", b""),
    ("utf-32-le", codecs.BOM_UTF32_LE),
]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(("encoding", "mark"), SAVED_AS)
def test_every_way_of_saving_gives_the_same_text(tmp_path, encoding, mark, newline):
    path = tmp_path / "my prompt.txt"
    path.write_bytes(mark + TEXT.replace("\n", newline).encode(encoding))
    assert read_text(path) == TEXT


@pytest.mark.parametrize(
    "data", ["Grüße".encode("cp1252"), b"GGUF\3\0\0\0", b"\xff\xfea", b"one\0two!"]
)
def test_what_is_not_text_is_refused_by_name(tmp_path, data):
    (tmp_path / "prompt").write_bytes(data)
    with pytest.raises(InputError, match="prompt is not"):
        read_text(tmp_path / "prompt")


def test_a_folder_a_missing_file_and_a_huge_one_are_refused(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(1 << 40)
    for name, cause in [("", "directory"), ("absent", "No such file"), ("huge", "larger than")]:
        with pytest.raises(InputError, match=cause):
            read_text(tmp_path / name)
