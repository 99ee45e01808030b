"""A file that a user named replaces only an earlier output of its own kind."""

import pytest

from dsv41_stream import InputError
from dsv41_stream.common.outputs import OutputKind, starting_with, writing_output

POEM = OutputKind("a poem", starting_with(b"poem"))


def write(path, **options):
    with writing_output(path, POEM, **options) as file:
        file.write(b"poem 2")


@pytest.mark.parametrize("earlier", [b"", b"poem 1"])
def test_an_empty_file_or_an_earlier_output_is_replaced(tmp_path, earlier):
    (tmp_path / "out").write_bytes(earlier)
    write(tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == b"poem 2"


@pytest.mark.parametrize(("content", "mode"), [(b"model", 0o644), (b"poem 1", 0o444)])
@pytest.mark.parametrize("name", ["kept", "link"])
def test_any_other_file_needs_force_and_an_input_is_never_replaced(tmp_path, name, content, mode):
    kept = tmp_path / "kept"
    kept.write_bytes(content)
    kept.chmod(mode)
    (tmp_path / "link").symlink_to(kept)
    with pytest.raises(InputError, match="--force"):
        write(tmp_path / name)
    with pytest.raises(InputError, match="an input"):
        write(tmp_path / name, force=True, inputs=[kept])
    assert kept.read_bytes() == content
    write(tmp_path / name, force=True)
    assert kept.read_bytes() == b"poem 2"


def test_a_file_that_appears_during_the_write_is_kept(tmp_path):
    with pytest.raises(InputError, match="not a poem"), writing_output(tmp_path / "out", POEM):
        (tmp_path / "out").write_bytes(b"a download")
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"a download"]
